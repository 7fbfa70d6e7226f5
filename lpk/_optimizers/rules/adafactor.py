"""The update rules of torch's Adafactor and of transformers', which lpk names without importing it."""

import math

import torch
from torch import Tensor, optim

from lpk._optimizers.preconditioner import Update
from lpk._optimizers.registry import SteppedParameter, rule_for


def _root_mean_square(tensor: Tensor) -> float:
    return float(tensor.norm()) / math.sqrt(max(1, tensor.numel()))


def _clipped(scale: Tensor, gradient: Tensor, threshold: float) -> Tensor:
    """Lower the gradient's `scale` until the root mean square of their product is at most `threshold`."""
    return scale / max(1.0, _root_mean_square(scale * gradient) / threshold)


@rule_for(optim.Adafactor, only_if_needed=True)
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


@rule_for("transformers.optimization.Adafactor", momentum_key="exp_avg", only_if_needed=True)
def transformers_adafactor(p: SteppedParameter) -> Update:
    """Return a step whose learning rate goes in through the gain, since the momentum here is of whole steps."""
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
