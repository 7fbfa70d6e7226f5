"""Which rule reads the step of which optimizer, and what a rule is given. lpk's own rules are in `rules/`."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lpk._data.batches import map_tensors
from lpk._errors import LPKError
from lpk._optimizers.matrices import Side
from lpk._optimizers.preconditioner import Update
from lpk._weights import working_dtype


@dataclass(frozen=True)
class SteppedParameter:
    """What a rule gets: one parameter, just after `optimizer.step()`. The rule restates that step as an `Update`.

    What is not linear in the gradient, such as a second moment, goes into `lr` or `gain`. The `Update` is kept, so its
    tensors must be new ones. Plain SGD is `p.update(lr=p.lr)`, and `rules/rmsprop.py` has short examples.
    """

    parameter: Tensor  # after the step
    gradient: Tensor  # in the parameter's shape, as the optimizer found it: before `maximize` and weight decay
    weight: Tensor  # the parameter before the step
    state: dict[str, Any]  # `optimizer.state[parameter]` after the step
    group: dict[str, Any]  # the parameter's entry of `optimizer.param_groups`
    step: float  # `state["step"]`, which counts this step too, or 0 if there is none

    @property
    def lr(self) -> float:
        return float(self.group["lr"])

    @property
    def betas(self) -> tuple[float, float]:
        return float(self.group["betas"][0]), float(self.group["betas"][1])

    def moment(self, key: str) -> Tensor:
        """Return `state[key]` in at least float32. It may be the optimizer's own tensor, so do not write to it."""
        return self.state[key].to(working_dtype(self.state[key].dtype))

    def update(self, decoupled: bool = False, **coefficients: Any) -> Update:
        """Return `Update(**coefficients)` with the group's `maximize` and weight decay, `decoupled` as in AdamW."""
        decay = float(self.group.get("weight_decay", 0.0))
        decoupled = self.group.get("decoupled_weight_decay", decoupled)
        decaying = {"shrink": self.lr * decay} if decoupled else {"weight_decay": decay}
        return Update(maximize=bool(self.group.get("maximize")), **decaying, **coefficients)


def inverse_root(moment: Tensor, eps: float, numerator: float) -> Tensor:
    """Return numerator / (sqrt(moment) + eps), in one new tensor."""
    root = moment.sqrt().add_(eps)
    return torch.div(torch.tensor(numerator, dtype=root.dtype, device="cpu"), root, out=root)


ParameterRule = Callable[[SteppedParameter], Update]
UpdateRule = Callable[[Any], Mapping[Tensor, Update] | Tensor]
# By the `id` of each parameter that was stepped: its flattened gradient and its weight before the step.
Before = Mapping[int, tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Registration:
    """How the steps of an optimizer class are read. `rule_for` takes the options, and explains them."""

    optimizer_class: type | str
    rule: Callable[[Any, Before], dict[int, Update] | Tensor]  # by the parameters' `id`; its tensors are its own
    momentum_key: str | None = None
    always_remembers: bool = False
    only_if_needed: bool = False
    side: Callable[[SteppedParameter], Side] | None = None
    later_rate: Callable[[SteppedParameter], Tensor] | None = None
    is_users: bool = False  # whether it came from `register_update_rule`

    def sides(self, optimizer: Optimizer, before: Before) -> dict[int, Side]:
        return {} if self.side is None else {id(p.parameter): self.side(p) for p in stepped_by(optimizer, before)}


_REGISTRY: dict[type | str, Registration] = {}


def rule_for(
    optimizer_class: type | str, by_group: bool = False, **options: Any
) -> Callable[[ParameterRule], ParameterRule]:
    """Register a function from a `SteppedParameter` to its `Update`, for an optimizer class and its subclasses.

    Use it as a decorator in a new file of `rules/`, which is imported automatically. A class that lpk should not import
    is given as "module.Name". `by_group=True` says that the rule reads only the group's settings, so that its answer
    for one parameter serves the whole group. An optimizer without momentum needs none of the `options`:

    - `momentum_key` is the key in `optimizer.state[parameter]` of the m in `Update`'s formula.
    - `always_remembers=True` says that a step writes m even when its `carry` is 0, as Adam's does and SGD's does not.
    - `only_if_needed=True` leaves the rule unused without probes or a recording, so that plain learning rates weight
      `self_influence`. Set it for an optimizer that a release ran without a rule, so that those results stay the same.
    - `side` is a function from a `SteppedParameter` to a symmetric matrix that then multiplies the step, as Muon's.
    - `later_rate` gives, up to a factor, what later steps will multiply this one's gradient by. In low precision it is
      asked for where the `Update` does not show that: at a learning rate of 0, or before a second moment is used.
    """

    def register(rule: ParameterRule) -> ParameterRule:
        def for_each_parameter(optimizer: Optimizer, before: Before) -> dict[int, Update]:
            return {id(p.parameter): rule(p) for p in stepped_by(optimizer, before)}

        def for_each_group(optimizer: Optimizer, before: Before) -> dict[int, Update]:
            updates: dict[int, Update] = {}
            for group in optimizer.param_groups:
                if keys := [key for key in map(id, group["params"]) if key in before]:
                    first = next(parameter for parameter in group["params"] if id(parameter) == keys[0])
                    gradient, weight = before[keys[0]]
                    update = rule(SteppedParameter(first, gradient.view(first.shape), weight, {}, group, 0))
                    updates |= dict.fromkeys(keys, update)
            return updates

        updates = for_each_group if by_group else for_each_parameter
        _REGISTRY[optimizer_class] = Registration(optimizer_class, updates, **options)
        return rule

    return register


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
        optimizer_class, lambda own, _: _copied(rule(own)), momentum_key, momentum_key is not None, is_users=True
    )


def _copied(found: Any) -> dict[int, Update] | Tensor:
    """Check and copy what a user's rule returned, which may be the optimizer's own state."""
    if isinstance(found, Mapping) and all(isinstance(update, Update) for update in found.values()):
        found = {id(parameter): update for parameter, update in found.items()}
    elif not isinstance(found, Tensor):
        raise LPKError("An update rule must return a dict from parameters to lpk.Update, or one matrix.")
    return map_tensors(lambda tensor: tensor.detach().clone(memory_format=torch.contiguous_format), found)


def registration_for(optimizer: Optimizer, needed: bool) -> Registration | None:
    """Return the registration of the optimizer's nearest class. A rule is `needed` for probes and for a recording."""
    for cls in type(optimizer).__mro__:
        if found := _REGISTRY.get(cls) or _REGISTRY.get(f"{cls.__module__}.{cls.__name__}"):
            return replace(found, optimizer_class=cls) if needed or not found.only_if_needed else None
    return None


def stepped_by(optimizer: Optimizer, before: Before) -> Iterator[SteppedParameter]:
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


def learning_rates(optimizer: Optimizer, stepped: Container[int]) -> dict[int, float]:
    """Return each `stepped` parameter's learning rate by `id`, or 1: all that is assumed without a rule."""
    rates: dict[int, float] = {}
    for group in optimizer.param_groups:
        if keys := [key for key in map(id, group["params"]) if key in stepped]:
            rates |= dict.fromkeys(keys, 1.0 if group.get("lr") is None else float(group["lr"]))
    return rates
