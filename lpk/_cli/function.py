"""The user's own problem, from FILE.py:FUNCTION."""

import contextlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lpk import _torch
from lpk._cli.files import MOST_TEXT_BYTES, require_file
from lpk._cli.problem import Problem, mini_batches, size
from lpk._errors import LossFailed, LPKError
from lpk._gradients.batches import Batch
from lpk._gradients.engine import Engine

SAMPLES, STEPS = 128, 30
_PROBES = 8
_MODULE = "_lpk_checked_file"
_EXPECTED = "(model, loss_fn, train), or (model, loss_fn, train, held_out), or a dict with those keys"
_SYNONYMS = {"loss": "loss_fn", "data": "train", "test": "held_out", "val": "held_out", "probes": "held_out"}


def split(target: str) -> tuple[Path, str]:
    file, _, name = target.rpartition(":")
    if not file.endswith(".py") or not name:
        raise LPKError(f"{target} names no function. Pass FILE.py:FUNCTION, where FUNCTION returns {_EXPECTED}.")
    require_file(Path(file), "a Python file", MOST_TEXT_BYTES, "Load the data from a file of its own.")
    return Path(file).absolute(), name


@contextlib.contextmanager
def running(path: Path) -> Iterator[None]:
    """The file sees what it would as a script, and what its code raises becomes bad input, with the line."""
    search_path, arguments = sys.path, sys.argv
    sys.path, sys.argv = [str(path.parent), *sys.path], [str(path)]
    try:
        yield
    except (Exception, SystemExit) as raised:
        error = raised.__cause__ if isinstance(raised, LossFailed) and raised.__cause__ else raised
        if isinstance(error, LPKError):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((frame for frame in reversed(frames) if frame.filename == str(path)), None)
        where = f"{path.name}, line {frame.lineno}" if frame else f"Checking {path.name}"
        raise LPKError(f"{where}: {type(error).__name__}: {error}") from error
    finally:
        sys.path, sys.argv = search_path, arguments


def problem(path: Path, name: str, samples: int | None) -> Problem:
    torch.manual_seed(0)
    model, loss_fn, train, held_out = _parts(_function(path, name)(), f"{name}()")
    if isinstance(loss_fn, _torch.LossModule):
        raise LPKError(
            f"loss_fn is a {type(loss_fn).__name__}, which takes outputs and targets; it must take (model, batch). "
            'Wrap it, as in lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], reduction="none").'
        )
    engine = Engine.of(model, loss_fn)
    model.eval()
    train = _subsample(engine, train, "train", samples or SAMPLES)
    held_out = [] if held_out is None else _subsample(engine, held_out, "held_out", samples or SAMPLES)
    parameters = sum(parameter.numel() for parameter in engine.model.parameters.values())
    description = (
        f"{type(model).__name__} with {parameters} trainable parameters, from {path.name}:{name}: "
        f"{size(train)} training and {size(held_out)} held-out samples (up to {samples or SAMPLES} of each are taken)."
    )
    return Problem(description, model, loss_fn, train, held_out, _PROBES, STEPS, largest_rate=0.1)


def _function(path: Path, name: str) -> Any:
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    assert spec is not None and spec.loader is not None  # every .py file has both
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not callable(found := getattr(module, name, None)):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == _MODULE]
        raise LPKError(f"{path.name} has no function {name!r}; it defines {', '.join(defined) or 'none'}.")
    return found


def _parts(returned: Any, call: str) -> tuple[Any, Any, Any, Any]:
    if isinstance(returned, Mapping):
        named = {_SYNONYMS.get(key, key): value for key, value in returned.items()}
        if len(named) != len(returned) or set(named) - {"held_out"} != {"model", "loss_fn", "train"}:
            raise LPKError(f"{call} returned the keys {list(returned)}; it must return {_EXPECTED}.")
        return named["model"], named["loss_fn"], named["train"], named.get("held_out")
    if not isinstance(returned, tuple | list) or len(returned) not in (3, 4):
        seen = f"{len(returned)} values" if isinstance(returned, tuple | list) else f"a {type(returned).__name__}"
        raise LPKError(f"{call} returned {seen}; it must return {_EXPECTED}.")
    model, loss_fn, train, held_out = (*returned, None)[:4]
    if isinstance(train, Tensor) and isinstance(held_out, Tensor) and train.shape[1:] != held_out.shape[1:]:
        return model, loss_fn, (train, held_out), None  # not two sets of one kind, so inputs and their targets
    return model, loss_fn, train, held_out


def _subsample(engine: Engine, data: Any, what: str, samples: int) -> list[Batch]:
    """Random rows of a batch or a Dataset, or the first that a DataLoader gives."""
    if isinstance(data, Dataset):
        indexed = isinstance(data, Sized) and not isinstance(data, IterableDataset) and len(data) > 0
        data = DataLoader(data, samples, shuffle=indexed)
    batches: list[Batch] = []
    for item in data if isinstance(data, DataLoader) else [data]:
        batch = engine.batch(item, what)
        rows = np.random.default_rng(0).permutation(batch.size)[: samples - size(batches)]
        if len(rows) > 1 or not batches or batches[0].size == 1:  # BatchNorm refuses a last batch of one
            batches += mini_batches(batch.take(rows) if batch.cuttable else batch)
        if samples - size(batches) <= (batches[0].size > 1):
            break
    if not batches:
        raise LPKError(f"{what} is empty; it needs at least one sample.")
    engine.losses(batches[0])
    return batches
