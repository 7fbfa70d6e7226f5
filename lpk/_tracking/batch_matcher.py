"""Telling which batch a forward pass belongs to.

The last batch fetched need not be the one: a loop may fetch ahead, or skip batches. So a batch's tensors are
marked, the mark passes to whatever is computed from them, and the forward pass is known by the marks on its inputs.
"""

import functools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lpk._errors import LPKError
from lpk._gradients.batches import Batch, tensors
from lpk._gradients.plan import Plan


@dataclass(eq=False)
class TrainingBatch:
    """A batch that the loop may train on, with its ids and the self-check's findings.

    `mistake` is raised only if it is trained on: the loop may yet replace it, with `observe`. `general` names the
    parameters that its calls cannot account for. `number` counts the batches fetched.
    """

    batch: Batch
    ids: Tensor
    plan: Plan
    mistake: LPKError | None = None
    general: set[str] = field(default_factory=set)
    number: int = 0
    matched: bool = False
    stepped: bool = False


class BatchMatcher:
    """`current` is the batch of the last forward pass, or the one that was observed since."""

    def __init__(self) -> None:
        self.current: TrainingBatch | None = None
        self.marks: dict[int, tuple[Any, TrainingBatch]] = {}
        self._latest: TrainingBatch | None = None
        self._in_forward: TrainingBatch | None = None
        self._fetched = self._unmatched = 0
        self._fetched_since_forward = self._iterating = False

    @property
    def expects_a_pass(self) -> bool:
        return self.current is not None or self._unmatched > 0

    def fetched(self, batch: TrainingBatch, data: Any) -> None:
        """A watched loader has yielded `data`."""
        self._fetched += 1
        self._unmatched += 1
        batch.number, self._latest, self._in_forward = self._fetched, batch, None
        self._fetched_since_forward = self._iterating = True
        self.mark(data, batch)

    def observed(self, batch: TrainingBatch | None) -> None:
        """The user has said what comes next."""
        self.marks.clear()
        self.current, self._latest, self._in_forward, self._unmatched = batch, None, None, 0
        self._fetched_since_forward = self._iterating = False

    def is_waiting_for(self, ids: Tensor) -> bool:
        return any(batch is not None and torch.equal(batch.ids, ids) for batch in (self.current, self._latest))

    def iteration_began(self) -> None:
        if self._unmatched == 1 and not any(batch is self._latest for _, batch in list(self.marks.values())):
            self._unmatched = 0

    def iteration_ended(self, finished: bool) -> None:
        """The loader is used up or, if not `finished`, was left by a `break`."""
        self._iterating = False
        if self.current is not None and self.current.stepped:
            self.current = None
        if not finished:
            self._unmatched = min(self._unmatched, 1)

    def stepped(self, batches: Iterable[TrainingBatch]) -> None:
        """A watched batch may be stepped on again; one that was observed must be observed again."""
        for batch in batches:
            batch.stepped = True
        for key, (_, batch) in list(self.marks.items()):
            if batch.stepped:  # or a loss that the user keeps would keep its batch
                self.marks.pop(key, None)
        if not self._iterating:
            self.current = None

    def mark(self, data: Any, batch: TrainingBatch) -> None:
        for tensor in tensors(data):
            # No Python code runs when the tensor is freed, since Ctrl-C would be lost there.
            self.marks[id(tensor)] = weakref.ref(tensor, functools.partial(self.marks.pop, id(tensor))), batch

    def marked(self, arguments: list[Tensor]) -> TrainingBatch | None:
        """The newest batch that went into `arguments`."""
        newest = None
        for tensor in arguments:
            if entry := self.marks.get(id(tensor)):
                newest = entry[1] if newest is None or entry[1].number > newest.number else newest
        return newest

    def saw(self, batch: TrainingBatch) -> None:
        """The forward pass under way has used a tensor of `batch`."""
        if self._in_forward is None or batch.number > self._in_forward.number:
            self._in_forward = batch

    def match(self) -> TrainingBatch | LPKError:
        """The batch of the calls made since the last match."""
        batch, self._in_forward = self._in_forward, None
        if batch is None and self._fetched_since_forward:
            if self._unmatched > 1:
                return LPKError(
                    f"{self._unmatched} batches were fetched, and the model's input does not show which it came from. "
                    "Call tracker.observe(batch, ids) before the forward pass."
                )
            batch = self._latest
        if batch is not None:
            self._unmatched = 0 if batch is self._latest else max(0, self._unmatched - (not batch.matched))
            self.current, self._fetched_since_forward, batch.matched = batch, False, True
        return self.current or LPKError("A training pass ran on no known batch; use tracker.watch or tracker.observe.")
