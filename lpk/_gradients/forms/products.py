"""Inner products between the terms of one parameter's per-sample gradients, each by the cheapest route.

A `metric` is diagonal and flattened. `max_elements` is the number of elements that a temporary may have.
"""

import itertools
from collections.abc import Sequence
from typing import TypeGuard

import torch
from torch import Tensor

from lpk._gradients.forms.terms import CACHE_ELEMENTS, Dense, Factors, RowScaled, Stack, Term, inner_products, spans

# Forming a gradient costs about as much as so many products with it.
_COST_OF_FORMING = 64


def _left_products(a: Factors, b: Factors) -> Tensor:
    """Return the inner products of each sample's left factors in `a` and in `b`: (samples, a's positions, b's)."""
    if a.one_hot and b.one_hot:
        return a.left[:, :, None] == b.left[:, None, :]
    if a.one_hot:
        return _left_products(b, a).mT
    if b.one_hot:
        return a.left.gather(2, b.left[:, None, :].expand(-1, a.positions, -1))
    return a.left @ b.left.mT


def _position_products(a: Factors, b: Factors) -> Tensor:
    """Return the inner products of each sample's positions, by <d a^T, d' a'^T> = <d, d'> <a, a'>, forming nothing."""
    return (a.right @ b.right.mT).mul_(_left_products(a, b))


def _factored_gram(a: Factors, b: Factors, max_elements: int) -> Tensor:
    def block(a: Factors, b: Factors) -> Tensor:
        flat = a.as_one_sample()
        products = _position_products(flat, flat if a is b else b.as_one_sample())[0]
        return products if pair == 1 else products.view(*a.right.shape[:2], *b.right.shape[:2]).sum(1).sum(2)

    pair, max_elements = a.positions * b.positions, min(max_elements, CACHE_ELEMENTS)
    if a.right.shape[0] * b.right.shape[0] * pair <= max_elements:
        return block(a, b)
    result = a.right.new_empty(len(a), len(b))
    for columns in spans(len(b), b.positions, int(max_elements**0.5) * 2):
        for rows in spans(len(a), pair * (columns.stop - columns.start), max_elements):
            result[rows, columns] = block(a.take(rows), b.take(columns))
    return result


def _suits_factors(a: Factors, b: Factors) -> bool:
    """Whether a product for each pair of positions is cheaper, without a metric, than forming both sides."""
    (a_count, a_positions, columns), (b_count, b_positions, _) = a.right.shape, b.right.shape
    forming = a_count * (8 if a.one_hot else a_positions) + b_count * (8 if b.one_hot else b_positions)
    pairs = a_count * b_count
    factored_cost = pairs * a_positions * b_positions * min(a.width, b.width)
    return a.height == b.height and factored_cost < (forming + pairs) * a.height * columns


def _suits_pairs(a: Factors, b: Factors) -> bool:
    """Whether a product for each pair of positions is cheaper, under a metric, than forming one side."""
    pairs = len(a) * a.positions * len(b) * b.positions // (2 if a is b else 1)
    dense = len(a) * len(b) * min(a.positions, b.positions) + _COST_OF_FORMING * min(len(a), len(b))
    return not a.one_hot and not b.one_hot and a.height == b.height and pairs < dense


def under_metric(lefts: Tensor, rights: Tensor, metric: Tensor) -> Tensor:
    """Return <d a^T, M * d' a'^T> = (d * d')^T M (a * a'). The rows of `lefts` and `rights` are those two products."""
    return (rights @ metric.view(lefts.shape[1], -1).T).mul_(lefts).sum(1)


def _pairwise_gram(a: Factors, b: Factors, metric: Tensor, max_elements: int) -> Tensor:
    left, right, other_left, other_right = (t.flatten(0, 1) for t in (a.left, a.right, b.left, b.right))
    products = right.new_empty(len(right), len(other_right))
    pairs = torch.ones_like(products, dtype=torch.bool, device="cpu")
    rows, columns = (pairs.tril() if a is b else pairs).nonzero().to(products.device).T
    for part in spans(len(rows), a.width, min(max_elements, CACHE_ELEMENTS)):
        i, j = rows[part], columns[part]
        lefts, rights = left.index_select(0, i), right.index_select(0, i)
        products[i, j] = under_metric(lefts.mul_(other_left[j]), rights.mul_(other_right[j]), metric)
    if a is b:
        products[columns, rows] = products[rows, columns]
    return products.view(len(a), a.positions, len(b), -1).sum((1, 3))


def gram(a: Term, b: Term, metric: Tensor | None, max_elements: int) -> Tensor:
    """Return the inner products of all pairs of samples, under `metric` if there is one: shape (len(a), len(b))."""
    if metric is None and isinstance(a, Dense) and isinstance(b, Dense):
        return inner_products(a.values, b.values)
    if metric is None and isinstance(a, Factors) and isinstance(b, Factors) and _suits_factors(a, b):
        return _factored_gram(a, b, max_elements)
    if isinstance(b, RowScaled):
        return row_products(a, _times_metric(b.matrix, metric), max_elements) @ b.scales.T
    if isinstance(a, RowScaled):
        return gram(b, a, metric, max_elements).T
    if isinstance(a, Stack) and isinstance(b, Stack):
        slices = zip(a.slices, b.slices, by_slice(metric, a), strict=True)
        blocks = [gram(x, y, own, max_elements) for xs, ys, own in slices for x in xs for y in ys]
        return sum(blocks, a.like.new_zeros(len(a), len(b)))
    if metric is not None and _can_take_metric(a, max_elements):
        return gram(a.times(metric), b, None, max_elements)
    if metric is not None and _can_take_metric(b, max_elements):
        return gram(a, b.times(metric), None, max_elements)
    if metric is not None and isinstance(a, Factors) and isinstance(b, Factors) and _suits_pairs(a, b):
        return _pairwise_gram(a, b, metric, max_elements)
    if a is b and len(a) * a.elements <= max_elements:  # one forming serves both sides
        values = a.dense()
        return inner_products(values, values if metric is None else values * metric)
    # One side has to be dense: the side that already is, or else the shorter one.
    a_must_be_formed, b_must_be_formed = (not isinstance(term, Dense) or metric is not None for term in (a, b))
    if (b_must_be_formed, len(b)) > (a_must_be_formed, len(a)):
        return gram(b, a, metric, max_elements).T
    formed = (b.take(part).dense() for part in spans(len(b), b.elements, max_elements))
    return torch.cat([a.dot(vectors if metric is None else vectors * metric, max_elements) for vectors in formed], 1)


def _can_take_metric(term: Term, max_elements: int) -> TypeGuard[Factors]:
    """Whether `term` stays factored when it is multiplied by a metric, as lookups do, in a temporary that fits."""
    return isinstance(term, Factors) and term.one_hot and term.right.numel() <= max_elements


def _times_metric(matrix: Tensor, metric: Tensor | None) -> Tensor:
    return matrix if metric is None else matrix * metric.view(matrix.shape)


def by_slice(metric: Tensor | None, stack: Stack) -> Sequence[Tensor | None]:
    return [None] * len(stack.slices) if metric is None else metric.view(len(stack.slices), -1).unbind()


def row_products(term: Term, matrix: Tensor, max_elements: int) -> Tensor:
    """Return the inner product of each row of `matrix` with that row of each gradient: shape (samples, rows)."""
    if (height := len(matrix)) == 1:
        return term.dot(matrix, max_elements)
    if isinstance(term, RowScaled) and len(term.matrix) in (1, height):
        return term.scales * torch.linalg.vecdot(term.matrix.view(matrix.shape), matrix)
    if isinstance(term, Factors) and term.height == height:
        if not term.one_hot:
            return (term.right @ matrix.T).mul_(term.left).sum(1)
        products = torch.linalg.vecdot(term.right, matrix[term.left])
        return products.new_zeros(len(term), height).scatter_add_(1, term.left, products)
    parts = spans(len(term), term.elements, min(max_elements, CACHE_ELEMENTS))
    return torch.cat([torch.linalg.vecdot(term.take(part).dense().view(-1, *matrix.shape), matrix) for part in parts])


def paired(a: Term, b: Term, metric: Tensor | None, max_elements: int) -> Tensor:
    """Return the inner product of each sample's gradient in `a` with its own in `b`: the diagonal of `gram`."""
    max_elements = min(max_elements, CACHE_ELEMENTS)
    if isinstance(b, RowScaled):
        return torch.linalg.vecdot(row_products(a, _times_metric(b.matrix, metric), max_elements), b.scales)
    if isinstance(a, RowScaled):
        return paired(b, a, metric, max_elements)
    if isinstance(a, Factors) and isinstance(b, Factors):
        if metric is None and few_positions([a, b]):
            parts = spans(len(a), a.positions * b.positions, max_elements)
            return torch.cat([_position_products(a.take(rows), b.take(rows)).sum((1, 2)) for rows in parts])
        if metric is not None and _suits_pairs(a.take(slice(1)), b.take(slice(1))):
            positions = itertools.product(range(a.positions), range(b.positions))
            factors = ((a.left[:, p] * b.left[:, q], a.right[:, p] * b.right[:, q]) for p, q in positions)
            return torch.stack([under_metric(lefts, rights, metric) for lefts, rights in factors]).sum(0)
    found = []
    for rows in spans(len(a), a.elements, max_elements):
        products = a.take(rows).dense() * b.take(rows).dense()
        found.append(products.sum(1) if metric is None else products @ metric)
    return torch.cat(found)


def few_positions(terms: Sequence[Factors]) -> bool:
    """Whether products between the positions of `terms` cost less than forming the gradients."""
    return max(term.positions for term in terms) * max(term.width for term in terms) < terms[0].elements
