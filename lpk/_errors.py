"""The exception that every refusal raises, and the argument checks that share its wording."""

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real

import torch
from torch import nn

FROM_CHECKPOINTS = "To rank the training samples from checkpoints alone, use lpk.build_index."


class LPKError(Exception):
    """Something lpk was given cannot be used. The message names the cause and the remedy."""


class NotFinite(LPKError):
    """A loss or gradient is NaN or infinite. In mid-run this ends tracking, and is not passed on."""


class LossFailed(LPKError):
    """`loss_fn` raised the exception that is the cause of this one."""


class WrongCount(LPKError):
    """`loss_fn` returned `count` losses, and another number was expected."""

    def __init__(self, message: str, count: int = 0) -> None:
        super().__init__(message)
        self.count = count


class DiskFull(LPKError):
    """A file cannot be written, or will not fit. In mid-run this ends tracking or the recording."""


class MissingExtra(LPKError, ImportError):
    """An optional package is not installed."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` says that memory ran out. torch's allocator for the CPU raises a plain RuntimeError."""
    said_so = isinstance(error, RuntimeError) and any(x in str(error) for x in ("allocate memory", "out of memory"))
    return said_so or isinstance(error, MemoryError | torch.OutOfMemoryError)


def some_of(items: Sequence[object], most: int = 4) -> str:
    """The first of the `items`, for a message: "a, b, c, d and 7 more"."""
    return ", ".join(map(str, items[:most])) + (f" and {len(items) - most} more" if len(items) > most else "")


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise LPKError(f"model is a {type(model).__name__}; it must be a torch.nn.Module.")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise LPKError(f"{name}={value!r} is not known; choose one of {', '.join(map(repr, choices))}.")


def require_fraction(name: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise LPKError(f"{name}={value!r} is out of range; pass a number between 0 and 1, both excluded.")


def require_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise LPKError(f"{name}={value!r} is out of range; pass a whole number of at least 1.")


def checked_place(name: str, value: object, count: int) -> int:
    """An index among a run's `count` probes or samples, from 0. It may be negative, or a tensor as argmax gives."""
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Integral) or not -count <= int(value) < count:
        raise LPKError(f"{name}={value!r} is not one of this run's; pass its place, from 0 to {count - 1}.")
    return int(value) % count


def require_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise LPKError(f"{name}={value!r} is out of range; pass a finite number above 0.")
