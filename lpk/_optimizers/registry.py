"""Which rule reads the step of which optimizer: lpk's own, and those that users register."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from lpk._errors import LPKError
from lpk._optimizers import known_optimizers as known
from lpk._optimizers.known_optimizers import SteppedParameter
from lpk._optimizers.matrices import Side
from lpk._optimizers.preconditioner import Update

UpdateRule = Callable[[Any], Mapping[Tensor, Update] | Tensor]
# By the `id` of each parameter that was stepped: its flattened gradient and its weight before the step.
Before = Mapping[int, tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Registration:
    """`rule(optimizer, before)` gives tensors of its own.

    With `always_remembers`, a step writes the momentum even if it carries none over. With `only_if_needed`, a run
    without probes or a recording does not use the rule: programs rely on its `self_influence` by the plain rates.
    `side` gives the map that a parameter's step ends with.
    """

    optimizer_class: type
    rule: Callable[[Any, Before], Mapping[Tensor, Update] | Tensor]
    momentum_key: str | None
    always_remembers: bool = False
    is_users: bool = False
    only_if_needed: bool = False
    side: Callable[[SteppedParameter], Side] | None = None

    def sides(self, optimizer: Optimizer, before: Before) -> dict[Tensor, Side]:
        return {} if self.side is None else {p.parameter: self.side(p) for p in _each(optimizer, before)}


_REGISTRY: dict[type, Registration] = {}


def register_update_rule(optimizer_class: type, rule: UpdateRule, *, momentum_key: str | None = None) -> None:
    """Teach lpk the update of an optimizer class and its subclasses.

    `rule(optimizer)` is called after each step. It returns an `Update` for each parameter that moved, or else the
    symmetric matrix M of a step -M g, over the optimizer's parameters flattened and joined in order. `momentum_key`
    is the key of m in `optimizer.state[parameter]`. It lets tracking begin in mid-training, and follow a `carry`
    that is 0 at some steps.
    """
    if not isinstance(optimizer_class, type) or not issubclass(optimizer_class, Optimizer) or not callable(rule):
        raise LPKError("register_update_rule takes a subclass of torch.optim.Optimizer and a function of an optimizer.")
    _REGISTRY[optimizer_class] = Registration(
        optimizer_class, lambda optimizer, _: _copied(rule(optimizer)), momentum_key, momentum_key is not None, True
    )


def _copied(found: Any) -> Mapping[Tensor, Update] | Tensor:
    """What a user's rule returned may be the optimizer's own state."""

    def copy(value: Any) -> Any:
        return value.detach().clone(memory_format=torch.contiguous_format) if isinstance(value, Tensor) else value

    if isinstance(found, Tensor):
        return copy(found)
    if not isinstance(found, Mapping) or not all(isinstance(update, Update) for update in found.values()):
        raise LPKError("An update rule must return a dict from parameters to lpk.Update, or one matrix.")
    return {p: replace(u, **{field: copy(value) for field, value in vars(u).items()}) for p, u in found.items()}


def registration_for(optimizer: Optimizer, needed: bool) -> Registration | None:
    """A rule is `needed` for probes and for a recording."""
    for cls in type(optimizer).__mro__:
        if cls not in _REGISTRY and (cls.__module__, cls.__name__) == ("transformers.optimization", "Adafactor"):
            _add(cls, known.transformers_adafactor, "exp_avg", only_if_needed=True)  # lpk does not import it
        if (found := _REGISTRY.get(cls)) is not None:
            return found if needed or not found.only_if_needed else None
    return None


def _add(cls: type, rule: Callable[[SteppedParameter], Update], momentum_key: str | None, **options: Any) -> None:
    def updates(optimizer: Optimizer, before: Before) -> dict[Tensor, Update]:
        return {stepped.parameter: rule(stepped) for stepped in _each(optimizer, before)}

    _REGISTRY[cls] = Registration(cls, updates, momentum_key, **options)


def _each(optimizer: Optimizer, before: Before) -> Iterator[SteppedParameter]:
    found = [(p, group) for group in optimizer.param_groups for p in group["params"] if id(p) in before]
    states = [optimizer.state.get(parameter, {}) for parameter, _ in found]
    steps = [state.get("step", 0) for state in states]
    if steps and all(isinstance(step, Tensor) for step in steps):  # fused optimizers count on the device
        steps = torch.stack([step.to(steps[0]) for step in steps]).tolist()
    for (parameter, group), state, step in zip(found, states, steps, strict=True):
        gradient, weight = before[id(parameter)]
        yield SteppedParameter(parameter, gradient.view(parameter.shape), weight, state, group, step)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def learning_rates(optimizer: Optimizer, stepped: Container[int]) -> dict[Tensor, float]:
    """All that is assumed of an optimizer without a rule; 1 if it has no learning rate."""
    return {
        parameter: 1.0 if group.get("lr") is None else float(group["lr"])
        for group in optimizer.param_groups
        for parameter in group["params"]
        if id(parameter) in stepped
    }


_add(optim.SGD, known.sgd, "momentum_buffer")
_add(optim.Adam, known.adam, "exp_avg", always_remembers=True)
_add(optim.AdamW, known.adamw, "exp_avg", always_remembers=True)
_add(optim.RMSprop, known.rmsprop, "momentum_buffer")
_add(optim.Adagrad, known.adagrad, None)
_add(optim.NAdam, known.nadam, "exp_avg", always_remembers=True, only_if_needed=True)
_add(optim.RAdam, known.radam, "exp_avg", always_remembers=True, only_if_needed=True)
_add(optim.Adamax, known.adamax, "exp_avg", always_remembers=True, only_if_needed=True)
_add(optim.Adadelta, known.adadelta, None, only_if_needed=True)
_add(optim.Adafactor, known.adafactor, None, only_if_needed=True)
if hasattr(optim, "Muon"):  # from torch 2.9
    _add(optim.Muon, known.muon, "momentum_buffer", always_remembers=True, only_if_needed=True, side=known.muons_side)
