"""torch's operators, as a dispatch mode sees them: below autograd and autocast, where only kernels are left."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

DispatchMode = TorchDispatchMode
_aten = torch.ops.aten
COPIES = frozenset({_aten.clone.default, _aten._to_copy.default})
CLONE = _aten.clone.default
# `torch.tensor` and `torch.from_numpy` show what they have made by this operator alone.
MADE_FROM_PYTHON = _aten.lift_fresh.default
# Functions whose C++ code reads a tensor's values to choose shapes, without any operator that would show it.
READ_VALUES_UNSEEN = [
    "_pack_padded_sequence",
    "_pad_packed_sequence",
    "_nested_tensor_from_mask",
    "tensor_split",
    "ctc_loss",
]


def kernel_of(operator: Any) -> Callable[..., Any]:
    """What calling `operator` calls, without the Python function in between."""
    return operator._op


def written_by(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments of a call that `operator` changes: tensors, lists of them, or None."""
    schema = operator._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    names = [argument.name for argument in schema if argument.alias_info and argument.alias_info.is_write]
    if given.get("training"):  # BatchNorm's kernels do not declare it
        names += ["running_mean", "running_var"]
    return [given.get(name) for name in names]


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a tensor's values are what its storage, shape and strides say."""
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_complex() or tensor._is_zerotensor()
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not is_special
