"""BatchNorm's running statistics as functions of the weights, since a removal moves them too."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lpk import _torch
from lpk._interrupts import uninterrupted
from lpk._weights import Weights


@dataclass(frozen=True)
class Observed:
    """A batch's mean and variance, shape (2, channels), of which a module's running ones took in this `share`."""

    module: str
    values: Tensor
    share: float


def _norms(model: nn.Module) -> dict[str, Any]:
    return {n: m for n, m in model.named_modules() if isinstance(m, _torch.BatchNorm) and m.running_mean is not None}


@contextmanager
def _hooked(model: nn.Module, hook: Callable[[str, Any, Any, Tensor], Tensor | None]) -> Iterator[None]:
    """A block in which `hook` is a forward hook of each BatchNorm, and gets the module's name first."""
    with uninterrupted(), ExitStack() as handles:
        for name, module in _norms(model).items():
            handles.enter_context(module.register_forward_hook(partial(hook, name), prepend=True))
        yield


def running_statistics(model: nn.Module) -> Weights:
    """Each BatchNorm's running mean and variance by its name, as a leaf of shape (2, channels)."""
    return {n: torch.stack([m.running_mean, m.running_var]).requires_grad_() for n, m in _norms(model).items()}


def normalized_by(model: nn.Module, statistics: Weights) -> AbstractContextManager[None]:
    """A block in which each BatchNorm's output is a function of `statistics`. torch's own has no derivative in them."""

    def normalized(name: str, norm: Any, args: Any, output: Tensor) -> Tensor:
        shape = (-1,) + (1,) * ((x := args[0]).ndim - 2)
        mean, variance = (row.view(shape) for row in statistics[name])
        normal = (x - mean) * (variance + norm.eps).rsqrt()
        return normal * norm.weight.view(shape) + norm.bias.view(shape) if norm.affine else normal

    return _hooked(model, normalized)


def observing(model: nn.Module, found: list[Observed]) -> AbstractContextManager[None]:
    """A block that adds to `found`, latest first, what the running statistics take in from the weights."""

    def observe(name: str, norm: Any, args: Any, output: Tensor) -> None:
        if norm.training and (x := args[0]).requires_grad:
            variance, mean = torch.var_mean(x.to(norm.running_mean.dtype), [0, *range(2, x.ndim)])
            share = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
            found.insert(0, Observed(name, torch.stack([mean, variance]), share))

    return _hooked(model, observe)
