"""Hearing from a DataLoader's iterators which index each batch was made from, since nothing public says so.

The iterators get a reporting subclass. Samplers stay as they are: a stateful loader saves and restores them by type.
"""

import copy
import functools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lpk._interrupts import interruptible, uninterrupted
from lpk._torch.patches import SharedPatch, replaced


class IteratorListener(NamedTuple):
    """What a loader's iterators report to. They make their batches with `collate_fn`, and yield `unwrap` of each.

    `begin()` is called as a pass begins. Its result gets each index with its batch, and two Nones at the end.
    """

    collate_fn: Any
    begin: Callable[[], Callable[[Any, Any], None]]
    unwrap: Callable[[Any], Any]


def listen_to_iterators(loader: Any, listener: IteratorListener | None) -> None:
    """Have the iterators that `loader` makes or uses again report to `listener`, or with None to nobody."""
    vars(loader).pop("_get_iterator", None)
    if listener is not None:
        vars(loader)["_get_iterator"] = functools.partial(_new_iterator, loader, listener)
    kept = loader._iterator  # by persistent workers, or a stateful loader
    if kept is not None and (listener is None or loader.persistent_workers or not kept._num_yielded):
        _attach(kept, listener)


def _attach(iterator: Any, listener: IteratorListener | None) -> None:
    if listener is not None and not isinstance(iterator, _Reporting):
        iterator.__class__, iterator.lpk_unwrap = _reporting(iterator.__class__), listener.unwrap
    if isinstance(iterator, _Reporting):
        iterator.lpk_begin = listener and listener.begin
        if listener is not None and not iterator._num_yielded:
            iterator.lpk_report = listener.begin()


def _new_iterator(loader: Any, listener: IteratorListener) -> Any:
    noting = _first_indices_noted if loader.num_workers else nullcontext()
    with uninterrupted(), noting, replaced(loader, "collate_fn", listener.collate_fn), interruptible():
        iterator = type(loader)._get_iterator(loader)
    _attach(iterator, listener)
    iterator.lpk_report = listener.begin()  # a resumed one has yielded before
    return iterator


@SharedPatch
def _first_indices_noted() -> Iterator[None]:
    """Global patch: workers are sent their first indices while their iterator is being made."""
    with replaced(torch.utils.data.dataloader._BaseDataLoaderIter, "_next_index", _noting_next_index):
        yield


def _noting_next_index(iterator: Any) -> Any:
    index = next(iterator._sampler_iter)
    asked = vars(iterator).setdefault("lpk_asked", deque())
    asked.append(index.clone() if isinstance(index, Tensor) else copy.copy(index))  # a sampler may reuse its list
    return index


class _Reporting:
    """Mixed into the class of a DataLoader's iterator."""

    lpk_begin: Any = None
    lpk_report: Any = None
    _num_yielded: int
    _next_index = _noting_next_index

    def _reset(self: Any, *args: Any, **kwargs: Any) -> None:
        self.lpk_report = self.lpk_begin and self.lpk_begin()
        super()._reset(*args, **kwargs)  # type: ignore[misc]

    def _next_data(self: Any) -> Any:
        report = self.lpk_report or (lambda index, result: None)
        try:
            result = super()._next_data()  # type: ignore[misc]
        except StopIteration:
            report(None, None)
            raise
        asked, later = vars(self).get("lpk_asked", deque()), self._send_idx - self._rcvd_idx if self._num_workers else 0
        while len(asked) > later + 1:  # those were skipped on resuming, or raised
            asked.popleft()
        report(asked.popleft() if len(asked) > later else None, result)
        return self.lpk_unwrap(result)


@functools.cache
def _reporting(iterator_class: type) -> type:
    return type(iterator_class.__name__, (_Reporting, iterator_class), {})
