"""The record of one optimizer step. It never needs the user's data or loop again."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lpk._gradients.gradients import Gradients, Weights
from lpk._gradients.terms import Dense, dense_sum
from lpk._path.updates import Update
from lpk._plain import stored


@stored
@dataclass(frozen=True)
class Shares:
    """One batch's parts of the gradient, as the backward pass gave them."""

    ids: Tensor
    gradients: Gradients

    @property
    def nbytes(self) -> int:
        return self.gradients.nbytes


@stored
@dataclass(frozen=True)
class Summary:
    """What a step adds to the figures that need no probes. The tensors have one entry for each sample seen.

    `length` is the norm of the step times the root mean square norm of the samples' gradients, and `energy` is the
    step's part of B squared.
    """

    ids: Tensor
    self_influence: Tensor
    output_influence: Tensor | None
    time: float
    length: float
    energy: float
    loss_range: list[float]
    notes: list[str]


@stored
@dataclass(frozen=True)
class Matrix:
    """The symmetric map of a step -M g, over the flattened parameters in the order of `sizes`."""

    values: Tensor
    sizes: dict[str, int]

    def times(self, gradients: Gradients) -> Gradients:
        columns = [
            dense_sum(gradients.terms[name]) if name in gradients.terms else self.values.new_zeros(gradients.size, size)
            for name, size in self.sizes.items()
        ]
        product = (torch.cat(columns, 1) @ self.values).split(list(self.sizes.values()), 1)
        return Gradients(gradients.size, {n: [Dense(p.contiguous())] for n, p in zip(self.sizes, product, strict=True)})

    def times_vector(self, vector: Weights) -> Weights:
        product = self.times(Gradients(1, {name: [Dense(values.reshape(1, -1))] for name, values in vector.items()}))
        return {name: terms[0].dense()[0] for name, terms in product.terms.items()}

    def absolute(self) -> "Matrix":
        """The matrix itself if it is positive semi-definite, or else one with its eigenvalues' absolute values."""
        eigenvalues, vectors = torch.linalg.eigh(self.values)
        if eigenvalues[0] >= -len(eigenvalues) * torch.finfo(eigenvalues.dtype).eps * eigenvalues[-1]:
            return self
        return Matrix((vectors * eigenvalues.abs()) @ vectors.T, self.sizes)


@stored
@dataclass(frozen=True)
class Changes:
    """How the model came out of a step. `weights` holds all tracked parameters, and the others only what changed.

    `joined` has the earlier values of parameters that are tracked from this step on, and `edited` the new values
    of parameters that are not tracked and changed all the same.
    """

    weights: Weights
    buffers: Weights
    joined: Weights
    edited: Weights

    def since(self, before: Weights) -> Weights:
        """How far the weights moved, flattened."""
        return {name: (weight - before[name]).flatten() for name, weight in self.weights.items()}


@stored
@dataclass(frozen=True)
class Step:
    """The optimizer's gradient was the sum of `gradients`, which are flattened and keyed by cause.

    The cause "samples" is the sum of the shares times `factors`, which come from clipping, loss scaling and averaging
    over ranks. `earlier_momentum` is what the optimizer held for a parameter before its first tracked step.
    With a `matrix`, the updates apply to the gradient times that matrix.
    """

    summary: Summary
    changes: Changes
    factors: dict[str, float | Tensor]
    gradients: dict[str, Weights]
    updates: dict[str, Update]
    matrix: Matrix | None
    earlier_momentum: Weights
