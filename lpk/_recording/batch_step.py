"""What a recording of batches holds: all that it takes to run a step again, and a digest of how it came out."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lpk._errors import LPKError
from lpk._recording.module_floats import Floats
from lpk._storage.plain import stored_as
from lpk._weights import Weights


class NotRepeatable(LPKError):
    """A step cannot be run again from `loss_fn` and its batch."""


@stored_as("Pass")
@dataclass(frozen=True)
class RecordedPass:
    """One forward and backward pass, of the sum of `weights` times `loss_fn(model, batch)`.

    `batch` is in its stored form. `module_states` pairs each outermost module that was called with the random state
    that it began in, or with None where that follows from `random_state`. `in_eval` names the modules in eval mode.
    `losses` are None if they were not seen. `weights` is empty if the loop threw the pass's gradient away, as a
    GradScaler does after an overflow, and only its effect on the buffers stands.
    """

    batch: Any
    ids: Tensor
    weights: Tensor
    random_state: list[Tensor]
    module_states: list[Any]
    in_eval: list[str]
    floats: Floats
    autocast: str | None
    rank: int
    losses: Tensor | None = None


@stored_as("Clip")
@dataclass(frozen=True)
class Clip:
    """A clip of the gradients of the parameters `names`: by their joint norm of this `order`, or if None by value."""

    names: list[str]
    limit: float
    order: float | None


@stored_as("BatchStep")
@dataclass(frozen=True)
class BatchStep:
    """All that it takes to run one step again, and digests of how it came out.

    Its gradient is that of the `passes` and of `penalty` times the penalty, times `scale`, after the `clips`. `groups`
    has each optimizer's parameter groups, with the names of the trained parameters under "params", and `stepped` the
    numbers of the optimizers that stepped. `with_gradient` are the parameters that had a gradient, if only of zeros.
    The digests are of the optimizers' gradient, which is good to `epsilon`, of the weights' move, and of each buffer
    that changed. `number` counts the steps from 1, and is 0 up to format version 4. `exact_on` is the
    `arithmetic` of training, if that was seen to repeat a forward pass bit for bit.
    """

    passes: list[RecordedPass]
    penalty: float
    scale: float
    clips: list[Clip]
    groups: list[list[dict[str, Any]]]
    stepped: list[int]
    with_gradient: list[str]
    gradient_digest: Tensor
    move_digest: Tensor
    epsilon: float
    samples: int
    buffer_digests: dict[str, Tensor]
    number: int
    exact_on: int | None = None

    @property
    def trained(self) -> list[str]:
        return [name for groups in self.groups for group in groups for name in group["params"]]

    @property
    def trained_passes(self) -> list[RecordedPass]:
        return [one for one in self.passes if len(one.weights)]


@stored_as("Checkpoint")
@dataclass(frozen=True)
class Checkpoint:
    """The weights that have been trained, all buffers, and each parameter's state in its optimizer."""

    weights: Weights
    buffers: Weights
    states: dict[str, dict[str, Any]]
