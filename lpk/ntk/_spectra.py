"""The spectra of two-layer kernels when the width far exceeds the number of samples, after Wang and Zhu."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lpk._errors import LPKError, require_count
from lpk._memory import require_memory
from lpk.ntk._activations import Elementwise, resolve_activation, standardized, values_and_slopes
from lpk.ntk._inputs import Array, as_gram, as_samples, as_tensor, result_dtype

_ENTRIES_PER_BLOCK = 2**18


@dataclass(frozen=True)
class EigenvalueBounds:
    """Limiting lower bounds on the smallest eigenvalue of the conjugate kernel (`nngp`) and of the NTK."""

    nngp: float
    ntk: float


def _hermite_energies(activation: str | Elementwise) -> tuple[list[float], float]:
    """The squared Hermite coefficients ζ₁², ζ₂², ζ₃² of the standardized activation σ, and E σ′²."""
    # A fine midpoint rule with a cell edge at 0: unlike Gauss–Hermite, it stays accurate across a kink.
    z = (torch.arange(-12 * 4096, 12 * 4096, dtype=torch.float64) + 0.5) / 4096
    weights = torch.softmax(-z.square() / 2, 0)
    values, slopes = values_and_slopes(standardized(resolve_activation(activation)).function, z)
    variance = weights @ (values - weights @ values).square()
    hermite = torch.stack([z, (z**2 - 1) / math.sqrt(2), (z**3 - 3 * z) / math.sqrt(6)])
    return ((hermite @ (weights * values)).square() / variance).tolist(), float(weights @ slopes.square() / variance)


def eigenvalue_bounds(activation: str | Elementwise = "relu") -> EigenvalueBounds:
    """Bound the smallest eigenvalues of `two_layer_kernels` on nearly orthonormal samples, as width/n → ∞.

    With ζ and η the Hermite coefficients of σ and σ′, the bounds are 1 − ζ₁² − ζ₂² − ζ₃² and Eσ′² − η₀² − η₁² − η₂².
    """
    energies, slope_energy = _hermite_energies(activation)
    low_orders = sum(order * energy for order, energy in enumerate(energies, 1))  # η²_{k−1} = k ζ²_k
    return EigenvalueBounds(max(0.0, 1 - sum(energies)), max(0.0, slope_energy - low_orders))


def scaled_spectrum(kernel: Array, expected: Array, *, width: int) -> Tensor:
    """The eigenvalues of √(width/n)·(kernel − expected), ascending, shape (n,)."""
    sample, mean = as_gram("kernel", kernel), as_gram("expected", expected)
    require_count("width", width)
    if sample.shape != mean.shape:
        raise LPKError(
            f"kernel has shape {tuple(sample.shape)} and expected has {tuple(mean.shape)}; "
            "compute both on the same samples."
        )
    values = torch.linalg.eigvalsh(sample.double() - mean.to(sample.device, torch.float64))
    return (math.sqrt(width / len(sample)) * values).to(result_dtype(sample, mean))


def _density(points: Tensor, atoms: Tensor) -> Tensor:
    """Solve β = −mean(a/(z + βa)) over the atoms a, and return Im(−mean(1/(z + βa)))/π at z just above each point.

    Plain iteration all but stops near the real axis. So start far above it, where β ≈ −mean(a)/z, and follow the
    root down by Newton's method.
    """
    heights = float(atoms.max()) * torch.logspace(1, -9, 35, dtype=torch.float64)
    beta = -atoms.mean() / (points + 1j * float(heights[0]))
    for height in heights.tolist():
        z = (points + 1j * height)[:, None]
        for _ in range(3):
            terms = atoms / (z + beta[:, None] * atoms)
            image = -terms.mean(1)
            newton = beta - (beta - image) / (1 - terms.square().mean(1))
            beta = torch.where(newton.imag > 0, newton, (beta + image) / 2)
    return -(1 / (z + beta[:, None] * atoms)).mean(1).imag / math.pi


def deformed_semicircle(points: Array, x: Array, *, activation: str | Elementwise = "relu") -> Tensor:
    """The limiting density of `scaled_spectrum` for `two_layer_kernels` on `x` (n, features), in the shape of `points`.

    The rows of `x` must have norm near 1 and should be nearly orthogonal. Orthonormal rows give the semicircle on
    [−2, 2].
    """
    grid, samples = as_tensor("points", points), as_samples("x", x)
    require_memory(24 * samples.numel(), "The spectrum of x", "Pass fewer samples.")
    norms = samples.double().norm(dim=1)
    if not 0.8 < norms.mean() < 1.25:
        raise LPKError(
            f"The rows of x have mean norm {norms.mean():.3g}, and the law needs 1. Divide each by its norm."
        )
    linear_share = min(1.0, _hermite_energies(activation)[0][0])
    spectrum = norms.new_zeros(len(samples))
    spectrum[: min(samples.shape)] = torch.linalg.svdvals(samples.double()).square()
    atoms = 1 - linear_share + linear_share * spectrum
    blocks = grid.to(atoms).flatten().split(max(1, _ENTRIES_PER_BLOCK // len(atoms)))
    return torch.cat([_density(block, atoms) for block in blocks]).reshape(grid.shape).to(result_dtype(grid, samples))
