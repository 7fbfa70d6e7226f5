"""Building an index shard by shard, or opening the one that a folder has."""

import math
import os
import uuid
import warnings
from collections.abc import Callable
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

from torch import nn
from torch.utils.data import DataLoader

from lpk._checkpoints.checkpoint import listed_checkpoints, present_weights
from lpk._checkpoints.keys import plain_name
from lpk._checkpoints.libraries import indexed_adapter
from lpk._data.batches import LossFn
from lpk._errors import LossFailed, LPKError
from lpk._index.checkpointed_model import CheckpointedModel
from lpk._index.comparing import require_same, require_same_settings
from lpk._index.features import FeatureMaker
from lpk._index.filling import fill, require_room
from lpk._index.index import Index
from lpk._index.sharing import locked, place_in_job
from lpk._index.store import DESCRIPTION, FIRST_SAMPLES, Description, Store, stored_description
from lpk._index.training_set import TrainingSet
from lpk._index.unwrapping import indexed_names, unwrapped
from lpk._isolation.values import widened_bytes
from lpk._memory import Budget
from lpk._samples.cutting import BATCH_SIZE
from lpk._samples.loading import batch_or_loader
from lpk._storage import files
from lpk._storage.fingerprint import RunningFingerprint

_LEAST_WIDTH, _MOST_WIDTH = 2**10, 2**20
# A shard has up to so many samples, so that a kill loses little; or more, so that there are no more shards than that.
_SHARD = 1024
_T = TypeVar("_T")


def build_index(
    model: nn.Module,
    loss_fn: LossFn,
    train: Any,
    *,
    checkpoints: Any = None,
    folder: files.PathLike | None = None,
    parameters: Any = None,
    width: int = 16384,
    seed: int = 0,
    memory_budget: int | None = None,
    progress: bool = True,
) -> Index:
    """Sketch each training sample's gradients at some checkpoints into `width` numbers, for `index.query(probes)`.

    `model` supplies the architecture and whatever the checkpoints leave frozen, and is left as it was. `train` is a
    batch, a Dataset or a DataLoader, and is read in the dataset's order. `checkpoints` is a trainer's folder; a list
    of state dicts, paths, or functions that return a state dict; or None for the model's present weights.
    `parameters` has `fnmatch` patterns of those to use, by default all that require a gradient. The index is kept in
    `folder`, where the same call opens it again, and first finishes it if it was cut short.
    """
    width, seed = _checked_settings(width, seed)
    budget, place = Budget.of(memory_budget), None if folder is None else _checked_folder(folder)
    stored = None if place is None else stored_description(place)
    if place is not None and stored is not None:
        require_same_settings(place, stored, width, seed)
    module, names = unwrapped(model), indexed_names(model, parameters)
    if checkpoints is None:
        sources = [present_weights(module, names)]
    else:
        found_earlier = [] if stored is None else stored.names_in_folder
        sources = listed_checkpoints(checkpoints, found_earlier, indexed_adapter(module, names)[0])
    at_checkpoints = CheckpointedModel(module, names, sources)

    def begin(widens: bool) -> tuple[FeatureMaker, TrainingSet, Description]:
        at_checkpoints.start(widens)
        maker = FeatureMaker(at_checkpoints, loss_fn, "train", width, seed, budget)
        source = batch_or_loader(maker.engine.sandbox, train, BATCH_SIZE)
        samples = TrainingSet(source, maker.cutter, seed, stored.batch_size if stored else None, budget.work // 4)
        return maker, samples, _described(at_checkpoints, maker, samples, 1 if place is None else place_in_job()[1])

    with at_checkpoints.in_use():
        at_checkpoints.survey()
        maker, samples, own = begin(stored.widened) if stored else _in_best_precision(begin, at_checkpoints, budget)
        store = _unnamed_store(own, budget) if place is None else _store_in(place, own)
        statistics = fill(store, samples, maker, is_shared=place is not None, progress=progress)
    return Index(
        at_checkpoints, loss_fn, train if isinstance(train, DataLoader) else None, store, statistics, budget, progress
    )


def _checked_settings(width: Any, seed: Any) -> tuple[int, int]:
    if not (isinstance(width, Integral) and _LEAST_WIDTH <= int(width) <= _MOST_WIDTH and math.sqrt(width) % 1 == 0):
        raise LPKError(
            f"width={width!r} is out of range; pass a square number from {_LEAST_WIDTH} to {_MOST_WIDTH}, such as 4096."
        )
    if isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= int(seed) < 2**32:
        raise LPKError(f"seed={seed!r} is out of range; pass a whole number from 0 to 2**32 - 1.")
    return int(width), int(seed)


def _checked_folder(folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise LPKError(f"folder is a {type(folder).__name__}; pass the path of a folder for the index, or None.")
    if (path := Path(folder).expanduser().absolute()).exists() and not path.is_dir():
        raise LPKError(f"{path} is a file; pass the path of a folder for the index.")
    return path


def _in_best_precision(begin: Callable[[bool], _T], model: CheckpointedModel, budget: Budget) -> _T:
    """`begin(widens)`: on float32 copies of a model in half precision, if they fit or the checkpoints need them."""
    if model.would_round or 0 < widened_bytes(model.tracked.module) <= budget.total:
        with suppress(LossFailed):  # it may insist on half precision; any other fault comes up again
            return begin(True)
    begun = begin(False)
    if model.would_round:
        warnings.warn("loss_fn fails in float32, so the checkpoints are rounded to the model's dtype.", stacklevel=3)
    return begun


def _described(model: CheckpointedModel, maker: FeatureMaker, samples: TrainingSet, ranks: int) -> Description:
    """The description of a new index of these `samples`, which so many `ranks` are to build."""
    first = RunningFingerprint()
    for chunks in samples.read([range(min(FIRST_SAMPLES, samples.size))]):
        for chunk in chunks:
            first.add(chunk.columns())
    fitting = maker.engine.budget.work // (8 * maker.width)  # features in float32, and two copies in float16
    return Description(
        token=uuid.uuid4().hex,
        samples=samples.size,
        shard_size=max(1, min(fitting, max(_SHARD, samples.size // _SHARD), math.ceil(samples.size / ranks))),
        batch_size=samples.batch_size,
        width=maker.width,
        seed=maker.seed,
        widened=model.widens,
        parameters={plain_name(name): list(parameter.shape) for name, parameter in model.tracked.parameters.items()},
        checkpoints=[checkpoint.name for checkpoint in model.checkpoints],
        found_in=model.checkpoints[0].found_in,
        digests=model.digests,
        frozen=model.frozen,
        first_digest=str(first),
    )


def _unnamed_store(description: Description, budget: Budget) -> Store:
    if description.bytes_for(description.samples) <= budget.total // 2:
        return Store(description, None)
    return Store.temporary(description)


def _store_in(folder: Path, own: Description) -> Store:
    """The store in `folder`: a new one of the description `own`, or the one that is there if it is of the same."""
    if not (folder / DESCRIPTION).exists():
        require_room(own, own.samples, next(parent for parent in (folder, *folder.parents) if parent.exists()))
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with locked(folder, "description"):
                if not (folder / DESCRIPTION).exists():  # another rank may have come first
                    files.write(folder / DESCRIPTION, "index", own)
        except OSError as error:
            raise LPKError(f"Could not keep the index in {folder}: {error.strerror}.") from error
    require_same(folder, stored := files.read(folder / DESCRIPTION, "index"), own)
    return Store(stored, folder)
