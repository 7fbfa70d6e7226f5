"""Recognizing a torch call that takes rows out of a batch's tensor, as a loop does to make micro-batches."""

from typing import Any

import torch
from torch import Tensor

# For each function, the place and the name of its argument that says which axis it works along; 0 by default.
_AXIS_ARGUMENTS = {"split": (2, "dim"), "chunk": (2, "dim"), "tensor_split": (2, "dim"), "flip": (1, "dims")}
_AXIS_ARGUMENTS |= {"narrow": (1, "dim"), "index_select": (1, "dim"), "roll": (2, "dims")}
_FUNCTIONS = {getattr(owner, name): found for name, found in _AXIS_ARGUMENTS.items() for owner in (torch, Tensor)}
TAKING_ROWS = frozenset({*_FUNCTIONS, Tensor.__getitem__})


def rows_taken(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor] | None:
    """For each result of a call, which rows of the first argument it has. None for other calls, and for `[:]`."""
    data = args[0] if args and function in TAKING_ROWS else None
    if not isinstance(data, Tensor) or data.grad_fn is not None or not data.ndim:
        return None
    numbers = torch.arange(len(data), device=data.device)
    if function is Tensor.__getitem__:
        index, *others = args[1] if isinstance(args[1], tuple) and args[1] else (args[1],)
        if not all(isinstance(other, slice | int) or other is ... for other in others) or not _picks_rows(index):
            return None
        taken = [numbers[index]]
    else:
        place, name = _FUNCTIONS[function]
        if function in (torch.roll, Tensor.roll) and len(args) + len(kwargs) < 3:  # without an axis it flattens
            return None
        axes = args[place:] if name == "dims" else args[place : place + 1]
        if (axes or (kwargs.get(name, 0),)) not in ((0,), ((0,),), ([0],)):
            return None
        result = function(numbers, *args[1:], **kwargs)
        taken = [result] if isinstance(result, Tensor) else list(result)
    return [rows.cpu() for rows in taken]


def _picks_rows(index: Any) -> bool:
    if isinstance(index, list):
        return all(isinstance(item, int) for item in index)
    if isinstance(index, slice):
        return index != slice(None)
    return getattr(index, "ndim", None) == 1
