"""From the batches of a set that is too large to hold, to pieces whose gradients fit the memory budget."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lpk._gradients.batches import Batch
from lpk._gradients.cutting import cuts_cleanly, guessed
from lpk._gradients.engine import Engine
from lpk._gradients.sandbox import PRESENT

# Larger passes are no faster, since they fall out of the cache.
MOST_SAMPLES = 128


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
            return self._engine.batch(data, self._what)
        self._forms_that_cut.append(form)
        return guess

    def pieces(self, batch: Batch, points: int = 1) -> Iterator[tuple[slice, Batch]]:
        """Rows and their samples, on the model's device, and so few that their gradients at so many `points` fit."""
        engine = self._engine
        fitting = engine.budget.work // (points * engine.bytes_per_sample(batch))
        length = min(MOST_SAMPLES, max(1, fitting)) if batch.cuttable else batch.size
        for start in range(0, batch.size, length):
            rows = slice(start, start + length)
            piece = batch if batch.size <= length else batch.take(np.arange(batch.size)[rows])
            yield rows, piece.to(engine.model.device)
