"""Reading any spans of the training set, the same each time, without holding the rest."""

import itertools
import random
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lpk._data.batches import Batch, tensors
from lpk._data.loaders import LoaderListener
from lpk._errors import LPKError
from lpk._samples.cutting import BATCH_SIZE, Cutter
from lpk._samples.numbering import numbered_batches
from lpk._samples.sample_set import columns_of

NumberedBatch = tuple[Tensor, Batch]


def data_bytes(batch: Batch) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors(batch.data))


@dataclass(frozen=True)
class Chunk:
    """Training samples that are held at once. `ids` has the id of each row of `batches`, in the collator's order."""

    ids: Tensor
    batches: list[Batch]

    @staticmethod
    def of(numbered: Sequence[NumberedBatch]) -> "Chunk":
        return Chunk(torch.cat([ids for ids, _ in numbered]), [batch for _, batch in numbered])

    def columns(self) -> dict[str, list[Any]]:
        """Its data and ids, for a fingerprint."""
        return columns_of(self.batches) | {"ids": [self.ids]}


class TrainingSet:
    """The `size` samples of a batch or a DataLoader. Read them within `without_drawing`, since reading sets the seeds.

    A data set is always cut into the same batches: of `batch_size` if that is given, and else of its loader's.
    """

    def __init__(self, source: Any, cutter: Cutter, seed: int, batch_size: int | None, chunk_bytes: int) -> None:
        self._cutter, self._seed, self.batch_size, self._chunk_bytes = cutter, seed, batch_size, chunk_bytes
        self._source = LoaderListener(source) if isinstance(source, DataLoader) else cutter.sized(source)
        if isinstance(self._source, Batch):
            self.size = self._source.size
        elif self._source.streamed:
            self.size = sum(len(ids) for ids, _ in self._batches([]))
        else:
            self.size, self.batch_size = len(self._source.loader.dataset), batch_size or self._source.batch_size
            _warn_if_some_are_never_drawn(self._source.loader, self.size)
        if not self.size:
            raise LPKError("train is empty; it needs at least one sample.")

    def read(self, spans: Sequence[range]) -> Iterator[Iterator[Chunk]]:
        """The samples of each of the `spans` of ids, which are in increasing order and do not overlap."""
        for _, parts in itertools.groupby(self._cut(spans) if spans else (), lambda part: part[0]):
            yield self._chunks(numbered for _, numbered in parts)

    def _batches(self, spans: Sequence[range]) -> Iterator[NumberedBatch]:
        """Batches of increasing ids, among which are all that the `spans` reach into."""
        source, size = self._source, self.batch_size or BATCH_SIZE
        numbers = dict.fromkeys(n for span in spans for n in range(span.start // size, (span.stop - 1) // size + 1))
        if isinstance(source, Batch):
            cuts = (self._ids_of(number, size) for number in numbers) if source.cuttable else spans
            return ((torch.arange(own.start, own.stop, device="cpu"), source.take(own)) for own in cuts)
        if source.streamed:
            _set_seeds(self._seed, 0)
            return numbered_batches(self._cutter, source.loader, "train")
        ids = (own for number in numbers for own in self._ids_of(number, size))
        loader = source.in_order(ids, size, _SeededDataset(source.loader.dataset, self._seed))
        return numbered_batches(self._cutter, loader, "train")

    def _ids_of(self, number: int, size: int) -> range:
        return range(number * size, min((number + 1) * size, self.size))

    def _cut(self, spans: Sequence[range]) -> Iterator[tuple[range, NumberedBatch]]:
        """Each span with the part of each batch that lies in it."""
        waiting = deque(spans)
        for ids, batch in self._batches(spans):
            while waiting:
                span = waiting[0]
                if len(rows := ((ids >= span.start) & (ids < span.stop)).nonzero()[:, 0]):
                    yield span, (ids[rows], batch if len(rows) == len(ids) else batch.take(rows.numpy()))
                if ids.max() < span.stop - 1:
                    break
                waiting.popleft()
            if not waiting:
                return
        raise LPKError(
            f"train had {self.size} samples, and fewer when it was read again. A stream must give the same samples in "
            "the same order each time."
        )

    def _chunks(self, batches: Iterable[NumberedBatch]) -> Iterator[Chunk]:
        held, size = list[NumberedBatch](), 0
        for ids, batch in batches:
            if held and size + data_bytes(batch) > self._chunk_bytes:
                yield Chunk.of(held)
                held, size = [], 0
            held.append((ids, batch))
            size += data_bytes(batch)
        yield Chunk.of(held)


def _warn_if_some_are_never_drawn(loader: DataLoader[Any], size: int) -> None:
    outer = loader.batch_sampler or loader.sampler
    sampler = getattr(outer, "sampler", outer)
    listed = sampler if isinstance(sampler, Sequence | Tensor | np.ndarray) else getattr(sampler, "indices", None)
    if listed is not None and np.ndim(listed[0] if len(listed) else 0) == 0 and len(listed) < size:
        warnings.warn(
            f"The sampler of train draws {len(listed)} of the data set's {size} samples, and the index has all of "
            "them. If the others were not trained on, pass a torch.utils.data.Subset.",
            stacklevel=5,
        )


class _SeededDataset(Dataset[Any]):
    """Stands in for a data set, so that it and its collator draw the same for a batch, in any process and order."""

    def __init__(self, dataset: Any, seed: int) -> None:
        vars(self).update(_dataset=dataset, _seed=seed)

    def __getitem__(self, index: Any) -> Any:
        _set_seeds(self._seed, index[0] if isinstance(index, list) else index)
        return self._dataset[index]

    def __getitems__(self, ids: list[int]) -> Any:
        _set_seeds(self._seed, ids[0])
        at_once = getattr(self._dataset, "__getitems__", None)
        return at_once(ids) if at_once else [self._dataset[own] for own in ids]

    # A `worker_init_fn` may read and set the attributes of its data set.
    def __getattr__(self, name: str) -> Any:
        return getattr(None if name.startswith("__") else vars(self).get("_dataset"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


def _set_seeds(seed: int, first_id: int) -> None:
    own = (seed * 1_000_003 + first_id) % 2**32
    torch.default_generator.manual_seed(own)
    np.random.seed(own)
    random.seed(own)
