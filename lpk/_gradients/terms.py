"""The two forms of one parameter's per-sample gradients, and the products between them.

A parameter is taken as a matrix of its first axis by all the others. `max_elements` is the number of elements
that a temporary may have.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lpk._plain import stored_as

# Temporaries beyond this many elements fall out of the cache and cost page faults, so larger ones would be slower.
CACHE_ELEMENTS = 2**21


def spans(count: int, each: int, max_elements: int) -> Iterator[slice]:
    """Slices of `count` items, as long as fit in `max_elements` at `each` elements an item."""
    length = max(1, max_elements // max(1, each))
    return (slice(start, min(count, start + length)) for start in range(0, count, length))


@stored_as("Dense")
@dataclass(frozen=True)
class Dense:
    """The gradients themselves: `values` has shape (samples, elements)."""

    values: Tensor

    def __len__(self) -> int:
        return self.values.shape[0]

    @property
    def elements(self) -> int:
        return self.values.shape[1]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def take(self, rows: slice | Tensor) -> "Dense":
        return Dense(self.values[rows])

    def map(self, function: Callable[[Tensor], Tensor]) -> "Dense":
        return Dense(function(self.values))

    def scaled(self, weights: Tensor) -> "Dense":
        return Dense(self.values * weights.to(self.values)[:, None])

    def dense(self) -> Tensor:
        return self.values

    def add_to(self, values: Tensor, weight: float) -> None:
        values.add_(self.values, alpha=weight)

    def total(self) -> Tensor:
        return self.values.sum(0)

    def sketch(self, signs: Tensor) -> Tensor:
        return self.total().view(-1, signs.shape[0]) @ signs

    def dot(self, vectors: Tensor, max_elements: int) -> Tensor:
        return self.values @ vectors.T


@stored_as("Factors")
@dataclass(frozen=True)
class Factors:
    """Sample i's gradient is the sum over positions p of left[i, p] right[i, p]^T.

    `right` has shape (samples, positions, columns). `left` has shape (samples, positions, height), or holds
    integers of shape (samples, positions) that stand for one-hot rows, as in an embedding.
    """

    left: Tensor
    right: Tensor
    height: int

    def __len__(self) -> int:
        return self.right.shape[0]

    @property
    def one_hot(self) -> bool:
        return self.left.ndim == 2

    @property
    def positions(self) -> int:
        return self.right.shape[1]

    @property
    def columns(self) -> int:
        return self.right.shape[2]

    @property
    def elements(self) -> int:
        return self.height * self.columns

    @property
    def width(self) -> int:
        """The numbers kept for one position."""
        return self.columns + (1 if self.one_hot else self.height)

    @property
    def nbytes(self) -> int:
        return self.left.nbytes + self.right.nbytes

    def take(self, rows: slice | Tensor) -> "Factors":
        return Factors(self.left[rows], self.right[rows], self.height)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Factors":
        return Factors(function(self.left), function(self.right), self.height)

    def scaled(self, weights: Tensor) -> "Factors":
        weights = weights.to(self.right)[:, None, None]
        if self.one_hot or self.columns < self.height:
            return Factors(self.left, self.right * weights, self.height)
        return Factors(self.left * weights, self.right, self.height)

    def dense(self) -> Tensor:
        """Shape (samples, elements), always in memory of its own."""
        if not self.one_hot:
            return torch.bmm(self.left.mT, self.right).flatten(1)
        values = self.right.new_zeros(len(self), self.elements)
        self.add_to(values, 1.0)
        return values

    def add_to(self, values: Tensor, weight: float) -> None:
        """Add `weight` times the gradients to `values`, of shape (samples, elements)."""
        if self.one_hot:
            offsets = torch.arange(len(self), device=self.left.device)[:, None] * self.height
            rows = (self.left + offsets).flatten()
            values.view(-1, self.columns).index_add_(0, rows, self.right.flatten(0, 1), alpha=weight)
        else:
            values.view(len(self), self.height, -1).baddbmm_(self.left.mT, self.right, alpha=weight)

    def as_one_sample(self) -> "Factors":
        left = self.left.reshape(1, -1) if self.one_hot else self.left.reshape(1, -1, self.height)
        return Factors(left, self.right.reshape(1, -1, self.columns), self.height)

    def total(self) -> Tensor:
        return self.as_one_sample().dense()[0]

    def sketch(self, signs: Tensor) -> Tensor:
        """The sum of the gradients times a vector, shape (height,), without forming the sum."""
        projected = self.right.flatten(0, 1) @ signs
        if self.one_hot:
            return projected.new_zeros(self.height).index_add_(0, self.left.flatten(), projected)
        return projected @ self.left.flatten(0, 1)

    def dot(self, vectors: Tensor, max_elements: int) -> Tensor:
        """Inner products with `vectors` of shape (count, elements): shape (samples, count)."""
        count = vectors.shape[0]
        work = self.positions * (self.columns if self.one_hot else self.elements)
        if (count - 1) * work > (count + 8) * self.elements:  # forming the gradients once is then the cheaper way
            parts = spans(len(self), self.elements, min(max_elements, CACHE_ELEMENTS))
            return torch.cat([self.take(part).dense() @ vectors.T for part in parts])
        matrices = vectors.view(count, self.height, self.columns)
        each = self.positions * (self.columns if self.one_hot else self.height)
        if len(self) * each * count <= min(max_elements, CACHE_ELEMENTS):
            return self._contract(matrices)
        result = vectors.new_empty(len(self), count)
        for rows in spans(len(self), each, max_elements):
            part = self.take(rows)
            for chunk in spans(count, each * len(part), min(max_elements, CACHE_ELEMENTS)):
                result[rows, chunk] = part._contract(matrices[chunk])
        return result

    def _contract(self, matrices: Tensor) -> Tensor:
        if self.one_hot:
            return (matrices[:, self.left] * self.right).sum((2, 3)).T
        mapped = self.right.flatten(0, 1) @ matrices.flatten(0, 1).T
        return (mapped.view(len(self), self.positions, -1, self.height) * self.left[:, :, None]).sum((1, 3))


Term = Dense | Factors


def _left_products(a: Factors, b: Factors) -> Tensor:
    """Inner products of the left factors of sample i in `a` and in `b`, shape (samples, a's positions, b's)."""
    if a.one_hot and b.one_hot:
        return a.left[:, :, None] == b.left[:, None, :]
    if a.one_hot:
        return _left_products(b, a).mT
    if b.one_hot:
        return a.left.gather(2, b.left[:, None, :].expand(-1, a.positions, -1))
    return a.left @ b.left.mT


def _position_products(a: Factors, b: Factors) -> Tensor:
    """Uses <d a^T, d' a'^T> = <d, d'> <a, a'>, so no gradient is ever formed."""
    return (a.right @ b.right.mT).mul_(_left_products(a, b))


def _factored_gram(a: Factors, b: Factors, max_elements: int) -> Tensor:
    def block(a: Factors, b: Factors) -> Tensor:
        products = _position_products(a.as_one_sample(), b.as_one_sample())
        return products[0] if pair == 1 else products.view(len(a), a.positions, len(b), -1).sum(1).sum(2)

    pair, max_elements = a.positions * b.positions, min(max_elements, CACHE_ELEMENTS)
    if len(a) * len(b) * pair <= max_elements:
        return block(a, b)
    result = a.right.new_empty(len(a), len(b))
    for columns in spans(len(b), b.positions, int(max_elements**0.5) * 2):
        for rows in spans(len(a), pair * (columns.stop - columns.start), max_elements):
            result[rows, columns] = block(a.take(rows), b.take(columns))
    return result


def gram(a: Term, b: Term, metric: Tensor | None, max_elements: int) -> Tensor:
    """Inner products of all pairs under an optional diagonal metric, shape (len(a), len(b)), by the cheapest route."""
    if metric is None and isinstance(a, Dense) and isinstance(b, Dense):
        return a.dot(b.values, max_elements)
    if metric is None and isinstance(a, Factors) and isinstance(b, Factors) and a.height == b.height:
        forming = sum(len(term) * (8 if term.one_hot else term.positions) for term in (a, b)) * a.elements
        pairs = len(a) * len(b)
        factored_cost = pairs * a.positions * b.positions * min(a.width, b.width)
        if factored_cost < forming + pairs * a.elements:
            return _factored_gram(a, b, max_elements)
    # One side has to be dense: the side that already is, or else the shorter one.
    a_must_be_formed, b_must_be_formed = (isinstance(term, Factors) or metric is not None for term in (a, b))
    if (b_must_be_formed, len(b)) > (a_must_be_formed, len(a)):
        return gram(b, a, metric, max_elements).T
    blocks = []
    for part in spans(len(b), b.elements, max_elements):
        vectors = b.take(part).dense()
        blocks.append(a.dot(vectors if metric is None else vectors * metric, max_elements))
    return torch.cat(blocks, 1)


def stacked(a: Term, b: Term) -> Term:
    """The samples of both, which have the same form."""
    if isinstance(a, Factors) and isinstance(b, Factors):
        return Factors(torch.cat([a.left, b.left]), torch.cat([a.right, b.right]), a.height)
    return Dense(torch.cat([a.dense(), b.dense()]))


def dense_sum(terms: Sequence[Term]) -> Tensor:
    return sum((term.dense() for term in terms[1:]), terms[0].dense())


def squared_norms(terms: Sequence[Term], metric: Tensor | None, max_elements: int) -> tuple[Tensor, Tensor]:
    """Squared norms of the sum of `terms`, each of shape (samples,): plain, and under a diagonal metric if given."""
    first = terms[0]
    max_elements = min(max_elements, CACHE_ELEMENTS)
    factors = [term for term in terms if isinstance(term, Factors)]
    if len(terms) == 1 and isinstance(first, Dense) and metric is None:
        return (torch.linalg.vector_norm(first.values, dim=1).square_(),) * 2
    if len(factors) == len(terms):
        positions = sum(term.positions for term in factors)
        if positions == 1 and not factors[0].one_hot:
            left, right = factors[0].left[:, 0], factors[0].right[:, 0]
            plain = (torch.linalg.vector_norm(left, dim=1) * torch.linalg.vector_norm(right, dim=1)).square()
            if metric is None:
                return plain, plain
            return plain, ((right.square() @ metric.view(left.shape[1], -1).T) * left.square()).sum(1)
        if all(term.one_hot for term in factors) or (
            metric is None and positions * max(term.width for term in factors) < first.elements
        ):
            each = positions * max(positions, factors[0].columns)
            parts = [[term.take(rows) for term in factors] for rows in spans(len(first), each, max_elements)]
            plain = torch.cat([_factored_norms(part, None) for part in parts])
            return plain, plain if metric is None else torch.cat([_factored_norms(part, metric) for part in parts])
    plains, weighted = [], []
    for rows in spans(len(first), first.elements, max_elements):
        values = dense_sum([term.take(rows) for term in terms])
        plains.append(torch.linalg.vector_norm(values, dim=1).square())
        weighted.append(plains[-1] if metric is None else values.square() @ metric)
    return torch.cat(plains), torch.cat(weighted)


def _factored_norms(terms: Sequence[Factors], metric: Tensor | None) -> Tensor:
    weighted = terms
    if metric is not None:  # one-hot rows each meet a single row of the metric
        weighted = [Factors(t.left, t.right * metric.view(t.height, -1)[t.left], t.height) for t in terms]
    return torch.stack([_position_products(a, b).sum((1, 2)) for a in weighted for b in terms]).sum(0).clamp_(min=0)


def with_term(terms: Sequence[Term], term: Term) -> list[Term]:
    """Many terms of one parameter, as from a loop over the samples, are merged as they come."""
    return merge([*terms, term]) if len(terms) >= (1 if isinstance(term, Dense) else 15) else [*terms, term]


def merge(terms: Sequence[Term]) -> list[Term]:
    """The sum of `terms` as one Dense, or at most one Factors of each kind.

    The smaller form is kept. For a few samples Dense may be twice the size: it saves forming them for each product.
    """
    factors = [term for term in terms if isinstance(term, Factors)]
    elements, kept = terms[0].elements, sum(term.positions * term.width for term in factors)
    few = len(terms[0]) * elements <= CACHE_ELEMENTS // 4
    if len(factors) < len(terms) or kept * (2 if few else 1) > elements:
        return list(terms) if len(terms) == 1 and not factors else [Dense(dense_sum(terms))]
    merged: list[Term] = []
    for one_hot in (False, True):
        kind = [term for term in factors if term.one_hot == one_hot]
        if len(kind) > 1:
            left, right = torch.cat([t.left for t in kind], 1), torch.cat([t.right for t in kind], 1)
            kind = [Factors(left, right, kind[0].height)]
        merged += kind
    return merged
