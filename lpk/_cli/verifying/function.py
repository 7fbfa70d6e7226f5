"""The user's own problem, from FILE.py:FUNCTION."""

import contextlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lpk import _torch
from lpk._cli.files import MOST_TEXT_BYTES, require_file
from lpk._cli.verifying.problem import Problem, Subsample
from lpk._data.batches import Batch
from lpk._data.loaders import FetchedBatch, LoaderListener
from lpk._errors import LossFailed, LPKError
from lpk._gradients.engine import Engine
from lpk._interrupts import interruptible
from lpk._run.figures import Source
from lpk._samples.cutting import Cutter
from lpk.bounds._drawing import ids_drawn_on, places_drawn

SAMPLES, STEPS = 128, 30
_PROBES = 8
_MODULE = "_lpk_checked_file"
_EXPECTED = "(model, loss_fn, train), or (model, loss_fn, train, held_out), or a dict with those keys"
_SYNONYMS = {"loss": "loss_fn", "data": "train", "test": "held_out", "val": "held_out", "probes": "held_out"}


def split_target(target: str) -> tuple[Path, str]:
    file, _, name = target.rpartition(":")
    if not file.endswith(".py") or not name:
        raise LPKError(f"{target} names no function. Pass FILE.py:FUNCTION, where FUNCTION returns {_EXPECTED}.")
    require_file(Path(file), "a Python file", MOST_TEXT_BYTES, "Load the data from a file of its own.")
    return Path(file).absolute(), name


@contextlib.contextmanager
def as_script(path: Path) -> Iterator[None]:
    """Let the file see what it would as a script. What its code raises becomes an LPKError that gives the line."""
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
    """Call the function `name` of the file, and draw up to `samples` from each set of data that it returns."""
    torch.manual_seed(0)
    model, loss_fn, train, held_out = _unpacked(_imported_function(path, name)(), f"{name}()")
    if isinstance(loss_fn, _torch.LossModule):
        raise LPKError(
            f"loss_fn is a {type(loss_fn).__name__}, which takes outputs and targets; it must take (model, batch). "
            'Wrap it, as in lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], reduction="none").'
        )
    engine = Engine.of(model, loss_fn, None)
    model.eval()
    train, total = _subsample(engine, train, "train", most := samples or SAMPLES)
    held_out = Subsample([], np.arange(0)) if held_out is None else _subsample(engine, held_out, "held_out", most)[0]
    parameters = sum(parameter.numel() for parameter in engine.model.parameters.values())
    description = (
        f"{type(model).__name__} with {parameters} trainable parameters, from {path.name}:{name}: "
        f"{len(train)} training and {len(held_out)} held-out samples (up to {most} of each are taken)."
    )
    source = Source(train.rows.tolist(), total, [], None, None)
    return Problem(description, model, loss_fn, train, held_out, source, _PROBES, STEPS, largest_rate=0.1)


def _imported_function(path: Path, name: str) -> Any:
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    assert spec is not None and spec.loader is not None  # every .py file has both
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not callable(found := getattr(module, name, None)):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == _MODULE]
        raise LPKError(f"{path.name} has no function {name!r}; it defines {', '.join(defined) or 'none'}.")
    return found


def _unpacked(returned: Any, call: str) -> tuple[Any, Any, Any, Any]:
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


def _subsample(engine: Engine, data: Any, what: str, samples: int) -> tuple[Subsample, int]:
    """Draw random rows in their order, or the first of a stream. Also return how many there are, as far as known."""
    if isinstance(data, Dataset):
        data = DataLoader(data, samples)
    if not isinstance(data, DataLoader):
        batch = Cutter(engine, what).sized(data)
        rows = places_drawn(batch.size, samples if batch.cuttable else batch.size)
        drawn, total = Subsample([batch.take(rows) if batch.cuttable else batch], rows), batch.size
    elif ids := ids_drawn_on(data):
        drawn, total = _fetched(engine, data, np.array(ids)[places_drawn(len(ids), samples)], what), len(data.dataset)  # type: ignore[arg-type]
    else:
        drawn = _first_of_stream(engine, data, what, samples)
        total = len(drawn)
    if not drawn.batches:
        raise LPKError(f"{what} is empty; it needs at least one sample.")
    engine.losses(drawn.batches[0])
    return drawn, total


def _fetched(engine: Engine, loader: DataLoader[Any], rows: np.ndarray, what: str) -> Subsample:
    """Fetch `rows` as `loader` makes its batches, and put back in order any that its `collate_fn` reorders."""
    size = loader.batch_size or getattr(loader.sampler, "batch_size", None) or 32
    lists = [own.tolist() for own in np.array_split(rows, max(1, len(rows) // size))]  # never a last batch of one
    order: dict[str, Any] = {"batch_sampler": lists} if loader.batch_sampler else {"batch_size": None, "sampler": lists}
    listener = LoaderListener(DataLoader(loader.dataset, collate_fn=loader.collate_fn, **order))
    with listener.listening(), interruptible():
        found = [listener.identify(data, lambda: 0) for data in listener.loader]
    pieces = [_in_order(engine, fetched, what) for fetched in found if fetched is not None]
    return Subsample([batch for batch, _ in pieces], np.concatenate([own for _, own in pieces] or [rows[:0]]))


def _in_order(engine: Engine, fetched: FetchedBatch, what: str) -> tuple[Batch, np.ndarray]:
    if fetched.mistake is not None:
        raise fetched.mistake
    batch, rows = Cutter(engine, what).sized(fetched.data), fetched.ids.numpy()
    if batch.size != len(rows):
        raise LPKError(f"A batch of {len(rows)} samples from {what} has {batch.size} losses; it needs one for each.")
    return (batch.take(rows.argsort()), np.sort(rows)) if batch.cuttable else (batch, rows)


def _first_of_stream(engine: Engine, loader: DataLoader[Any], what: str, samples: int) -> Subsample:
    batches, count = list[Batch](), 0
    for item in loader:
        batch = Cutter(engine, what).sized(item)
        size = min(batch.size, samples - count) if batch.cuttable else batch.size
        if size == 1 and batches and batches[0].size > 1:  # BatchNorm refuses a last batch of one
            break
        batches.append(batch.take(range(size)) if batch.cuttable else batch)
        if (count := count + size) >= samples:
            break
    return Subsample(batches, np.arange(count))
