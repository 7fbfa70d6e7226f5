"""The record of one optimizer step. It never needs the user's data or loop again, and it owns its tensors:
none shares memory with a gradient, a weight, the optimizer's state or a batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lpk._gradients.forms.gradients import Gradients
from lpk._optimizers.preconditioner import Diagonal, Preconditioner
from lpk._storage.plain import stored_as
from lpk._weights import Weights


@stored_as("Shares")
@dataclass(frozen=True)
class Shares:
    """One batch's parts of the gradient, as the backward pass gave them.

    Where they are split by token, each row also has its position in its sample, and the mark of the data there.
    """

    ids: Tensor
    gradients: Gradients
    positions: Tensor | None = None
    marks: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return self.gradients.nbytes


@stored_as("Summary")
@dataclass(frozen=True)
class StepSummary:
    """What a step adds to the figures that need no probes. The tensors have one entry for each sample seen.

    `length` is the norm of the step times the root mean square norm of the samples' gradients, and `energy` is the
    step's part of B squared. `audit` has the parameters that failed one, and is None if the step had none.
    """

    ids: Tensor
    self_influence: Tensor
    output_influence: Tensor | None
    time: float
    length: float
    energy: float
    loss_range: list[float]
    notes: list[str]
    audit: list[str] | None


@stored_as("Changes")
@dataclass(frozen=True)
class ModelChanges:
    """How the model came out of a step. `weights` holds all tracked parameters, and the others only what changed.

    `joined` has the earlier values of parameters that are tracked from this step on, and `edited` the new values
    of parameters that are not tracked and changed all the same.
    """

    weights: Weights
    buffers: Weights
    joined: Weights
    edited: Weights

    def since(self, before: Weights, spare: Weights | None = None) -> Weights:
        """How far the weights moved, flattened. An earlier result that is no longer needed saves fresh memory."""
        moves = {name: (spare or {}).get(name, weight.new_empty(0)) for name, weight in self.weights.items()}
        return {n: torch.sub(weight.flatten(), before[n].flatten(), out=moves[n]) for n, weight in self.weights.items()}


@stored_as("Snapshot")
@dataclass(frozen=True)
class ModelSnapshot:
    """The model as the last step left it. `joined` are those of the `weights` that have been tracked only since."""

    weights: Weights
    buffers: Weights
    joined: Weights

    def joining(self, weights: Weights) -> "ModelSnapshot":
        return ModelSnapshot(self.weights | weights, self.buffers, self.joined | weights)

    def after(self, changes: ModelChanges) -> "ModelSnapshot":
        return ModelSnapshot(changes.weights, self.buffers | changes.buffers, {})


@stored_as("Step")
@dataclass(frozen=True)
class StepRecord:
    """The optimizer's gradient was the sum of `gradients`, which are flattened and keyed by cause.

    The cause "samples" is the sum of the `shares` times `factors`, which come from clipping, loss scaling and
    averaging over ranks. `momentum_found` is what the optimizer held before the step, for the parameters where that
    may not be what the last step left; None means that it held nothing. `samples` is the size of the training set,
    as far as it was known.
    """

    summary: StepSummary
    changes: ModelChanges
    shares: Sequence[Shares]
    factors: dict[str, Diagonal]
    gradients: dict[str, Weights]
    preconditioner: Preconditioner
    momentum_found: dict[str, Tensor | None]
    samples: int
