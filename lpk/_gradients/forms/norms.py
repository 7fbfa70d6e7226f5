"""The norms of one parameter's per-sample gradients, by the cheapest route. Arguments are as in `products.py`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lpk._gradients.forms.products import by_slice, few_positions, paired, under_metric
from lpk._gradients.forms.terms import CACHE_ELEMENTS, Dense, Factors, RowScaled, Stack, Term, dense_sum, spans


def squared_norms(terms: Sequence[Term], metric: Tensor | None, max_elements: int) -> tuple[Tensor, Tensor]:
    """Return the squared norms of the sum of `terms`, plain and under `metric`, each of shape (samples,)."""
    if (weighted := _squared_norms_unformed(terms, metric, max_elements)) is not None:
        return weighted if metric is None else squared_norms(terms, None, max_elements)[0], weighted
    plains, weighteds = [], []
    for rows in spans(len(terms[0]), terms[0].elements, min(max_elements, CACHE_ELEMENTS)):
        values = dense_sum([term.take(rows) for term in terms])
        plains.append(torch.linalg.vector_norm(values, dim=1).square())
        weighteds.append(plains[-1] if metric is None else values.square() @ metric)
    return torch.cat(plains), torch.cat(weighteds)


def _squared_norms_unformed(terms: Sequence[Term], metric: Tensor | None, max_elements: int) -> Tensor | None:
    """Return the squared norms under `metric`, or None where it is cheaper to form the gradients."""
    first, factors = terms[0], [term for term in terms if isinstance(term, Factors)]
    if len(terms) == 1 and isinstance(first, Dense) and metric is None:
        return torch.linalg.vector_norm(first.values, dim=1).square_()
    if len(terms) == 1 and isinstance(first, Stack):
        slices = zip(first.slices, by_slice(metric, first), strict=True)
        return torch.stack([squared_norms(own, part, max_elements)[1] for own, part in slices if own]).sum(0)
    if len(terms) == 1 and isinstance(first, Factors):
        if first.one_hot:
            return _one_hot_norms(first, metric)
        if first.positions == 1:
            left, right = first.left[:, 0], first.right[:, 0]
            if metric is None:
                return (torch.linalg.vector_norm(left, dim=1) * torch.linalg.vector_norm(right, dim=1)).square_()
            return under_metric(left.square(), right.square(), metric)
    if len(factors) == len(terms):
        is_cheap = few_positions(factors) if metric is None else sum(term.positions for term in factors) <= 4
        return _sum_of_pairs(terms, metric, max_elements) if is_cheap else None
    if scaled := [term for term in terms if isinstance(term, RowScaled)]:
        others = [term for term in terms if not isinstance(term, RowScaled)]
        crossed = sum(2 * paired(other, term, metric, max_elements) for other in others for term in scaled)
        rest = squared_norms(others, metric, max_elements)[1] if others else 0.0
        return (_sum_of_pairs(scaled, metric, max_elements) + crossed + rest).clamp_(min=0)
    return None


def _sum_of_pairs(terms: Sequence[Term], metric: Tensor | None, max_elements: int) -> Tensor:
    return torch.stack([paired(a, b, metric, max_elements) for a in terms for b in terms]).sum(0).clamp_(min=0)


def _one_hot_norms(term: Factors, metric: Tensor | None) -> Tensor:
    """Return the squared norms, after adding up those positions of a sample that name the same row."""
    names, order = term.left.sort(1)
    places = torch.empty_like(order).scatter_(1, order, torch.searchsorted(names, names))
    summed = Factors(places, term.right, term.positions).dense().view(term.right.shape)
    if metric is None:
        return torch.linalg.vector_norm(summed, dim=(1, 2)).square_()
    return summed.square_().mul_(metric.view(term.height, -1)[names]).sum((1, 2))
