"""The attributes of modules that are floats, such as a dropout rate or a temperature, which a loop may change."""

from typing import Any

from torch import nn

# The module's name, the attribute's name and its value, for each.
Floats = list[Any]


def floats_of(model: nn.Module) -> Floats:
    modules = model.named_modules()
    return [[name, key, value] for name, own in modules for key, value in vars(own).items() if type(value) is float]


def set_floats(model: nn.Module, floats: Floats) -> None:
    """Set those of the `floats` that `model` has."""
    modules = dict(model.named_modules())
    for name, key, value in floats:
        if name in modules and key in vars(modules[name]):
            vars(modules[name])[key] = value
