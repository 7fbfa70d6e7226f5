"""BatchNorm's running statistics as functions of the weights, since a removal moves them too."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lpk import _torch
from lpk._restoring import restoring
from lpk._weights import Weights

_T = TypeVar("_T")


@dataclass(frozen=True)
class Observed:
    """A batch's mean and variance, shape (2, channels), of which a module's running ones took in this `share`."""

    module: str
    values: Tensor
    share: float


def _norms(model: nn.Module) -> dict[str, Any]:
    return {n: m for n, m in model.named_modules() if isinstance(m, _torch.BatchNorm) and m.running_mean is not None}


def _hooked(model: nn.Module, hook: Callable[[str, Any, Tensor], Tensor | None], work: Callable[[], _T]) -> _T:
    handles = [
        module.register_forward_hook(lambda norm, args, _, name=name: hook(name, norm, args[0]), prepend=True)
        for name, module in _norms(model).items()
    ]
    return restoring(lambda: [handle.remove() for handle in handles], work)


def running_statistics(model: nn.Module) -> Weights:
    """By module, as leaves of shape (2, channels)."""
    return {n: torch.stack([m.running_mean, m.running_var]).requires_grad_() for n, m in _norms(model).items()}


def with_statistics(model: nn.Module, statistics: Weights, work: Callable[[], _T]) -> _T:
    """Run `work` in eval mode as a function of `statistics`. torch's own function has no derivative in them."""

    def normalized(name: str, norm: Any, x: Tensor) -> Tensor:
        shape = (-1,) + (1,) * (x.ndim - 2)
        mean, variance = (row.view(shape) for row in statistics[name])
        normal = (x - mean) * (variance + norm.eps).rsqrt()
        return normal * norm.weight.view(shape) + norm.bias.view(shape) if norm.affine else normal

    return _hooked(model, normalized, work)


def observing(model: nn.Module, work: Callable[[], _T]) -> tuple[_T, list[Observed]]:
    """Run the training pass `work`. Also returns what the running statistics took in from the weights, latest first."""
    found: list[Observed] = []

    def observe(name: str, norm: Any, x: Tensor) -> None:
        if norm.training and x.requires_grad:
            variance, mean = torch.var_mean(x.to(norm.running_mean.dtype), [0, *range(2, x.ndim)])
            share = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
            found.append(Observed(name, torch.stack([mean, variance]), share))

    return _hooked(model, observe, work), found[::-1]
