"""The norms of one parameter's per-sample gradients, by the cheapest route. Arguments are as in `products.py`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lpk._gradients.forms.products import by_slice, few_positions, paired, under_metric
from lpk._gradients.forms.terms import CACHE_ELEMENTS, Dense, Factors, RowScaled, Stack, Term, dense_sum, spans

# The CPU forms gradients in pieces of this size, so that each is still in the cache when it is squared and summed.
_PIECE_ELEMENTS = CACHE_ELEMENTS // 8
# A piece has some rows of at least this many samples, which then read those rows of the metric from the cache.
_SAMPLES_IN_PIECE = 4
# The CPU multiplies by a transposed matrix about three times as fast if the other one has no more rows than this.
_FEW_ROWS = 15
# Under a metric, a product for each pair of positions beats forming the gradients up to this many positions.
_PAIRED = 4


def squared_norms(terms: Sequence[Term], metric: Tensor | None, max_elements: int) -> tuple[Tensor, Tensor]:
    """Return the squared norms of the sum of `terms`, plain and under `metric`, each of shape (samples,)."""
    match terms:
        case [Dense(values)] if metric is None:
            plain = torch.linalg.vector_norm(values, dim=1).square_()
            return plain, plain
        case [Factors(left, right)] if left.ndim == 2:
            return _one_hot_norms(left, right, metric, max_elements)
        case [Factors(left, right)] if left.shape[1] == 1:
            plain = (torch.linalg.vector_norm(left, dim=(1, 2)) * torch.linalg.vector_norm(right, dim=(1, 2))).square_()
            return plain, plain if metric is None else under_metric(left[:, 0].square(), right[:, 0].square(), metric)
        case [Factors(left, right) as term] if metric is None and few_positions([term]):
            plain = _by_positions(left, right, max_elements)
            return plain, plain
        case [Factors(left, right) as term] if metric is not None and _is_thin(term):
            return _by_positions(left, right, max_elements), _by_forming_rows(left, right, metric, max_elements)
        case [Stack(slices) as stack]:
            parts = zip(slices, by_slice(metric, stack), strict=True)
            both = torch.stack([torch.stack(squared_norms(own, part, max_elements)) for own, part in parts if own])
            return both[:, 0].sum(0), both[:, 1].sum(0)
    if (weighted := _by_pairs_of_terms(terms, metric, max_elements)) is not None:
        return weighted if metric is None else squared_norms(terms, None, max_elements)[0], weighted
    return _by_forming(terms, metric, max_elements)


def _is_thin(term: Factors) -> bool:
    """Whether `term` has to be formed for a metric, yet is so small that its plain norms cost less from the factors."""
    return term.positions > _PAIRED and 4 * term.positions * term.width < term.elements


def _piece_elements(like: Tensor, max_elements: int) -> int:
    return min(max_elements, _PIECE_ELEMENTS if like.is_cpu else CACHE_ELEMENTS)


def _by_forming_rows(left: Tensor, right: Tensor, metric: Tensor, max_elements: int) -> Tensor:
    """Return the squared norms of `Factors` under `metric`, forming some rows of some samples' gradients at a time."""
    (samples, _, height), columns, most = left.shape, right.shape[2], _piece_elements(left, max_elements)
    rows = min(height, max(1, most // (_SAMPLES_IN_PIECE * columns)))
    count, total = max(1, most // (rows * columns)), left.new_zeros(samples)
    for lefts, weights in zip(left.mT.split(rows, 1), metric.split(rows * columns), strict=True):
        for own_left, own_right, own in zip(lefts.split(count), right.split(count), total.split(count), strict=True):
            own.addmv_(torch.bmm(own_left, own_right).flatten(1).square_(), weights)
    return total


def _by_forming(terms: Sequence[Term], metric: Tensor | None, max_elements: int) -> tuple[Tensor, Tensor]:
    plains, weighteds, is_formed_anew = [], [], len(terms) > 1 or not isinstance(terms[0], Dense)
    for rows in spans(len(terms[0]), terms[0].elements, _piece_elements(terms[0].like, max_elements)):
        values = dense_sum([term.take(rows) for term in terms])
        plains.append(torch.linalg.vector_norm(values, dim=1))
        if metric is not None:
            weighteds.append((values.square_() if is_formed_anew else values.square()) @ metric)
    plain = torch.cat(plains).square_()
    return plain, plain if metric is None else torch.cat(weighteds)


def _by_positions(left: Tensor, right: Tensor, max_elements: int) -> Tensor:
    """Return the squared norms of `Factors` by |sum_p d_p a_p^T|^2 = sum_pq <d_p, d_q> <a_p, a_q>, forming nothing."""
    samples, positions, _ = left.shape
    if (most := max(1, min(max_elements, CACHE_ELEMENTS) // max(1, positions**2))) < samples:
        pieces = zip(left.split(most), right.split(most), strict=True)
        return torch.cat([_by_positions(*piece, max_elements) for piece in pieces])

    def products(p: slice, q: slice) -> Tensor:
        return (left[:, p] @ left[:, q].mT).mul_(right[:, p] @ right[:, q].mT)

    if not (left.is_cpu and _FEW_ROWS < positions <= 2 * _FEW_ROWS):
        return products(slice(None), slice(None)).sum((1, 2)).clamp_(min=0)
    first, second = slice(positions // 2), slice(positions // 2, None)
    upper = products(first, slice(None))
    upper[:, :, second] *= 2  # for the products of the second half with the first, which are the same
    return (upper.sum((1, 2)) + products(second, second).sum((1, 2))).clamp_(min=0)


def _by_pairs_of_terms(terms: Sequence[Term], metric: Tensor | None, max_elements: int) -> Tensor | None:
    """Return the squared norms under `metric`, or None where it is cheaper to form the gradients."""
    factors = [term for term in terms if isinstance(term, Factors)]
    if len(factors) == len(terms):
        is_cheap = few_positions(factors) if metric is None else sum(term.positions for term in factors) <= _PAIRED
        return _sum_of_pairs(terms, metric, max_elements) if is_cheap else None
    if scaled := [term for term in terms if isinstance(term, RowScaled)]:
        others = [term for term in terms if not isinstance(term, RowScaled)]
        crossed = sum(2 * paired(other, term, metric, max_elements) for other in others for term in scaled)
        rest = squared_norms(others, metric, max_elements)[1] if others else 0.0
        return (_sum_of_pairs(scaled, metric, max_elements) + crossed + rest).clamp_(min=0)
    return None


def _sum_of_pairs(terms: Sequence[Term], metric: Tensor | None, max_elements: int) -> Tensor:
    return torch.stack([paired(a, b, metric, max_elements) for a in terms for b in terms]).sum(0).clamp_(min=0)


def _one_hot_norms(rows: Tensor, values: Tensor, metric: Tensor | None, max_elements: int) -> tuple[Tensor, Tensor]:
    """Return both squared norms of one-hot `Factors`, after adding up the positions of a sample that name one row."""
    (samples, positions, columns), device = values.shape, values.device
    (names, order), table = rows.sort(1), values.flatten(0, 1)
    # Each run of equal names is one bag, which has the run's first place. The bags at its other places are empty.
    places, ends = torch.arange(positions, device=device), torch.searchsorted(names, names, right=True)
    starts = torch.where(names.diff(prepend=names[:, :1] - 1) != 0, places, ends)
    offsets = torch.arange(samples, device=device)[:, None] * positions
    order, plains, weighteds = order + offsets, [], []
    for part in spans(samples, positions * columns, _piece_elements(values, max_elements)):
        bags = (starts[part] + offsets[: part.stop - part.start]).flatten()
        summed = F.embedding_bag(order[part].flatten(), table, bags, mode="sum").view(-1, positions, columns)
        plains.append(torch.linalg.vector_norm(summed, dim=(1, 2)))
        if metric is not None:
            weighteds.append(summed.square_().mul_(metric.view(-1, columns)[names[part]]).sum((1, 2)))
    plain = torch.cat(plains).square_()
    return plain, plain if metric is None else torch.cat(weighteds)
