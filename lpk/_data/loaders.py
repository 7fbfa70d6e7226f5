"""Learning which samples a DataLoader puts in each batch, without changing what it yields.

Ids belong to an iterator and not to its loader, so another pass over the same loader cannot disturb them.
"""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from lpk._data.batches import possible_sizes, tensors
from lpk._data.collation import DISORDERED, UNCHECKED, CheckedCollator, Collated
from lpk._errors import LPKError
from lpk._interrupts import uninterrupted
from lpk._torch.iterators import IteratorListener, listen_to_iterators

_LOCKS: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
_CLOCK = itertools.count()
_DISORDERED = (
    "collate_fn reorders, drops or repeats samples, and lpk cannot tell which is which. Do that in a batch_sampler "
    "instead, or have each sample carry its index and pass those to tracker.observe(batch, ids)."
)


@dataclass(frozen=True)
class FetchedBatch:
    """A batch and its ids. `notes` are keys of `lpk._run.notes`, and `mistake` is for if it is trained on."""

    data: Any
    ids: Tensor
    notes: tuple[str, ...] = ()
    mistake: LPKError | None = None


def as_ids(ids: Any) -> Tensor:
    """The user's `ids` as a tensor of integers from 0 up, or an error that says what is wrong with them."""
    try:
        found = np.atleast_1d(ids.cpu().numpy() if isinstance(ids, Tensor) else _as_array(ids))
    except (TypeError, ValueError, RuntimeError) as error:
        raise LPKError(f"Sample ids must be integers, and these are not ({error}).") from error
    if found.ndim != 1 or not len(found):
        raise LPKError(f"Sample ids have shape {found.shape}; pass one integer for each sample of the batch.")
    if found.dtype.kind not in "iu":
        raise LPKError(f"Sample ids must be integers from 0 up, and these have dtype {found.dtype}.")
    if np.minimum.reduce(signed := found.astype(np.int64)) < 0:  # as is one of 2**63 or more, by now
        raise LPKError(f"Sample ids must be integers from 0 up, and these go from {found.min()} to {found.max()}.")
    return torch.from_numpy(signed)


def _as_array(ids: Any) -> np.ndarray:
    of_tensors = isinstance(ids, list | tuple) and bool(ids) and isinstance(ids[0], Tensor)
    return np.asarray([item.item() for item in ids] if of_tensors else ids)


@dataclass(frozen=True)
class _YieldedBatch:
    """A batch that an iterator has given out. It is known again by its first tensor, which it does not keep alive."""

    index: Any
    first_tensor: weakref.ref[Tensor] | None
    count: int | None
    order: list[int] | str | None


class _IteratorPass:
    """One pass of one iterator. `arrived` counts a stream's samples."""

    def __init__(self) -> None:
        self.made: deque[_YieldedBatch] = deque()
        self.arrived = 0

    def place_of(self, tensor: Tensor | None) -> int | None:
        places = (n for n, made in enumerate(self.made) if made.first_tensor and made.first_tensor() is tensor)
        return None if tensor is None else next(places, None)


class LoaderListener:
    """Hears from the iterators that `loader` makes, or uses again, between `listen` and `stop_listening`.

    `last_heard` orders listeners by the time of their last batch.
    """

    def __init__(self, loader: Any) -> None:
        if not isinstance(loader, DataLoader):
            raise LPKError(
                f"A {type(loader).__name__} is not a DataLoader, so lpk cannot learn which samples it yields. "
                "Call tracker.observe(batch, ids) before each forward pass instead."
            )
        self.loader: Any = getattr(loader, "base_dataloader", loader)  # accelerate's wrapper
        if self.loader.num_workers and not getattr(self.loader, "in_order", True):
            raise LPKError(
                "With in_order=False batches cannot be paired with their ids; use in_order=True, or observe."
            )
        self.streamed = isinstance(self.loader.dataset, IterableDataset)
        self._collates = self.loader.batch_sampler is not None
        self._is_checked = self._collates and self.loader.collate_fn is not default_collate
        self._passes: weakref.WeakSet[_IteratorPass] = weakref.WeakSet()
        self._latest, self.last_heard = _IteratorPass(), -1

    def listen(self) -> None:
        collate_fn = CheckedCollator(self.loader.collate_fn) if self._is_checked else self.loader.collate_fn
        listen_to_iterators(self.loader, IteratorListener(collate_fn, self._begin, _unwrapped))

    def stop_listening(self) -> None:
        """Hear of no new pass. Those that have begun are followed to their end."""
        listen_to_iterators(self.loader, None)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Listen for a block. A loader has one listener at a time, so another thread's block waits for this one."""
        with uninterrupted(), _LOCKS.setdefault(self.loader, threading.RLock()):
            self.listen()
            try:
                yield
            finally:
                self.stop_listening()

    def _begin(self) -> Callable[[Any, Any], None]:
        """An iterator begins a pass. It calls the result with each index and batch, or with Nones at its end."""
        self._passes.add(current := _IteratorPass())
        listener = weakref.ref(self)

        def note(index: Any, result: Any) -> None:
            if (listening := listener()) is not None:
                listening._latest, listening.last_heard = current, next(_CLOCK)
                if index is not None or result is not None:
                    current.made.append(listening._made(index, result))

        return note

    def _made(self, index: Any, result: Any) -> _YieldedBatch:
        first = next(map(weakref.ref, tensors(_unwrapped(result))), None)
        if isinstance(result, Collated):
            return _YieldedBatch(index, first, result.size or None, result.order)
        if self._is_checked:  # its workers were started before lpk listened
            return _YieldedBatch(index, first, None, UNCHECKED)
        sizes = possible_sizes(result) if self._collates and self.streamed else []
        return _YieldedBatch(index, first, next(iter(sizes), None), None)

    def identify(self, data: Any, size: Callable[[], int]) -> FetchedBatch | None:
        """Give ids to a batch of the training pass, straight after it was fetched. None for an empty one.

        A stream's samples are numbered as they arrive, which may take the batch's `size`.
        """
        first = next(iter(tensors(data)), None)
        passes = itertools.chain([self._latest], self._passes)
        known = ((each, place) for each in passes if (place := each.place_of(first)) is not None)
        current, skipped = next(known, (self._latest, 0))  # a subclass may have copied the tensors to a device
        for _ in range(skipped):
            current.made.popleft()
        if not current.made or current.made[0].index is None and not self.streamed:
            raise LPKError("The loader yielded a batch that its sampler did not list; use tracker.observe(batch, ids).")
        made = current.made.popleft()
        if data is None or isinstance(made.index, list) and not made.index:
            return None
        if self.streamed:
            start, current.arrived = current.arrived, current.arrived + (made.count or size())
            ids = torch.arange(start, current.arrived, device="cpu")
        else:
            ids = as_ids(made.index)
        if isinstance(made.order, list):
            return FetchedBatch(data, ids[made.order])
        if made.order == DISORDERED:
            return FetchedBatch(data, ids, mistake=LPKError(_DISORDERED))
        return FetchedBatch(data, ids, ("unchecked_ids",) if made.order == UNCHECKED else ())

    def steps(self) -> int:
        """The number of batches in one pass; 0 if that is not known."""
        try:
            return 0 if self.streamed else len(self.loader)
        except TypeError:  # a sampler without a length
            return 0

    @property
    def batch_size(self) -> int:
        """The size of the batches that `collating` makes by default."""
        return getattr(self.loader if self._collates else self.loader.sampler, "batch_size", None) or 64

    @property
    def has_samples(self) -> bool:
        """Whether the loader makes batches of the dataset's items. Otherwise each item is a batch."""
        return self._collates or hasattr(self.loader.sampler, "batch_size")  # the dataset may be indexed with lists

    def collating(self, samples: Any) -> DataLoader[Any]:
        """A loader of all `samples` in their order, which makes batches as this one does."""
        if self._collates or samples is self.loader.dataset:
            return self._batching(samples, None, None)
        return DataLoader(samples, 64)

    def in_order(
        self, ids: Iterable[int] | None = None, batch_size: int | None = None, stand_in: Any = None
    ) -> DataLoader[Any]:
        """A loader of the dataset, or of a `stand_in` for it: of all samples in order, or of these `ids`.

        A stream's ids depend on its own loader, so that is returned.
        """
        if self.streamed:
            return self.loader
        workers = {name: getattr(self.loader, name) for name in ("num_workers", "worker_init_fn")}
        return self._batching(self.loader.dataset if stand_in is None else stand_in, ids, batch_size, **workers)

    def _batching(self, dataset: Any, ids: Iterable[int] | None, size: int | None, **options: Any) -> DataLoader[Any]:
        size, options["collate_fn"] = size or self.batch_size, self.loader.collate_fn
        if self._collates:
            return DataLoader(dataset, size, sampler=ids, **options)
        sampler = BatchSampler(ids or range(len(dataset)), size, False) if self.has_samples else ids
        return DataLoader(dataset, None, sampler=sampler, **options)


def _unwrapped(result: Any) -> Any:
    return result.batch if isinstance(result, Collated) else result
