"""How a step came out, in training or when it was run again, and how far two such outcomes are apart."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lpk._recording.batch_step import BatchStep
from lpk._recording.digests import DIGEST_LENGTH, digest
from lpk._recording.rerunning.rerun import Announce, Rerun
from lpk._weights import working_dtype

GRADIENT, MOVE = "gradient", "move of the weights"


@dataclass(frozen=True)
class Outcome:
    """A step's `losses`, or None if they are not known, and `digests` under the words that a message has for each."""

    losses: Tensor | None
    digests: dict[str, Tensor]

    @staticmethod
    def _named(losses: Tensor | None, gradient: Tensor, move: Tensor, buffers: dict[str, Tensor]) -> "Outcome":
        return Outcome(losses, {GRADIENT: gradient, MOVE: move} | {f"buffer {n}": own for n, own in buffers.items()})

    @staticmethod
    def recorded(step: BatchStep) -> "Outcome":
        known = [one.losses for one in step.trained_passes if one.losses is not None]
        losses = torch.cat(known) if len(known) == len(step.trained_passes) else None
        return Outcome._named(losses, step.gradient_digest, step.move_digest, step.buffer_digests)

    @staticmethod
    def of(rerun: Rerun, step: BatchStep, announce: Announce | None = None) -> "Outcome":
        """Run `step` as it was recorded."""
        losses = rerun.backward(step, announce=announce)
        for clip in step.clips:
            rerun.clip(clip)
        gradient = rerun.gradient()
        of_gradient = digest(gradient[name] for name in step.with_gradient)
        weights = [rerun.parameters[name].detach() for name in step.with_gradient]
        before = [weight.to(working_dtype(weight.dtype), copy=True) for weight in weights]
        rerun.update(step)
        move = digest(weight - earlier for weight, earlier in zip(weights, before, strict=True))
        buffers = rerun.buffer_digests(step.buffer_digests)
        absent = torch.zeros(DIGEST_LENGTH, dtype=torch.float32, device="cpu")
        return Outcome._named(losses, of_gradient, move, {n: buffers.get(n, absent) for n in step.buffer_digests})

    def has_gradient_of(self, other: "Outcome") -> bool:
        return torch.equal(self.digests[GRADIENT], other.digests[GRADIENT])

    def has_losses_of(self, other: "Outcome") -> bool:
        """Whether the losses are known, and are the same in float32."""
        return self.losses is not None and other.losses is not None and self.losses.float().equal(other.losses.float())

    def differences(self, other: "Outcome", gradient_floor: float, buffer_floor: float) -> dict[str, float]:
        """For each digest, the distance as a share of the larger. It is 0 within a floor, and infinite for NaN."""
        own, others = (torch.stack(list(outcome.digests.values())).double() for outcome in (self, other))
        distances = (own - others).norm(dim=1)
        floors = distances.new_tensor([gradient_floor, 0.0] + [buffer_floor] * (len(own) - 2))
        shares = torch.where(distances <= floors, 0.0, distances / own.norm(dim=1).maximum(others.norm(dim=1)))
        return dict(zip(self.digests, shares.nan_to_num(math.inf, math.inf).tolist(), strict=True))

    def loss_difference(self, other: "Outcome") -> float:
        """The median difference of the losses as a share of their mean size, or 0 if some are not known."""
        if self.losses is None or other.losses is None:
            return 0.0
        own, others = self.losses.double(), other.losses.double()
        return float(((own - others).abs().nanmedian() / own.abs().maximum(others.abs()).nanmean()).nan_to_num(0.0))
