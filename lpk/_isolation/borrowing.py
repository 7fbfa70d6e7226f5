"""Working on the user's own model and putting it back afterwards, for where no twin can serve."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from lpk import _torch
from lpk._isolation.model import IsolatedModel, TrackedModel
from lpk._isolation.randomness import without_drawing
from lpk._isolation.twin import OPAQUE, SMALL_TENSOR_BYTES, Twin, containers_of


@contextmanager
def borrowed(model: TrackedModel, largest: int = SMALL_TENSOR_BYTES) -> Iterator[None]:
    """A block without the user's gradient hooks, after which `model` and the random state are as they were before.

    Plain tensors of more than `largest` bytes are not protected. Other threads see the model change meanwhile.
    """
    if isinstance(model, IsolatedModel):
        yield
        return
    parts = Twin(model.module, largest)
    parameters = {id(p): p for p in (*model.module.parameters(), *model.parameters.values())}.values()
    hooks = [found for parameter in parameters if (found := _torch.gradient_hooks(parameter))]
    containers = [(container, container.copy()) for container in (*containers_of(parts.originals), *hooks)]
    values = [(parameter, parameter.data, parameter.requires_grad) for parameter in parameters]
    with without_drawing(model.device):
        try:
            for found in hooks:
                found.clear()
            for container, contents in containers:
                for key, value in contents.items() if isinstance(contents, dict) else ():
                    if id(value) in parts.copies and isinstance(value, OPAQUE) and not isinstance(value, nn.Parameter):
                        container[key] = parts.copies[id(value)]
            for _, slots, key in model.tree().buffer_slots:
                slots[key] = slots[key].detach().clone()
            yield
        finally:
            for container, contents in containers:
                _refill(container, contents)
            for parameter, data, requires_grad in values:
                parameter.data, parameter.requires_grad = data, requires_grad


def _refill(container: Any, contents: Any) -> None:
    """Give `container` these `contents`. A dict is never empty in between, since it may be a module's attributes."""
    if isinstance(container, dict):
        for key in container.keys() - contents.keys():
            del container[key]
        for key, value in contents.items():
            container[key] = value
    else:
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(contents)
