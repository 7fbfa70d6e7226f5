"""Finding the model inside its wrappers, and the parameters of it that are to be indexed."""

from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from lpk import _torch
from lpk._checkpoints.keys import plain_name
from lpk._errors import LPKError, require_module, some_of


def unwrapped(model: Any) -> nn.Module:
    """The model inside any wrappers of `torch.compile` and of data parallelism."""
    require_module(model)
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    return model if (inner := _torch.inside_compiled(model)) is None else unwrapped(inner)


def indexed_names(model: nn.Module, patterns: Any) -> list[str]:
    """The names in `unwrapped(model)` of the parameters that `patterns` match, or for None that require a gradient."""
    named = dict(unwrapped(model).named_parameters())
    if patterns is None:
        if not (names := [name for name, parameter in named.items() if parameter.requires_grad]):
            raise LPKError(
                "The model has no parameter that requires a gradient. PEFT reloads an adapter frozen, unless it is "
                'given is_trainable=True. Unfreeze what was trained, or name it, as in parameters=["*lora_*"].'
            )
        return names
    patterns = [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(patterns, list | tuple | set) or not patterns or not all(isinstance(p, str) for p in patterns):
        raise LPKError('parameters must be a list of patterns for names, such as ["head.*"], or None.')
    spelled = [pair for own in (model, unwrapped(model)) for pair in own.named_parameters(remove_duplicate=False)]
    spelled += [(plain_name(name), parameter) for name, parameter in spelled]
    chosen = set[int]()
    for pattern in patterns:
        if not (found := {id(parameter) for name, parameter in spelled if fnmatchcase(name, pattern)}):
            raise LPKError(f"The pattern {pattern!r} matches no parameter. The model has {some_of(list(named))}.")
        chosen |= found
    return [name for name, parameter in named.items() if id(parameter) in chosen]
