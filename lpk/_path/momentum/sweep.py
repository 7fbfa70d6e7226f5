"""Crediting each batch for all that it does later through the momentum, by a sweep backward in time."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lpk._gradients.forms.gradients import Gradients
from lpk._gradients.forms.terms import spans
from lpk._memory import require_disk
from lpk._optimizers.adjoint import Adjoint
from lpk._optimizers.preconditioner import Diagonal, Preconditioner
from lpk._path.ledger.credits import Credits
from lpk._path.spill import SpillList, size_of
from lpk._path.step_record import Shares
from lpk._storage.plain import stored_as

_MOST_STEPS = 100_000


@dataclass(frozen=True)
class SweptStep:
    """What the sweep needs of a step. `means` are the probes' mean gradients along it, block by block."""

    preconditioner: Preconditioner
    factors: dict[str, Diagonal]
    means: Sequence[Gradients]
    shares: Sequence[Shares]


def sweep(steps: Callable[[], Iterable[SweptStep]], blocks: list[slice], max_elements: int, credits: Credits) -> None:
    """Credit the shares of `steps()`, which come latest first, for their effect up to the end of the latest."""
    for block, probes in enumerate(blocks):
        count, latest = probes.stop - probes.start, next(iter(steps()))
        dense = sum(
            t[0].elements for name, t in latest.means[block].terms.items() if name in latest.preconditioner.carries
        )
        for rows in spans(count, dense, 2 * max_elements):  # the adjoint holds a vector for each row
            adjoint, columns = Adjoint(), slice(probes.start + rows.start, probes.start + rows.stop)
            for step in steps():
                mean = step.means[block]
                adjoint.enter(step.preconditioner, mean if rows == slice(0, count) else mean.take(rows))
                if step.shares:
                    directions, metric = adjoint.directions(step.factors)
                    for shares in step.shares:
                        credits.add(shares, columns, directions, metric, max_elements)


@stored_as("WaitingStep")
@dataclass(frozen=True)
class _Heading:
    """In a half of the window, it is followed by a step's means for so many `blocks`, and then by its shares."""

    preconditioner: Preconditioner
    factors: dict[str, Diagonal]
    blocks: int


class _Views(Sequence[Any]):
    def __init__(self, items: SpillList[Any], places: range) -> None:
        self._items, self._places = items, places

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        return self._items.view(self._places[index])


@dataclass(frozen=True)
class _Half:
    """Step i is `items[starts[i]:starts[i + 1]]`."""

    items: SpillList[Any]
    starts: tuple[int, ...] = (0,)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def plus(self, parts: Iterable[Any]) -> "_Half":
        items = self.items
        for part in parts:
            items = items.plus(part)
        return _Half(items, (*self.starts, len(items)))

    def latest_first(self, with_shares: bool = True) -> Iterator[SweptStep]:
        for start, stop in reversed(list(itertools.pairwise(self.starts))):
            heading = self.items.view(start)
            first_shares = start + 1 + heading.blocks
            means, shares = range(start + 1, first_shares), range(first_shares, stop if with_shares else 0)
            yield SweptStep(
                heading.preconditioner, heading.factors, _Views(self.items, means), _Views(self.items, shares)
            )


@dataclass(frozen=True)
class MomentumWindow:
    """The steps not yet credited, in an older and a newer half.

    `decay` is what is left of each parameter's momentum over the newer half. When that is down to `cutoff`, the older
    half is credited and dropped. `expected_bytes` is the most that both will take, going by the first step.
    """

    cutoff: float
    memory_bytes: int
    folder: Path | None
    older: _Half
    newer: _Half
    decay: dict[str, float]
    expected_bytes: float = 0.0

    @staticmethod
    def empty(cutoff: float, memory_bytes: int, folder: Path | None, device: torch.device) -> "MomentumWindow":
        older, newer = (_Half(SpillList.empty(memory_bytes // 2, folder, device)) for _ in range(2))
        return MomentumWindow(cutoff, memory_bytes, folder, older, newer, {})

    @property
    def nbytes(self) -> int:
        return self.older.items.nbytes + self.newer.items.nbytes

    def plus(self, step: SweptStep) -> "MomentumWindow":
        def parts() -> Iterator[Any]:
            return itertools.chain(
                [_Heading(step.preconditioner, step.factors, len(step.means))], step.means, step.shares
            )

        carries = {name: abs(step.preconditioner.updates[name].carry) for name in step.preconditioner.carries}
        expected = self.expected_bytes or self._checked_size(sum(map(size_of, parts())), max(carries.values()))
        decay = self.decay | {name: self.decay.get(name, 1.0) * carry for name, carry in carries.items()}
        return replace(self, newer=self.newer.plus(parts()), decay=decay, expected_bytes=expected)

    def _checked_size(self, step_bytes: int, carry: float) -> float:
        steps = 2 * math.ceil(math.log(self.cutoff) / math.log(max(carry, 1e-9))) if carry < 1 else math.inf
        require_disk(
            steps * step_bytes - self.memory_bytes - self.nbytes,
            self.folder,
            f"Following momentum {carry:g} for {steps} steps",
            "Pass another spill_dir, group the probes with probe_groups, or raise memory_budget.",
        )
        return steps * step_bytes

    def is_due(self, older_parameters: Iterable[str]) -> bool:
        """A parameter that is seldom updated keeps its momentum; it is waited for, but not for ever."""
        slowest = max((self.decay.get(name, 1.0) for name in (*older_parameters, *self.decay)), default=0.0)
        fastest = min((decay for decay in self.decay.values() if decay), default=0.0)
        return slowest < self.cutoff or 0 < fastest < self.cutoff**3 or len(self.newer) >= _MOST_STEPS

    def older_ids(self) -> Tensor:
        return torch.cat([shares.ids for step in self.older.latest_first() for shares in step.shares])

    def credit(self, blocks: list[slice], max_elements: int, credits: Credits, newer_too: bool) -> None:
        """Credit the steps for their effect so far."""
        if self.older or self.newer and newer_too:
            sweep(
                lambda: itertools.chain(self.newer.latest_first(newer_too), self.older.latest_first()),
                blocks,
                max_elements,
                credits,
            )

    def turned(self) -> "MomentumWindow":
        """Without the older half."""
        return replace(self, older=self.newer, newer=_Half(self.older.items.emptied()), decay={})

    def trim(self) -> None:
        self.older.items.trim()
        self.newer.items.trim()

    def state(self) -> dict[str, Any]:
        halves = [
            {"items": _Views(half.items, range(len(half.items))), "starts": half.starts}
            for half in (self.older, self.newer)
        ]
        return {"halves": halves, "decay": self.decay}

    def restored(self, state: dict[str, Any], build: Callable[[Any], Any]) -> "MomentumWindow":
        """Call it on an empty window. `build` makes an item from its plain form."""
        older, newer = (
            _Half(half.plus(map(build, found["items"])).items, tuple(found["starts"]))
            for half, found in zip((self.older, self.newer), state["halves"], strict=True)
        )
        return replace(self, older=older, newer=newer, decay=dict(state["decay"]))
