"""Records as plain dicts, lists and tensors, which can be stored and sent without pickling any class."""

import dataclasses
import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from lpk._storage.formats import RECORDS, TYPE

_Class = TypeVar("_Class", bound=type)
_CLASSES: dict[str, type] = {}
# For each class, its record's name, and the attribute for each stored field.
_LAYOUTS: dict[type, tuple[str, dict[str, str]]] = {}
TENSOR, _SPARSE = "@tensor", "@sparse"


def stored_as(record: str, *attributes: str) -> Callable[[_Class], _Class]:
    """Allow a class in files, states and messages. `attributes` are by default the fields of the dataclass."""

    def register(cls: _Class) -> _Class:
        names = attributes or [field.name for field in dataclasses.fields(cls)]
        _CLASSES[record], _LAYOUTS[cls] = cls, (record, dict(zip(RECORDS[record].split(), names, strict=True)))
        return cls

    return register


def cpu_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def to_plain(value: Any, convert: Callable[[Tensor], Any] = cpu_copy) -> Any:
    """`value` with every tensor passed through `convert`; a sparse one goes through as its indices and values."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor):
        if value.layout is torch.strided:
            return convert(value)
        entries = value.detach().to_sparse_coo().coalesce()
        parts = [str(value.layout).removeprefix("torch."), entries.indices(), entries.values(), list(value.shape)]
        return {_SPARSE: to_plain(parts, convert)}
    if type(value) in _LAYOUTS:
        record, attributes = _LAYOUTS[type(value)]
        return {TYPE: record, **{key: to_plain(getattr(value, name), convert) for key, name in attributes.items()}}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: to_plain(item, convert) for key, item in value.items()}
    if isinstance(value, np.generic):
        return to_plain(value.item(), convert)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [to_plain(item, convert) for item in value]
    raise TypeError(f"a {type(value).__name__} cannot be stored")


def from_plain(value: Any, convert: Callable[[Any], Any] = lambda tensor: tensor) -> Any:
    """The inverse of `to_plain`. `convert` gets each tensor, and each `{"@tensor": ...}` that stands for one."""
    if isinstance(value, Tensor) or isinstance(value, dict) and TENSOR in value:
        return convert(value)
    if isinstance(value, list):
        return [from_plain(item, convert) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {key: from_plain(item, convert) for key, item in value.items() if key != TYPE}
    if _SPARSE in fields:
        layout, indices, values, shape = fields[_SPARSE]
        entries = torch.sparse_coo_tensor(indices, values, shape, device=values.device, check_invariants=True)
        return entries.coalesce().to_sparse(layout=getattr(torch, layout))
    if TYPE not in value:
        return fields
    cls = _CLASSES[value[TYPE]]
    return cls(**{name: fields[key] for key, name in _LAYOUTS[cls][1].items()})


def raw_bytes(tensor: Tensor) -> np.ndarray:
    """A strided tensor's elements in order, without a copy if they already lie so on the CPU."""
    values = tensor.detach().cpu().contiguous()
    # `.numpy()` would forbid resizing the tensor for good, and quantization's observers resize theirs.
    return np.from_dlpack(values.as_strided((values.numel(),), (1,)).view(torch.uint8))


def checksum(plain: Any) -> str:
    """A checksum of all names, numbers and tensors in a plain value."""
    described = to_plain(plain, lambda t: [str(t.dtype), list(t.shape), zlib.crc32(raw_bytes(t).data)])
    return f"{zlib.crc32(json.dumps(described, sort_keys=True).encode()):08x}"
