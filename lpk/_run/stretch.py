"""The figures of a stretch of training, as the difference of two results of one tracker."""

from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from lpk._errors import LPKError
from lpk._run.early_credit import YOUNG_STEPS, EarlyCredit
from lpk._run.figures import Figures, History, details_of, noisy_steps
from lpk._run.tokens import joined

_Run = TypeVar("_Run", bound=Figures)


def since(run: _Run, earlier: Any) -> _Run:
    _require_earlier(run, earlier)
    steps, details, before = len(earlier.history.time), details_of(run), details_of(earlier)
    parts = {name: _difference(part, (before.parts or {}).get(name)) for name, part in (details.parts or {}).items()}
    same_split = before.part_of and before.part_of.items() <= (details.part_of or {}).items()
    tokens = details.tokens and before.tokens and joined([details.tokens, before.tokens.negated()], len(run.times_seen))
    details = replace(
        details,
        notes=_notes_after(details.notes, steps),
        early_credit=_early_credit_after(details.early_credit if noisy_steps(run) else None, earlier),
        loss_sums=_loss_sums_after(details.loss_sums, before.loss_sums),
        quadrature_error=details.quadrature_error - before.quadrature_error,
        output_influence=_difference_if_known(details.output_influence, before.output_influence),
        audits=replace(details.audits, steps=details.audits.steps - before.audits.steps),
        parts=parts if same_split else None,
        part_of=details.part_of if same_split else None,
        tokens=tokens,
        whole_change=details.whole_change or float((run.final_loss - run.initial_loss).norm()),
    )
    return replace(
        run,
        initial_loss=earlier.final_loss.clone(),
        final_loss=run.final_loss.clone(),
        contributions=_difference(run.contributions, earlier.contributions),
        other={cause: _difference(term, earlier.other.get(cause)) for cause, term in run.other.items()},
        unattributed=run.unattributed - earlier.unattributed,
        kernel=_difference_if_known(run.kernel, earlier.kernel),
        self_influence=_difference(run.self_influence, earlier.self_influence),
        times_seen=_difference(run.times_seen, earlier.times_seen),
        history=_history_after(run, steps),
        fingerprints=run.fingerprints | {"weights": f"{run.fingerprints['weights']} after step {steps}"},
        _details=details,
    )


def _require_earlier(run: Figures, earlier: Any) -> None:
    if not isinstance(earlier, Figures):
        raise LPKError(f"earlier is a {type(earlier).__name__}; pass the Run that tracker.result() gave at that time.")
    if not all("steps" in details_of(each).notes for each in (run, earlier)):
        raise LPKError("since takes two results of a Tracker. For a stretch of a flow, call gradient_flow again.")
    steps = min(len(run.history.time), len(earlier.history.time))
    courses = ((run.history.time, earlier.history.time), (run.history.loss, earlier.history.loss))
    if run.fingerprints != earlier.fingerprints or not all(torch.equal(a[:steps], b[:steps]) for a, b in courses):
        raise LPKError(
            "These runs are not results of one tracker from one start: their initial weights, probes or steps differ. "
            "A stretch starts later than the tracker did, so take the difference of the tracker's own results."
        )
    if len(earlier.history.time) > steps or len(earlier.times_seen) > len(run.times_seen):
        raise LPKError("earlier is the later of the two results; call later.since(earlier).")


def _difference(now: Tensor, before: Tensor | None) -> Tensor:
    """`now` less `before`, whose last axis may be shorter, as when a stream has since brought new samples."""
    return now.clone() if before is None else now - F.pad(before, (0, now.shape[-1] - before.shape[-1]))


def _difference_if_known(now: Tensor | None, before: Tensor | None) -> Tensor | None:
    return None if now is None or before is None else _difference(now, before)


def _notes_after(notes: dict[str, int], steps: int) -> dict[str, int]:
    """The `notes` of a run without its first so many `steps`. A second moment that grew up in those is left out."""
    notes = notes | {"stretch": notes.get("stretch", 0) + steps}
    if "young_again" in notes and notes["young_again"] + YOUNG_STEPS - 1 <= notes["stretch"]:
        del notes["young_again"]
    return notes


def _loss_sums_after(now: Tensor | None, before: Tensor | None) -> Tensor | None:
    return None if now is None or before is None else _difference(now.T, before.T).T.contiguous()


def _early_credit_after(early: EarlyCredit | None, earlier: Figures) -> EarlyCredit | None:
    """What of the `early` credit came after the `earlier` result, if that was taken within those first steps."""
    if early is None or (steps := early.steps - len(earlier.history.time)) <= 0:
        return None
    before = EarlyCredit.of(0, earlier.contributions, details_of(earlier).parts or {})
    return replace(EarlyCredit.joined([early, before.negated()]), steps=steps)


def _history_after(run: Figures, steps: int) -> History:
    def gained(column: Tensor) -> Tensor:
        return column[steps:] - (column[steps - 1] if steps else 0)

    history = run.history
    start = history.loss[steps - 1] if steps else 0
    return History(
        time=gained(history.time),
        loss=history.loss[steps:].clone(),
        predicted_loss=start + gained(history.predicted_loss),
        complexity=gained(history.complexity),
        rkhs_norm=gained(history.rkhs_norm.square()).clamp(min=0).sqrt(),
        kernel=None if history.kernel is None else gained(history.kernel),
    )
