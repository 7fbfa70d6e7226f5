"""Candidates' scores, and their order."""

from collections.abc import Mapping
from dataclasses import dataclass

from lpk._errors import LPKError
from lpk._plain import stored_as

# A candidate has learned if it beats its baseline by this part of the most that any candidate does.
_ENOUGH = 0.1
_ROUNDING = 1e-4


@stored_as("Score")
@dataclass(frozen=True)
class Score:
    """`loss` is the mean training loss after training, in eval mode. `parameters` counts the trainable ones.

    If training diverged, `diverged` says how, and `loss` and `complexity` are infinite. `baseline` is the loss that
    needs no learning: the lower of that before training, and that of giving every sample the model's mean output.
    It is None in a checkpoint of format version 1 or 2.
    """

    loss: float
    complexity: float
    parameters: int
    diverged: str | None
    baseline: float | None = None

    @property
    def gene(self) -> float:
        """Lower is better. Where the complexity dwarfs the loss, it favours models that barely train."""
        return self.loss + 2 * self.complexity


@dataclass(frozen=True, repr=False)
class Ranking:
    """`scores` maps the candidates' names to their scores, best first: those that learned, and then the others."""

    scores: dict[str, Score]

    @property
    def best(self) -> str:
        name, score = next(iter(self.scores.items()))
        if score.diverged is not None:
            raise LPKError("Every candidate diverged, so none is best. Lower the learning rate.")
        if name in _not_learned(self.scores):
            raise LPKError(
                "No candidate has learned, so none is best: none beats its loss before training and that of a constant "
                "output. Train for more epochs, or change the learning rate."
            )
        return name

    def __repr__(self) -> str:
        lines = [f"{'gene':>9} {'loss':>9} {'complexity':>10} {'parameters':>11}  candidate"]
        not_learned = _not_learned(self.scores)
        for name, s in self.scores.items():
            note = f"  (has not learned: its baseline is {s.baseline:.4g})" if name in not_learned else ""
            note = note if s.diverged is None else f"  (diverged: {s.diverged})"
            lines.append(f"{s.gene:9.4g} {s.loss:9.4g} {s.complexity:10.4g} {s.parameters:11,}  {name}{note}")
        return "\n".join(lines)


def ranked(scores: Mapping[str, Score]) -> Ranking:
    not_learned = _not_learned(scores)
    order = sorted(scores, key=lambda name: (scores[name].diverged is not None, name in not_learned, scores[name].gene))
    return Ranking({name: scores[name] for name in order})


def _not_learned(scores: Mapping[str, Score]) -> set[str]:
    """Gene alone would put these first, since what does not move has no complexity."""
    gains = {name: score.baseline - score.loss for name, score in scores.items() if score.baseline is not None}
    enough = _ENOUGH * max(gains.values(), default=0)
    return {name for name, gain in gains.items() if gain <= max(enough, _ROUNDING * abs(scores[name].loss))}
