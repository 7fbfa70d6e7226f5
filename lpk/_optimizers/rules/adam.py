"""The update rules of Adam and its kin. The first moment is the momentum, and the second one goes into `lr`."""

import math
from typing import Any

from torch import Tensor, optim

from lpk._optimizers.preconditioner import Update
from lpk._optimizers.registry import SteppedParameter, inverse_root, rule_for

_FIRST_MOMENT: dict[str, Any] = {"momentum_key": "exp_avg", "always_remembers": True}


def _adams_rate(p: SteppedParameter) -> Tensor:
    correction = math.sqrt(1 - p.betas[1] ** p.step)
    moment = p.moment("max_exp_avg_sq" if p.group.get("amsgrad") else "exp_avg_sq")
    return inverse_root(moment, p.group["eps"] * correction, p.lr * correction)


def _later_rate(p: SteppedParameter) -> Tensor:
    return inverse_root(p.moment("exp_avg_sq"), p.group["eps"] * math.sqrt(1 - p.betas[1] ** p.step), 1.0)


def _on_first_moment(p: SteppedParameter, lr: float | Tensor, decoupled: bool = False) -> Update:
    """Return a step of `lr` along the bias-corrected mean of the gradients."""
    beta1 = p.betas[0]
    return p.update(decoupled, lr=lr, carry=beta1, gain=1 - beta1, of_momentum=1 / (1 - beta1**p.step))


@rule_for(optim.Adam, **_FIRST_MOMENT, later_rate=_later_rate)
def adam(p: SteppedParameter) -> Update:
    return _on_first_moment(p, _adams_rate(p))


@rule_for(optim.AdamW, **_FIRST_MOMENT, later_rate=_later_rate)
def adamw(p: SteppedParameter) -> Update:
    return _on_first_moment(p, _adams_rate(p), decoupled=True)


@rule_for(optim.NAdam, **_FIRST_MOMENT, later_rate=_later_rate, only_if_needed=True)
def nadam(p: SteppedParameter) -> Update:
    beta1, product = p.betas[0], float(p.state["mu_product"])
    mu, next_mu = (beta1 * (1 - 0.5 * 0.96 ** (step * p.group["momentum_decay"])) for step in (p.step, p.step + 1))
    of_momentum, of_gradient = next_mu / (1 - product * next_mu), (1 - mu) / (1 - product)
    return p.update(lr=_adams_rate(p), carry=beta1, gain=1 - beta1, of_momentum=of_momentum, of_gradient=of_gradient)


@rule_for(optim.RAdam, **_FIRST_MOMENT, later_rate=_later_rate, only_if_needed=True)
def radam(p: SteppedParameter) -> Update:
    """Return Adam's step, rectified. The second moment is not used until it rests on enough steps."""
    beta2 = p.betas[1]
    correction, longest = 1 - beta2**p.step, 2 / (1 - beta2) - 1
    length = longest - 2 * p.step * beta2**p.step / correction
    lr: float | Tensor = p.lr
    if length > 5:
        rectifier = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
        lr = inverse_root(p.moment("exp_avg_sq"), p.group["eps"], p.lr * math.sqrt(rectifier * correction))
    return _on_first_moment(p, lr)


@rule_for(optim.Adamax, **_FIRST_MOMENT, later_rate=lambda p: 1 / p.moment("exp_inf"), only_if_needed=True)
def adamax(p: SteppedParameter) -> Update:
    return _on_first_moment(p, p.lr / p.moment("exp_inf"))
