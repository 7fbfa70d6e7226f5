"""Noticing another loss where rounding and drift would excuse another gradient."""

import math
import platform
import zlib

import torch

from lpk._recording.batch_step import BatchStep
from lpk._recording.rerunning.outcome import Outcome
from lpk._torch.precision import present_roundings
from lpk._weights import rounding_tolerance

_FLOAT32 = torch.finfo(torch.float32).eps
# From one step to the next, drift's effect grows by at most this factor more than the drift itself.
_MOST_GROWTH = 100
# The median of fewer losses may leap with one sample's, as when a router chooses another expert.
_FEWEST_SAMPLES = 3


def arithmetic(device: torch.device) -> int | None:
    """A checksum of what decides how `device` rounds, or None if each process chooses its kernels anew."""
    if device.type == "cuda" and torch.backends.cudnn.benchmark:
        return None
    processor = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.node()
    settings = torch.get_num_threads(), torch.backends.mkldnn.enabled, present_roundings(device.type)
    return zlib.crc32(repr((torch.__version__, device.type, processor, settings)).encode())


class LossWatch:
    """Follows how far the losses of steps that are run again on `device` are from the real ones.

    Two things make a gradient's tolerance wide: half precision, and drift, most of which may be in weights that do
    nothing, such as a bias in front of BatchNorm. Neither lets the losses leap.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._per_drift = math.inf  # the last step's difference over its drift

    def leaps(self, step: BatchStep, found: Outcome, recorded: Outcome, of_gradient: float, drift: float) -> bool:
        """Whether the losses that were `found` are further from those `recorded` than the steps before allow.

        `of_gradient` is the relative difference of the two gradients.
        """
        difference = found.loss_difference(recorded)
        if drift:
            most = _MOST_GROWTH * self._per_drift * drift
            self._per_drift = max(difference, of_gradient, step.epsilon, 8 * _FLOAT32) / drift
        else:
            is_exact = step.exact_on is not None and step.exact_on == arithmetic(self._device)
            most = rounding_tolerance(_FLOAT32) if is_exact else math.inf
            self._per_drift = math.inf
        samples = sum(len(one.ids) for one in step.trained_passes)
        return difference > most and of_gradient > 0 and samples >= _FEWEST_SAMPLES
