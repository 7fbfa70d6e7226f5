"""The gradients of a set of samples with respect to all parameters."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lpk._gradients.forms.norms import squared_norms
from lpk._gradients.forms.products import gram, paired
from lpk._gradients.forms.terms import Dense, Factors, Term, merge
from lpk._storage.plain import stored_as
from lpk._weights import Metric, Weights


@stored_as("Gradients")
@dataclass(frozen=True)
class Gradients:
    """The gradients of `size` samples, as `terms` to add up for each parameter. One left out has gradient 0."""

    size: int
    terms: dict[str, list[Term]] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(term.nbytes for terms in self.terms.values() for term in terms)

    def _on_device(self, tensor: Tensor) -> Tensor:
        """Move `tensor` to the gradients' device, in one transfer in place of one for each parameter."""
        for terms in self.terms.values():
            like = terms[0].like
            return tensor.to(like if tensor.is_floating_point() else like.device)
        return tensor

    def take(self, rows: slice | Tensor) -> "Gradients":
        rows = self._on_device(rows) if isinstance(rows, Tensor) else rows
        taken = {name: [term.take(rows) for term in terms] for name, terms in self.terms.items()}
        return Gradients(len(rows if isinstance(rows, Tensor) else range(self.size)[rows]), taken)

    def scaled(self, weights: Tensor) -> "Gradients":
        weights = self._on_device(weights)
        return Gradients(self.size, {name: [t.scaled(weights) for t in terms] for name, terms in self.terms.items()})

    def spread(self, rows: Tensor, size: int) -> "Gradients":
        """Place these gradients at `rows` of a set of `size` samples, whose other gradients are zero."""
        rows = self._on_device(rows)

        def pad(tensor: Tensor) -> Tensor:
            return tensor.new_zeros(size, *tensor.shape[1:]).index_copy_(0, rows, tensor)

        return Gradients(size, {name: [term.map(pad) for term in terms] for name, terms in self.terms.items()})

    def totals(self) -> Weights:
        """Return each parameter's sum over the samples, flattened."""
        return {name: torch.stack([term.total() for term in terms]).sum(0) for name, terms in self.terms.items()}

    def norms(self, max_elements: int) -> Tensor:
        """Return the norm of each sample's gradient: float64 on the CPU, shape (size,)."""
        squares = [squared_norms(terms, None, max_elements)[0] for terms in self.terms.values()]
        return torch.stack(squares or [torch.zeros(self.size, device="cpu")]).cpu().double().sum(0).sqrt()

    def dot(self, direction: Mapping[str, Tensor], max_elements: int) -> Tensor:
        """Return each sample's inner product with `direction`: float64 on the CPU, shape (size,)."""
        return dots([(self, direction)], max_elements)[0]

    def _pairs(self, other: "Gradients", metric: Metric | None) -> Iterator[tuple[Term, Term, Tensor | None, float]]:
        """Yield each term with each of `other`'s for that parameter, and their weight as a diagonal times a number."""
        for name, terms in self.terms.items():
            weight = 1.0 if metric is None else metric.get(name, 0.0)
            diagonal, scalar = (weight.flatten(), 1.0) if isinstance(weight, Tensor) else (None, weight)
            if scalar != 0:
                yield from ((a, b, diagonal, scalar) for a in terms for b in other.terms.get(name, ()))

    def paired(self, other: "Gradients", metric: Metric, max_elements: int) -> Tensor:
        """Return each sample's inner product with the same sample of `other`, the diagonal of `products`."""
        found = [scalar * paired(a, b, own, max_elements).cpu() for a, b, own, scalar in self._pairs(other, metric)]
        return sum(found, torch.zeros(self.size, dtype=torch.float64, device="cpu"))

    def products(self, other: "Gradients", metric: Metric | None, max_elements: int) -> Tensor:
        """Return the inner products of all pairs under `metric`: shape (size, other.size), on the gradients' device."""
        result = None
        for a, b, diagonal, scalar in self._pairs(other, metric):
            block = gram(a, b, diagonal, max_elements)
            result = block.mul_(scalar) if result is None else result.add_(block, alpha=scalar)
        return self._on_device(torch.zeros(self.size, other.size, device="cpu")) if result is None else result


def add_gradients(summands: Sequence[Gradients]) -> Gradients:
    """Add up several gradients of the same samples, sample by sample."""
    collected: dict[str, list[Term]] = {}
    for gradients in summands:
        for name, terms in gradients.terms.items():
            collected.setdefault(name, []).extend(terms)
    return Gradients(summands[0].size, {name: merge(terms) for name, terms in collected.items()})


def dots(pairs: Sequence[tuple[Gradients, Mapping[str, Tensor]]], max_elements: int) -> list[Tensor]:
    """Return `gradients.dot(direction)` for each of the `pairs`, in one transfer."""
    products = []
    for gradients, direction in pairs:
        vectors = {name: direction[name].reshape(1, -1) for name in gradients.terms if name in direction}
        products.append([t.dot(vectors[name], max_elements)[:, 0] for name in vectors for t in gradients.terms[name]])
    columns, sizes = [*itertools.chain(*products)], [gradients.size for gradients, _ in pairs]
    found = torch.cat(columns or [torch.zeros(0, device="cpu")]).cpu().double()
    parts = found.split([len(own) * size for own, size in zip(products, sizes, strict=True)])
    return [part.view(-1, size).sum(0) for part, size in zip(parts, sizes, strict=True)]


def dot_both(a: Gradients, b: Gradients, direction: Weights, max_elements: int) -> Sequence[Tensor]:
    """Return the `dot` of `a` and of `b`. Where they are small beside `direction`, they are joined to read it once."""
    small = a.nbytes + b.nbytes < sum(vector.nbytes for vector in direction.values())
    plain = all(isinstance(t, Dense | Factors) for side in (a, b) for terms in side.terms.values() for t in terms)
    if not small or not plain or _form(a) != _form(b):
        return dots([(a, direction), (b, direction)], max_elements)
    joined = {name: list(map(_joined, terms, b.terms[name])) for name, terms in a.terms.items()}
    return Gradients(a.size + b.size, joined).dot(direction, max_elements).split([a.size, b.size])


def _form(gradients: Gradients) -> dict[str, list[Any]]:
    return {n: [isinstance(t, Factors) and t.left.shape[1:] for t in terms] for n, terms in gradients.terms.items()}


def _joined(a: Term, b: Term) -> Term:
    if isinstance(a, Factors) and isinstance(b, Factors):
        return Factors(torch.cat([a.left, b.left]), torch.cat([a.right, b.right]), a.height)
    return Dense(torch.cat([a.dense(), b.dense()]))
