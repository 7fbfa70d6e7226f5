"""Checking, at each step, that the samples' shares add up to the gradient that the optimizer was given.

Between the backward pass and the update, a scalar factor for each tensor or an exact clamp is accepted. Any other
difference is unattributed.
"""

import statistics
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lpk._tracking.checks.share_norms import to_host
from lpk._weights import Weights, add_named, rounding_tolerance

ShareFactors = dict[str, float | Tensor]
# Shares whose sum is below this part of their size may be only rounding, if each of them is itself a long sum.
_CANCELS = 1e-3


@dataclass(frozen=True)
class Reconciliation:
    """How the shares became the optimizer's gradient: times `factors`, of which `common` is the typical one.

    `gradients` splits that gradient by cause, and `penalty_weight` is the weight of the declared penalty in the loss.
    """

    factors: ShareFactors
    gradients: dict[str, Weights]
    common: float
    penalty_weight: float = 0.0

    def set_aside(self, names: Collection[str]) -> None:
        """Book to no sample a gradient whose shares cancel exactly, as for a bias in front of BatchNorm.

        What is left is rounding, which Adam scales up to a full step; the shares would be scaled up with it.
        """
        for name in sorted(names):
            self.gradients.setdefault("rounding", {})[name] = self.gradients["samples"].pop(name)
            del self.factors[name]

    def book_as_rounding(self, name: str, amount: Tensor) -> None:
        """Take this measured `amount` of a parameter's gradient from the samples."""
        add_named(self.gradients.setdefault("rounding", {}), name, amount)
        self.gradients["samples"][name] = self.gradients["samples"][name] - amount


def _sums(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.add.reduceat(values, lengths.cumsum() - lengths)


def piece_norms(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.sqrt(_sums(values * values, lengths))


@dataclass(frozen=True)
class GradientComparison:
    """Compares two gradients, each a vector with a piece of some `lengths` for each of the parameters `names`.

    `magnitudes` are the root sums of squares of the shares, which set the size of rounding errors.
    """

    names: list[str]
    magnitudes: np.ndarray
    epsilon: float

    def cancel(self, norms: np.ndarray, surely: bool = False) -> np.ndarray:
        """Whether each parameter's shares, whose sums have these `norms`, may cancel exactly, or `surely` do."""
        return norms < (rounding_tolerance(self.epsilon) if surely else _CANCELS) * self.magnitudes

    def _allowed(self, norms: np.ndarray) -> np.ndarray:
        """How far rounding may put each gradient from a sum of shares that has this norm.

        A gradient whose shares cancel, such as that of a key bias or a bias in front of BatchNorm, is nothing but
        rounding, and is judged against the others.
        """
        whole = np.sqrt(norms @ norms)
        long_sum = self.cancel(norms) * min(self.epsilon**0.5, _CANCELS) * whole
        return rounding_tolerance(self.epsilon) * (norms + self.magnitudes + 0.1 * whole) + long_sum

    def _scalar_factors(self, expected: np.ndarray, found: np.ndarray, lengths: np.ndarray) -> list[float] | None:
        """A factor for each piece that takes `expected` to `found`, if there are such."""
        squares = _sums(expected * expected, lengths)
        allowed = self._allowed(norms := np.sqrt(squares))

        def fits(factors: np.ndarray) -> np.ndarray:
            return piece_norms(found - factors.repeat(lengths) * expected, lengths) <= np.abs(factors) * allowed

        common = expected @ found / whole if (whole := expected @ expected) else 1.0
        # Rounding blurs the fit, and loss scales and "no factor" are powers of two.
        power = 2.0 ** round(np.log2(common)) if common > 0 else 1.0
        is_power = abs(common / power - 1) < min(16 * self.epsilon, 1e-3)
        factors = np.full(len(lengths), power if is_power else common)
        if (fitted := fits(factors)).all():
            return factors.tolist()
        products = _sums(expected * found, lengths)
        own = np.divide(products, squares, out=np.ones_like(squares), where=(squares > 0) & ~self.cancel(norms))
        factors = np.where(fits(np.ones_like(own)), 1.0, np.where(fitted, factors, own))
        return factors.tolist() if fits(factors).all() else None

    def _explain(self, expected: Weights, found: Weights) -> tuple[ShareFactors, float, list[str]]:
        """Factors that take `expected` to `found`, the typical one, and the names for which there is none."""
        x, y = (to_host(weights[name] for name in self.names) for weights in (expected, found))
        lengths = np.array([found[name].numel() for name in self.names])
        if (scalars := self._scalar_factors(x, y, lengths)) is not None:
            return dict(zip(self.names, scalars, strict=True)), statistics.median(scalars), []
        # A clamp leaves each parameter's largest value as its limit, and the elements below that as they were.
        limits = np.maximum.reduceat(np.abs(y), lengths.cumsum() - lengths)
        limit, allowed = limits.repeat(lengths), self._allowed(piece_norms(x, lengths))
        unclamped = x * (np.abs(y) < limit)
        common = float(unclamped @ y / (unclamped @ unclamped)) if unclamped.any() else 1.0
        misfit = piece_norms(np.clip(common * x, -limit, limit) - y, lengths)
        if (misfit <= abs(common) * allowed).all():
            factors: ShareFactors = {}
            for name, most in zip(self.names, limits.tolist(), strict=True):
                size = expected[name].abs()
                factors[name] = torch.where(size * abs(common) > most, most / size, common)
            return factors, common, []
        # Nothing tells a factor from the rest of the edit. It is taken as 1, unless the loss was clearly scaled.
        ratio = float(np.linalg.norm(y) / (np.linalg.norm(x) or 1.0))
        factor = ratio if ratio < 1 / 64 else 1.0
        beyond = piece_norms(factor * x - y, lengths) > factor * allowed
        return dict.fromkeys(self.names, factor), factor, [n for n, far in zip(self.names, beyond, strict=True) if far]

    def by_sketches(
        self, expected: np.ndarray, found: np.ndarray, lengths: np.ndarray, gradient: Weights
    ) -> Reconciliation | None:
        """Relate the shares to `gradient` by a sketch of each, which settles the usual case of scalar factors."""
        if (scalars := self._scalar_factors(expected, found, lengths)) is None:
            return None
        factors: ShareFactors = dict(zip(self.names, scalars, strict=True))
        return Reconciliation(factors, {"samples": dict(gradient)}, statistics.median(scalars))

    def by_sums(self, expected: Weights, gradient: Weights, penalty: Weights, raw: Weights) -> Reconciliation:
        """Relate the shares' sums, `expected`, to `gradient`.

        `penalty` is a declared penalty's gradient. Its weight is read from `raw`, the gradient before any clipping.
        """
        weighted, weight = {}, 0.0
        if shared := [name for name in penalty if name in raw and name in expected]:
            terms = [torch.stack([(raw[n] - expected[n]) @ penalty[n], penalty[n] @ penalty[n]]) for n in shared]
            product, square = torch.stack(terms).cpu().double().sum(0).tolist()
            weight = product / square if square else 0.0
            weighted = {name: penalty[name] * weight for name in shared}
            expected = expected | {name: expected[name] + weighted[name] for name in shared}
        factors, common, unexplained = self._explain(expected, gradient)
        gradients = {"samples": dict(gradient), "penalty": {name: g * factors[name] for name, g in weighted.items()}}
        gradients["unattributed"] = {name: gradient[name] - expected[name] * factors[name] for name in unexplained}
        for cause in ("penalty", "unattributed"):  # the samples keep the optimizer's own rounding
            gradients["samples"] |= {name: gradients["samples"][name] - g for name, g in gradients[cause].items()}
        return Reconciliation(factors, {cause: grads for cause, grads in gradients.items() if grads}, common, weight)
