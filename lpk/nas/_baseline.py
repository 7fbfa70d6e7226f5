"""The loss that a model would have if it ignored its input, and each layer gave every sample its mean output."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.utils.data import DataLoader

from lpk._data.batches import LossFn, map_tensors
from lpk.bounds._training import measured_losses


def loss_and_blind_loss(model: nn.Module, loss_fn: LossFn, loader: DataLoader[Any]) -> tuple[float, float | None]:
    """The mean loss as it is, and with mean outputs. The second is None where that says nothing."""
    means = _MeanOutputs()
    losses = measured_losses(model, _with_outputs(loss_fn, means.add), loader, "loader")
    blind = measured_losses(model, _with_outputs(loss_fn, means.mean_like), loader, "loader")
    # A layer that takes the labels too, and returns the losses, has the same mean loss either way.
    returns_losses = blind.min() == blind.max() and losses.min() < losses.max()
    # There are no sums if `loss_fn` uses the parameters without calling their modules.
    is_known = means.sums and not returns_losses and blind.isfinite().all()
    return float(losses.mean()), float(blind.mean()) if is_known else None


def _with_outputs(loss_fn: LossFn, change: Callable[[Tensor, int], Tensor]) -> LossFn:
    """`loss_fn`, with each floating-point output of a layer replaced by `change(output, its number in the pass)`."""

    def changed(model: nn.Module, batch: Any) -> Tensor:
        numbers = itertools.count()

        def each(output: Tensor) -> Tensor:
            number = next(numbers)
            return change(output, number) if output.is_floating_point() and output.ndim else output

        with ExitStack() as hooks:
            for layer in filter(_has_parameters, model.modules()):
                hooks.enter_context(layer.register_forward_hook(lambda _, __, out: map_tensors(each, out, False)))
            return loss_fn(model, batch)

    return changed


def _has_parameters(module: nn.Module) -> bool:
    return any(True for _ in module.parameters(recurse=False)) or is_parametrized(module)


class _MeanOutputs:
    """The layers' mean outputs over the first axis, kept apart by their number in the pass and their other axes."""

    def __init__(self) -> None:
        self.sums: dict[tuple[int, torch.Size], tuple[Tensor, int]] = {}

    def add(self, output: Tensor, number: int) -> Tensor:
        total, rows = self.sums.get((number, output.shape[1:]), (0, 0))
        self.sums[number, output.shape[1:]] = total + output.float().sum(0), rows + len(output)
        return output

    def mean_like(self, output: Tensor, number: int) -> Tensor:
        total, rows = self.sums.get((number, output.shape[1:])) or (output.float().sum(0), len(output))
        return (total / rows).to(output).expand_as(output).contiguous()
