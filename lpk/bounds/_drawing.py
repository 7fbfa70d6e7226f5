"""The size of a training set, and some of its samples at random, without holding the set."""

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from lpk._data.batches import Batch
from lpk._errors import LPKError
from lpk._gradients.engine import Engine
from lpk._samples.cutting import BATCH_SIZE, Cutter
from lpk._samples.loading import batch_or_loader

# These draw on the whole dataset, though one pass, or one rank, may see only a part.
_OF_THE_WHOLE = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)
_MOST_REPEATS = 100


def drawn(engine: Engine, cutter: Cutter, train: Any, count: int) -> tuple[int, Iterator[Batch]]:
    """How many samples `train` has, and `count` of them, or all."""
    train = batch_or_loader(engine.sandbox, train, BATCH_SIZE)
    loader = getattr(train, "base_dataloader", train)  # accelerate's wrapper
    if isinstance(loader, DataLoader) and (ids := ids_drawn_on(loader)) is not None:
        chosen = [ids[place] for place in places_drawn(len(ids), count).tolist()]
        return len(ids), cutter.joined(map(cutter.sized, _loader_of(loader, chosen)))
    source = loader if isinstance(loader, DataLoader) else [train]
    size = sum(cutter.sized(batch).size for batch in source)
    return size, cutter.joined(_rows_at(places_drawn(size, count), map(cutter.sized, source)))


def places_drawn(size: int, count: int) -> np.ndarray:
    if not size:
        raise LPKError("train is empty; it needs at least one sample.")
    return np.sort(np.random.default_rng(0).choice(size, min(size, count), replace=False))


def ids_drawn_on(loader: DataLoader[Any]) -> Sequence[Any] | None:
    """The indices that `loader` draws on. None if its samples cannot be fetched one by one."""
    batches = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if isinstance(loader.dataset, IterableDataset) or not isinstance(loader.dataset, Sized):
        return None
    if loader.batch_sampler is None and not isinstance(batches, BatchSampler):  # each item is a batch
        return None
    samples = batches.sampler if type(batches) is BatchSampler else itertools.chain.from_iterable(batches)
    if isinstance(samples, _OF_THE_WHOLE):
        return range(len(getattr(samples, "data_source", loader.dataset)))
    if isinstance(samples, data.WeightedRandomSampler):
        return samples.weights.nonzero()[:, 0].tolist()
    indices = itertools.islice(samples, _MOST_REPEATS * len(loader.dataset))  # it may never end
    return sorted({index.item() if hasattr(index, "item") else index for index in indices})


def _loader_of(loader: DataLoader[Any], ids: list[Any]) -> DataLoader[Any]:
    options = {name: getattr(loader, name) for name in ("collate_fn", "num_workers", "worker_init_fn")}
    if loader.batch_sampler is None:
        return DataLoader(loader.dataset, None, sampler=BatchSampler(ids, BATCH_SIZE, False), **options)
    return DataLoader(loader.dataset, loader.batch_size or 32, sampler=ids, **options)


def _rows_at(places: np.ndarray, batches: Iterable[Batch]) -> Iterator[Batch]:
    start = 0
    for batch in batches:
        first, last = places.searchsorted([start, start + batch.size])
        if last > first:
            yield batch if last - first == batch.size else batch.take(places[first:last] - start)
        start += batch.size
    if start <= places[-1]:
        raise LPKError(
            f"train gave only {start} samples when it was read a second time. It is read once to count them and once "
            "to draw some, so pass a stream that starts afresh each time, or a Dataset."
        )
