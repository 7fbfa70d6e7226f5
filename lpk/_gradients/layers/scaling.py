"""Weights that are another tensor times a factor for each row, as under weight norm and spectral norm.

With W = diag(f) V and a sample's gradient G with respect to W, the part that reaches V directly is diag(f) G, which
stays factored. The part that goes through f is ⟨G, V⟩ row by row, times f's derivative, which all samples share.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lpk import _torch
from lpk._gradients.forms.products import row_products
from lpk._gradients.forms.terms import CACHE_ELEMENTS, Dense, Factors, RowScaled, Term
from lpk._gradients.layers.elementwise import PRODUCTS
from lpk._gradients.layers.registry import spellings
from lpk._isolation.borrowing import borrowed
from lpk._isolation.model import TrackedModel
from lpk._weights import Weights, working_dtype

# For each function that multiplies its first argument by something, that factor from its arguments.
_FACTORS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(PRODUCTS, lambda input, other: other),
    **dict.fromkeys(spellings("div", "true_divide", "__truediv__"), lambda input, other: 1 / other),
    _torch.weight_norm: lambda v, g, dim=0: g / torch.norm_except_dim(v, 2, dim),
    F.normalize: lambda input, p=2.0, dim=1, eps=1e-12: 1 / input.norm(p, dim, keepdim=True).clamp_min(eps),
}


@dataclass(frozen=True)
class _Linearized:
    """A factor for the rows of a weight, and its derivative with respect to each parameter."""

    factor: Tensor  # an entry for each row, or one for all
    derivatives: Weights  # with as many rows as `factor` has entries
    outer: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # derivatives that are outer products


class Scaling:
    """A call that returned the tensor `scaled` times a factor, which `factor()` computes again."""

    def __init__(self, scaled: Tensor, factor: Callable[[], Any]) -> None:
        self.scaled, self._factor = scaled, factor
        self._linearized: _Linearized | None = None  # it is kept, since the graph behind it is soon freed
        self._was_tried = False

    @staticmethod
    def of(function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor) -> "Scaling | None":
        """Return the scaling that a call of `function` was, or None if it was none."""
        if function not in _FACTORS or result.ndim < 2 or not args or kwargs.keys() - {"p", "dim", "eps", "out"}:
            return None
        if function in PRODUCTS and getattr(args[0], "shape", None) != result.shape:
            args = args[::-1]
        if getattr(args[0], "shape", None) != result.shape or kwargs.get("out") is not None:
            return None
        kwargs = {name: value for name, value in kwargs.items() if name != "out"}
        return Scaling(args[0], functools.partial(_FACTORS[function], *args, **kwargs))

    def split(self, term: Term, names: Sequence[str], model: TrackedModel) -> tuple[Term, dict[str, Term]] | None:
        """Return `term` as it reaches `scaled`, and as it reaches the parameters `names` through the factor.

        Return None unless each row's factor depends on that row of the parameters alone.
        """
        if not self._was_tried:
            parameters, self._was_tried = {name: model.parameters[name] for name in names}, True
            with borrowed(model):
                self._linearized = self._linearize(parameters)
        if (found := self._linearized) is None:
            return None
        factor, through = found.factor.to(term.like), dict[str, Term]()
        if found.derivatives or found.outer:
            matrix = self.scaled.detach().to(factor).reshape(len(factor), -1)
            scales = row_products(term, matrix, CACHE_ELEMENTS)
            through = {name: RowScaled(scales, rows.to(scales)) for name, rows in found.derivatives.items()}
            for name, (left, right) in found.outer.items():
                through[name] = Factors(scales[:, None] * left, right.repeat(len(term), 1, 1), len(left))
        return _rows_scaled(term, factor), through

    def _linearize(self, parameters: Weights) -> _Linearized | None:
        with torch.enable_grad():
            factor = torch.as_tensor(self._factor(), dtype=working_dtype(self.scaled.dtype), device=self.scaled.device)
        height = factor.numel()
        if height > 1 and factor.shape != (len(self.scaled),) + (1,) * (self.scaled.ndim - 1):
            return None
        if not factor.requires_grad:
            return _Linearized(factor.flatten().clone(), {})

        def derivatives(weights: Tensor) -> Weights:
            weights = weights.view_as(factor)
            grads = torch.autograd.grad(factor, [*parameters.values()], weights, retain_graph=True, allow_unused=True)
            return {name: grad for name, grad in zip(parameters, grads, strict=True) if grad is not None}

        plain = derivatives(torch.ones_like(factor))
        if height == 1:
            outer = {name: found for name, grad in plain.items() if (found := _as_outer_product(grad))}
            others = {name: grad.reshape(1, -1) for name, grad in plain.items() if name not in outer}
            return _Linearized(factor.detach().flatten().clone(), others, outer)
        if any(grad.shape[:1] != (height,) for grad in plain.values()):
            return None
        plain = {name: grad.reshape(height, -1).contiguous() for name, grad in plain.items()}
        weights = torch.linspace(0.5, 1.5, height).to(factor)  # distinct, and each row must be scaled by its own
        if all(_is_product(grad, weights[:, None], plain[name]) for name, grad in derivatives(weights).items()):
            return _Linearized(factor.detach().flatten().clone(), plain)
        return None


def _is_product(tensor: Tensor, a: Tensor, b: Tensor) -> bool:
    misfit = torch.addcmul(tensor.reshape(len(a), -1), a, b, value=-1).flatten()
    return bool(misfit @ misfit <= (64 * torch.finfo(tensor.dtype).eps) ** 2 * (tensor.flatten() @ tensor.flatten()))


def _as_outer_product(tensor: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return two vectors whose outer product is `tensor`, if any: a largest singular value has such a derivative."""
    if tensor.ndim < 2:
        return None
    matrix = tensor.reshape(len(tensor), -1).to(working_dtype(tensor.dtype))
    right = F.normalize(matrix[torch.linalg.vector_norm(matrix, dim=1).argmax()], dim=0, eps=1e-30)
    left = matrix @ right
    return (left, right) if _is_product(matrix, left[:, None], right) else None


def _rows_scaled(term: Term, factor: Tensor) -> Term:
    if len(factor) == 1:
        return term.scaled(factor.expand(len(term)))
    if isinstance(term, Factors) and term.height == len(factor):
        if term.one_hot:
            return Factors(term.left, term.right * factor[term.left][..., None], term.height)
        return Factors(term.left * factor, term.right, term.height)
    return Dense((term.dense().view(len(term), len(factor), -1) * factor[:, None]).flatten(1))
