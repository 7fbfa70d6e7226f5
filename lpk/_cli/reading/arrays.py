"""The data for the built-in network: the arrays of an .npz file, or scikit-learn's digits."""

import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

from lpk._cli.files import MOST_DATA_BYTES, require_file
from lpk._cli.verifying.network import MOST_FEATURES, Data
from lpk._errors import LPKError
from lpk._memory import format_bytes

_SAVE = "Save it with numpy.savez(path, x=x, y=y)."
# What zipfile and numpy raise between them on a damaged archive.
_DAMAGE = (OSError, ValueError, EOFError, MemoryError, RuntimeError, OverflowError, SyntaxError, TypeError)


def read(path: Path | None) -> Data:
    if path is None:
        from sklearn.datasets import load_digits

        source, (x, y) = "scikit-learn's digits", load_digits(return_X_y=True)
    else:
        source, (x, y) = str(path), _read_npz(path)
    x = _checked_inputs(x, source)
    return Data(source, lambda rows: x[rows].reshape(len(rows), -1), _checked_labels(y, len(x), source))


def _read_npz(path: Path) -> tuple[np.ndarray, np.ndarray]:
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
    """The labels in shape (samples,), from a vector, a column, a row or one-hot rows."""
    if y.dtype.kind not in "biufUS":
        raise LPKError(f"y in {source} has dtype {y.dtype}; targets must be numbers or strings.")
    if y.size == samples and samples in y.shape:
        y = y.reshape(samples)
    elif y.ndim == 2 and len(y) == samples and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)
    else:
        raise LPKError(f"y in {source} has shape {y.shape}; it needs one label for each of the {samples} rows of x.")
    if y.dtype.kind == "f" and not (finite := np.isfinite(y)).all():
        raise LPKError(f"y in {source} is {y[finite.argmin()]} in sample {finite.argmin()}. Drop such samples.")
    return y
