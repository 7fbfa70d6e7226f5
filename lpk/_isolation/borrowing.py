"""Working on the user's own model and putting it back afterwards, for where no twin can serve."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn

from lpk import _torch
from lpk._isolation.model import IsolatedModel, TrackedModel
from lpk._isolation.randomness import without_drawing
from lpk._isolation.twin import CONTAINERS, GENERATORS, SMALL_TENSOR_BYTES, Twin

# Parts of a model that change in place, so that nothing could put them back. A copy stands in for each.
_OPAQUE = (Tensor, np.ndarray, *GENERATORS)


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
    containers = [(container, container.copy()) for container in (*_containers(parts), *hooks)]
    values = [(parameter, parameter.data, parameter.requires_grad) for parameter in parameters]
    with without_drawing(model.device):
        try:
            for found in hooks:
                found.clear()
            for container, contents in containers:
                for key, value in contents.items() if isinstance(contents, dict) else ():
                    if id(value) in parts.copies and isinstance(value, _OPAQUE) and not isinstance(value, nn.Parameter):
                        container[key] = parts.copies[id(value)]
            for _, slots, key in model.buffer_slots():
                slots[key] = slots[key].detach().clone()
            yield
        finally:
            for container, contents in containers:
                _refill(container, contents)
            for parameter, data, requires_grad in values:
                parameter.data, parameter.requires_grad = data, requires_grad


def _containers(parts: Twin) -> Iterator[Any]:
    """The dicts, lists and sets of the model that `parts` was made from, with those that hold its attributes."""
    for part in parts.originals:
        if type(part) in CONTAINERS:
            yield part
        elif not isinstance(part, _OPAQUE):
            yield vars(part)
            yield from (vars(part)[name] for name in _torch.REGISTRIES & vars(part).keys())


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
