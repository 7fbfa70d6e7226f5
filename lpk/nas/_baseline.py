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

_Key = tuple[int, torch.Size]  # an output's number in the pass, and its shape after the first axis


def loss_and_blind_loss(model: nn.Module, loss_fn: LossFn, loader: DataLoader[Any]) -> tuple[float, float | None]:
    """The mean loss as it is, and with mean outputs. The second is None where that says nothing."""
    sums: dict[_Key, tuple[Tensor, int]] = {}  # over the first axis, with the number of rows

    def add(output: Tensor, key: _Key) -> Tensor:
        total, rows = sums.get(key, (0, 0))
        sums[key] = total + output.float().sum(0), rows + len(output)
        return output

    def mean_like(output: Tensor, key: _Key) -> Tensor:
        total, rows = sums.get(key) or (output.float().sum(0), len(output))
        return (total / rows).to(output).expand_as(output).contiguous()

    losses = measured_losses(model, _with_outputs(loss_fn, add), loader, "loader")
    blind = measured_losses(model, _with_outputs(loss_fn, mean_like), loader, "loader")
    # A layer that takes the labels too, and returns the losses, has the same mean loss either way.
    returns_losses = blind.min() == blind.max() and losses.min() < losses.max()
    # There are no sums if `loss_fn` uses the parameters without calling their modules.
    is_known = sums and not returns_losses and blind.isfinite().all()
    return float(losses.mean()), float(blind.mean()) if is_known else None


def _with_outputs(loss_fn: LossFn, change: Callable[[Tensor, _Key], Tensor]) -> LossFn:
    """`loss_fn`, with each floating-point output of a layer replaced by `change(output, its key)`."""

    def changed(model: nn.Module, batch: Any) -> Tensor:
        numbers = itertools.count()

        def each(output: Tensor) -> Tensor:
            number = next(numbers)
            return change(output, (number, output.shape[1:])) if output.is_floating_point() and output.ndim else output

        with ExitStack() as hooks:
            for layer in model.modules():
                if list(layer.parameters(recurse=False)) or is_parametrized(layer):
                    hooks.enter_context(layer.register_forward_hook(lambda _, __, out: map_tensors(each, out, False)))
            return loss_fn(model, batch)

    return changed
