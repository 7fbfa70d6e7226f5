"""Telling which batch a forward pass belongs to.

The last batch fetched need not be the one: a loop may fetch ahead, or skip batches. So a batch's tensors are
marked, the mark passes to whatever is computed from them, and the forward pass is known by the marks on its inputs.
Rows that the loop takes out of a batch, as for micro-batches, are marked as a batch of their own.
"""

import functools
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lpk import _torch
from lpk._errors import LPKError
from lpk._gradients.batches import Batch, tensors
from lpk._gradients.plan import Plan
from lpk._gradients.row_taking import rows_taken


@dataclass(eq=False)
class TrainingBatch:
    """A batch that the loop may train on, with its ids and the self-check's findings.

    `mistake` is raised only if it is trained on: the loop may yet replace it, with `observe`. `random_state` is that
    when it was announced. `notes` are for its step. `number` counts the batches fetched.
    """

    batch: Batch
    ids: Tensor
    plan: Plan
    mistake: LPKError | None = None
    random_state: list[Tensor] = field(default_factory=list)
    notes: tuple[str, ...] = ()
    number: int = 0
    stepped: bool = False
    is_part: bool = False

    def part(self, rows: Tensor) -> "TrainingBatch":
        if torch.equal(rows, torch.arange(self.batch.size, device="cpu")):
            return self
        return replace(self, batch=self.batch.take(rows.numpy()), ids=self.ids[rows], stepped=False, is_part=True)

    def is_same(self, other: "TrainingBatch") -> bool:
        parts = self.is_part and other.is_part and self.number == other.number
        return self is other or parts and torch.equal(self.ids, other.ids)

    def wins_over(self, other: "TrainingBatch") -> bool:
        """For a tensor made from both. A part less its batch's mean is still that part, and mixup leaves the whole."""
        return (self.number, -self.batch.size, not self.is_part) > (other.number, -other.batch.size, not other.is_part)


class BatchMatcher:
    """`current` is the batch of the last forward pass, or the one that was observed since.

    `arrivals` are batches that another thread has fetched, and that are yet to be announced.
    """

    def __init__(self) -> None:
        self.current: TrainingBatch | None = None
        self.marks: dict[int, tuple[Any, TrainingBatch]] = {}
        self.arrivals: deque[Any] = deque()
        self._latest: TrainingBatch | None = None
        self._matched: set[int] = set()
        self._in_forward: TrainingBatch | None = None
        self._fetched = self._unmatched = 0
        self._fetched_since_forward = self._iterating = False

    @property
    def expects_a_pass(self) -> bool:
        return self.current is not None or self._unmatched > 0 or bool(self.arrivals)

    def fetched(self, batch: TrainingBatch, data: Any) -> None:
        """A watched loader has yielded `data`."""
        self._fetched += 1
        self._unmatched += 1
        batch.number, self._latest, self._in_forward = self._fetched, batch, None
        self._fetched_since_forward = self._iterating = True
        self.mark(data, batch)

    def observed(self, batch: TrainingBatch | None, data: Any = None, lasting: bool = False) -> None:
        """The user has said what comes next. A `lasting` batch may be stepped on until `iteration_ended`."""
        self.marks.clear()
        self.current, self._latest, self._in_forward, self._unmatched = batch, None, None, 0
        self._fetched_since_forward, self._iterating = False, lasting
        if batch is not None:
            self.mark(data, batch)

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

    def pass_on(self, batch: TrainingBatch, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Mark the `result` of a call outside the model, into which `batch` went."""
        source, parts = self.marked(args[:1]), None
        if source is not None and not source.plan.cuts and source.batch.has_samples_first():
            with _torch.NoFunctionModes():
                parts = rows_taken(function, args, kwargs) if args[0].shape[:1] == (source.batch.size,) else None
                for rows, tensor in zip(parts or (), tensors(result), strict=False):
                    self.mark(tensor, source.part(rows))
        if parts is None:
            self.mark(result, batch)

    def marked(self, arguments: Iterable[Tensor]) -> TrainingBatch | None:
        """The newest batch that went into `arguments`."""
        newest = None
        for tensor in arguments:
            if (entry := self.marks.get(id(tensor))) and (newest is None or entry[1].wins_over(newest)):
                newest = entry[1]
        return newest

    def saw(self, batch: TrainingBatch) -> None:
        """The forward pass under way has used a tensor of `batch`."""
        if self._in_forward is None or batch.wins_over(self._in_forward):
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
            is_latest, is_new = self._latest and batch.number == self._latest.number, batch.number not in self._matched
            self._unmatched = 0 if is_latest else max(0, self._unmatched - is_new)
            self._matched = set() if is_latest else self._matched | {batch.number}
            self.current, self._fetched_since_forward = batch, False
        return self.current or LPKError("A training pass ran on no known batch; use tracker.watch or tracker.observe.")
