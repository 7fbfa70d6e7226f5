"""Dataclasses as plain dicts, lists and tensors, which can be stored and sent without pickling any class.

The names of stored classes and of their fields are part of the file formats.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

_Class = TypeVar("_Class", bound=type)
_CLASSES: dict[str, type] = {}
_TYPE = "@type"


def stored(cls: _Class) -> _Class:
    """Allow a dataclass in files, checkpoints and messages between ranks."""
    _CLASSES[cls.__name__] = cls
    return cls


def to_plain(value: Any, convert: Callable[[Tensor], Any] = lambda tensor: tensor.detach().cpu()) -> Any:
    """`value` with every tensor passed through `convert`."""
    if isinstance(value, Tensor):
        return convert(value)
    if dataclasses.is_dataclass(value) and _CLASSES.get(type(value).__name__) is type(value):
        fields = {field.name: to_plain(getattr(value, field.name), convert) for field in dataclasses.fields(value)}
        return {_TYPE: type(value).__name__, **fields}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: to_plain(item, convert) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item, convert) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.generic):
        return to_plain(value.item(), convert)
    raise TypeError(f"a {type(value).__name__} cannot be stored")


def from_plain(value: Any, convert: Callable[[Any], Any] = lambda tensor: tensor) -> Any:
    """The inverse of `to_plain`. `convert` gets each tensor, and each `{"@tensor": ...}` that stands for one."""
    if isinstance(value, Tensor) or isinstance(value, dict) and "@tensor" in value:
        return convert(value)
    if isinstance(value, list):
        return [from_plain(item, convert) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {key: from_plain(item, convert) for key, item in value.items() if key != _TYPE}
    return _CLASSES[value[_TYPE]](**fields) if _TYPE in value else fields
