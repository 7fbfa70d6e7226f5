"""Whether a run's ledger adds up to the change in loss that was measured."""

import math
import textwrap
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lpk._errors import LPKError, require_positive
from lpk._run.figures import Figures, details_of
from lpk._run.notes import CAUSES, failed_audit


@dataclass(frozen=True, repr=False, eq=False)
class Verification:
    """The verdict of `Run.verify`, which is true if the run passed. Otherwise `cause` says why it did not.

    `residual`, shape (probes,), is the measured change less the stored contributions and `other`, and `relative_error`
    is its norm over the change's. In `audited_steps` steps, it was also checked that credit went to the right samples.
    """

    passed: bool
    relative_error: float
    residual: Tensor
    rtol: float
    cause: str | None
    _change: Tensor = field(compare=False)
    audited_steps: int = 0
    _steps: int = 0
    _leeway: str = ""
    _objection: str | None = None

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        verdict = "passed" if self.passed else "FAILED"
        rtol = "" if self._objection else f" (rtol {self.rtol:g})"
        lines = [f"Equivalence {verdict}: {reason_for_verdict(self)}{rtol}"]
        if self.passed and self.relative_error > self.rtol:
            lines.append(f"  {self._leeway}")
        worst = int(self.residual.abs().nan_to_num(math.inf).argmax())
        columns = (self._change, self._change - self.residual, self.residual)
        lines.append(f"  {'change in loss':<24}{'measured':>12}{'explained':>12}{'residual':>12}")
        norms = "".join(f"{column.norm():12.4g}" for column in columns)
        lines.append(f"  {f'norm over {len(self.residual)} probes':<24}{norms}")
        lines.append(f"  {f'worst probe, {worst}':<24}" + "".join(f"{column[worst]:12.4g}" for column in columns))
        if self._steps:
            lines.append(f"  Credit to single samples was audited in {self.audited_steps} of {self._steps} steps.")
        if self.cause:
            lines.append(textwrap.fill(f"Cause: {self.cause}", 100, initial_indent="  ", subsequent_indent="  "))
        return "\n".join(lines)


def reason_for_verdict(verification: Verification) -> str:
    """The words that follow a verdict: the relative error, unless something else made the run fail."""
    return verification._objection or f"relative error {verification.relative_error:.2e}"


def _objection(run: Figures) -> str | None:
    """The reason why a run fails whatever its error, or None."""
    details = details_of(run)
    if details.audits.failed_step is not None:
        return f"the audit of step {details.audits.failed_step} found credit given to the wrong samples"
    if details.stopped is not None:
        return "tracking stopped early" if "steps" in details.notes else "the flow stopped early"
    return None if len(run.history.time) else "the run has no steps"


def leeway(run: Figures) -> str:
    """The sentence that says why a run passed although its relative error is above its rtol."""
    if details_of(run).whole_change is not None:
        return "This is a stretch of a run, and its residual is within what the whole run is allowed."
    return "The loss barely moved, and the residual is within the rounding of the loss itself."


def verify(run: Figures, rtol: float | None) -> Verification:
    details = details_of(run)
    if not len(run.initial_loss):
        raise LPKError("This run has no probes, so there is nothing to verify. Pass probes= to the Tracker.")
    rtol = details.rtol if rtol is None else rtol
    require_positive("rtol", rtol)
    change = run.final_loss - run.initial_loss
    residual = change - run.contributions.sum(1) - sum(run.other.values())
    error, scale = float(residual.norm()), float(change.norm())
    # The residual that the rounding of measured losses can cause. Half precision gets no more than float32.
    rounding = 8 * min(details.epsilon, torch.finfo(torch.float32).eps) * float(run.initial_loss.norm())
    allowed = max(rtol * scale, rtol * (details.whole_change or 0), rounding)
    passed = error <= allowed < math.inf and _objection(run) is None
    relative_error = error / scale if scale else (math.inf if error else 0.0)
    cause = None if passed else _cause_of_failure(run, residual, rtol)
    steps = len(run.history.time) if "steps" in details.notes else 0
    audited, words = details.audits.steps, (leeway(run), _objection(run))
    return Verification(passed, relative_error, residual, rtol, cause, change, audited, steps, *words)


def _cause_of_failure(run: Figures, residual: Tensor, rtol: float) -> str:
    details = details_of(run)
    if details.audits.failed_step is not None:
        return failed_audit(details.audits)
    if details.stopped is not None:
        return f"{details.stopped} The run holds the steps before it."
    if not len(run.history.time):
        return "no optimizer step was tracked, so there is nothing to check. Train while the tracker is open."
    parts = (run.unattributed, details.quadrature_error, residual - run.unattributed - details.quadrature_error)
    unattributed, quadrature, rest = (float(part.norm().nan_to_num(math.inf)) for part in parts)
    seen = [f"From step {step}, {CAUSES[key]}." for key, step in details.notes.items() if key in CAUSES]
    if rest > max(unattributed, quadrature):
        return (
            "the stored contributions do not add up to the movement integrated along the path. Either the run "
            "was altered after it was made, or gradients were rounded too coarsely (by autocast, say) for this rtol."
        )
    if unattributed > quadrature or "precision" in details.notes:
        seen = seen or ["It is momentum that outlasted the sweep's window; track with a smaller rtol to lengthen it."]
        return f"a change of norm {unattributed:.3g} is unattributed. {' '.join(seen)}"
    return " ".join(filter(None, [f"quadrature error of norm {quadrature:.3g}.", _quadrature_remedy(run, rtol), *seen]))


def _quadrature_remedy(run: Figures, rtol: float) -> str:
    details, moved = details_of(run), (run.history.loss - run.initial_loss).norm(dim=1)
    if details.quadrature in ("left", "trapezoid"):
        where = "its start" if details.quadrature == "left" else "its ends"
        return (
            f'quadrature="{details.quadrature}" takes the gradient of a step only at {where}, and it changes along '
            'the step. Use quadrature="adaptive", or a smaller learning rate.'
        )
    if "kinks" in details.notes and rtol < 1e-3 and details.quadrature_error.norm() <= 1e-3 * moved[-1]:
        return "The loss has kinks, as from ReLU, and such a flow is followed to 1e-3 only. Call verify(rtol=1e-3)."
    if rtol < details.rtol:
        return f"The run was made for rtol={details.rtol:g}; make it again with rtol={rtol:g}."
    if len(moved) and moved[-1] < moved.max() / 2:
        return "The probes' losses came back near their start, which leaves less room for error; use a smaller rtol."
    if "mismatch" in details.notes:  # its own words follow
        return ""
    return (
        "Refinement reached its limit: the loss is too rough along the path (kinks, jumps or rounding) for this rtol. "
        "Use a larger rtol, float64, or a smooth activation. It also happens when the gradient is not the loss's "
        "derivative, because of a detach() or a straight-through estimator."
    )
