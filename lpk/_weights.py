"""Tensors by parameter name, and the precision at which they are multiplied and compared."""

import functools
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

Weights = dict[str, Tensor]
# A diagonal metric: for each parameter a number, or a tensor of its shape. A parameter left out has weight 0.
Metric = Mapping[str, float | Tensor]


@functools.cache
def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return `dtype`, widened to at least float32: products are never taken in half precision."""
    return torch.promote_types(dtype, torch.float32)


def flat_gradients(names: Iterable[str], grads: Iterable[Tensor | None], copy: bool = False) -> Weights:
    """Return autograd's `grads` by name, dense and flattened, without those that are None."""
    flat = Weights()
    for name, grad in zip(names, grads, strict=True):
        if grad is not None:
            grad = grad.detach() if grad.requires_grad else grad
            grad = grad if grad.layout is torch.strided else grad.to_dense()
            flat[name] = grad.flatten().to(working_dtype(grad.dtype), copy=copy)
    return flat


def add_named(sums: Weights, name: str, amount: Tensor) -> None:
    """Add `amount` to the entry `name`, which may be new. No tensor is written to."""
    sums[name] = sums[name] + amount if name in sums else amount


def summed_by_name(amounts: Iterable[tuple[str, Tensor]]) -> Weights:
    sums = Weights()
    for name, amount in amounts:
        add_named(sums, name, amount)
    return sums


def rounding_tolerance(epsilon: float) -> float:
    """Return the relative difference that rounding can put between two ways of computing one gradient."""
    return max(epsilon, min(epsilon ** (2 / 3), 1e-3))


def distance(weights: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> float:
    """Return the Euclidean distance from `weights` to the tensors of the same names among `others`."""
    parts = [torch.dist(own.detach().to(working_dtype(own.dtype)), others[n].detach()) for n, own in weights.items()]
    return float(torch.stack(parts).norm())
