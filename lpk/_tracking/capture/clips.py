"""Noting the limits of the loop's clipping. Its effect is measured anyway, but a changed run needs the limits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lpk import _torch
from lpk._isolation.model import TrackedModel
from lpk._recording.batch_step import Clip
from lpk._weights import rounding_tolerance


@dataclass(frozen=True)
class SeenClip:
    """A clip that the loop made, and the `factor` by which it multiplied the gradients if it was by norm."""

    clip: Clip
    factor: float = 1.0


def note_clip(clips: list[SeenClip], clamped: list[Tensor], model: TrackedModel) -> None:
    """Add to `clips` the call of torch's clipping functions in which these tensors were `clamped`, if there is one."""
    if (call := _torch.running_clip()) is None:
        return
    with _torch.NoFunctionModes():
        by_value = "clip_value" in call
        clipped = set(map(id, clamped if by_value else call["grads"]))
        grads = {name: p.grad for name, p in model.parameters.items() if p.grad is not None and id(p.grad) in clipped}
        if by_value:
            clips.append(SeenClip(Clip(list(grads), float(call["clip_value"]), None)))
        elif grads and (order := _order_of(norm := float(call["total_norm"]), list(grads.values()))) is not None:
            limit = float(call["max_norm"])
            clips.append(SeenClip(Clip(list(grads), limit, order), min(1.0, limit / (norm + 1e-6))))


def _order_of(norm: float, grads: list[Tensor]) -> float | None:
    """The order of the `norm` that torch was told to clip by, or None if it is no norm of these `grads`."""
    tolerance = 4 * rounding_tolerance(torch.finfo(grads[0].dtype).eps)
    for order in (2.0, math.inf, 1.0):
        if abs(float(torch.nn.utils.get_total_norm(grads, order)) - norm) <= tolerance * norm:
            return order
    return None
