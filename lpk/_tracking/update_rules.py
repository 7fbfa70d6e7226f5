"""Reading the step that an optimizer has just taken as an `Update` for each parameter."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lpk._errors import LPKError
from lpk._gradients.gradients import working_dtype
from lpk._path.preconditioner import Update

UpdateRule = Callable[[Any], Mapping[Tensor, Update] | Tensor]


@dataclass(frozen=True)
class Registration:
    """`rule(optimizer, stepped)` gets the `id`s of the parameters that were stepped, and gives tensors of its own.

    With `always_remembers`, a step writes the momentum even if it carries none over.
    """

    optimizer_class: type
    rule: Callable[[Any, set[int]], Mapping[Tensor, Update] | Tensor]
    momentum_key: str | None
    always_remembers: bool
    is_users: bool = False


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


def registration_for(optimizer: Optimizer) -> Registration | None:
    return next((_REGISTRY[cls] for cls in type(optimizer).__mro__ if cls in _REGISTRY), None)


def _each(optimizer: Optimizer, stepped: set[int]) -> Iterator[tuple[Tensor, Any, dict[str, Any], dict[str, Any]]]:
    """Each parameter that was stepped, its state, its group, and the settings that all optimizers share."""
    for group in optimizer.param_groups:
        common = {"weight_decay": float(group.get("weight_decay", 0.0)), "maximize": bool(group.get("maximize"))}
        group = {**group, "lr": float(group["lr"])}
        for parameter in group["params"]:
            if id(parameter) in stepped:
                yield parameter, optimizer.state.get(parameter, {}), group, common


def _counted(optimizer: Optimizer, stepped: set[int]) -> Iterator[tuple[Any, ...]]:
    """The same with its step count. Fused optimizers count on the device; this reads all counts in one transfer."""
    found = list(_each(optimizer, stepped))
    counts = [state["step"] for _, state, _, _ in found]
    steps = torch.stack([count.to(counts[0]) for count in counts]).tolist() if counts else []
    return ((*entry, step) for entry, step in zip(found, steps, strict=True))


def _inverse_root(moment: Tensor, eps: float, numerator: float) -> Tensor:
    root = moment.to(working_dtype(moment.dtype)).sqrt().add_(eps)
    return torch.div(torch.tensor(numerator, dtype=root.dtype, device="cpu"), root, out=root)


def _sgd(optimizer: Optimizer, stepped: set[int]) -> dict[Tensor, Update]:
    updates = {}
    for parameter, _, group, common in _each(optimizer, stepped):
        momentum = float(group["momentum"])
        if group["nesterov"] and momentum:
            common = {**common, "of_momentum": momentum, "of_gradient": 1.0}
        gain = 1 - float(group["dampening"]) if momentum else 1.0
        updates[parameter] = Update(lr=group["lr"], carry=momentum, gain=gain, **common)
    return updates


def _adam(optimizer: Optimizer, stepped: set[int]) -> dict[Tensor, Update]:
    updates = {}
    for parameter, state, group, common, step in _counted(optimizer, stepped):
        beta1, beta2 = map(float, group["betas"])
        if group.get("decoupled_weight_decay", isinstance(optimizer, torch.optim.AdamW)):
            common = {**common, "weight_decay": 0.0, "shrink": group["lr"] * common["weight_decay"]}
        correction = (1 - beta2**step) ** 0.5
        moment = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]
        lr = _inverse_root(moment, group["eps"] * correction, group["lr"] * correction)
        updates[parameter] = Update(lr=lr, carry=beta1, gain=1 - beta1, of_momentum=1 / (1 - beta1**step), **common)
    return updates


def _rmsprop(optimizer: Optimizer, stepped: set[int]) -> dict[Tensor, Update]:
    updates = {}
    for parameter, state, group, common in _each(optimizer, stepped):
        moment = state["square_avg"]
        if group["centered"]:
            moment = moment.addcmul(state["grad_avg"], state["grad_avg"], value=-1)
        gain = _inverse_root(moment, group["eps"], 1.0)
        updates[parameter] = Update(lr=group["lr"], carry=float(group["momentum"]), gain=gain, **common)
    return updates


def _adagrad(optimizer: Optimizer, stepped: set[int]) -> dict[Tensor, Update]:
    updates = {}
    for parameter, state, group, common, step in _counted(optimizer, stepped):
        lr = group["lr"] / (1 + (step - 1) * group["lr_decay"])
        updates[parameter] = Update(lr=_inverse_root(state["sum"], group["eps"], lr), **common)
    return updates


def learning_rates(optimizer: Optimizer, stepped: set[int]) -> dict[Tensor, float]:
    """All that is assumed of an optimizer without a rule; 1 if it has no learning rate."""
    return {
        parameter: 1.0 if group.get("lr") is None else float(group["lr"])
        for group in optimizer.param_groups
        for parameter in group["params"]
        if id(parameter) in stepped
    }


_REGISTRY.update(
    (registration.optimizer_class, registration)
    for registration in (
        Registration(torch.optim.SGD, _sgd, "momentum_buffer", always_remembers=False),
        Registration(torch.optim.Adam, _adam, "exp_avg", always_remembers=True),
        Registration(torch.optim.AdamW, _adam, "exp_avg", always_remembers=True),
        Registration(torch.optim.RMSprop, _rmsprop, "momentum_buffer", always_remembers=False),
        Registration(torch.optim.Adagrad, _adagrad, None, always_remembers=False),
    )
)
