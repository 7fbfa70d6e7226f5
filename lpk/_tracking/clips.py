"""Noting the limits of the loop's clipping. Its effect is measured anyway, but a changed run needs the limits."""

from dataclasses import dataclass

from torch import Tensor

from lpk import _torch
from lpk._gradients.model import TrackedModel
from lpk._recording.batch_step import Clip


@dataclass(frozen=True)
class SeenClip:
    """`norm` is that of the gradients, if they were clipped by it."""

    clip: Clip
    norm: Tensor | None = None

    def factor(self) -> float:
        return 1.0 if self.norm is None else min(1.0, self.clip.limit / (float(self.norm) + 1e-6))


def note_clip(clips: list[SeenClip], clamped: list[Tensor], model: TrackedModel) -> None:
    """Call it when some tensors are `clamped`. It does nothing unless that is for one of torch's functions."""
    if (call := _torch.running_clip()) is None:
        return
    with _torch.NoFunctionModes():
        if "clip_value" in call:
            names = [name for name, p in model.parameters.items() if any(p.grad is grad for grad in clamped)]
            clips.append(SeenClip(Clip(names, float(call["clip_value"]), None)))
        else:
            known = {id(parameter): name for name, parameter in model.parameters.items()}
            names = [known[id(parameter)] for parameter in call["parameters"] if id(parameter) in known]
            clips.append(SeenClip(Clip(names, float(call["max_norm"]), float(call["norm_type"])), call["total_norm"]))
