"""The Rademacher complexity of the functions that training reaches from one start on different training sets."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lpk._errors import LPKError, require_fraction
from lpk._run.bound import Bound, confidence_term
from lpk._run.run import Run
from lpk.bounds._sampled_run import SampledRun


@dataclass(frozen=True, eq=False)
class BoundHistory:
    """The bound by row of the history, all (rows,). Without kernel="history", `u1` is None and `complexity` is `u2`."""

    time: Tensor
    u1: Tensor | None
    u2: Tensor
    complexity: Tensor
    value: Tensor


@dataclass(frozen=True, repr=False, eq=False)
class RademacherBound(Bound):
    """The bound from several runs. `complexity` is the smaller of `u1` and `u2`, or `u2` where `u1` is None.

    `growth[k]`, shape (runs,), is the complexity from the first k + 1 runs; it starts at 0 and never falls.
    """

    u1: float | None
    u2: float
    history: BoundHistory
    growth: Tensor
    _without_u1: str | None

    def _parts(self) -> list[str]:
        runs = len(self.growth)
        counts = sorted({min(runs, max(2, runs * quarter // 4)) for quarter in (1, 2, 3, 4)})
        u1 = f"no U1: {self._without_u1}" if self.u1 is None else f"U1 = {self.u1:.4g}"
        growth = ", ".join(f"{self.growth[count - 1]:.4g} from {count}" for count in counts)
        return [
            *super()._parts(),
            f"U2 = {self.u2:.4g}; {u1}",
            f"complexity by number of runs: {growth}; more runs can only raise it",
        ]


def rademacher(runs: Iterable[Run], delta: float = 0.01) -> RademacherBound:
    """Estimate the bound from runs that share their initial weights and probes S, and differ in their training sets.

    With n probes, and max and min over the runs,

        U1 = (max B / n) sqrt(max tr K + sum over i != j of (max K_ij - min K_ij) / 2)
        U2 = the largest mean absolute difference between two runs' losses on S

    On mini-batches U1 is summed over the intervals. Runs are read one at a time, so pass a generator to save memory.
    """
    if isinstance(runs, Run):
        runs = [runs]
    if not isinstance(runs, Iterable):
        raise LPKError(f"runs is a {type(runs).__name__}; pass a list or a generator of Runs.")
    return combine(map(SampledRun.of, runs, itertools.count(1)), delta)


def combine(runs: Iterator[SampledRun], delta: float) -> RademacherBound:
    """The bound from `runs`. It keeps their losses, which U2 compares in pairs, and no kernel."""
    require_fraction("delta", delta)
    kept, u1_after_each, extremes = list[SampledRun](), list[Tensor](), None
    for run in runs:
        if kept:
            run.require_like(kept[0], len(kept) + 1)
        kept.append(replace(run, kernels=None))
        if run.kernels is None or run.energies is None or any(each.without_u1 for each in kept):
            extremes, u1_after_each = None, []
        else:
            extremes = extremes or _KernelExtremes(run.kernels, run.by_interval)
            u1_after_each.append(extremes.add(run.kernels, run.energies))
        del run  # or its kernels would live on while the next run trains
    return _bound(kept, u1_after_each, delta)


class _KernelExtremes:
    """The extremes over runs that U1 needs, at each row or on each interval."""

    def __init__(self, kernels: Tensor, by_interval: bool) -> None:
        self._by_interval = by_interval
        self._high, self._low = torch.full_like(kernels, -torch.inf), torch.full_like(kernels, torch.inf)
        self._trace, self._energy = kernels.new_zeros(len(kernels)), kernels.new_zeros(len(kernels))

    def add(self, kernels: Tensor, energies: Tensor) -> Tensor:
        """Take in a run, and return U1 so far, shape (rows,). It goes by rows to keep temporaries at one kernel."""
        if len(kernels) != len(self._high):  # some run has only its final kernel
            kernels, energies = kernels[-1:], energies[-1:]
            self._high, self._low = self._high[-1:].clone(), self._low[-1:].clone()
            self._trace, self._energy = self._trace[-1:], self._energy[-1:]
        spread = torch.empty_like(energies)
        for row, (kernel, energy, high, low) in enumerate(zip(kernels, energies, self._high, self._low, strict=True)):
            if self._by_interval and row:
                kernel, energy = kernel - kernels[row - 1], energy - energies[row - 1]
            torch.maximum(high, kernel, out=high)
            torch.minimum(low, kernel, out=low)
            self._trace[row], self._energy[row] = self._trace[row].max(kernel.trace()), self._energy[row].max(energy)
            spread[row] = (high - low).fill_diagonal_(0).sum() / 2
        terms = (self._energy * (self._trace + spread)).sqrt() / kernels.shape[1]
        return terms.cumsum(0) if self._by_interval else terms


def _bound(runs: list[SampledRun], u1_after_each: list[Tensor], delta: float) -> RademacherBound:
    if len(runs) < 2:
        raise LPKError(
            f"The bound needs at least two runs and got {len(runs)}: a class of one function has "
            "complexity 0. Train on more sets with bounds.resample, or use run.bound()."
        )
    time, u1 = runs[0].time, u1_after_each[-1] if u1_after_each else None
    u2, growth = torch.zeros_like(time), time.new_zeros(len(runs))
    for place, run in enumerate(runs):
        for earlier in runs[:place]:
            u2 = u2.maximum((run.losses - earlier.losses).abs().mean(1))
        growth[place] = u2[-1] if u1 is None else u2[-1].minimum(u1_after_each[place][-1])
    if not u2.any():
        raise LPKError("All runs have the same losses, so they are one function. Train each on a different set.")
    along = u1 if u1 is not None and len(u1) == len(u2) else None
    complexity = u2 if along is None else u2.minimum(along)
    confidence = confidence_term(delta, runs[0].losses.shape[1])
    return RademacherBound(
        method="rademacher",
        complexity=float(growth[-1]),
        confidence=confidence,
        delta=delta,
        assumptions_not_met=_broken_assumptions(runs, has_u1=u1 is not None),
        u1=None if u1 is None else float(u1[-1]),
        u2=float(u2[-1]),
        history=BoundHistory(time, along, u2, complexity, 2 * complexity + confidence),
        growth=growth,
        _without_u1=next((run.without_u1 for run in runs if run.without_u1), None),
    )


def _broken_assumptions(runs: list[SampledRun], has_u1: bool) -> tuple[str, ...]:
    broken, probes = [], runs[0].losses.shape[1]
    low, high = min(run.loss_range[0] for run in runs), max(run.loss_range[1] for run in runs)
    if low < 0 or high > 1:
        broken.append(f"the loss must lie in [0, 1], and ranged from {low:.3g} to {high:.3g}")
    if sizes := {run.samples for run in runs} - {probes}:
        broken.append(f"each training set must be as large as the {probes} probes, and one had {min(sizes)} samples")
    if has_u1:  # U2 asks nothing of how training went
        broken += [f"for U1, {text}" for run in runs for text in run.approximations]
    return tuple(dict.fromkeys(broken))
