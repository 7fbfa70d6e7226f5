"""The symmetric maps that a step may end with: one matrix over several parameters, or Muon's on a side of each."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lpk._errors import LPKError
from lpk._gradients.forms.gradients import Gradients
from lpk._gradients.forms.terms import Dense, Factors, Term, dense_sum
from lpk._storage.plain import stored_as
from lpk._weights import Weights


def _absolute(matrix: Tensor) -> Tensor:
    """Return `matrix` itself if it is positive semi-definite, or else with its eigenvalues' absolute values."""
    eigenvalues, vectors = torch.linalg.eigh(matrix)
    if eigenvalues[0] >= -len(eigenvalues) * torch.finfo(eigenvalues.dtype).eps * eigenvalues[-1]:
        return matrix
    return (vectors * eigenvalues.abs()) @ vectors.T


@stored_as("Matrix")
@dataclass(frozen=True)
class Matrix:
    """The M of a step -M g, over the flattened parameters in the order of `sizes`. It leaves others as they are."""

    values: Tensor
    sizes: dict[str, int]

    @property
    def names(self) -> Collection[str]:
        return self.sizes

    def apply(self, gradients: Gradients) -> Gradients:
        columns = [
            dense_sum(gradients.terms[name]) if name in gradients.terms else self.values.new_zeros(gradients.size, size)
            for name, size in self.sizes.items()
        ]
        pieces = (torch.cat(columns, 1) @ self.values).split(list(self.sizes.values()), 1)
        mapped: dict[str, list[Term]] = {n: [Dense(p.contiguous())] for n, p in zip(self.sizes, pieces, strict=True)}
        return Gradients(gradients.size, gradients.terms | mapped)

    def absolute(self) -> "Matrix":
        """Return this map with its eigenvalues' absolute values: the same object if none is negative."""
        return self if (values := _absolute(self.values)) is self.values else Matrix(values, self.sizes)


@stored_as("Side")
@dataclass(frozen=True)
class Side:
    """A symmetric matrix that takes one parameter's step S to `values` S or, if not `on_left`, to S `values`."""

    values: Tensor
    on_left: bool
    rounding: Tensor  # how much further the optimizer's own arithmetic moved the parameter, flattened

    def apply(self, term: Term) -> Term:
        if isinstance(term, Factors):
            if not self.on_left:
                return Factors(term.left, term.right @ self.values, term.height)
            return Factors(self.values[term.left] if term.one_hot else term.left @ self.values, term.right, term.height)
        if self.on_left:
            return Dense((self.values @ term.dense().view(len(term), len(self.values), -1)).flatten(1))
        return Dense((term.dense().reshape(-1, len(self.values)) @ self.values).view(len(term), -1))


@stored_as("Sides")
@dataclass(frozen=True)
class Sides:
    """A `Side` for each of some parameters, as one map. It leaves the others as they are."""

    by_name: dict[str, Side]

    @property
    def names(self) -> Collection[str]:
        return self.by_name

    def apply(self, gradients: Gradients) -> Gradients:
        both = [name for name in gradients.terms if name in self.by_name]
        mapped = {name: list(map(self.by_name[name].apply, gradients.terms[name])) for name in both}
        return Gradients(gradients.size, gradients.terms | mapped)

    @cached_property
    def _is_definite(self) -> bool:
        """Whether all are positive definite, as they are with Muon's usual coefficients."""
        return not torch.stack([torch.linalg.cholesky_ex(side.values).info for side in self.by_name.values()]).any()

    def absolute(self) -> "Sides":
        if self._is_definite:
            return self
        return Sides({name: replace(side, values=_absolute(side.values)) for name, side in self.by_name.items()})


SymmetricMap = Matrix | Sides


def applied(matrix: SymmetricMap, vector: Weights) -> Weights:
    """Return `matrix` times one vector, which is given and returned flattened, by parameter name."""
    mapped = matrix.apply(Gradients(1, {name: [Dense(values.reshape(1, -1))] for name, values in vector.items()}))
    return {name: terms[0].dense()[0] for name, terms in mapped.terms.items()}


def side_by_side(a: SymmetricMap | None, b: SymmetricMap | None) -> SymmetricMap | None:
    """Join the maps of two optimizers, which have different parameters, into one."""
    if a is None or b is None:
        return a or b
    if isinstance(a, Sides) and isinstance(b, Sides):
        return Sides(a.by_name | b.by_name)
    if isinstance(a, Matrix) and isinstance(b, Matrix):
        return Matrix(torch.block_diag(a.values, b.values), a.sizes | b.sizes)
    raise LPKError("An update rule that returns a matrix cannot be followed beside Muon; return an Update instead.")
