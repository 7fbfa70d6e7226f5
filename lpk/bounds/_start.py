"""Checking a copy of a model's initial weights, and finding the parameters that have moved since."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lpk._errors import LPKError
from lpk._weights import Weights

_REMEDY = "Take start = copy.deepcopy(model.state_dict()) just before training."


def without_wrapper(model: nn.Module, start: Any) -> tuple[nn.Module, Mapping[str, Any]]:
    """`model` and `start` without DistributedDataParallel. `start` may be the wrapper's state or the inner model's."""
    if not isinstance(start, Mapping):
        raise LPKError(f"start is a {type(start).__name__}; it must be a state_dict. {_REMEDY}")
    if not isinstance(model, nn.parallel.DistributedDataParallel):
        return model, start
    return model.module, {str(key).removeprefix("module."): value for key, value in start.items()}


def moved_parameters(model: nn.Module, start: Mapping[str, Any]) -> Weights:
    """The initial values of the parameters that now have others, frozen or not, by name.

    `start` may leave out buffers, frozen parameters, and all but one name of a tied parameter.
    """
    given, found = _by_tensor(model, start), Weights()
    parameters = {name: p for name, p in model.named_parameters() if p.is_floating_point()}
    # If all are frozen, as for inference, nothing tells which were trained.
    trained = {name for name, parameter in parameters.items() if parameter.requires_grad} or set(parameters)
    for name, parameter in parameters.items():
        if (initial := given.get(id(parameter))) is None:
            if parameter.requires_grad or not given.keys() & set(map(id, parameters.values())):
                raise LPKError(f"start has no entry for the parameter {name}. {_REMEDY}")
            continue
        if nn.parameter.is_lazy(initial):
            raise LPKError(f"In start, {name} belongs to a lazy module, and has no values. Copy it after a first pass.")
        if not isinstance(initial, Tensor) or initial.shape != parameter.shape:
            seen = f"has shape {tuple(initial.shape)}" if isinstance(initial, Tensor) else "is not a tensor"
            raise LPKError(f"In start, {name} {seen}, and the model's has shape {tuple(parameter.shape)}. {_REMEDY}")
        if name in trained and parameter.numel() and initial.data_ptr() == parameter.data_ptr():
            raise LPKError(
                f"In start, {name} shares its memory with the model's, so training has changed it too: state_dict() "
                f"makes no copy. {_REMEDY}"
            )
        if not torch.equal(initial := initial.detach().to(parameter), parameter):
            found[name] = initial
    return found


def has_changed_buffers(model: nn.Module, start: Mapping[str, Any]) -> bool:
    given = _by_tensor(model, start)
    pairs = ((given.get(id(buffer)), buffer) for buffer in model.buffers() if buffer.layout == torch.strided)
    return any(isinstance(initial, Tensor) and not torch.equal(initial.to(now), now) for initial, now in pairs)


def _by_tensor(model: nn.Module, start: Mapping[str, Any]) -> dict[int, Any]:
    """The entries of `start`, by the `id` of the model's tensor that each stands for."""
    present = dict(model.named_parameters(remove_duplicate=False)) | model.state_dict(keep_vars=True)
    if unknown := [key for key in start if key not in present]:
        raise LPKError(
            f"start has the entry {unknown[0]!r}, and the model has none of that name; its first is "
            f"{next(iter(present), None)!r}. start needs the names of model.state_dict(). If the model was wrapped "
            "or compiled since, pass the model inside."
        )
    return {id(present[key]): value for key, value in start.items()}
