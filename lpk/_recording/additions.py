"""Modules and parameters that a model gains in mid-run: noticing them, and hiding them from the steps before."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lpk import _torch
from lpk._errors import LPKError
from lpk._storage.plain import stored_as
from lpk._weights import Weights

_ONE_MODEL = "and a recording is of one model, which may only gain parts. Record the two stages of training apart."
_ABSENT = object()


@stored_as("Addition")
@dataclass(frozen=True)
class Addition:
    """What a model gained between two steps, with the first `weights` and `buffers` of it.

    `parts` says for each outermost new module or parameter what stood in its place: "nothing", "None" or "Identity".
    `switches` has the earlier and the later value of each bool or int attribute that has changed, such as a length.
    """

    parts: dict[str, str]
    switches: dict[str, list[Any]]
    weights: Weights
    buffers: Weights


class Layout:
    """The modules and parameters that `model` has now, to tell later what it has gained."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._parameters = model, dict(model.named_parameters())
        self._modules, self._attributes = dict(model.named_modules()), _plain_attributes(model)

    def addition(self, so_far: Addition | None) -> Addition | None:
        """What the model has gained since, if that has parameters. Refuses any other change of its parameters.

        Buffers that were found `so_far` keep their values, since a pass may have moved them in the meantime.
        """
        present = dict(self._model.named_parameters())
        if lost := [name for name, known in self._parameters.items() if not _stands(known, present.get(name))]:
            raise LPKError(f"The parameter {lost[0]} was replaced, renamed or removed, {_ONE_MODEL}")
        if not (gained := {name: own for name, own in present.items() if name not in self._parameters}):
            return None
        modules, attributes = dict(self._model.named_modules()), _plain_attributes(self._model)
        kept = {name for name, module in modules.items() if type(self._modules.get(name)) is type(module)}
        new = [name for name in (*modules, *gained) if name not in kept]
        parts = {name: self._place_of(name) for name in new if name.rpartition(".")[0] in kept}
        pairs = {name: [value, attributes.get(name)] for name, value in self._attributes.items()}
        switches = {name: pair for name, pair in pairs.items() if None not in pair and pair[0] != pair[1]}
        buffers = {name: own for name, own in self._model.named_buffers() if name.rpartition(".")[0] not in kept}
        return Addition(parts, switches, _copies(gained), _copies(buffers) | (so_far.buffers if so_far else {}))

    def _place_of(self, name: str) -> str:
        if name not in self._modules:
            return "None" if self._attributes.get(name, _ABSENT) is None else "nothing"
        if type(self._modules[name]) is not nn.Identity:
            raise LPKError(f"The module {name} was replaced, {_ONE_MODEL}")
        return "Identity"


def _stands(known: Tensor, present: Tensor | None) -> bool:
    """Whether the `known` parameter is still `present`. To replace a frozen one by its like is only to edit it."""
    return present is known or present is not None and not known.requires_grad and present.shape == known.shape


def _plain_attributes(model: nn.Module) -> dict[str, Any]:
    """The attributes of all modules that are None, a bool or an int, apart from their mode."""
    return {
        f"{name}.{key}".lstrip("."): value
        for name, module in model.named_modules()
        for key, value in (vars(module) | _torch.parameter_slots(module)).items()
        if key != "training" and (value is None or type(value) in (bool, int))
    }


def _copies(tensors: Mapping[str, Tensor]) -> Weights:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


@dataclass(frozen=True)
class _Change:
    """After so many `steps`, the attribute `key` of the module `owner` went from `earlier` to `later`."""

    steps: int
    owner: nn.Module
    key: str
    earlier: Any
    later: Any

    def set(self, value: Any) -> None:
        if value is _ABSENT:
            delattr(self.owner, self.key)
        else:
            setattr(self.owner, self.key, value)


class LaterParts:
    """Takes out of `model`, which must be a twin, what it gained later. `additions` are by the steps before each."""

    def __init__(self, model: nn.Module, additions: Mapping[int, Addition]) -> None:
        self._changes: list[_Change] = []
        for steps, addition in additions.items():
            for name in (*addition.parts, *addition.switches):
                path, _, key = name.rpartition(".")
                owner, places = model.get_submodule(path), {"nothing": _ABSENT, "None": None, "Identity": nn.Identity()}
                values = addition.switches.get(name) or [places[addition.parts[name]], getattr(owner, key)]
                self._changes.append(_Change(steps, owner, key, *values))
        self._made = len(self._changes)

    def show_as_at(self, step: float) -> None:
        """Give the model the parts that it had in `step`, counted from 1, and no others. 0 is the start."""
        wanted = sum(change.steps < step for change in self._changes)
        for change in self._changes[self._made : wanted]:
            change.set(change.later)
        for change in reversed(self._changes[wanted : self._made]):
            change.set(change.earlier)
        self._made = wanted
