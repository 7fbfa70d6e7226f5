"""The record of one optimizer step, and its parts. It never needs the user's data or loop again."""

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
    """One batch's parts of the gradient, as the backward pass gave them: what the credits are computed from."""

    ids: Tensor
    gradients: Gradients
    positions: Tensor | None = None  # if they are split by token, each row's position in its sample
    marks: Tensor | None = None  # and the mark of the data at that position

    @property
    def nbytes(self) -> int:
        return self.gradients.nbytes


@stored_as("Summary")
@dataclass(frozen=True)
class StepSummary:
    """What a step adds to the figures that need no probes. Its tensors have an entry for each sample seen."""

    ids: Tensor
    self_influence: Tensor
    output_influence: Tensor | None
    time: float
    length: float  # the norm of the step times the root mean square norm of the samples' gradients
    energy: float  # the step's part of the square of `History.rkhs_norm`
    loss_range: list[float]
    notes: list[str]
    audit: list[str] | None  # the parameters that failed the step's audit, or None if it had no audit
    losses: Tensor | None  # NaN for a sample with no loss; None in a recording from before format version 5


@stored_as("Changes")
@dataclass(frozen=True)
class ModelChanges:
    """How the model came out of a step: all that is needed to move the probes along it."""

    weights: Weights  # all tracked parameters
    buffers: Weights  # only those that changed
    joined: Weights  # the earlier values of parameters that are tracked from this step on
    edited: Weights  # the new values of untracked parameters that changed, and of tracked ones edited before the step

    def since(self, before: Weights, spare: Weights | None = None) -> Weights:
        """How far the weights moved from `before`, flattened. It is written over `spare`, an earlier result."""
        before, spare, moves = before | self.edited, spare or {}, Weights()
        for name, weight in self.weights.items():
            moves[name] = spare[name] if name in spare else weight.new_empty(weight.numel())
            torch.sub(weight, before[name], out=moves[name].view_as(weight))
        return moves


@stored_as("Snapshot")
@dataclass(frozen=True)
class ModelSnapshot:
    """The model as the last step left it, which is where the next step starts."""

    weights: Weights
    buffers: Weights
    joined: Weights  # those of the weights that have been tracked only since that step

    def joining(self, weights: Weights) -> "ModelSnapshot":
        return ModelSnapshot(self.weights | weights, self.buffers, self.joined | weights)

    def after(self, changes: ModelChanges) -> "ModelSnapshot":
        return ModelSnapshot(changes.weights, self.buffers | changes.buffers, {})


@stored_as("Step")
@dataclass(frozen=True)
class StepRecord:
    """One step, whole: the one thing that tracking hands to the accounts, and that a recording stores.

    It owns its tensors: none shares memory with a gradient, a weight, the optimizer's state or a batch.
    """

    summary: StepSummary
    changes: ModelChanges
    shares: Sequence[Shares]
    factors: dict[str, Diagonal]  # what the shares were multiplied by: clipping, loss scaling, averaging over ranks
    gradients: dict[str, Weights]  # the optimizer's gradient, flattened, by cause; "samples" is shares x factors
    preconditioner: Preconditioner
    # What the optimizer held before the step, where that may not be what the last step left. None is for nothing.
    momentum_found: dict[str, Tensor | None]
    samples: int  # the size of the training set, as far as it was known
