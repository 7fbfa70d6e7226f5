"""Modules and parameters that a model gains in mid-run: noticing them, and hiding them from the steps before."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from lpk import _torch
from lpk._storage.plain import stored_as
from lpk._weights import Weights


@stored_as("Addition")
@dataclass(frozen=True)
class Addition:
    """What a model gained between two steps, with the first `weights` and `buffers` of it.

    `parts` has the name of each outermost new module or parameter, and whether None stood in its place before.
    """

    parts: dict[str, bool]
    weights: Weights
    buffers: Weights

    def __or__(self, later: "Addition") -> "Addition":
        return Addition(self.parts | later.parts, self.weights | later.weights, self.buffers | later.buffers)


class Layout:
    """The modules and parameters that `model` has now, to tell later what it has gained."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._parameters = model, dict(model.named_parameters())
        modules = dict(model.named_modules())
        self._modules = set(modules)
        self._empty_places = {
            f"{name}.{key}".lstrip(".")
            for name, module in modules.items()
            for key, value in (vars(module) | _torch.parameter_slots(module)).items()
            if value is None
        }

    def lost_parameter(self) -> str | None:
        """A parameter that the model no longer has under its name, if there is one."""
        present = dict(self._model.named_parameters())
        return next((name for name, known in self._parameters.items() if present.get(name) is not known), None)

    def addition(self) -> Addition | None:
        """What the model has gained since, if that has parameters."""
        gained = {name: p for name, p in self._model.named_parameters() if name not in self._parameters}
        if not gained:
            return None
        names = [name for name, _ in self._model.named_modules() if name not in self._modules] + list(gained)
        parts = {name: name in self._empty_places for name in names if name.rpartition(".")[0] in self._modules}
        buffers = {n: b for n, b in self._model.named_buffers() if n.rpartition(".")[0] not in self._modules}
        return Addition(parts, _copies(gained), _copies(buffers))


def _copies(tensors: Mapping[str, Tensor]) -> Weights:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


class LaterParts:
    """Takes out of `model`, which must be a twin, what it gained later. `additions` are by the steps before each."""

    def __init__(self, model: nn.Module, additions: Mapping[int, Addition]) -> None:
        self._parts = [
            (steps, owner, key, getattr(owner, key), was_none)
            for steps, addition in additions.items()
            for name, was_none in addition.parts.items()
            for path, _, key in [name.rpartition(".")]
            for owner in [model.get_submodule(path)]
        ]
        self._shown = len(self._parts)

    def show_as_at(self, step: float) -> None:
        """Give the model the parts that it had in `step`, counted from 1, and no others."""
        wanted = sum(steps < step for steps, *_ in self._parts)
        for _, owner, key, part, _ in self._parts[self._shown : wanted]:
            setattr(owner, key, part)
        for _, owner, key, _, was_none in self._parts[wanted : self._shown]:
            setattr(owner, key, None) if was_none else delattr(owner, key)
        self._shown = wanted
