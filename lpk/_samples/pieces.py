"""From the batches of a set that is too large to hold, to pieces whose gradients fit the memory budget."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from lpk._data.batches import Batch, concatenate
from lpk._gradients.engine import Engine
from lpk._isolation.sandbox import PRESENT
from lpk._samples.cutting import cuts_cleanly, guessed, sized

BATCH_SIZE = 128
# A pass is given more samples than that only while it takes less than this, or it would fall out of the cache.
_CACHE_BYTES = 2**24


class Cutter:
    """`what` names the set in messages."""

    def __init__(self, engine: Engine, what: str) -> None:
        self._engine, self._what = engine, what
        self._forms_that_cut: list[Any] = []

    def sized(self, data: Any) -> Batch:
        """Of the batches that differ only in their lengths, the first with several samples is checked."""
        guess = guessed(data, self._what)
        form = [(path, len(shape), dtype) for path, shape, dtype in guess.stacked_form() or ()]
        if form in self._forms_that_cut:
            return guess
        if guess.size == 1 or not cuts_cleanly(self._engine.sandbox, guess, PRESENT):
            return sized(self._engine.sandbox, data, self._what, PRESENT)
        self._forms_that_cut.append(form)
        return guess

    def pieces(self, batch: Batch, points: int = 1) -> Iterator[tuple[slice, Batch]]:
        """Rows and their samples, on the model's device, and so few that their gradients at so many `points` fit."""
        length = self._length(batch, points) if batch.cuttable else batch.size
        for start in range(0, batch.size, length):
            rows = slice(start, start + length)
            piece = batch if batch.size <= length else batch.take(np.arange(batch.size)[rows])
            yield rows, piece.to(self._engine.model.device)

    def joined(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Small batches of one form are joined, since every pass has a fixed cost."""
        for form, alike in itertools.groupby(batches, Batch.stacked_form):
            waiting: list[Batch] = []
            count = 0
            for batch in alike:
                if waiting and (form is None or count + batch.size > self._length(batch, 1)):
                    yield concatenate(waiting)
                    waiting, count = [], 0
                waiting.append(batch)
                count += batch.size
            yield concatenate(waiting)

    def _length(self, batch: Batch, points: int) -> int:
        each = self._engine.bytes_per_sample(batch)
        return max(1, min(self._engine.budget.work // (points * each), max(BATCH_SIZE, _CACHE_BYTES // each)))
