"""The gradients of a set of samples with respect to all parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lpk._gradients.forms.norms import squared_norms
from lpk._gradients.forms.products import gram, paired
from lpk._gradients.forms.terms import Dense, Term, merge
from lpk._storage.plain import stored_as
from lpk._weights import Metric, Weights

# A running sum merges a parameter's terms once it has more, which bounds its memory.
_MOST_UNMERGED = 3


@stored_as("Gradients")
@dataclass(frozen=True)
class Gradients:
    """The gradients of `size` samples, as `terms` to add up for each parameter. One left out has gradient 0."""

    size: int
    terms: dict[str, list[Term]] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum([term.nbytes for terms in self.terms.values() for term in terms])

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

    def _pairs(self, other: "Gradients", metric: Metric | None) -> list[tuple[Term, Term, Tensor | None, float]]:
        """Return each term with each of `other`'s for that parameter, and their weight as a diagonal times a number."""
        pairs = []
        for name, weight in (dict.fromkeys(self.terms, 1.0) if metric is None else metric).items():
            diagonal, scalar = (weight.flatten(), 1.0) if isinstance(weight, Tensor) else (None, weight)
            if scalar != 0 and name in self.terms and name in other.terms:
                pairs += [(a, b, diagonal, scalar) for a in self.terms[name] for b in other.terms[name]]
        return pairs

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


class WeightedSum:
    """A running sum of gradients of `size` samples, each with a weight. What is dense in it is added to in place."""

    def __init__(self, size: int) -> None:
        self._size, self._terms = size, dict[str, list[Term]]()

    def add(self, gradients: Gradients, weights: Tensor, rows: Tensor | None = None) -> None:
        """Add `gradients` times `weights`. If they are those of only some samples, `rows` says which."""
        weights, rows = gradients._on_device(weights), None if rows is None else gradients._on_device(rows)
        column = weights[:, None]
        for name, terms in gradients.terms.items():
            own = self._terms.get(name, [])
            match own, terms:
                case [Dense() as total], [Dense() as term] if rows is None:
                    total.values.addcmul_(term.values, column)
                case [Dense() as total], [Dense() as term] if rows is not None:
                    total.values.index_add_(0, rows, term.scaled(weights).values)
                case _:
                    scaled = [term.scaled(weights) for term in terms]
                    own = own + (scaled if rows is None else [self._spread(term, rows) for term in scaled])
                    self._terms[name] = merge(own) if len(own) > _MOST_UNMERGED else own

    def _spread(self, term: Term, rows: Tensor) -> Term:
        return term.map(lambda tensor: tensor.new_zeros(self._size, *tensor.shape[1:]).index_copy_(0, rows, tensor))

    def total(self) -> Gradients:
        """Return the sum, which takes over this one's memory."""
        return Gradients(self._size, {name: merge(terms) for name, terms in self._terms.items()})


def dots(pairs: Sequence[tuple[Gradients, Mapping[str, Tensor]]], max_elements: int) -> list[Tensor]:
    """Return `gradients.dot(direction)` for each of the `pairs`, which have the same samples, in one transfer."""
    products: list[list[Tensor]] = [[] for _ in pairs]
    # Parameter by parameter, so that what several pairs share is still in the cache.
    for name in {name: None for _, direction in pairs for name in direction}:
        for own, (gradients, direction) in zip(products, pairs, strict=True):
            if name in direction and name in gradients.terms:
                vector = direction[name].flatten()
                for term in gradients.terms[name]:
                    if isinstance(term, Dense):
                        own.append(term.values @ vector)
                    else:
                        own.append(term.dot(vector[None], max_elements)[:, 0])
    rows = [row for own in products for row in own]
    found = torch.stack(rows) if rows else torch.zeros(0, pairs[0][0].size, device="cpu")
    return [part.sum(0) for part in found.cpu().double().split([len(own) for own in products])]
