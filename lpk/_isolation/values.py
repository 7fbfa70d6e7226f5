"""The weights and buffers at which one of lpk's passes runs, and giving them to the isolated model."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lpk import _torch
from lpk._isolation.model import IsolatedModel
from lpk._isolation.twin import SMALL_TENSOR_BYTES
from lpk._weights import Weights

# In training mode a forward pass is likelier to write to a tensor, such as a codebook; and such passes are few.
TRAINING_TENSOR_BYTES = 2**22


@dataclass(frozen=True)
class ModelValues:
    """The values that a pass gives to parameters and buffers, by name. Those left out are as the model has them now."""

    weights: Weights = field(default_factory=dict)
    buffers: Weights = field(default_factory=dict)


PRESENT = ModelValues()


def is_half(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


def widened_bytes(module: nn.Module) -> int:
    """The size of float32 copies of the parameters that are in half precision."""
    return sum(4 * p.numel() for p in module.parameters() if type(p) is nn.Parameter and is_half(p))


def set_values(
    model: IsolatedModel,
    original_of: Callable[[Any], Any],
    at: ModelValues,
    training: Collection[nn.Module],
    widens: bool,
) -> None:
    """Give the isolated `model` the values `at`, and put the copies of the modules in `training` in that mode.

    A forward pass may write to a buffer, a small parameter or an embedding with `max_norm`, so those are copies. If
    it `widens`, tensors in half precision become copies in float32.
    """
    named: dict[int, tuple[str, Tensor]] = {}
    largest, in_training = dict[int, float](), set(map(id, training))
    for prefix, module in model.module.named_modules():
        original, path = original_of(module), f"{prefix}." if prefix else ""
        # The flag is set directly: `train()` can be overridden to do more, such as merging LoRA weights.
        vars(module)["training"] = is_training = id(original) in in_training and not _torch.synchronizes(module)
        renorms = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
        limit = math.inf if renorms else TRAINING_TENSOR_BYTES if is_training else SMALL_TENSOR_BYTES
        for key, parameter in _torch.parameter_slots(module).items():
            if type(parameter) is nn.Parameter:  # not a quantized one
                named.setdefault(id(parameter), (path + key, parameter))
                largest[id(parameter)] = max(limit, largest.get(id(parameter), 0))
        slots, present = _torch.buffer_slots(module), _torch.buffer_slots(original)
        for key, buffer in slots.items():
            if (values := at.buffers.get(path + key, present.get(key, buffer))) is not None:
                slots[key] = values.detach().float() if widens and is_half(values) else values.detach().clone()
    named |= {id(parameter): (name, parameter) for name, parameter in model.parameters.items()}
    for name, parameter in named.values():
        values = at.weights[name] if name in at.weights else original_of(parameter).detach()
        is_small = values.nbytes <= largest.get(id(parameter), SMALL_TENSOR_BYTES)
        parameter.data = values.to(torch.float32 if widens and is_half(parameter) else parameter.dtype, copy=is_small)
    for parameter in model.parameters.values():  # one frozen in mid-run may still have steps in the momentum
        parameter.requires_grad_()
