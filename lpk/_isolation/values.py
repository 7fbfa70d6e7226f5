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


class ValueSetter:
    """Gives values to an isolated `model`, and puts the copies of the modules in `training` in that mode.

    A forward pass may write to a buffer, a small parameter or an embedding with `max_norm`, so those are copies. If
    it `widens`, tensors in half precision become copies in float32.
    """

    def __init__(
        self, model: IsolatedModel, original_of: Callable[[Any], Any], training: Collection[nn.Module], widens: bool
    ) -> None:
        named: dict[int, tuple[str, Tensor]] = {}
        largest, in_training, self._widens = dict[int, float](), set(map(id, training)), widens
        self._modes: list[tuple[dict[str, Any], bool]] = []
        self._buffers: list[tuple[str, dict[str, Any], str, Tensor]] = []
        for prefix, module in model.module.named_modules():
            original, path = original_of(module), f"{prefix}." if prefix else ""
            is_training = id(original) in in_training and not _torch.synchronizes(module)
            self._modes.append((vars(module), is_training))
            renorms = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
            limit = math.inf if renorms else TRAINING_TENSOR_BYTES if is_training else SMALL_TENSOR_BYTES
            for key, parameter in _torch.parameter_slots(module).items():
                if type(parameter) is nn.Parameter:  # not a quantized one
                    named.setdefault(id(parameter), (path + key, parameter))
                    largest[id(parameter)] = max(limit, largest.get(id(parameter), 0))
            slots, present = _torch.buffer_slots(module), _torch.buffer_slots(original)
            self._buffers += [(path + key, slots, key, present.get(key, own)) for key, own in slots.items()]
        tracked = {id(parameter): (name, parameter) for name, parameter in model.parameters.items()}
        self._parameters = [
            (name, own, original_of(own), largest.get(key, SMALL_TENSOR_BYTES), key in tracked)
            for key, (name, own) in (named | tracked).items()
        ]

    def set(self, at: ModelValues) -> None:
        for attributes, is_training in self._modes:  # `train()` can be overridden to do more, such as merging LoRA
            attributes["training"] = is_training
        for name, slots, key, present in self._buffers:
            if (values := at.buffers[name] if name in at.buffers else present) is not None:  # noqa: SIM401
                slots[key] = values.data.float() if self._widens and is_half(values) else values.data.clone()
        for name, own, original, largest, is_tracked in self._parameters:
            values = at.weights[name] if name in at.weights else original.data  # noqa: SIM401
            dtype = torch.float32 if self._widens and is_half(original) else original.dtype
            own.data = values.to(dtype, copy=True) if values.nbytes <= largest or values.dtype != dtype else values
            own.requires_grad = is_tracked or original.requires_grad  # a frozen one may have steps in the momentum
            if own is not original:
                own.grad = None

    def unset(self) -> None:
        """Let go of the values that were set. Only for a twin."""
        for _, slots, key, present in self._buffers:
            slots[key] = present
        for _, own, original, _, _ in self._parameters:
            own.data = original.data
