"""What `lpk verify` trains."""

from dataclasses import dataclass

import numpy as np
from torch import nn

from lpk._data.batches import Batch, LossFn
from lpk._run.figures import Source

_BATCH_SIZE = 32


@dataclass(frozen=True)
class Subsample:
    """Samples drawn from the user's data, in its order, with the number of each one's row there."""

    batches: list[Batch]
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def first(self, count: int) -> "Subsample":
        """The first `count` samples, or more if they end within a batch that cannot be cut."""
        batches, left = [], count
        for batch in self.batches:
            if left > 0:
                batches.append(batch.take(range(min(left, batch.size))) if batch.cuttable else batch)
            left -= batch.size
        return Subsample(batches, self.rows[: sum(batch.size for batch in batches)])

    def mini_batches(self) -> list[tuple[Batch, np.ndarray]]:
        """Mini-batches for SGD, each with its samples' places. They are random, as data is often sorted by class.

        They have nearly equal sizes, so that none is left with the single sample that BatchNorm refuses.
        """
        found, start, generator = [], 0, np.random.default_rng(0)
        for batch in self.batches:
            if batch.cuttable:
                pieces = np.array_split(generator.permutation(batch.size), -(-batch.size // _BATCH_SIZE))
                found += [(batch.take(rows), start + rows) for rows in pieces]
            else:
                found.append((batch, start + np.arange(batch.size)))
            start += batch.size
        return found


@dataclass(frozen=True)
class Problem:
    """A model, its loss and its data. The first `probes` samples of `train` and of `held_out` are the probes.

    `steps` is the default number of steps, and `largest_rate` is where the search for a learning rate starts.
    """

    description: str
    model: nn.Module
    loss_fn: LossFn
    train: Subsample
    held_out: Subsample
    source: Source
    probes: int
    steps: int
    largest_rate: float
