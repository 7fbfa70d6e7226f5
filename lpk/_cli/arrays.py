"""The built-in problem: a two-layer classifier, on scikit-learn's digits or on the arrays of an .npz file."""

import math
import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from lpk._cli.files import MOST_DATA_BYTES, require_file
from lpk._cli.problem import Problem, mini_batches
from lpk._errors import LPKError
from lpk._gradients.batches import Batch
from lpk._memory import format_bytes

SAMPLES, STEPS = 600, 100
MOST_FEATURES = 16_384
_WIDTH, _INPUT_NORM = 64, 4.0
_SAVE = "Save it with numpy.savez(path, x=x, y=y)."
# What zipfile and numpy raise between them on a damaged archive.
_DAMAGE = (OSError, ValueError, EOFError, MemoryError, RuntimeError, OverflowError, SyntaxError, TypeError)


def problem(path: Path | None, samples: int | None) -> Problem:
    """A random third of the data is held out, up to half as many samples as are trained on."""
    if path is None:
        from sklearn.datasets import load_digits

        source, (x, y) = "scikit-learn's digits", load_digits(return_X_y=True)
    else:
        source, (x, y) = str(path), _read(path)
    x, y = _checked_inputs(x, source), _checked_labels(y, len(x), source)
    train = min(samples or SAMPLES, math.ceil(2 * len(x) / 3))
    rows = np.random.default_rng(0).permutation(len(x))[: train + (train + 1) // 2]
    inputs, (classes, labels) = _scaled(x[rows].reshape(len(rows), -1), train), np.unique(y[rows], return_inverse=True)
    if len(classes) < 2:
        raise LPKError(f"The {len(rows)} samples drawn from {source} all have one label; a classifier needs two.")

    torch.manual_seed(0)
    first, last = nn.Linear(inputs.shape[1], _WIDTH), nn.Linear(_WIDTH, len(classes))
    nn.init.normal_(first.weight, std=1 / _INPUT_NORM)
    whole = Batch((inputs, torch.from_numpy(labels)), len(rows))
    return Problem(
        description=f"A {inputs.shape[1]}-{_WIDTH}-{len(classes)} tanh network on {source}: "
        f"{train} training and {len(rows) - train} held-out samples, drawn at random from {len(x)}.",
        model=nn.Sequential(first, nn.Tanh(), last),
        loss_fn=_half_brier_score,
        train=mini_batches(whole.take(range(train))),
        held_out=mini_batches(whole.take(range(train, len(rows)))),
        probes=SAMPLES,
        steps=STEPS,
        largest_rate=0.5,
    )


def _half_brier_score(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    """It lies in [0, 1], as the bound assumes and cross-entropy does not."""
    x, y = batch
    probabilities = model(x).softmax(1)
    return (probabilities - nn.functional.one_hot(y, probabilities.shape[1])).square().sum(1) / 2


def _read(path: Path) -> tuple[np.ndarray, np.ndarray]:
    smaller = "Save a part of the samples; only a subsample is used."
    require_file(path, "an .npz file", MOST_DATA_BYTES, smaller)
    if not zipfile.is_zipfile(path):
        raise LPKError(f"{path} is not an .npz archive, or is cut short; pickles are never loaded. {_SAVE}")
    try:
        with zipfile.ZipFile(path) as archive:
            members = {entry.filename.lower().removesuffix(".npy"): entry for entry in archive.infolist()}
            names = next((pair for pair in (("x", "y"), ("x_train", "y_train")) if set(pair) <= set(members)), None)
            if names is None:
                found = ", ".join(list(members)[:8]) or "nothing"
                raise LPKError(f"{path} holds {found}; it needs x and y, or x_train and y_train. {_SAVE}")
            if (size := sum(members[name].file_size for name in names)) > MOST_DATA_BYTES:
                limit = format_bytes(MOST_DATA_BYTES)
                raise LPKError(f"{path} unpacks to {format_bytes(size)}, and the limit is {limit}. {smaller}")
            x, y = (np.lib.format.read_array(archive.open(members[name]), allow_pickle=False) for name in names)
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
        if "allow_pickle" in str(error):
            raise LPKError(
                f"{path} holds pickled objects, which are never loaded. Save x and y as arrays of numbers."
            ) from error
        raise LPKError(f"{path} is damaged ({error}). {_SAVE}") from error
    return x, y


def _checked_inputs(x: np.ndarray, source: str) -> np.ndarray:
    if x.dtype.kind not in "biuf":
        raise LPKError(f"x in {source} has dtype {x.dtype}; it must hold real numbers.")
    if x.ndim == 0 or len(x) < 3 or not x.size:
        raise LPKError(f"x in {source} has shape {x.shape}; it needs 3 or more rows or images along its first axis.")
    if x[0].size > MOST_FEATURES:
        raise LPKError(
            f"x in {source} has {x[0].size} values a sample, and the limit is {MOST_FEATURES}. "
            "Shrink the samples, or check a model of your own with `lpk verify FILE.py:FUNCTION`."
        )
    if not (finite := np.isfinite(x).reshape(len(x), -1).all(1)).all():
        raise LPKError(f"x in {source} is NaN or infinite in sample {finite.argmin()}. Fill in or drop such samples.")
    return x


def _checked_labels(y: np.ndarray, samples: int, source: str) -> np.ndarray:
    """Shape (samples,), from a vector, a column, a row or one-hot rows."""
    if y.dtype.kind not in "biufUS":
        raise LPKError(f"y in {source} has dtype {y.dtype}; labels must be whole numbers or strings.")
    if y.size == samples and samples in y.shape:
        y = y.reshape(samples)
    elif y.ndim == 2 and len(y) == samples and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)
    else:
        raise LPKError(f"y in {source} has shape {y.shape}; it needs one label for each of the {samples} rows of x.")
    if y.dtype.kind == "f" and not (whole := np.isfinite(y) & (y == y.round())).all():
        raise LPKError(
            f"y in {source} is {y[whole.argmin()]} in sample {whole.argmin()}; labels must be whole numbers. "
            "For regression, check a model of your own with `lpk verify FILE.py:FUNCTION`."
        )
    return y


def _scaled(x: np.ndarray, train: int) -> Tensor:
    """Features of equal range, centred, in rows of a fixed mean square norm: one learning rate then suits any data."""
    x = x.astype(np.float64)
    largest = np.abs(x).max(0)
    x /= np.where(largest > 0, largest, 1)  # first, so that nothing below overflows
    spread = np.ptp(x[:train], axis=0)
    x = (x - x[:train].mean(0)) / np.where(spread > 0, spread, np.inf)
    return torch.from_numpy(x * _INPUT_NORM / (math.sqrt((x[:train] ** 2).sum(1).mean()) or 1)).float()
