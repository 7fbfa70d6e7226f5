"""Second-order solvers for the kernel machines with no closed form. Everything here is float64."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

_ITERATIONS = 200
# A needlessly large box costs digits, so it grows only while the solution touches it. Past the last cap too few digits
# would be left in the outputs.
_CAPS = (1e3, 1e7, 1e11)
_EPS = torch.finfo(torch.float64).eps


def box_minimum(quadratic: Tensor, linear: Tensor, upper: float) -> Tensor | None:
    """Minimize ½ aᵀQa − cᵀa over 0 ≤ a ≤ upper, which may be ∞, for a semi-definite Q. None if no minimum is found."""
    if linear.max() <= 0:
        return torch.zeros_like(linear)
    # In these units the gradient and a typical solution are near 1, so fixed tolerances serve every scale.
    force, curvature = float(linear.abs().max()), float(quadratic.diagonal().max())
    unit = min(upper, force / curvature if curvature > 0 else math.inf)
    if unit == math.inf:
        return None
    quadratic, linear, upper = quadratic * (unit / force), linear / force, upper / unit
    for cap in _CAPS:
        point = _interior_point(quadratic, linear, min(upper, cap))
        if point is not None and (upper <= cap or point.max() < 0.99 * cap):
            return unit * point
    return None


def _interior_point(quadratic: Tensor, linear: Tensor, upper: float) -> Tensor | None:
    """A primal–dual method for a finite box, chosen as its step count barely depends on Q's conditioning."""
    size = len(linear)
    # One row for each bound, whose slack changes by sign·Δa. The start is the box's centre, with multipliers that
    # balance the gradient there: from an unbalanced start, singular problems stall against the bounds.
    signs = linear.new_tensor([[1.0], [-1.0]])
    slack = linear.new_full((2, size), upper / 2)
    gradient = quadratic @ slack[0] - linear
    multiplier = (signs * gradient).clamp(min=0) + gradient.abs().max() + 1
    centring = 0.1
    for _ in range(_ITERATIONS):
        point = slack[0]
        gradient = quadratic @ point - linear
        residual = float((gradient - (signs * multiplier).sum(0)).abs().max())
        gap = float((slack * multiplier).mean())
        if residual < 1e-10 + 10 * _EPS * float(point.sum()) and gap < 1e-13 * max(1.0, float(point.mean())):
            return torch.where(point < 1e-6 * multiplier[0], 0.0, point)
        system = quadratic.clone()
        system.diagonal().add_((multiplier / slack).sum(0) + 10 * size * _EPS)
        factor, failed = torch.linalg.cholesky_ex(system)
        if failed:
            return None
        barrier = centring * gap / slack
        step = signs * torch.cholesky_solve(((signs * barrier).sum(0) - gradient)[:, None], factor)[:, 0]
        multiplier_step = barrier - multiplier - multiplier / slack * step
        shrinkage = float(torch.maximum(-step / slack, -multiplier_step / multiplier).max())
        length = 0.99 / max(shrinkage, 0.99)
        slack, multiplier = slack + length * step, multiplier + length * multiplier_step
        centring = min(0.5, max(0.05, 1 - length))
    return None


def logistic_minimum(kernel: Tensor, labels: Tensor, penalty: float) -> Tensor | None:
    """Minimize Σ log(1 + exp(−y Kα)) + ½ penalty αᵀKα by damped Newton steps, or return None if they stall."""

    def objective(alpha: Tensor) -> float:
        outputs = kernel @ alpha
        return float(penalty / 2 * alpha @ outputs - F.logsigmoid(labels * outputs).sum())

    alpha = torch.zeros_like(labels)
    for _ in range(_ITERATIONS):
        miss = torch.sigmoid(-labels * (kernel @ alpha))
        # The gradient is K·residual. Cancelling K from Newton's system keeps it regular when K is singular.
        residual = penalty * alpha - labels * miss
        system = (miss * (1 - miss))[:, None] * kernel
        system.diagonal().add_(penalty)
        step = -torch.linalg.solve(system, residual)
        value, decrease = objective(alpha), -float(residual @ (kernel @ step))
        rounding = _EPS * float(kernel.diagonal().max() * alpha.abs().sum()) * float(miss.sum())
        if decrease <= 1e-12 * value + rounding:
            return alpha + step
        length = 1.0
        while objective(alpha + length * step) > value - 0.1 * length * decrease and length > 1e-10:
            length /= 2
        alpha = alpha + length * step
    return None
