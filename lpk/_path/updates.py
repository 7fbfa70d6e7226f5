"""What an optimizer did in a step, written as a linear map of the gradient."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lpk._errors import LPKError
from lpk._gradients.gradients import working_dtype
from lpk._plain import stored


@stored
@dataclass(frozen=True, kw_only=True)
class Update:
    """One parameter's step. With g the gradient (negated if `maximize`) plus `weight_decay` times the weight w:

        m = carry * m + gain * g
        w = w - lr * (of_momentum * m + of_gradient * g) - shrink * w

    `lr` and `gain` may be tensors of the parameter's shape; lpk keeps them, so they must not change afterwards.
    """

    lr: float | Tensor
    carry: float = 0.0
    gain: float | Tensor = 1.0
    of_momentum: float = 1.0
    of_gradient: float = 0.0
    weight_decay: float = 0.0
    shrink: float = 0.0
    maximize: bool = False


def metric_of(update: Update) -> float | Tensor:
    """The learning rate, over the root of the second moment where there is one."""
    return update.lr * update.gain if isinstance(update.gain, Tensor) else update.lr


UpdateRule = Callable[[Any], Mapping[Tensor, Update] | Tensor]


@dataclass(frozen=True)
class Registration:
    rule: UpdateRule
    momentum_key: str | None


_REGISTRY: dict[type, Registration] = {}


def register_update_rule(optimizer_class: type, rule: UpdateRule, *, momentum_key: str | None = None) -> None:
    """Teach lpk the update of an optimizer class and its subclasses.

    `rule(optimizer)` is called after each step. It returns an `Update` for each parameter that moved, or else the
    symmetric matrix M of a step -M g, over the optimizer's parameters flattened and joined in order. `momentum_key`
    is the key of m in `optimizer.state[parameter]`, which lets tracking begin in mid-training.
    """
    if not isinstance(optimizer_class, type) or not issubclass(optimizer_class, Optimizer) or not callable(rule):
        raise LPKError("register_update_rule takes a subclass of torch.optim.Optimizer and a function of an optimizer.")
    _REGISTRY[optimizer_class] = Registration(rule, momentum_key)


def registration_for(optimizer: Optimizer) -> Registration | None:
    return next((_REGISTRY[cls] for cls in type(optimizer).__mro__ if cls in _REGISTRY), None)


def _stepped(optimizer: Optimizer) -> Iterator[tuple[Tensor, dict[str, Any], dict[str, Any], dict[str, Any]]]:
    """Each parameter that had a gradient, its state, its group, and the settings that all optimizers share."""
    for group in optimizer.param_groups:
        common = {"weight_decay": float(group.get("weight_decay", 0.0)), "maximize": bool(group.get("maximize"))}
        group = {**group, "lr": float(group["lr"])}
        for parameter in group["params"]:
            if parameter.grad is not None:
                yield parameter, optimizer.state.get(parameter, {}), group, common


def _step_counts(optimizer: Optimizer) -> list[float]:
    """Fused optimizers count on the device; this reads all counts in one transfer."""
    counts = [state["step"] for _, state, _, _ in _stepped(optimizer)]
    return torch.stack([count.to(counts[0]) for count in counts]).tolist() if counts else []


def _inverse_root(moment: Tensor, eps: float, numerator: float) -> Tensor:
    root = moment.to(working_dtype(moment.dtype)).sqrt().add_(eps)
    return torch.div(torch.tensor(numerator, dtype=root.dtype), root, out=root)


def _sgd(optimizer: Optimizer) -> dict[Tensor, Update]:
    updates = {}
    for parameter, _, group, common in _stepped(optimizer):
        momentum = float(group["momentum"])
        if group["nesterov"] and momentum:
            common = {**common, "of_momentum": momentum, "of_gradient": 1.0}
        gain = 1 - float(group["dampening"]) if momentum else 1.0
        updates[parameter] = Update(lr=group["lr"], carry=momentum, gain=gain, **common)
    return updates


def _adam(optimizer: Optimizer) -> dict[Tensor, Update]:
    updates = {}
    for (parameter, state, group, common), step in zip(_stepped(optimizer), _step_counts(optimizer), strict=True):
        beta1, beta2 = map(float, group["betas"])
        if group.get("decoupled_weight_decay", isinstance(optimizer, torch.optim.AdamW)):
            common = {**common, "weight_decay": 0.0, "shrink": group["lr"] * common["weight_decay"]}
        correction = (1 - beta2**step) ** 0.5
        moment = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]
        lr = _inverse_root(moment, group["eps"] * correction, group["lr"] * correction)
        updates[parameter] = Update(lr=lr, carry=beta1, gain=1 - beta1, of_momentum=1 / (1 - beta1**step), **common)
    return updates


def _rmsprop(optimizer: Optimizer) -> dict[Tensor, Update]:
    updates = {}
    for parameter, state, group, common in _stepped(optimizer):
        moment = state["square_avg"]
        if group["centered"]:
            moment = moment.addcmul(state["grad_avg"], state["grad_avg"], value=-1)
        gain = _inverse_root(moment, group["eps"], 1.0)
        updates[parameter] = Update(lr=group["lr"], carry=float(group["momentum"]), gain=gain, **common)
    return updates


def _adagrad(optimizer: Optimizer) -> dict[Tensor, Update]:
    updates = {}
    for (parameter, state, group, common), step in zip(_stepped(optimizer), _step_counts(optimizer), strict=True):
        lr = group["lr"] / (1 + (step - 1) * group["lr_decay"])
        updates[parameter] = Update(lr=_inverse_root(state["sum"], group["eps"], lr), **common)
    return updates


def learning_rates(optimizer: Optimizer) -> dict[Tensor, float]:
    """All that is assumed of an optimizer without a rule; 1 if it has no learning rate."""
    return {
        parameter: 1.0 if group.get("lr") is None else float(group["lr"])
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.grad is not None
    }


register_update_rule(torch.optim.SGD, _sgd, momentum_key="momentum_buffer")
register_update_rule(torch.optim.Adam, _adam, momentum_key="exp_avg")
register_update_rule(torch.optim.AdamW, _adam, momentum_key="exp_avg")
register_update_rule(torch.optim.RMSprop, _rmsprop, momentum_key="momentum_buffer")
register_update_rule(torch.optim.Adagrad, _adagrad)
