"""Building an index shard by shard, or opening the one that a folder has."""

import math
import os
import uuid
import warnings
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from lpk._checkpoints.checkpoint import listed_checkpoints, present_weights
from lpk._checkpoints.keys import plain_name
from lpk._data.batches import LossFn
from lpk._errors import LossFailed, LPKError
from lpk._index.checkpointed_model import CheckpointedModel, indexed_names, unwrapped
from lpk._index.comparing import require_same, require_same_settings
from lpk._index.features import FeatureMaker, data_bytes
from lpk._index.filling import fill, require_room
from lpk._index.index import Index
from lpk._index.sharing import locked, place_in_job
from lpk._index.store import DESCRIPTION, Description, Store, stored_description
from lpk._index.training_set import TrainingSet
from lpk._memory import Budget
from lpk._samples.cutting import BATCH_SIZE, blaming_loss_fn
from lpk._samples.loading import batch_or_loader
from lpk._storage import files

_LEAST_WIDTH, _MOST_WIDTH = 2**10, 2**20
# A shard has up to so many samples, so that a kill loses little; or more, so that there are no more shards than that.
_SHARD = 1024
# The samples whose losses tell one model and `loss_fn` from another.
_FIRST_SAMPLES = 16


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
        sources = listed_checkpoints(checkpoints, [] if stored is None else stored.names_in_folder)
    at_checkpoints = CheckpointedModel(module, names, sources)
    with at_checkpoints.in_use():
        at_checkpoints.survey()
        for widens in _precisions(at_checkpoints, budget, stored):
            try:
                at_checkpoints.start(widens)
                maker = FeatureMaker(at_checkpoints, loss_fn, "train", width, seed, budget)
                source = batch_or_loader(maker.engine.sandbox, train, BATCH_SIZE)
                samples = TrainingSet(source, maker.cutter, seed, stored.batch_size if stored else None)
                own = _described(at_checkpoints, maker, samples, 1 if place is None else place_in_job()[1])
                break
            except LossFailed:  # it may insist on half precision
                if not widens or stored is not None:
                    raise
        if at_checkpoints.would_round and not at_checkpoints.widens:
            warnings.warn(
                "loss_fn fails in float32, so the checkpoints are rounded to the model's dtype.", stacklevel=2
            )
        store = _unnamed_store(own, budget) if place is None else _store_in(place, own, module)
        statistics = fill(store, samples, maker, is_shared=place is not None, progress=progress)
    loader = source if isinstance(source, DataLoader) else None
    return Index(at_checkpoints, loss_fn, loader, store, statistics, budget, progress)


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


def _precisions(model: CheckpointedModel, budget: Budget, stored: Description | None) -> list[bool]:
    """Whether to run a model in half precision on float32 copies: the choices to try, in order."""
    if stored is not None:
        return [stored.widened]
    return [True, False] if model.would_round or 0 < model.bytes_to_widen() <= budget.total else [False]


def _described(model: CheckpointedModel, maker: FeatureMaker, samples: TrainingSet, ranks: int) -> Description:
    """The description of a new index of these `samples`, which so many `ranks` are to build."""
    [first], engine = samples.read([range(min(_FIRST_SAMPLES, samples.size))]), maker.engine
    with blaming_loss_fn("train"):
        losses = torch.cat([engine.losses(batch.to(engine.model.device), model.values) for batch in first.batches])
    # A shard holds its samples twice, as loaded and joined, and its features in float32 and in two copies in float16.
    fitting = engine.budget.work // (8 * maker.width + 2 * data_bytes(first.batches[0]))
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
        first_digest=first.digest(),
        first_losses=losses,
    )


def _unnamed_store(description: Description, budget: Budget) -> Store:
    if description.bytes_for(description.samples) <= budget.total // 2:
        return Store(description, None)
    return Store.temporary(description)


def _store_in(folder: Path, own: Description, module: nn.Module) -> Store:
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
    require_same(folder, stored := files.read(folder / DESCRIPTION, "index"), own, module)
    return Store(stored, folder)
