"""Terms: the forms that one parameter's per-sample gradients take, and their sums.

A parameter is taken as a matrix of its first axis by all the others, with `elements` entries. All terms have the
methods of `Dense` and its base, which document them. `max_elements` is the most elements that a temporary may have.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lpk._gradients.forms.folds import Fold
from lpk._storage.plain import stored_as

# Temporaries beyond this many elements fall out of the cache and cost page faults, so larger ones would be slower.
CACHE_ELEMENTS = 2**21
# A CPU's matrix product runs several times faster with up to this many rows in its first operand than in its second.
_FEW_ROWS = 8
# Factors with no more rows than this are contracted on their columns first, which keeps the temporary small.
_LOW_HEIGHT = 64
# Writing an element of a gradient and reading it again takes about as long as so many multiplications.
_COST_OF_WRITING = 40
# Products of so many multiplications are worth a read from the device, to leave out the positions that add nothing.
_WORTH_SKIPPING = 2**28


def spans(count: int, each: int, max_elements: int) -> Iterator[slice]:
    """Cut `count` items into slices that are as long as fit in `max_elements`, at `each` elements an item."""
    length = max(1, max_elements // max(1, each))
    return (slice(start, min(count, start + length)) for start in range(0, count, length))


def inner_products(values: Tensor, vectors: Tensor) -> Tensor:
    """Return the inner product of each row of `values` with each row of `vectors`, in the faster order of the two."""
    fewer, more = (vectors, values) if vectors.shape[0] < values.shape[0] else (values, vectors)
    first = fewer if fewer.shape[0] <= _FEW_ROWS else more
    return values @ vectors.T if first is values else (vectors @ values.T).T


class _TermBase:
    """The methods that follow from a term's own `like`, `map`, `add_to` and `total`."""

    def __len__(self: Any) -> int:
        return self.like.shape[0]

    def take(self: Any, rows: slice | Tensor) -> Any:
        return self.map(lambda tensor: tensor[rows])

    def dense(self: Any) -> Tensor:
        """Return the gradients, shape (samples, elements): in memory of their own, except for a `Dense`."""
        self.add_to(values := self.like.new_zeros(len(self), self.elements), 1.0)
        return values

    def sketch(self: Any, signs: Tensor) -> Tensor:
        """Return the sum of the gradients, as a matrix, times the vector `signs`: shape (height,)."""
        return self.total().view(-1, signs.shape[0]) @ signs


@stored_as("Dense")
@dataclass(frozen=True)
class Dense(_TermBase):
    """A term that holds the gradients themselves: `values` has shape (samples, elements)."""

    values: Tensor

    @property
    def elements(self) -> int:
        return self.values.shape[1]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    @property
    def like(self) -> Tensor:
        """A tensor of the gradients' dtype, on their device, whose first axis runs over the samples."""
        return self.values

    def map(self, function: Callable[[Tensor], Tensor]) -> "Dense":
        """Apply `function` to each tensor whose first axis runs over the samples."""
        return Dense(function(self.values))

    def scaled(self, weights: Tensor) -> "Dense":
        """Multiply each sample's gradient by its entry of `weights`."""
        return Dense(self.values * weights.to(self.values)[:, None])

    def dense(self) -> Tensor:
        return self.values

    def add_to(self, values: Tensor, weight: float) -> None:
        """Add `weight` times the gradients to `values`, of shape (samples, elements)."""
        values.add_(self.values, alpha=weight)

    def total(self) -> Tensor:
        return self.values.sum(0)

    def dot(self, vectors: Tensor, max_elements: int) -> Tensor:
        """Return the inner products with `vectors` of shape (count, elements): shape (samples, count)."""
        return inner_products(self.values, vectors)

    def folded(self, rows: Fold, columns: Fold, max_elements: int) -> Tensor:
        """Return each gradient with both axes folded: shape (samples, rows.size, columns.size)."""
        return rows(columns(self.values.reshape(len(self), rows.length, columns.length), -1), -2)


@stored_as("Factors")
@dataclass(frozen=True)
class Factors(_TermBase):
    """A term in which sample i's gradient is the sum over positions p of left[i, p] right[i, p]^T."""

    left: Tensor  # (samples, positions, height), or integers (samples, positions) for one-hot rows, as in an embedding
    right: Tensor  # (samples, positions, columns)
    height: int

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
        return self.height * self.right.shape[2]

    @property
    def width(self) -> int:
        """How many numbers are kept for one position."""
        return self.right.shape[2] + (1 if self.left.ndim == 2 else self.height)

    @property
    def nbytes(self) -> int:
        return self.left.nbytes + self.right.nbytes

    @property
    def like(self) -> Tensor:
        return self.right

    def map(self, function: Callable[[Tensor], Tensor]) -> "Factors":
        return Factors(function(self.left), function(self.right), self.height)

    def scaled(self, weights: Tensor) -> "Factors":
        weights = weights.to(self.right)[:, None, None]
        if self.one_hot or self.columns < self.height:
            return Factors(self.left, self.right * weights, self.height)
        return Factors(self.left * weights, self.right, self.height)

    def dense(self) -> Tensor:
        return super().dense() if self.one_hot else torch.bmm(self.left.mT, self.right).flatten(1)

    def add_to(self, values: Tensor, weight: float) -> None:
        if self.one_hot:
            offsets = torch.arange(len(self), device=self.left.device)[:, None] * self.height
            rows = (self.left + offsets).flatten()
            values.view(-1, self.columns).index_add_(0, rows, self.right.flatten(0, 1), alpha=weight)
        else:
            values.view(len(self), self.height, -1).baddbmm_(self.left.mT, self.right, alpha=weight)

    def times(self, diagonal: Tensor) -> "Factors":
        """Return each gradient times `diagonal`, entry by entry. `left` must be one-hot."""
        return Factors(self.left, self.right * diagonal.reshape(self.height, -1)[self.left], self.height)

    def transposed(self) -> "Factors":
        """Return the gradients of the transposed matrix. `left` must not be one-hot."""
        return Factors(self.right, self.left, self.columns)

    def as_one_sample(self) -> "Factors":
        return Factors(self.left.flatten(0, 1)[None], self.right.flatten(0, 1)[None], self.height)

    def total(self) -> Tensor:
        return self.as_one_sample().dense()[0]

    def sketch(self, signs: Tensor) -> Tensor:
        projected = self.right.flatten(0, 1) @ signs
        if self.one_hot:
            return projected.new_zeros(self.height).index_add_(0, self.left.flatten(), projected)
        return projected @ self.left.flatten(0, 1)

    def dot(self, vectors: Tensor, max_elements: int) -> Tensor:
        count, in_cache = vectors.shape[0], min(max_elements, CACHE_ELEMENTS)
        samples, positions, columns = self.right.shape
        elements = self.height * columns
        # The cost of each way, in multiplications for each element of each gradient.
        work = positions / self.height if self.one_hot else positions
        forming, contracting = work + 2 * count + _COST_OF_WRITING, count * work
        # Padding has no gradient. Contracting a copy without it pays in a large product, unless forming is far ahead.
        is_large = contracting * samples * elements >= _WORTH_SKIPPING and positions > 1 and not self.one_hot
        if is_large and contracting < 2 * forming and samples * positions * self.width <= max_elements:
            owners, places = self.left.abs().amax(2).nonzero().T
            if 0 < count * len(owners) < 0.9 * samples * min(forming, contracting):
                by_position = self.map(lambda tensor: tensor[owners, places, None]).dot(vectors, max_elements)
                return vectors.new_zeros(samples, count).index_add_(0, owners, by_position)
        if forming < contracting:
            parts = spans(samples, elements, in_cache)
            return torch.cat([inner_products(self.take(part).dense(), vectors) for part in parts])
        matrices = vectors.view(count, self.height, columns)
        each = positions * (self.height if self._is_low else columns)
        if samples * each * count <= in_cache:
            return self._contract(matrices)
        result = vectors.new_empty(samples, count)
        for rows in spans(samples, each, max_elements):
            part = self.take(rows)
            for chunk in spans(count, each * len(part), in_cache // 4):
                result[rows, chunk] = part._contract(matrices[chunk])
        return result

    def folded(self, rows: Fold, columns: Fold, max_elements: int) -> Tensor:
        right = columns(self.right, -1)
        if not self.one_hot:
            return torch.bmm(rows(self.left, -1).mT, right)
        slots = self.left if rows.slots is None else rows.slots[self.left]
        table = Factors(slots, right.mul_(rows.signs[self.left, None]), rows.size).dense()
        return table.view(len(self), rows.size, columns.size)

    @property
    def _is_low(self) -> bool:
        return self.height <= _LOW_HEIGHT and self.height < self.right.shape[2] and not self.one_hot

    def _contract(self, matrices: Tensor) -> Tensor:
        """Return the inner products with `matrices` of shape (count, height, columns), forming no gradient."""
        count, (samples, positions, columns) = matrices.shape[0], self.right.shape
        if self._is_low:
            mapped = (self.right @ matrices.flatten(0, 1).T).view(samples, positions, count, self.height)
            return mapped.mul_(self.left[:, :, None]).sum((1, 3))
        if self.one_hot:
            mapped = matrices[:, self.left]
        else:
            mapped = torch.bmm(self.left.flatten(0, 1).expand(count, -1, -1), matrices)
        return mapped.view(count, samples, positions, columns).mul_(self.right).sum((2, 3)).T


@stored_as("RowScaled")
@dataclass(frozen=True)
class RowScaled(_TermBase):
    """A term in which sample i's gradient is `matrix` with row r times scales[i, r], as a weight's norm adds."""

    scales: Tensor
    matrix: Tensor  # has the parameter's rows, or all of its elements in one row

    @property
    def elements(self) -> int:
        return self.matrix.numel()

    @property
    def nbytes(self) -> int:
        return self.scales.nbytes + self.matrix.nbytes

    @property
    def like(self) -> Tensor:
        return self.scales

    def map(self, function: Callable[[Tensor], Tensor]) -> "RowScaled":
        return RowScaled(function(self.scales), self.matrix)

    def scaled(self, weights: Tensor) -> "RowScaled":
        return RowScaled(self.scales * weights.to(self.scales)[:, None], self.matrix)

    def add_to(self, values: Tensor, weight: float) -> None:
        values.view(len(self), *self.matrix.shape).addcmul_(self.scales[:, :, None], self.matrix, value=weight)

    def total(self) -> Tensor:
        return (self.scales.sum(0)[:, None] * self.matrix).flatten()

    def dot(self, vectors: Tensor, max_elements: int) -> Tensor:
        return self.scales @ torch.einsum("rc,vrc->rv", self.matrix, vectors.unflatten(1, self.matrix.shape))

    def folded(self, rows: Fold, columns: Fold, max_elements: int) -> Tensor:
        narrow = columns(self.matrix.reshape(rows.length, columns.length), -1)
        parts = spans(len(self), narrow.numel(), max_elements)
        return torch.cat([rows(self.scales[part, :, None] * narrow, -2) for part in parts])


@stored_as("Stack")
@dataclass(frozen=True)
class Stack(_TermBase):
    """A term for a stack of matrices, such as fused experts. `slices` has each one's terms; at least one has some.

    It has no `folded`: each slice is folded as a matrix of its own.
    """

    slices: "list[list[Term]]"

    @property
    def _first(self) -> "Term":
        return next(terms[0] for terms in self.slices if terms)

    @property
    def elements(self) -> int:
        return len(self.slices) * self._first.elements

    @property
    def nbytes(self) -> int:
        return sum(term.nbytes for terms in self.slices for term in terms)

    @property
    def like(self) -> Tensor:
        return self._first.like

    def each(self, function: Callable[[Any], "Term"]) -> "Stack":
        return Stack([list(map(function, terms)) for terms in self.slices])

    def map(self, function: Callable[[Tensor], Tensor]) -> "Stack":
        return self.each(lambda term: term.map(function))

    def scaled(self, weights: Tensor) -> "Stack":
        return self.each(lambda term: term.scaled(weights))

    def _beside(self, tensor: Tensor) -> "Iterator[tuple[Term, Tensor]]":
        """Pair each term with its part of `tensor`, whose last axis runs over the elements."""
        parts = tensor.chunk(len(self.slices), -1)
        return ((term, part) for terms, part in zip(self.slices, parts, strict=True) for term in terms)

    def add_to(self, values: Tensor, weight: float) -> None:
        for term, part in self._beside(values):
            part.add_(term.dense(), alpha=weight)

    def total(self) -> Tensor:
        for term, part in self._beside(total := self.like.new_zeros(self.elements)):
            part += term.total()
        return total

    def dot(self, vectors: Tensor, max_elements: int) -> Tensor:
        return torch.stack([term.dot(part.contiguous(), max_elements) for term, part in self._beside(vectors)]).sum(0)


Term = Dense | Factors | RowScaled | Stack


def dense_sum(terms: Sequence[Term]) -> Tensor:
    values, rest = terms[0].dense(), terms[1:]
    if rest and isinstance(terms[0], Dense):  # its values are not ours to add to
        values, rest = values + rest[0].dense(), rest[1:]
    for term in rest:
        term.add_to(values, 1.0)
    return values


def with_term(terms: Sequence[Term], term: Term) -> list[Term]:
    """Return `terms` with `term` added. Many of them, as from a loop over the samples, are merged as they come."""
    if not terms:
        return [term]
    return merge([*terms, term]) if len(terms) >= (1 if isinstance(term, Dense) else 15) else [*terms, term]


def is_better_factored(samples: int, kept: int, elements: int) -> bool:
    """Whether factors of `kept` numbers for each sample are better than a Dense of `elements`."""
    # For a few samples Dense may be twice the size: it saves forming them for each product.
    return kept * (2 if samples * elements <= CACHE_ELEMENTS // 4 else 1) <= elements


def merge(terms: Sequence[Term]) -> list[Term]:
    """Return the sum of `terms` in as few as can hold it, and as one Dense where that is better."""
    match terms:
        case [Dense() as only]:
            return [only]
        case [Factors() as only]:
            samples, positions, columns = only.right.shape
            stays = is_better_factored(samples, positions * only.width, only.height * columns)
            return [only if stays else Dense(only.dense())]
        case [Stack(), *_] if len(stacks := [term for term in terms if isinstance(term, Stack)]) == len(terms):
            slices = zip(*(stack.slices for stack in stacks), strict=True)
            return [Stack([merge(own) if (own := [*itertools.chain(*found)]) else [] for found in slices])]
    merged: list[Term] = []
    by_kind: dict[bool, list[Factors]] = {False: [], True: []}  # by whether they are one-hot
    samples, kept, shared = terms[0].like.shape[0], 0, 0  # how many numbers each sample keeps, and all together
    for term in terms:
        match term:
            case Factors():
                by_kind[term.one_hot] += [term]
                kept += term.right.shape[1] * term.width
            case RowScaled():
                merged += [term]
                shared += term.nbytes // term.like.itemsize
            case _:
                return [Dense(dense_sum(terms))]
    if not is_better_factored(samples, kept + shared // max(samples, 4), terms[0].elements):  # more may join a few
        return [Dense(dense_sum(terms))]
    for kind in by_kind.values():
        if len(kind) > 1:
            left, right = torch.cat([t.left for t in kind], 1), torch.cat([t.right for t in kind], 1)
            kind = [Factors(left, right, kind[0].height)]
        merged += kind
    return merged
