"""A batch as plain values and tensors, and back. No class of the user's is stored, so each has a stand-in."""

import dataclasses
from collections import namedtuple
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lpk._data.batches import map_tensors
from lpk._recording.batch_step import NotRepeatable
from lpk._torch.devices import moved


class _Fields(dict[Any, Any]):
    """Stands for a mapping that is no dict, such as a tokenizer's output."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def to(self, device: Any) -> "_Fields":
        return map_tensors(lambda tensor: tensor.to(device), self)


def stored(data: Any) -> Any:
    """`data` as plain values and copies of its tensors. A container becomes a pair of its kind and its content."""
    if data is None or isinstance(data, bool | int | float | str | np.generic):
        return data
    if isinstance(data, Tensor):
        return data.detach().to("cpu", copy=True)
    if isinstance(data, np.ndarray) and data.dtype.kind in "biuf":
        return ["array", torch.tensor(data)]
    if isinstance(data, Mapping):
        return ["dict" if isinstance(data, dict) else "fields", _stored_items(data)]
    if isinstance(data, list | tuple):
        if (names := getattr(data, "_fields", None)) is not None:
            return ["namedtuple", _stored_items(dict(zip(names, data, strict=True)))]
        return ["list" if isinstance(data, list) else "tuple", list(map(stored, data))]
    if dataclasses.is_dataclass(data) or isinstance(data, SimpleNamespace):
        names = [field.name for field in dataclasses.fields(data)] if dataclasses.is_dataclass(data) else vars(data)
        return ["object", _stored_items({name: getattr(data, name) for name in names})]
    raise NotRepeatable(
        f"A batch holds a {type(data).__name__}, which cannot be stored without pickling. Make batches of tensors, "
        "numbers and text, in tuples, lists, dicts or dataclasses."
    )


def _stored_items(items: Mapping[Any, Any]) -> list[Any]:
    return [[stored(key), stored(value)] for key, value in items.items()]


def restored(plain: Any, device: torch.device) -> Any:
    """The batch that was `stored` as `plain`, with copies of its tensors, since `loss_fn` may write to them."""
    if not isinstance(plain, list):
        return moved(plain, device, copy=True) if isinstance(plain, Tensor) else plain
    kind, content = plain
    if kind == "array":
        return content.cpu().numpy().copy()
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(restored(item, device) for item in content)
    items = {restored(key, device): restored(value, device) for key, value in content}
    if kind == "namedtuple":
        return namedtuple("Batch", list(items))(**items)
    return SimpleNamespace(**items) if kind == "object" else _Fields(items) if kind == "fields" else items
