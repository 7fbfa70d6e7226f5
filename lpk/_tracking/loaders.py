"""Learning which samples a DataLoader puts in each batch, without changing what it yields."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from lpk import _torch
from lpk._errors import LPKError
from lpk._restoring import restoring

_T = TypeVar("_T")


def as_ids(ids: Any) -> Tensor:
    try:
        found = torch.atleast_1d(torch.as_tensor(list(ids) if isinstance(ids, range) else ids, device="cpu"))
    except (TypeError, ValueError, RuntimeError) as error:
        raise LPKError(f"Sample ids must be integers, and these are not ({error}).") from error
    if found.ndim != 1 or not len(found):
        raise LPKError(f"Sample ids have shape {tuple(found.shape)}; pass one integer for each sample of the batch.")
    if found.is_floating_point() or found.dtype == torch.bool or found.min() < 0:
        raise LPKError(f"Sample ids must be integers from 0 up; got dtype {found.dtype} with minimum {found.min()}.")
    return found.to(torch.long, copy=True)


class _ListeningSampler:
    """Stays lazy, since listing a sampler early changes the shuffle, and starts a fresh queue at each pass."""

    def __init__(self, sampler: Any, queue: "IdQueue") -> None:
        self._sampler, self._queue = sampler, queue

    def __iter__(self) -> Iterator[Any]:
        indices, waiting = iter(self._sampler), self._queue.restart()

        def noted() -> Iterator[Any]:
            for item in indices:
                waiting.append(list(item) if isinstance(item, list) else item)  # a sampler may reuse its list
                yield item

        return noted()

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._sampler, name)


class IdQueue:
    """The ids of the batches that a loader has begun on, oldest first."""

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
        self._slot = "sampler" if self.loader.batch_sampler is None else "batch_sampler"
        self._sampler = getattr(self.loader, self._slot)
        self.restart()

    def restart(self) -> deque[Any]:
        self._waiting: deque[Any] = deque()
        self._arrived = 0
        return self._waiting

    def listen(self) -> None:
        """Passes over the loader that begin before `stop_listening` are followed to their end."""
        if not self.streamed:
            _torch.set_sampler(self.loader, self._slot, _ListeningSampler(self._sampler, self))

    def stop_listening(self) -> None:
        if not self.streamed:
            _torch.set_sampler(self.loader, self._slot, self._sampler)

    def listening(self, work: Callable[[], _T]) -> _T:
        def listened() -> _T:
            self.listen()
            return work()

        return restoring(self.stop_listening, listened)

    def in_order(self) -> DataLoader[Any]:
        """A loader of the whole dataset, each sample once and in the order of the ids."""
        loader, dataset = self.loader, self.loader.dataset
        if loader.batch_sampler is not None:
            return DataLoader(dataset, loader.batch_size or 64, collate_fn=loader.collate_fn)
        cuts_batches = hasattr(loader.sampler, "batch_size")  # the dataset is indexed with lists
        sampler = BatchSampler(range(len(dataset)), loader.sampler.batch_size, False) if cuts_batches else None
        return DataLoader(dataset, None, sampler=sampler, collate_fn=loader.collate_fn)

    def skip(self, batches: int) -> None:
        for _ in range(0 if self.streamed else batches):
            self._waiting.popleft()

    def pop(self, size: Callable[[], int]) -> Tensor:
        """The ids of the next batch. A stream's samples are numbered as they arrive, which takes its `size`."""
        if self.streamed:
            first, self._arrived = self._arrived, self._arrived + size()
            return torch.arange(first, self._arrived, device="cpu")
        if not self._waiting:
            raise LPKError("The loader yielded a batch that its sampler did not list; use tracker.observe(batch, ids).")
        return as_ids(self._waiting.popleft())


class WatchedLoader:
    """What `Tracker.watch` returns. `follow(queue, batches)` passes on the batches of one pass."""

    def __init__(self, loader: Any, follow: Callable[[IdQueue, Iterator[Any]], Iterator[Any]]) -> None:
        self._loader, self._follow = loader, follow

    def __iter__(self) -> Iterator[Any]:
        queue = IdQueue(self._loader)
        iterator = queue.listening(lambda: iter(self._loader))  # now, not at the first batch: it draws random numbers

        def batches() -> Iterator[Any]:
            # A subclass may begin its pass only when asked for a batch.
            first = queue.listening(lambda: list(itertools.islice(iterator, 1)))
            while first:
                yield first.pop()
            yield from iterator

        return self._follow(queue, batches())

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)
