"""Checking, at each step, that the samples' shares add up to the gradient that the optimizer was given.

Between the backward pass and the update, a scalar factor for each tensor or an exact clamp is accepted. Any other
difference is unattributed.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lpk._gradients.gradients import Weights

Factors = dict[str, float | Tensor]


@dataclass(frozen=True)
class Reconciliation:
    """`gradients` splits the optimizer's gradient by cause. `common` is the factor that fits all tensors best."""

    factors: Factors
    gradients: dict[str, Weights]
    common: float


@dataclass(frozen=True)
class Comparison:
    """Judges vectors with one piece for each parameter. `magnitudes` are the root sums of squares of the shares."""

    names: list[str]
    magnitudes: np.ndarray
    tolerance: float
    exactness: float

    def scalar_factors(self, expected: list[np.ndarray], found: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """A factor for each piece, and whether it takes the `expected` piece to the one `found`."""
        starts = np.cumsum([0, *map(len, expected[:-1])])
        lengths, x, y = list(map(len, expected)), np.concatenate(expected), np.concatenate(found)
        squares, products = np.add.reduceat(x * x, starts), np.add.reduceat(x * y, starts)
        allowed = self.allowed(np.sqrt(squares))

        def fits(factors: np.ndarray) -> np.ndarray:
            errors = np.sqrt(np.add.reduceat((y - np.repeat(factors, lengths) * x) ** 2, starts))
            return errors <= np.abs(factors) * allowed

        common = products.sum() / squares.sum() if squares.sum() else 1.0
        # Rounding blurs the fit, and loss scales and "no factor" are powers of two.
        power = 2.0 ** np.round(np.log2(common)) if common > 0 else 1.0
        exact = abs(common / power - 1) < self.exactness
        factors = np.full(len(starts), power if exact else common)
        if not fits(factors).all():
            own = np.divide(products, squares, out=np.ones_like(squares), where=squares > 0)
            factors = np.where(fits(np.ones_like(own)), 1.0, np.where(fits(factors), factors, own))
        return factors, fits(factors)

    def allowed(self, norms: np.ndarray) -> np.ndarray:
        """Some gradients, such as a key bias's, are nothing but rounding; they are judged against the others."""
        return self.tolerance * (norms + self.magnitudes + 0.1 * np.linalg.norm(norms))

    def explain(self, expected: Weights, found: Weights) -> tuple[Factors, set[str]]:
        """Factors that take `expected` to `found`, and the names for which there is none."""
        x, y = ([weights[name].cpu().double().numpy() for name in self.names] for weights in (expected, found))
        scalars, fitted = self.scalar_factors(x, y)
        factors: Factors = dict(zip(self.names, scalars.tolist(), strict=True))
        if fitted.all():
            return factors, set()
        limits = [np.abs(piece).max() for piece in y]
        free = [np.abs(piece) < limit for piece, limit in zip(y, limits, strict=True)]
        free_x, free_y = (np.concatenate([p[mask] for p, mask in zip(v, free, strict=True)]) for v in (x, y))
        common = float(free_x @ free_y / (free_x @ free_x)) if free_x.any() else 1.0
        allowed = abs(common) * self.allowed(np.array([np.linalg.norm(piece) for piece in x]))
        clamped = [
            np.linalg.norm(np.clip(common * a, -limit, limit) - b) <= most
            for a, b, limit, most in zip(x, y, limits, allowed, strict=True)
        ]
        if all(clamped):
            for name, limit in zip(self.names, limits, strict=True):
                size = expected[name].abs()
                factors[name] = torch.where(size * abs(common) > limit, float(limit) / size, common)
            return factors, set()
        # Nothing tells a factor from the rest of the edit. It is taken as 1, unless the gradient was clearly scaled.
        ratio = float(np.linalg.norm(np.concatenate(y)) / (np.linalg.norm(np.concatenate(x)) or 1.0))
        factor = ratio if ratio < 1 / 64 else 1.0
        allowed = factor * self.allowed(np.array([np.linalg.norm(piece) for piece in x]))
        errors = [np.linalg.norm(factor * a - b) for a, b in zip(x, y, strict=True)]
        return dict.fromkeys(self.names, factor), {
            n for n, e, a in zip(self.names, errors, allowed, strict=True) if e > a
        }


def reconcile(
    comparison: Comparison,
    sketches: tuple[list[np.ndarray], list[np.ndarray]],
    gradient: Weights,
    totals: Callable[[], Weights],
    penalty: Weights,
    raw: Weights,
) -> Reconciliation:
    """`sketches` are one random projection of the summed shares and of `gradient`, which settle the usual case.

    Otherwise `totals()` forms the sums. `penalty` is the gradient of a declared penalty, whose weight in the loss is
    read from `raw`, the gradient before any clipping.
    """
    names = comparison.names
    if not penalty:
        scalars, fitted = comparison.scalar_factors(*sketches)
        if fitted.all():
            factors: Factors = dict(zip(names, scalars.tolist(), strict=True))
            return Reconciliation(factors, {"samples": gradient}, float(np.median(scalars)))
    expected, weighted = totals(), {}
    if shared := [name for name in penalty if name in raw and name in expected]:
        terms = [torch.stack([(raw[n] - expected[n]) @ penalty[n], penalty[n] @ penalty[n]]) for n in shared]
        product, square = torch.stack(terms).double().sum(0).tolist()
        weighted = {name: penalty[name] * (product / square if square else 0.0) for name in shared}
        expected = expected | {name: expected[name] + weighted[name] for name in shared}
    factors, unexplained = comparison.explain(expected, gradient)
    gradients = {"samples": dict(gradient), "penalty": {name: g * factors[name] for name, g in weighted.items()}}
    gradients["unattributed"] = {name: gradient[name] - expected[name] * factors[name] for name in unexplained}
    for cause in ("penalty", "unattributed"):  # the samples keep the optimizer's own rounding
        gradients["samples"] |= {name: gradients["samples"][name] - g for name, g in gradients[cause].items()}
    gradients = {cause: grads for cause, grads in gradients.items() if grads}
    common = np.median([float(factor.max()) if isinstance(factor, Tensor) else factor for factor in factors.values()])
    return Reconciliation(factors, gradients, float(common))
