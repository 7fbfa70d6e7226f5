"""What a recording of batches holds: all that it takes to run a step again, and a digest of how it came out."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lpk._errors import LPKError
from lpk._storage.plain import stored_as
from lpk._weights import Weights

_DIGEST_LENGTH, _SIGNS = 32, 2**12


class NotRepeatable(LPKError):
    """A step cannot be run again from `loss_fn` and its batch."""


@stored_as("Pass")
@dataclass(frozen=True)
class RecordedPass:
    """One forward and backward pass, of the sum of `weights` times `loss_fn(model, batch)`.

    `batch` is in its stored form. `module_states` pairs each outermost module that was called with the random state
    that it began in, or with None where that follows from `random_state`. `in_eval` names the modules in eval mode.
    `numbers` has the module, the name and the value of each attribute that is a float, such as a dropout rate.
    """

    batch: Any
    ids: Tensor
    weights: Tensor
    random_state: list[Tensor]
    module_states: list[Any]
    in_eval: list[str]
    numbers: list[Any]
    autocast: str | None
    rank: int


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
    The digests are of the optimizers' gradient, which is good to `epsilon`, and of the weights' move.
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

    @property
    def trained(self) -> list[str]:
        return [name for groups in self.groups for group in groups for name in group["params"]]


@stored_as("Checkpoint")
@dataclass(frozen=True)
class Checkpoint:
    """The weights that have been trained, all buffers, and each parameter's state in its optimizer."""

    weights: Weights
    buffers: Weights
    states: dict[str, dict[str, Any]]


@functools.cache
def _signs(device: torch.device) -> Tensor:
    """Fixed signs, from a formula, since a generator's numbers may change with torch's version."""
    return ((torch.arange(_SIGNS, device="cpu") ** 2 * 2654435761 >> 17 & 1) * 2.0 - 1).to(device)


def digest(tensors: Iterable[Tensor]) -> Tensor:
    """A few sums of the elements under fixed signs. Two digests differ by about as much as the tensors do."""
    vector = torch.cat([tensor.detach().to_dense().flatten() for tensor in tensors]).float()
    rows, signs = F.pad(vector, (0, -len(vector) % _DIGEST_LENGTH)).view(-1, _DIGEST_LENGTH), _signs(vector.device)
    whole = len(rows) - len(rows) % _SIGNS
    repeated = signs @ rows[:whole].view(-1, _SIGNS, _DIGEST_LENGTH)
    return (repeated.sum(0) + signs[: len(rows) - whole] @ rows[whole:]).cpu()
