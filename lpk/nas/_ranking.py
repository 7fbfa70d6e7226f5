"""Candidates' scores, and their order."""

from collections.abc import Mapping
from dataclasses import dataclass

from lpk._errors import LPKError
from lpk._storage.plain import stored_as

# A candidate must beat its baseline by this part of the way from the lowest baseline to the lowest loss.
_ENOUGH = 0.1
_ROUNDING = 1e-4


@stored_as("Score")
@dataclass(frozen=True)
class Score:
    """A candidate's mean training `loss` after training, in eval mode, its `complexity` and trainable `parameters`.

    If training diverged, `diverged` says how, and `loss` and `complexity` are infinite. `baseline` is the loss that
    needs no learning: that of each layer giving every sample its mean output or, if no layer can be made to, that
    before training. It is None in a checkpoint of format version 1 or 2.
    """

    loss: float
    complexity: float
    parameters: int
    diverged: str | None
    baseline: float | None = None

    @property
    def gene(self) -> float:
        """The score; lower is better. Where the complexity dwarfs the loss, it favours models that barely train."""
        return self.loss + 2 * self.complexity


@dataclass(frozen=True, repr=False)
class Ranking:
    """A search's result. `scores` maps names to scores, best first: candidates that learned, then the others."""

    scores: dict[str, Score]

    @property
    def best(self) -> str:
        name, score = next(iter(self.scores.items()))
        if score.diverged is not None:
            raise LPKError("Every candidate diverged, so none is best. Lower the learning rate.")
        if name in _not_learned(self.scores):
            raise LPKError(
                "No candidate has learned, so none is best: none does better than it would by ignoring its input. "
                "Train for more epochs, or change the learning rate."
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
    """The candidates that barely beat their baseline. Gene would put them first: standing still has no complexity."""
    known = [(name, score.baseline, score.loss) for name, score in scores.items() if score.baseline is not None]
    if not known:
        return set()
    enough = _ENOUGH * (min(baseline for _, baseline, _ in known) - min(loss for _, _, loss in known))
    return {name for name, baseline, loss in known if not baseline - loss > max(enough, _ROUNDING * abs(loss))}
