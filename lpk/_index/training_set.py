"""Reading any stretch of the training set, the same each time, without holding the rest."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lpk._data.batches import Batch
from lpk._data.loaders import LoaderListener
from lpk._errors import LPKError
from lpk._samples.cutting import Cutter
from lpk._samples.numbering import numbered_batches
from lpk._samples.sample_set import columns_of
from lpk._storage.fingerprint import fingerprint


@dataclass(frozen=True)
class Stretch:
    """Some training samples as `batches`. `ids` has the id of each of their rows, which a collator may reorder."""

    ids: Tensor
    batches: list[Batch]

    def digest(self) -> str:
        return fingerprint(columns_of(self.batches) | {"ids": [self.ids]})


class TrainingSet:
    """The `size` samples of a batch or a DataLoader. Read them within `without_drawing`, since reading sets the seeds.

    A data set is collated in batches of `batch_size`, if that is given, and else as its loader does.
    """

    def __init__(self, source: Any, cutter: Cutter, seed: int, batch_size: int | None) -> None:
        self._cutter, self._seed, self.batch_size = cutter, seed, batch_size
        self._source: LoaderListener | Batch
        if not isinstance(source, DataLoader):
            self._source = cutter.sized(source)
            self.size = self._source.size
        elif (listener := LoaderListener(source)).streamed:
            self._source = listener
            self.size = sum(len(ids) for ids, _ in self._stream(listener))
        else:
            self._source, self.batch_size = listener, batch_size or listener.batch_size
            self.size = len(listener.loader.dataset)
        if not self.size:
            raise LPKError("train is empty; it needs at least one sample.")

    def read(self, spans: Sequence[range]) -> Iterator[Stretch]:
        """The samples of each of the `spans` of ids, which are in increasing order and do not overlap."""
        source = self._source
        if isinstance(source, LoaderListener) and source.streamed:
            yield from self._cut_from_stream(source, spans)
            return
        for span in spans:
            if isinstance(source, Batch):
                yield Stretch(torch.arange(span.start, span.stop, device="cpu"), [source.take(span)])
            else:
                self._set_seeds(span.start)
                yield _joined(list(numbered_batches(self._cutter, source.in_order(span, self.batch_size))))

    def _stream(self, listener: LoaderListener) -> Iterator[tuple[Tensor, Batch]]:
        self._set_seeds(0)
        return numbered_batches(self._cutter, listener.loader)

    def _cut_from_stream(self, listener: LoaderListener, spans: Sequence[range]) -> Iterator[Stretch]:
        stream, latest = self._stream(listener), None
        for span in spans:
            found, count = [], 0
            while count < len(span):
                if (latest := latest or next(stream, None)) is None:
                    raise LPKError(
                        f"train had {self.size} samples, and fewer when it was read again. A stream must give the "
                        "same samples in the same order each time."
                    )
                ids, batch = latest
                if len(rows := ((ids >= span.start) & (ids < span.stop)).nonzero()[:, 0]):
                    found.append((ids[rows], batch if len(rows) == len(ids) else batch.take(rows.numpy())))
                count, latest = count + len(rows), latest if ids.max() >= span.stop else None
            yield _joined(found)

    def _set_seeds(self, start: int) -> None:
        """Have a data set that augments or masks at random draw the same whenever it is read from `start`."""
        seed = int(np.random.RandomState([self._seed, start % 2**32]).randint(2**31))
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)


def _joined(found: list[tuple[Tensor, Batch]]) -> Stretch:
    return Stretch(torch.cat([ids for ids, _ in found]), [batch for _, batch in found])
