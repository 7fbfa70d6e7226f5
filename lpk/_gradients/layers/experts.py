"""Rules for a stack of matrices that each get their own rows, as fused experts do."""

import itertools

from torch import Tensor

from lpk import _torch
from lpk._gradients.forms.terms import Factors, Stack, Term
from lpk._gradients.layers.registry import Arguments, register, spellings
from lpk._gradients.rows.layouts import Rows, by_sample


def _stacked_outer_products(left: Tensor, right: Tensor, rows: Rows, ends: list[int]) -> Term | None:
    """Return `outer_products` for each matrix of a stack, which got the rows up to its entry of `ends`."""
    if not rows.before(right.ndim - 1) or not ends[-1]:
        return None
    places, left, right = rows.places(right.shape[:-1]).flatten(), left.flatten(0, -2), right.flatten(0, -2)
    slices: list[list[Term]] = []
    for own in itertools.starmap(slice, itertools.pairwise([0, *ends])):
        factors = by_sample(places[own], rows.size, left[own], right[own]) if own.stop > own.start else None
        slices.append([] if factors is None else [Factors(factors[0], factors[1], left.shape[1])])
    return Stack(slices)


def batched_matrices(data: Tensor, matrices: Tensor, grad: Tensor, rows: Rows) -> Term | None:
    """Return the gradients of `matrices` in `data @ matrices`, or None unless both have the same one batch axis."""
    if not data.shape[:-2] == matrices.shape[:-2] == grad.shape[:1]:
        return None
    return _stacked_outer_products(data, grad, rows, [grad.shape[1] * (number + 1) for number in range(len(grad))])


def _bmm_matrices(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
    return batched_matrices(arguments["input"], arguments["mat2"], grad, rows)


def _grouped_matrices(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
    if (arguments["input"].ndim, arguments["mat2"].ndim) != (2, 3) or arguments.get("offs") is None:
        return None
    return _stacked_outer_products(arguments["input"], grad, rows, arguments["offs"].tolist())


register(spellings("bmm"), "input mat2", mat2=_bmm_matrices)
register(_torch.GROUPED_PRODUCTS, "input mat2 offs", mat2=_grouped_matrices)
