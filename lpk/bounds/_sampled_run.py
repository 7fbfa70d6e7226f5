"""What the bound from several runs needs of each run, and whether runs belong together."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lpk._errors import LPKError
from lpk._run.figures import details_of
from lpk._run.notes import ASSUMPTIONS
from lpk._run.run import Run
from lpk._storage.plain import stored_as

# Under these the path still approximates a flow. Any other note means that the loss is no kernel machine.
_APPROXIMATIONS = ("steps", "kinks")


@stored_as("SampledRun")
@dataclass(frozen=True, eq=False)
class SampledRun:
    """One run, as a function of the class that is bounded. `time` has shape (rows,), and `losses` (rows, probes).

    `kernels`, shape (k, probes, probes), and `energies` (B squared), shape (k,), are cumulative, with k = rows or, for
    the end alone, k = 1. They are None if `without_u1` gives a reason. `by_interval` says that batches changed.
    """

    method: str
    fingerprints: dict[str, str]
    samples: int
    time: Tensor
    losses: Tensor
    loss_range: list[float]
    approximations: list[str]
    by_interval: bool
    kernels: Tensor | None
    energies: Tensor | None
    without_u1: str | None

    @staticmethod
    def of(run: Any, number: int) -> "SampledRun":
        _require_usable(run, number)
        details, history = details_of(run), run.history
        full_batch = details.method == "flow" or bool((run.times_seen == len(history.time)).all())
        by_interval = details.method == "stochastic flow" or not full_batch
        kernels = energies = None
        if (reason := _without_u1(run, by_interval)) is None:
            kernels = run.kernel[None] if history.kernel is None else history.kernel
            energies = history.rkhs_norm[-len(kernels) :].square()
        extremes = [*details.loss_range, float(history.loss.min()), float(history.loss.max())]
        return SampledRun(
            method=details.method,
            fingerprints=run.fingerprints,
            samples=len(run.times_seen),
            time=history.time,
            losses=history.loss,
            loss_range=[min(extremes), max(extremes)],
            approximations=[ASSUMPTIONS[key] for key in _APPROXIMATIONS if key in details.notes],
            by_interval=by_interval,
            kernels=kernels,
            energies=energies,
            without_u1=reason,
        )

    def require_like(self, first: "SampledRun", number: int) -> None:
        """Refuse this run, whose `number` is for the message, unless its start, probes and course are `first`'s."""
        if self.fingerprints["weights"] != first.fingerprints["weights"]:
            raise LPKError(
                f"Run {number} started from other weights than run 1, and the bound is for one starting point. "
                "Train a copy.deepcopy of one untrained model each time."
            )
        if self.fingerprints["probes"] != first.fingerprints["probes"]:
            raise LPKError(
                f"Run {number} has other probes than run 1. Pass the same samples, in the same order, as the probes "
                'of every run; probes="train" suits only the run that trains on them.'
            )
        if (self.method, self.by_interval) != (first.method, first.by_interval):
            raise LPKError(
                f"Run {number} was trained by {self._method()} and run 1 by {first._method()}; train all the same way."
            )
        if self.time.shape != first.time.shape or not torch.allclose(self.time, first.time, rtol=1e-6, atol=0):
            raise LPKError(
                f"Run {number} has other times ({len(self.time)} rows, to {self.time[-1]:g}) than run 1 "
                f"({len(first.time)} rows, to {first.time[-1]:g}); give all the same times or learning-rate schedule."
            )

    def _method(self) -> str:
        return f"{self.method} on {'mini-batches' if self.by_interval else 'the full batch'}"


def _require_usable(run: Any, number: int) -> None:
    if not isinstance(run, Run):
        raise LPKError(
            f"Run {number} is a {type(run).__name__}; it must be a Run, from gradient_flow or tracker.result()."
        )
    if (stopped := details_of(run).stopped) is not None:
        raise LPKError(f"Run {number} did not finish, and leaving it out would bias the bound. {stopped}")
    if not len(run.initial_loss):
        raise LPKError(f"Run {number} has no probes; pass the training set that the bound is for as its probes.")
    if not len(run.history.time):
        raise LPKError(f"Run {number} has no steps; train before taking its result.")


def _without_u1(run: Run, by_interval: bool) -> str | None:
    """The reason why this run cannot give U1, the bound from the kernels, or None if it can."""
    for key, text in ASSUMPTIONS.items():
        if key in details_of(run).notes and key not in _APPROXIMATIONS:
            return text
    if run.kernel is None or by_interval and run.history.kernel is None:
        return f'it needs runs made with kernel="{"history" if by_interval else "final"}"'
    return None
