"""Crediting each batch for all that it does later through the momentum, by a sweep backward in time.

With u_t = lr_t of_momentum_t mean_t + carry_{t+1} u_{t+1}, a share in step t is credited with minus its inner
product with gain_t u_t + lr_t of_gradient_t mean_t, where mean_t is a probe's mean gradient along step t.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lpk._files import PathLike
from lpk._gradients.gradients import Gradients
from lpk._gradients.terms import Dense, Term, dense_sum, spans
from lpk._path.causes import flat, times
from lpk._path.shelf import Shelf, require_disk, size_of
from lpk._path.step import Shares
from lpk._path.updates import Update
from lpk._plain import stored

# Takes sample ids, a slice of probes, and amounts of shape (samples, probes).
Credit = Callable[[Tensor, slice, Tensor], None]


@stored
@dataclass(frozen=True)
class Entry:
    """A step that waits for the sweep. Its mean gradients and its shares follow it on the shelf."""

    updates: dict[str, Update]
    factors: dict[str, float | Tensor]
    blocks: int


def signed_factor(update: Update, factor: float | Tensor) -> float | Tensor:
    """What a share is multiplied by on its way into the optimizer, negated."""
    return times(flat(factor), 1.0 if update.maximize else -1.0)


class _Adjoint:
    """u for one parameter and some probes, as `scale` times `values`, so that decay costs no pass over it."""

    def __init__(self) -> None:
        self.values: Tensor | None = None
        self.scale = 1.0

    def add(self, mean: list[Term], update: Update) -> None:
        weight, first = update.of_momentum / self.scale, mean[0]
        if self.values is None:
            self.values = dense_sum(mean) * (flat(update.lr) * weight)
        elif not isinstance(update.lr, Tensor):
            for term in mean:
                term.add_to(self.values, update.lr * weight)
        else:
            for rows in spans(len(first), first.elements, 2**19):  # each piece is used while it is in the cache
                piece = dense_sum([term.take(rows) for term in mean])
                self.values[rows].addcmul_(piece, update.lr.flatten(), value=weight)

    def decay(self, carry: float) -> None:
        self.scale *= carry
        if abs(self.scale) < 1e-12:
            self.values = None if self.values is None else self.values.mul_(self.scale)
            self.scale = 1.0


class Window:
    """The steps not yet credited, in an older and a newer half.

    When the momentum has decayed to `cutoff` over the newer half, the older half is credited and dropped.
    """

    def __init__(self, cutoff: float, budget: int, directory: PathLike | None, device: torch.device) -> None:
        self._cutoff, self._budget, self._directory = cutoff, budget, directory
        self._older, self._newer = (Shelf[Any](budget // 2, directory, device) for _ in range(2))
        self._spans: tuple[list[list[int]], list[list[int]]] = ([], [])
        self._decay: dict[str, float] = {}

    def __bool__(self) -> bool:
        return any(self._spans)

    def add(self, entry: Entry, means: Iterable[Gradients], shares: Iterable[Shares]) -> None:
        start, size = len(self._newer), 0
        for part in (entry,), means, shares:
            for item in part:
                self._newer.append(item)
                size += 0 if self else size_of(item)
        if not self:
            self._require_disk(size, max(update.carry for update in entry.updates.values()))
        self._spans[1].append([start, len(self._newer)])
        for name, update in entry.updates.items():
            self._decay[name] = self._decay.get(name, 1.0) * abs(update.carry)

    def _require_disk(self, size: int, carry: float) -> None:
        steps = 2 * math.ceil(math.log(self._cutoff) / math.log(max(carry, 1e-9))) if carry < 1 else math.inf
        require_disk(
            steps * size - self._budget,
            self._directory,
            f"Following momentum {carry:g} for {steps} steps",
            "Pass another spill_dir, group the probes with probe_groups, or raise memory_budget.",
        )

    def due(self, older_parameters: Iterable[str]) -> bool:
        """A parameter that is seldom updated keeps its momentum; it is waited for, but not for ever."""
        slowest = max((self._decay.get(name, 1.0) for name in (*older_parameters, *self._decay)), default=0.0)
        fastest = min((decay for decay in self._decay.values() if decay), default=0.0)
        return slowest < self._cutoff or 0 < fastest < self._cutoff**3 or len(self._spans[1]) >= 100_000

    def retire(self, blocks: list[slice], room: int, credit: Credit) -> None:
        self.sweep(blocks, room, credit, newer_too=False)
        self._older.clear()
        self._older, self._newer = self._newer, self._older
        self._spans, self._decay = (self._spans[1], []), {}

    def sweep(self, blocks: list[slice], room: int, credit: Credit, newer_too: bool = True) -> None:
        """Credit the steps for their effect so far. The window is left as it is."""
        steps = [(self._older, start, stop, True) for start, stop in self._spans[0]]
        steps += [(self._newer, start, stop, newer_too) for start, stop in self._spans[1]]
        if not any(credited for *_, credited in steps):
            return
        for block, probes in enumerate(blocks):
            shelf, start, *_ = steps[-1]
            elements = sum(terms[0].elements for terms in shelf[start + 1 + block].terms.values())
            for rows in spans(probes.stop - probes.start, elements, 2 * room):
                adjoints: dict[str, _Adjoint] = {}
                for shelf, start, stop, credited in reversed(steps):
                    entry, mean = shelf[start], shelf[start + 1 + block].take(rows)
                    for name, update in entry.updates.items():
                        adjoint = adjoints.setdefault(name, _Adjoint())
                        if name in mean.terms:
                            adjoint.add(mean.terms[name], update)
                    if credited:
                        directions, metric = _directions(entry, mean, adjoints)
                        for index in range(start + 1 + entry.blocks, stop):
                            shares = shelf[index]
                            amounts = shares.gradients.gram(directions, metric, room)
                            credit(shares.ids, slice(probes.start + rows.start, probes.start + rows.stop), amounts)
                    for name, update in entry.updates.items():
                        adjoints[name].decay(update.carry)

    def state(self) -> dict[str, Any]:
        return {"shelves": [list(self._older), list(self._newer)], "spans": self._spans, "decay": self._decay}

    def restore(self, state: dict[str, Any]) -> None:
        for shelf, items in zip((self._older, self._newer), state["shelves"], strict=True):
            shelf.clear()
            for item in items:
                shelf.append(item)
        self._spans, self._decay = (state["spans"][0], state["spans"][1]), state["decay"]


def _directions(entry: Entry, mean: Gradients, adjoints: dict[str, _Adjoint]) -> tuple[Gradients, dict[str, Any]]:
    """Vectors and a metric whose inner product with a share is its credit."""

    def found() -> Iterator[tuple[str, Tensor, float | Tensor]]:
        for name, update in entry.updates.items():
            values = adjoints[name].values
            if values is None or name not in entry.factors:
                continue
            gain, factor = times(flat(update.gain), adjoints[name].scale), signed_factor(update, entry.factors[name])
            if update.of_gradient and name in mean.terms:
                yield name, values * gain + dense_sum(mean.terms[name]) * (flat(update.lr) * update.of_gradient), factor
            else:
                yield name, values, times(gain, factor)

    triples = list(found())
    terms: dict[str, list[Term]] = {name: [Dense(values)] for name, values, _ in triples}
    return Gradients(mean.size, terms), {name: weight for name, _, weight in triples}
