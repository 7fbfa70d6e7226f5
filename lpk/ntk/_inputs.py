"""Arrays from the user: checked once, computed on in float64, and handed back in their own precision."""

import math
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from lpk._errors import LPKError
from lpk._torch.devices import where_float64_works

Array: TypeAlias = Any  # a tensor, a NumPy array or nested lists of numbers


def as_tensor(name: str, value: Array, *, finite: bool = True) -> Tensor:
    """A detached, real, non-empty tensor of the value's own dtype and device, or on the CPU if that lacks float64."""
    if isinstance(value, Tensor):
        tensor = where_float64_works(value.detach())
    else:
        try:
            # The copy accepts read-only and reversed arrays, which torch does not.
            tensor = torch.from_numpy(np.array(value, order="C"))
        except (TypeError, ValueError, RuntimeError) as error:
            raise LPKError(
                f"{name} is a {type(value).__name__} that does not form an array of numbers; "
                "pass a tensor or a NumPy array."
            ) from error
    if tensor.is_complex():
        raise LPKError(f"{name} has dtype {tensor.dtype}; pass real numbers.")
    if tensor.numel() == 0:
        raise LPKError(f"{name} has shape {tuple(tensor.shape)} and so is empty; pass at least one value.")
    if finite and not tensor.isfinite().all():
        raise LPKError(f"{name} holds NaN or infinite values; remove or replace them.")
    return tensor


def result_dtype(*tensors: Tensor | None) -> torch.dtype:
    """float64 if any of the tensors is, and float32 otherwise."""
    return torch.float64 if any(t is not None and t.dtype == torch.float64 for t in tensors) else torch.float32


def as_samples(name: str, value: Array, *, spatial: bool = False) -> Tensor:
    """The argument `name` as vectors, shape (n, features), or with `spatial` as grids, (n, channels, *positions)."""
    x = as_tensor(name, value)
    if spatial and x.ndim < 3:
        raise LPKError(
            f"{name} has shape {tuple(x.shape)}; it must be (samples, channels, *positions) with at least one "
            "spatial axis. Add the missing axis, or use ntk.mlp for vectors."
        )
    if not spatial and x.ndim != 2:
        raise LPKError(f"{name} has shape {tuple(x.shape)}; it must be (samples, features). Reshape it to two axes.")
    return x


def as_sample_pair(x1: Array, x2: Array | None, *, spatial: bool = False) -> tuple[Tensor, Tensor | None]:
    """Two sets of samples that one network could take, on the first one's device."""
    first = as_samples("x1", x1, spatial=spatial)
    if x2 is None:
        return first, None
    second = as_samples("x2", x2, spatial=spatial)
    if first.shape[1:] != second.shape[1:]:
        raise LPKError(
            f"Samples of shape {tuple(first.shape[1:])} cannot be paired with samples of shape "
            f"{tuple(second.shape[1:])}; pass two sets that differ only in their first axis."
        )
    return first, second.to(first.device)


def as_gram(name: str, value: Array) -> Tensor:
    """The argument `name` as a symmetric matrix, shape (n, n), in float32 or float64."""
    if hasattr(value, "nngp"):
        raise LPKError(f"{name} holds two kernels and one is needed; pass its .ntk or its .nngp.")
    gram = as_tensor(name, value)
    if gram.ndim != 2 or gram.shape[0] != gram.shape[1]:
        raise LPKError(
            f"{name} has shape {tuple(gram.shape)}; it must be (n, n). Pass the kernel of the samples with "
            "themselves, traced over outputs if it has output axes."
        )
    gram = gram.to(result_dtype(gram))
    if (gram - gram.T).abs().max() > 1e-4 * gram.abs().max():
        raise LPKError(f"{name} is not symmetric; pass the kernel of one set of samples with itself.")
    return gram


def require_non_negative(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise LPKError(f"{name}={value!r} is out of range; pass a finite number of at least 0.")
