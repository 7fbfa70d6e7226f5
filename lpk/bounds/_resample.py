"""Drawing training sets, and training on each from the same weights."""

import copy
from collections.abc import Callable, Iterator, Sized
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from lpk._data.batches import Batch, possible_sizes
from lpk._errors import LPKError, require_count, require_module
from lpk._progress import progress_bar
from lpk._ranks import Ranks
from lpk._run.run import Run
from lpk.bounds._rademacher import RademacherBound, combine
from lpk.bounds._sampled_run import SampledRun
from lpk.bounds._training import require_seed, seeded


def resample(
    model: nn.Module,
    train: Callable[[Any, Any, Any], Run],
    samples: Any,
    pool: Any,
    *,
    sets: int = 20,
    delta: float = 0.01,
    seed: int = 0,
    progress: bool = True,
) -> RademacherBound:
    """Estimate `rademacher` for the training set `samples` from `sets` runs: one on it, the rest on sets from `pool`.

    `train(model, data, probes)` trains a copy of the untrained `model` on `data` and returns its Run; `probes` is
    always `samples`. Sets are as large as `samples`, and drawn with replacement. `samples` and `pool` are both
    Datasets, or both batches with samples along the first axis. Every run starts from one random state, so that runs
    differ by their data alone. Under torch.distributed every rank must call this with the same model and data; the
    sets are shared out, and all ranks get the whole result.
    """
    require_count("sets", sets)
    require_seed(seed)
    if sets < 2:
        raise LPKError("sets=1 gives a class of one function, whose complexity is 0; pass at least 2.")
    require_module(model)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise LPKError("model is a DistributedDataParallel, and here each rank trains alone; pass model.module.")
    if not callable(train):
        raise LPKError(f"train is a {type(train).__name__}; it must be a function of (model, data, probes).")
    if isinstance(samples, Dataset) != isinstance(pool, Dataset):
        raise LPKError("Only one of samples and pool is a Dataset; pass two Datasets or two batches.")
    size, available, ranks = _sample_count("samples", samples), _sample_count("pool", pool), Ranks.of(model=model)

    def drawn(index: int) -> Any:
        rows = np.random.default_rng([seed, index]).integers(available, size=size).tolist()
        return Subset(pool, rows) if isinstance(pool, Dataset) else Batch(pool, available).take(rows).data

    def trained(index: int) -> SampledRun:
        with seeded(seed):
            return SampledRun.of(train(copy.deepcopy(model), drawn(index) if index else samples, samples), index + 1)

    def runs() -> Iterator[SampledRun]:
        with progress_bar(progress and ranks.rank == 0, "training sets", total=sets) as bar:
            for found in ranks.map(trained, sets):
                yield found
                del found  # or its kernels would live on while the next run trains
                bar.update()

    return combine(runs(), delta)


def _sample_count(name: str, data: Any) -> int:
    if isinstance(data, DataLoader | IterableDataset):
        raise LPKError(f"{name} is a {type(data).__name__}, which has no rows to draw; pass a batch or a Dataset.")
    sizes = [len(data)] if isinstance(data, Dataset) and isinstance(data, Sized) else possible_sizes(data)
    if not sizes or not sizes[0]:
        raise LPKError(
            f"{name} holds no samples that can be counted; pass a batch of tensors or a Dataset with a length."
        )
    return sizes[0]
