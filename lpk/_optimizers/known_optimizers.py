"""The update rules of torch's optimizers, and of transformers' Adafactor. Each gives one parameter's `Update`."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lpk import _torch
from lpk._optimizers.matrices import Side
from lpk._optimizers.preconditioner import Update
from lpk._weights import working_dtype


@dataclass(frozen=True)
class SteppedParameter:
    """A parameter that has just been stepped. `gradient` and `weight`, in its shape, are as they were before.

    `state` and `group` are the optimizer's own, and `step` is its count of steps, if it keeps one.
    """

    parameter: Tensor
    gradient: Tensor
    weight: Tensor
    state: dict[str, Any]
    group: dict[str, Any]
    step: float

    @property
    def lr(self) -> float:
        return float(self.group["lr"])

    @property
    def betas(self) -> tuple[float, float]:
        return float(self.group["betas"][0]), float(self.group["betas"][1])

    def moment(self, key: str) -> Tensor:
        return self.state[key].to(working_dtype(self.state[key].dtype))

    def update(self, decoupled: bool = False, **coefficients: Any) -> Update:
        """With the group's `maximize`, and its weight decay, which may be `decoupled` from the gradient."""
        decay = float(self.group.get("weight_decay", 0.0))
        decoupled = self.group.get("decoupled_weight_decay", decoupled)
        decaying = {"shrink": self.lr * decay} if decoupled else {"weight_decay": decay}
        return Update(maximize=bool(self.group.get("maximize")), **decaying, **coefficients)


def _inverse_root(moment: Tensor, eps: float, numerator: float) -> Tensor:
    root = moment.sqrt().add_(eps)
    return torch.div(torch.tensor(numerator, dtype=root.dtype, device="cpu"), root, out=root)


def _root_mean_square(tensor: Tensor) -> float:
    return float(tensor.norm()) / math.sqrt(max(1, tensor.numel()))


def sgd(p: SteppedParameter) -> Update:
    momentum = float(p.group["momentum"])
    gain = 1 - float(p.group["dampening"]) if momentum else 1.0
    if p.group["nesterov"] and momentum:
        return p.update(lr=p.lr, carry=momentum, gain=gain, of_momentum=momentum, of_gradient=1.0)
    return p.update(lr=p.lr, carry=momentum, gain=gain)


def _adams_rate(p: SteppedParameter) -> Tensor:
    correction = math.sqrt(1 - p.betas[1] ** p.step)
    moment = p.moment("max_exp_avg_sq" if p.group.get("amsgrad") else "exp_avg_sq")
    return _inverse_root(moment, p.group["eps"] * correction, p.lr * correction)


def _on_first_moment(p: SteppedParameter, lr: float | Tensor, decoupled: bool = False) -> Update:
    """A step along the bias-corrected mean of the gradients."""
    beta1 = p.betas[0]
    return p.update(decoupled, lr=lr, carry=beta1, gain=1 - beta1, of_momentum=1 / (1 - beta1**p.step))


def adam(p: SteppedParameter) -> Update:
    return _on_first_moment(p, _adams_rate(p))


def adamw(p: SteppedParameter) -> Update:
    return _on_first_moment(p, _adams_rate(p), decoupled=True)


def nadam(p: SteppedParameter) -> Update:
    beta1, product = p.betas[0], float(p.state["mu_product"])
    mu, next_mu = (beta1 * (1 - 0.5 * 0.96 ** (step * p.group["momentum_decay"])) for step in (p.step, p.step + 1))
    of_momentum, of_gradient = next_mu / (1 - product * next_mu), (1 - mu) / (1 - product)
    return p.update(lr=_adams_rate(p), carry=beta1, gain=1 - beta1, of_momentum=of_momentum, of_gradient=of_gradient)


def radam(p: SteppedParameter) -> Update:
    """Until the second moment rests on enough steps, it is not used."""
    beta2 = p.betas[1]
    correction, longest = 1 - beta2**p.step, 2 / (1 - beta2) - 1
    length = longest - 2 * p.step * beta2**p.step / correction
    lr: float | Tensor = p.lr
    if length > 5:
        rectifier = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
        lr = _inverse_root(p.moment("exp_avg_sq"), p.group["eps"], p.lr * math.sqrt(rectifier * correction))
    return _on_first_moment(p, lr)


def adamax(p: SteppedParameter) -> Update:
    return _on_first_moment(p, p.lr / p.moment("exp_inf"))


def rmsprop(p: SteppedParameter) -> Update:
    moment = p.moment("square_avg")
    if p.group["centered"]:
        moment = moment.addcmul(p.moment("grad_avg"), p.moment("grad_avg"), value=-1)
    return p.update(lr=p.lr, carry=float(p.group["momentum"]), gain=_inverse_root(moment, p.group["eps"], 1.0))


def adagrad(p: SteppedParameter) -> Update:
    lr = p.lr / (1 + (p.step - 1) * p.group["lr_decay"])
    return p.update(lr=_inverse_root(p.moment("sum"), p.group["eps"], lr))


def adadelta(p: SteppedParameter) -> Update:
    """The step was -lr r g, with r^2 = (u + eps) / (v + eps). Since then u has become rho u + (1 - rho) r^2 g^2."""
    rho, eps = p.group["rho"], p.group["eps"]
    gradient = (-p.gradient if p.group["maximize"] else p.gradient) + p.group["weight_decay"] * p.weight
    spread = rho * (p.moment("square_avg") + eps) + (1 - rho) * gradient.square()
    ratio_squared = (p.moment("acc_delta") + rho * eps) / spread
    return p.update(lr=p.lr * ratio_squared.nan_to_num(0.0).sqrt())


def muon(p: SteppedParameter) -> Update:
    """Up to the orthogonalization, which is `muons_side`."""
    momentum = float(p.group["momentum"])
    of_momentum, of_gradient = (momentum, 1 - momentum) if p.group["nesterov"] else (1.0, 0.0)
    lr = _torch.muon_rate(p.group, p.parameter.shape)
    return p.update(True, lr=lr, carry=momentum, gain=1 - momentum, of_momentum=of_momentum, of_gradient=of_gradient)


def muons_side(p: SteppedParameter) -> Side:
    """Each Newton-Schulz step multiplies X by a polynomial in X X^T. So all of them multiply by one symmetric P."""
    direction = p.state["momentum_buffer"].clone()
    if p.group["nesterov"]:
        direction = torch.empty_like(direction).copy_(p.gradient).lerp(direction, p.group["momentum"])
    on_left, (a, b, c) = direction.shape[0] <= direction.shape[1], p.group["ns_coefficients"]
    start = (direction if on_left else direction.T).to(p.gradient.dtype)
    identity = torch.eye(len(start), dtype=start.dtype, device=start.device)
    factor = identity / start.norm().clamp(min=p.group["eps"])
    for _ in range(p.group["ns_steps"]):
        iterate = factor @ start
        gram = iterate @ iterate.T
        factor = torch.addmm(a * identity + b * gram, gram, gram, alpha=c) @ factor
    factor = (factor + factor.T) / 2
    exact = factor @ start
    rounding = _torch.orthogonalized(direction, p.group).to(exact) - (exact if on_left else exact.T)
    return Side(factor, on_left, -_torch.muon_rate(p.group, p.parameter.shape) * rounding.flatten())


def _clipped(scale: Tensor, gradient: Tensor, threshold: float) -> Tensor:
    """Adafactor's `scale` of the gradient, lowered until the root mean square of their product is `threshold`."""
    return scale / max(1.0, _root_mean_square(scale * gradient) / threshold)


def adafactor(p: SteppedParameter) -> Update:
    floor, least_size = p.group["eps"]
    floor = torch.finfo(p.parameter.dtype).eps if floor is None else floor
    if p.parameter.ndim > 1:
        rows = p.moment("row_var")
        variance = rows * p.moment("col_var") / rows.mean(-2, keepdim=True).clamp(min=floor)
    else:
        variance = p.moment("variance")
    lr = max(least_size, _root_mean_square(p.weight)) * min(p.lr, p.step**-0.5)
    return p.update(decoupled=True, lr=lr * _clipped(variance.clamp(min=floor**2).rsqrt(), p.gradient, p.group["d"]))


def transformers_adafactor(p: SteppedParameter) -> Update:
    """Its momentum is of whole steps, so the learning rate goes in through the gain."""
    if p.parameter.ndim > 1:
        rows, columns = p.moment("exp_avg_sq_row"), p.moment("exp_avg_sq_col")
        scale = (rows / rows.mean(-1, keepdim=True)).rsqrt()[..., None] * columns.rsqrt()[..., None, :]
    else:
        scale = p.moment("exp_avg_sq").rsqrt()
    lr = min(1e-6 * p.step if p.group["warmup_init"] else 1e-2, p.step**-0.5) if p.group["relative_step"] else p.lr
    if p.group["scale_parameter"]:
        lr *= max(p.group["eps"][1], float(p.state["RMS"]))
    beta1, rate = p.group["beta1"] or 0.0, lr * _clipped(scale, p.gradient, p.group["clip_threshold"])
    shrink = lr * p.group["weight_decay"]
    return Update(lr=1 / (1 - beta1), carry=beta1, gain=(1 - beta1) * rate, of_momentum=1 - beta1, shrink=shrink)
