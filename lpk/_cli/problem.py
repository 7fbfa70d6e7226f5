"""What `lpk verify` trains."""

from dataclasses import dataclass

import numpy as np
from torch import nn

from lpk._gradients.batches import Batch, LossFn

_BATCH_SIZE = 32


@dataclass(frozen=True)
class Problem:
    """`train` holds SGD's mini-batches. The first `probes` samples of `train` and of `held_out` are the probes.

    `steps` is the default number of steps, and `largest_rate` is where the search for a learning rate starts.
    """

    description: str
    model: nn.Module
    loss_fn: LossFn
    train: list[Batch]
    held_out: list[Batch]
    probes: int
    steps: int
    largest_rate: float


def size(batches: list[Batch]) -> int:
    return sum(batch.size for batch in batches)


def mini_batches(batch: Batch) -> list[Batch]:
    """Of nearly equal sizes, so that none is left with the single sample that BatchNorm refuses."""
    if not batch.cuttable:
        return [batch]
    return [batch.take(rows) for rows in np.array_split(np.arange(batch.size), -(-batch.size // _BATCH_SIZE))]
