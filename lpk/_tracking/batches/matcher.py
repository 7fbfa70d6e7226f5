"""Telling which batch a forward pass belongs to.

The last batch fetched need not be the one: a loop may fetch ahead, or skip batches. So a batch's tensors are
marked, the mark passes to whatever is computed from them, and the forward pass is known by the marks on its inputs.
Rows that the loop takes out of a batch, as for micro-batches, are marked as a batch of their own.
"""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lpk import _torch
from lpk._data.batches import Batch, tensors
from lpk._data.row_taking import TAKING_ROWS, rows_taken
from lpk._errors import LPKError
from lpk._gradients.self_check import RuleChoices


@dataclass(eq=False)
class TrainingBatch:
    """A batch that the loop may train on, with its `ids` and the self-check's `choices` for it.

    `mistake` is raised only if it is trained on: the loop may yet replace it, with `observe`. `random_state` is that
    when it was announced. `notes` are for its step. `number` counts the batches fetched. A part has some `rows` of a
    `whole`.
    """

    batch: Batch
    ids: Tensor
    choices: RuleChoices
    mistake: LPKError | None = None
    random_state: list[Tensor] = field(default_factory=list)
    notes: tuple[str, ...] = ()
    number: int = 0
    whole: "TrainingBatch | None" = None
    rows: Tensor | None = None

    @property
    def may_be_cut(self) -> bool:
        """Whether rows that the loop takes out make a new batch. They do not if `loss_fn` takes rows out itself."""
        return not self.choices.cuts and self.batch.has_samples_first()

    def part(self, rows: Tensor) -> "TrainingBatch":
        """The batch made of these `rows` of this one."""
        whole, rows = self.whole or self, rows if self.rows is None else self.rows[rows]
        if torch.equal(rows, torch.arange(whole.batch.size, device="cpu")):
            return whole
        return replace(whole, batch=whole.batch.take(rows.numpy()), ids=whole.ids[rows], whole=whole, rows=rows)

    def is_same(self, other: "TrainingBatch") -> bool:
        return self is other or (self.whole is other.whole is not None and torch.equal(self.ids, other.ids))


class Mark(NamedTuple):
    """Says which `batch` a tensor was made from, and whether it `has_rows` for the samples, unlike their mean, say."""

    tensor: weakref.ref[Tensor]
    batch: TrainingBatch
    has_rows: bool

    def rank(self) -> tuple[Any, ...]:
        """What is made from several marked tensors belongs to the highest. So mixup leaves a batch what it was."""
        return self.batch.number, self.has_rows, self.batch.batch.size, self.batch.whole is None


class BatchMatcher:
    """Matches each forward pass with a batch. `current` is that of the last pass, or the one observed since.

    | Field | Meaning |
    | --- | --- |
    | `marks` | By the `id` of a tensor, the batch that it was made from |
    | `arrivals` | For each batch that another thread has fetched, what the training thread is to call to announce it |
    | `_in_forward` | The highest mark that the forward pass under way has met |
    | `_latest`, `_fetched_since_forward` | The last batch fetched, and whether no pass has run since. |
    | `_unmatched`, `_matched` | How many batches wait for a pass, and the numbers of those that have had one |
    | `_iterating`, `_stepped` | Whether `current` may be stepped on again, and whether it has been |

    A pass without marks belongs to the latest batch, if no other is waiting.
    """

    def __init__(self) -> None:
        self.current: TrainingBatch | None = None
        self.marks: dict[int, Mark] = {}
        self.arrivals: deque[Callable[[], None]] = deque()
        self._latest: TrainingBatch | None = None
        self._matched: set[int] = set()
        self._in_forward: Mark | None = None
        self._fetched = self._unmatched = 0
        self._fetched_since_forward = self._iterating = self._stepped = False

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
        self._fetched_since_forward, self._iterating, self._stepped = False, lasting, False
        if batch is not None:
            self.mark(data, batch)

    def is_waiting_for(self, ids: Tensor) -> bool:
        return any(batch is not None and torch.equal(batch.ids, ids) for batch in (self.current, self._latest))

    def waiting(self) -> list[TrainingBatch]:
        """The batches that a pass may yet belong to."""
        found = (self.current, self._latest, *(mark.batch for mark in list(self.marks.values())))
        return list(dict.fromkeys(own for batch in found if batch for own in (batch, batch.whole) if own))

    def iteration_began(self) -> None:
        """A new pass over a loader begins. A batch that the last one left unused waits no longer, if it is gone."""
        if self._unmatched == 1 and not any(mark.batch is self._latest for mark in list(self.marks.values())):
            self._unmatched = 0

    def iteration_ended(self, finished: bool) -> None:
        """The loader is used up or, if not `finished`, was left by a `break`."""
        self._iterating = False
        if self._stepped:
            self.current = None
        if not finished:
            self._unmatched = min(self._unmatched, 1)

    def stepped(self, batches: Iterable[TrainingBatch]) -> None:
        """Note a step on `batches`. A watched one may be stepped on again; an observed one must be observed again."""
        for batch in batches:
            self._stepped |= self.current is not None and batch.is_same(self.current)
            # A loss or labels that the user keeps must not keep the batch. Its input may, and may be trained on again.
            input_bytes = max(map(_bytes_of, tensors(batch.batch.data)), default=0)
            for key, mark in list(self.marks.items()):
                if batch.is_same(mark.batch) and not (mark.has_rows and _bytes_of(mark.tensor()) >= input_bytes):
                    self.marks.pop(key, None)
        if not self._iterating:
            self.current = None

    def mark(self, data: Any, batch: TrainingBatch, has_rows: bool = True) -> None:
        with _torch.NoFunctionModes():
            for tensor in tensors(data):
                # No Python code runs when the tensor is freed, since Ctrl-C would be lost there.
                reference = weakref.ref(tensor, functools.partial(self.marks.pop, key := id(tensor)))
                self.marks[key] = Mark(reference, batch, has_rows and tensor.shape[:1] == (batch.batch.size,))

    def pass_on(self, mark: Mark, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Mark the `result` of a call outside the model. `mark` is the highest of its arguments'."""
        first, (is_cast, is_fresh) = self.marked(args[:1]), _what_it_takes(getattr(function, "__name__", ""))
        with _torch.NoFunctionModes():
            may_cut = first is not None and first.has_rows and function in TAKING_ROWS and first.batch.may_be_cut
            if first is not None and may_cut and (parts := rows_taken(function, args, kwargs)) is not None:
                for rows, tensor in zip(parts, tensors(result), strict=False):
                    self.mark(tensor, first.batch.part(rows))
            elif first is not None and is_cast:
                self.mark(result, first.batch, first.has_rows)
            elif mark.batch.whole is not None and args and isinstance(args[0], list | tuple):
                self.mark(result, self._joined(args[0], result, mark.batch))
            else:
                self.mark(result, mark.batch, mark.has_rows and not is_fresh)

    def _joined(self, pieces: Any, result: Any, part: TrainingBatch) -> TrainingBatch:
        """The batch of the `result` of a function such as `cat`, if one of its `pieces` belongs to `part`."""
        whole, marks = part.whole or part, [self.marks.get(id(piece)) for piece in pieces]
        rows = [m.batch.rows for m in marks if m and m.has_rows and m.batch.whole is whole and m.batch.rows is not None]
        if len(rows) == len(pieces) and isinstance(result, Tensor) and result.shape[:1] == (sum(map(len, rows)),):
            return whole.part(torch.cat(rows))
        return part if all(mark is None or mark.batch.is_same(part) for mark in marks) else whole

    def marked(self, arguments: Iterable[Any]) -> Mark | None:
        """The highest mark among `arguments`."""
        marks = [*filter(None, map(self.marks.get, map(id, arguments)))]
        return max(marks, key=Mark.rank) if marks[1:] else marks[0] if marks else None

    def saw(self, mark: Mark) -> None:
        """The forward pass under way has used a tensor with this mark."""
        if self._in_forward is None or mark.rank() > self._in_forward.rank():
            self._in_forward = mark

    def match(self) -> TrainingBatch | LPKError:
        """The batch of the calls made since the last match, or the mistake to raise if they are trained on."""
        batch, self._in_forward = None if self._in_forward is None else self._in_forward.batch, None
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
            self.current, self._fetched_since_forward, self._stepped = batch, False, False
        return self.current or LPKError("A training pass ran on no known batch; use tracker.watch or tracker.observe.")


@functools.cache
def _what_it_takes(name: str) -> tuple[bool, bool]:
    """Whether the function `name` takes only a shape or a dtype from its second argument; and whether from any."""
    return name.endswith("_as") or name == "to", name.endswith("_like") or name.startswith("new_")


def _bytes_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.numel() * tensor.itemsize
