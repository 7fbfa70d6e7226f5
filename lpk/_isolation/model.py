"""A model together with the parameters that are tracked, and using the user's own without leaving a trace."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from lpk import _torch
from lpk._errors import LPKError, require_module
from lpk._isolation.randomness import without_drawing
from lpk._isolation.twin import CONTAINERS, GENERATORS, Twin
from lpk._restoring import restoring

_T = TypeVar("_T")

# Tensors up to this size are copied for each of lpk's passes, in case the pass writes to them.
SMALL_TENSOR_BYTES = 2**16


class TrackedModel:
    """`parameters` are those of interest, by name; some may live outside `module`.

    A stand-in is what a sandbox hands out: nothing done to it reaches training.
    """

    def __init__(self, module: nn.Module, parameters: Mapping[str, Tensor], is_stand_in: bool = False) -> None:
        self.module, self.parameters, self._is_stand_in = module, dict(parameters), is_stand_in
        self.device = next(iter(parameters.values())).device

    @staticmethod
    def of(module: nn.Module, parameters: Mapping[str, Tensor] | None = None) -> "TrackedModel":
        """The user's model, checked. By default the parameters that require gradients are tracked."""
        require_module(module)
        if parameters is None:
            parameters = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        if not parameters:
            raise LPKError("The model has no parameter that requires a gradient; unfreeze at least one.")
        model = TrackedModel(module, parameters)
        _refuse_unsupported(model)
        return model

    def module_names(self) -> dict[int, str]:
        """By `id`, as the model is now: modules may be added at any time."""
        return {id(module): name for name, module in self.module.named_modules()}

    def training_modules(self) -> list[nn.Module]:
        return [module for module in self.module.modules() if module.training]

    def epsilon(self) -> float:
        return max(torch.finfo(parameter.dtype).eps for parameter in self.parameters.values())

    def buffer_slots(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        """Each buffer's full name, and the dict and key under which its module holds it."""
        for prefix, module in self.module.named_modules():
            slots = _torch.buffer_slots(module)
            for key, buffer in slots.items():
                if buffer is not None:
                    yield f"{prefix}.{key}".lstrip("."), slots, key

    def buffers(self) -> dict[str, Tensor]:
        return {name: slots[key] for name, slots, key in self.buffer_slots()}

    def undoing(self, work: Callable[[], _T], largest: int = SMALL_TENSOR_BYTES) -> _T:
        """Run `work` on the model itself, without the user's gradient hooks, and then put everything back.

        This is for where no twin can serve. Other threads see the model change meanwhile.
        """
        if self._is_stand_in:
            return work()
        parts = Twin(self.module, largest)
        parameters = {id(p): p for p in (*self.module.parameters(), *self.parameters.values())}.values()
        hooks = [found for parameter in parameters if (found := _torch.gradient_hooks(parameter))]
        containers = [(container, container.copy()) for container in (*_containers(parts), *hooks)]
        values = [(parameter, parameter.data, parameter.requires_grad) for parameter in parameters]

        def restore() -> None:
            for container, contents in containers:
                _refill(container, contents)
            for parameter, data, requires_grad in values:
                parameter.data, parameter.requires_grad = data, requires_grad

        def shielded() -> _T:
            for found in hooks:
                found.clear()
            for container, contents in containers:  # what changes in place cannot be put back, so a copy stands in
                for key, value in contents.items() if isinstance(contents, dict) else ():
                    if id(value) in parts.copies and _is_opaque(value) and not isinstance(value, nn.Parameter):
                        container[key] = parts.copies[id(value)]
            for _, slots, key in self.buffer_slots():
                slots[key] = slots[key].detach().clone()
            return work()

        return without_drawing(functools.partial(restoring, restore, shielded), self.device)


def _is_opaque(part: Any) -> bool:
    return isinstance(part, (Tensor, np.ndarray, *GENERATORS))


def _containers(parts: Twin) -> Iterator[Any]:
    for part in parts.originals:
        if type(part) in CONTAINERS:
            yield part
        elif not _is_opaque(part):
            yield vars(part)
            yield from (vars(part)[name] for name in _torch.REGISTRIES & vars(part).keys())


def _refill(container: Any, contents: Any) -> None:
    """A dict is never empty in between, since it may be a module's attributes."""
    if isinstance(container, dict):
        for key in container.keys() - contents.keys():
            del container[key]
        for key, value in contents.items():
            container[key] = value
    else:
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(contents)


def _refuse_unsupported(model: TrackedModel) -> None:
    for name, module in model.module.named_modules():
        if _torch.is_compiled(module):
            raise LPKError(
                f"{name or 'The model'} went through torch.compile or TorchScript, which hides its layers "
                "from lpk. Train the uncompiled model."
            )
    for name, parameter in model.parameters.items():
        if isinstance(parameter, nn.UninitializedParameter):
            raise LPKError(f"{name} belongs to a lazy module and has no shape yet; run one forward pass first.")
        if parameter.is_complex():
            raise LPKError(f"{name} is complex, and lpk needs real parameters; keep its two parts as a last axis.")
        if parameter.device != model.device:
            raise LPKError(f"{name} is on {parameter.device} and others on {model.device}; use one device.")
