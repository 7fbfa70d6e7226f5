"""A generalization bound, and how one run gives it."""

import math
import textwrap
from dataclasses import dataclass

from lpk._errors import LPKError, require_choice, require_fraction
from lpk._run.figures import Figures, details_of
from lpk._run.notes import ASSUMPTIONS

_ONE_RUN_METHODS = ("path", "rkhs")


@dataclass(frozen=True, repr=False, eq=False)
class Bound:
    """An estimate of a bound on the generalization gap that holds with probability 1 - `delta`."""

    method: str
    complexity: float
    confidence: float
    delta: float
    assumptions_not_met: tuple[str, ...]

    @property
    def value(self) -> float:
        return 2 * self.complexity + self.confidence

    @property
    def vacuous(self) -> bool:
        """Whether the bound says nothing, since the gap of a loss in [0, 1] is at most 1 anyway."""
        return not self.value < 1

    def _parts(self) -> list[str]:
        return [f"2 x complexity {self.complexity:.4g} + confidence {self.confidence:.4g} at delta = {self.delta:g}"]

    def __repr__(self) -> str:
        verdict = ", which is vacuous (1 or more)" if self.vacuous else ""
        lines = [f"Bound on the generalization gap ({self.method}): {self.value:.4g}{verdict}"]
        lines += [f"  {part}" for part in self._parts()]
        lines.append("  This is an estimate, not a guarantee.")
        if self.vacuous and self.method in _ONE_RUN_METHODS:
            lines.append("  It counts all of training's back and forth; lpk.bounds.chord is usually much tighter.")
        if self.assumptions_not_met:
            lines.append("  Assumptions not met:")
        for assumption in self.assumptions_not_met:
            lines.append(textwrap.fill(assumption, 100, initial_indent="  - ", subsequent_indent="    "))
        return "\n".join(lines)


def confidence_term(delta: float, samples: int) -> float:
    require_fraction("delta", delta)
    return 3 * math.sqrt(math.log(2 / delta) / (2 * samples))


def outside_unit_interval(low: float, high: float) -> list[str]:
    """The words for the broken assumption if losses from `low` to `high` leave [0, 1]; else an empty list."""
    seen = f"above 1, up to {high:.3g}" if high > 1 else f"{low:.3g}"
    return [f"the loss must lie in [0, 1], and was {seen}"] if low < 0 or high > 1 else []


def one_run_bound(run: Figures, delta: float, method: str) -> Bound:
    require_choice("method", method, _ONE_RUN_METHODS)
    samples, details = len(run.times_seen), details_of(run)
    if not len(run.history.time):
        raise LPKError(f"This run has no steps, so it has no bound. {details.stopped or 'Train first.'}")
    broken = outside_unit_interval(*details.loss_range)
    broken += [text for key, text in ASSUMPTIONS.items() if key in details.notes]
    if details.stopped is not None:
        broken.append(f"the bound covers only part of training: {details.stopped}")
    if method == "path":
        complexity = float(run.history.complexity[-1])
    else:  # the trace of K_T over the training set is n times the summed self-influence
        complexity = float(run.history.rkhs_norm[-1]) * math.sqrt(float(run.self_influence.sum()) / samples)
        if details.method != "flow":
            broken.append('method="rkhs" is derived for full-batch gradient flow')
    if unseen := int((run.times_seen == 0).sum()):
        broken.append(f"{unseen} of the {samples} samples that count towards n were never trained on")
    return Bound(method, complexity, confidence_term(delta, samples), delta, tuple(broken))
