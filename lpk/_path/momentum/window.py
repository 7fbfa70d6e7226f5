"""The steps that wait for the sweep, because their batches still act through the momentum."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeGuard

from torch import Tensor

from lpk._gradients.forms.gradients import Gradients
from lpk._gradients.forms.terms import Dense, Factors, Term
from lpk._memory import require_disk
from lpk._path.momentum.sweep import WaitingStep
from lpk._path.options import LedgerOptions
from lpk._path.spill import SpillList, size_of
from lpk._samples.sample_set import SampleSet

# The part of rtol that momentum has decayed to when the sweep lets go of a step.
_MOMENTUM_SHARE = 0.05
_MOST_STEPS = 100_000


def _items(step: WaitingStep) -> Iterator[Any]:
    """The items that a step is kept as: itself without its means and shares, and then each of those.

    The sweep needs learning rates only as factors of the means. A table of embeddings has a rate for each entry and
    means in only a few rows, so those are multiplied now, and its rates need not be kept.
    """
    preconditioner, updates, means = step.preconditioner, step.preconditioner.updates, iter(step.means)
    diagonals = {name: update.lr for name, update in updates.items() if isinstance(update.lr, Tensor)}
    if diagonals and preconditioner.matrix is None:
        first = step.means[0].terms
        rates = {name: lr for name, lr in diagonals.items() if name in first and all(map(_is_lookup, first[name]))}
        preconditioner = replace(preconditioner, updates=updates | {n: replace(updates[n], lr=1.0) for n in rates})
        means = (_times(mean, rates) for mean in means)
    return itertools.chain([WaitingStep(preconditioner, step.factors, step.blocks)], means, step.shares)


def _is_lookup(term: Term) -> TypeGuard[Factors]:
    return isinstance(term, Factors) and term.one_hot


def _times(mean: Gradients, rates: dict[str, Tensor]) -> Gradients:
    terms = dict(mean.terms)
    for name in rates.keys() & terms.keys():
        lr = rates[name].flatten()
        terms[name] = [term.times(lr) if _is_lookup(term) else Dense(term.dense() * lr) for term in terms[name]]
    return Gradients(mean.size, terms)


@dataclass(frozen=True)
class _Half:
    """Half of the window. Its step i is `items[starts[i]:starts[i + 1]]`."""

    items: SpillList[Any]
    starts: tuple[int, ...] = (0,)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def plus(self, new_items: Iterable[Any]) -> "_Half":
        items = self.items
        for item in new_items:
            items = items.plus(item)
        return _Half(items, (*self.starts, len(items)))

    def latest_first(self, with_shares: bool = True) -> Iterator[WaitingStep]:
        for start, stop in reversed(list(itertools.pairwise(self.starts))):
            items = self.items.view(start, stop)
            end = 1 + (step := items[0]).blocks
            yield replace(step, means=items.view(1, end), shares=items.view(end) if with_shares else ())


@dataclass(frozen=True)
class MomentumWindow:
    """The steps not yet credited. The older half is credited and dropped when `decay` is down to `cutoff`."""

    cutoff: float
    memory_bytes: int
    folder: Path | None
    older: _Half
    newer: _Half
    decay: dict[str, float]  # what is left of each parameter's momentum over the newer half
    expected: tuple[float, float] | None = None  # the most bytes in memory and on disk, going by the first step

    @staticmethod
    def empty(probes: SampleSet, options: LedgerOptions) -> "MomentumWindow":
        memory_bytes, device = probes.engine.budget.window(probes.most_bytes), probes.engine.model.device
        older, newer = (_Half(SpillList.empty(memory_bytes // 2, options.spill_dir, device)) for _ in range(2))
        return MomentumWindow(_MOMENTUM_SHARE * options.rtol, memory_bytes, options.spill_dir, older, newer, {})

    @property
    def nbytes(self) -> int:
        return self.older.items.nbytes + self.newer.items.nbytes

    def plus(self, step: WaitingStep, steps_left: float) -> "MomentumWindow":
        """The window with `step` too. At the first one, `steps_left` is how many the run has to take, or infinite."""
        carries = {name: abs(step.preconditioner.updates[name].carry) for name in step.preconditioner.carries}
        expected = self.expected or self._checked_size(
            sum(map(size_of, _items(step))), max(carries.values()), steps_left
        )
        decay = self.decay | {name: self.decay.get(name, 1.0) * carry for name, carry in carries.items()}
        return replace(self, newer=self.newer.plus(_items(step)), decay=decay, expected=expected)

    def _checked_size(self, step_bytes: int, carry: float, steps_left: float) -> tuple[float, float]:
        """The most memory and disk that a window of such steps will take. Raises DiskFull if they will not fit."""
        half = math.ceil(math.log(self.cutoff) / math.log(max(carry, 1e-9))) if carry < 1 else math.inf
        steps = min(2 * half, len(self.older) + len(self.newer) + steps_left)
        halves = [steps] if steps <= half else [half, steps - half]
        memory = sum(min(count * step_bytes, self.memory_bytes // 2) for count in halves)
        what = f"Following momentum {carry:g} for {steps} steps"
        remedy = "Pass another spill_dir, group the probes with probe_groups, or raise memory_budget."
        require_disk(steps * step_bytes - max(memory, self.nbytes), self.folder, what, remedy)
        return memory, steps * step_bytes - memory

    def is_due(self, older_parameters: Iterable[str]) -> bool:
        """Whether to turn. A parameter that is seldom updated keeps its momentum, and is waited for, up to a limit."""
        slowest = max((self.decay.get(name, 1.0) for name in (*older_parameters, *self.decay)), default=0.0)
        fastest = min((decay for decay in self.decay.values() if decay), default=0.0)
        return slowest < self.cutoff or 0 < fastest < self.cutoff**3 or len(self.newer) >= _MOST_STEPS

    def latest_first(self, newer_shares: bool = True) -> Iterator[WaitingStep]:
        """All steps, for a sweep. Without `newer_shares` it credits the older half alone."""
        return itertools.chain(self.newer.latest_first(newer_shares), self.older.latest_first())

    def turned(self) -> "MomentumWindow":
        """The window without its older half, whose place the newer takes."""
        return replace(self, older=self.newer, newer=_Half(self.older.items.emptied()), decay={})

    def trim(self) -> None:
        self.older.items.trim()
        self.newer.items.trim()

    def state(self) -> dict[str, Any]:
        halves = [{"items": half.items.view(), "starts": half.starts} for half in (self.older, self.newer)]
        return {"halves": halves, "decay": self.decay}

    def restored(self, state: dict[str, Any], build: Callable[[Any], Any]) -> "MomentumWindow":
        """This empty window, filled from the plain form of a `state()`. `build` makes an item from its own."""
        older, newer = (
            _Half(half.plus(map(build, found["items"])).items, tuple(found["starts"]))
            for half, found in zip((self.older, self.newer), state["halves"], strict=True)
        )
        return replace(self, older=older, newer=newer, decay=dict(state["decay"]))
