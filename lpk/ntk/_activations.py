"""Activations, and their expectations under centred Gaussians."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lpk._errors import LPKError, require_count

Elementwise = Callable[[Tensor], Tensor]
DEFAULT_NODES = 256


@dataclass(frozen=True)
class Activation:
    """A function φ with its Gaussian expectations.

    `mean(var)` is E φ(u). `moments(var1, var2, cov)` is (E φ(u)φ(v), E φ′(u)φ′(v)) in the shape of `cov`, against
    which the variances broadcast. `nodes` is the quadrature's size, and 0 for a closed form.
    """

    function: Elementwise
    mean: Elementwise
    moments: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    nodes: int = 0


def _determinant(var1: Tensor, var2: Tensor, cov: Tensor) -> Tensor:
    # Rounding takes it below zero for duplicate inputs.
    return (var1 * var2 - cov.square()).clamp_(min=0)


def _relu_moments(var1: Tensor, var2: Tensor, cov: Tensor) -> tuple[Tensor, Tensor]:
    area = _determinant(var1, var2, cov).sqrt_()
    # atan2 divides by no norm, so all-zero inputs need no special case.
    both_positive = 0.5 - torch.atan2(area, cov) / (2 * math.pi)
    return area / (2 * math.pi) + cov * both_positive, both_positive


def _erf_moments(var1: Tensor, var2: Tensor, cov: Tensor) -> tuple[Tensor, Tensor]:
    root = (1 + 2 * (var1 + var2) + 4 * _determinant(var1, var2, cov)).sqrt_()
    return 2 / math.pi * torch.atan2(2 * cov, root), 4 / math.pi / root


def _gelu_moments(var1: Tensor, var2: Tensor, cov: Tensor) -> tuple[Tensor, Tensor]:
    spread = 1 + var1 + var2 + _determinant(var1, var2, cov)
    gates = 0.25 + torch.atan2(cov, spread.sqrt()) / (2 * math.pi)  # E Φ(u)Φ(v)
    density = spread.rsqrt() / (2 * math.pi)
    values = cov * gates + density * (cov.square() + var1 * var2 * spread) / (1 + var1) / (1 + var2)
    # By Price's theorem, the derivative of `values` in the covariance.
    return values, gates + density * cov * (1 / (1 + var1) + 1 / (1 + var2) + 1 / spread)


_CLOSED_FORMS = {
    "relu": Activation(torch.relu, lambda var: (var / (2 * math.pi)).sqrt(), _relu_moments),
    "erf": Activation(torch.erf, torch.zeros_like, _erf_moments),
    "gelu": Activation(F.gelu, lambda var: var / (2 * math.pi * (1 + var)).sqrt(), _gelu_moments),
}


def values_and_slopes(function: Elementwise, points: Tensor) -> tuple[Tensor, Tensor]:
    """φ and φ′ at each point, whatever the caller's grad mode."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = points.clone().requires_grad_()
        values = function(leaf.clone())  # an in-place activation may not write to a leaf
        (slopes,) = torch.autograd.grad(values.sum(), leaf)
    return values.detach(), slopes


@lru_cache(maxsize=4)
def _hermite_rule(nodes: int) -> tuple[Tensor, Tensor]:
    """Gauss–Hermite points (nodes,), and the map (orders, nodes) from values there to Hermite coefficients."""
    from scipy.special import roots_hermitenorm

    points, weights = map(torch.from_numpy, roots_hermitenorm(nodes))
    rows = [torch.zeros_like(points), weights / weights.sum()]
    for order in range(1, nodes):
        rows.append((points * rows[-1] - math.sqrt(order - 1) * rows[-2]) / math.sqrt(order))
    return points, torch.stack(rows[1:])


def _hermite_coefficients(function: Elementwise, nodes: int, var: Tensor) -> Tensor:
    """Coefficients of z ↦ φ(√var z) and z ↦ φ′(√var z), shape (orders, 2, *var.shape)."""
    points, transform = (part.to(var.device) for part in _hermite_rule(nodes))
    samples = torch.stack(values_and_slopes(function, var.clamp(min=0).sqrt()[..., None] * points))
    return torch.tensordot(transform, samples, dims=([1], [-1]))


def _quadrature_moments(
    function: Elementwise, nodes: int, var1: Tensor, var2: Tensor, cov: Tensor
) -> tuple[Tensor, Tensor]:
    """Mehler's series Σ a_k b_k ρ^k, which costs `nodes` products an entry where a plane grid costs `nodes`² calls."""
    left, right = (_hermite_coefficients(function, nodes, var) for var in (var1, var2))
    correlation = (cov / (var1 * var2).sqrt()).nan_to_num_(0.0).clamp_(-1, 1)
    total = cov.new_zeros(2, *cov.shape)
    for order in reversed(range(nodes)):
        total.mul_(correlation).addcmul_(left[order], right[order])
    return total[0], total[1]


def _require_elementwise(function: Elementwise) -> None:
    if isinstance(function, nn.Module) and any(True for _ in function.parameters()):
        raise LPKError(
            f"activation={function!r} has parameters, which the infinite-width kernels do not cover; "
            "pass a fixed function."
        )
    points = torch.linspace(-2, 3, 8, dtype=torch.float64).reshape(2, 4)
    needed = "pass a differentiable torch function that acts on each entry alone, such as torch.tanh."
    try:
        values, slopes = values_and_slopes(function, points)
        alone, _ = values_and_slopes(function, points[1:, 3:])
    except Exception as error:
        raise LPKError(f"activation={function!r} failed on a float64 tensor ({error}); {needed}") from error
    if not (values.isfinite().all() and slopes.isfinite().all()):
        raise LPKError(f"activation={function!r} is not finite between -2 and 3; {needed}")
    if values.shape != points.shape or not torch.allclose(values[1:, 3:], alone):
        raise LPKError(f"activation={function!r} is not a fixed elementwise function; {needed}")


def resolve_activation(activation: str | Elementwise, nodes: int = DEFAULT_NODES) -> Activation:
    """The closed form of that name, or a checked function whose expectations take a quadrature of `nodes` points."""
    require_count("nodes", nodes)
    if isinstance(activation, str) and activation in _CLOSED_FORMS:
        return _CLOSED_FORMS[activation]
    if not callable(activation):
        raise LPKError(
            f"activation={activation!r} is not known; choose one of {', '.join(map(repr, _CLOSED_FORMS))}, "
            "or pass a function such as torch.tanh."
        )
    _require_elementwise(activation)
    return Activation(
        activation,
        lambda var: _hermite_coefficients(activation, nodes, var)[0, 0],
        partial(_quadrature_moments, activation, nodes),
        nodes,
    )


def standardized(base: Activation) -> Activation:
    """`base`, shifted and scaled to mean 0 and variance 1 under a standard Gaussian."""
    one = torch.ones((), dtype=torch.float64)
    shift, square = float(base.mean(one)), float(base.moments(one, one, one)[0])
    variance = square - shift**2
    if variance <= 1e-12 * square:
        raise LPKError("The activation is constant and cannot be scaled to variance 1; pass one that varies.")

    def moments(var1: Tensor, var2: Tensor, cov: Tensor) -> tuple[Tensor, Tensor]:
        values, slopes = base.moments(var1, var2, cov)
        return (values - shift * (base.mean(var1) + base.mean(var2) - shift)) / variance, slopes / variance

    return Activation(
        lambda u: (base.function(u) - shift) / math.sqrt(variance),
        lambda var: (base.mean(var) - shift) / math.sqrt(variance),
        moments,
        base.nodes,
    )
