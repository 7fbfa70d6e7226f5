"""Picking a probe's contributions out of a run, and grouping its samples, as tables and plots both do."""

from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lpk._errors import LPKError
from lpk._run.run import Run

UNIT = "loss units; negative lowered the loss"


def probe_row(run: Run, probe: Any) -> tuple[Tensor, str]:
    """Contributions, shape (n,), and the words for what they moved."""
    probes = len(run.contributions)
    if not probes:
        raise LPKError("This run has no probes, so it has no contributions. Pass probes= to the Tracker.")
    if probe is None:
        return run.contributions.mean(0), f"the mean of {probes} probes" if probes > 1 else "probe 0"
    if isinstance(probe, Tensor) and probe.numel() == 1:  # as argmax gives it
        probe = probe.item()
    if isinstance(probe, bool) or not isinstance(probe, Integral) or not -probes <= int(probe) < probes:
        raise LPKError(f"probe={probe!r} is not one of this run's; pass its place, from 0 to {probes - 1}.")
    return run.contributions[int(probe)], f"probe {int(probe) % probes}"


def grouped(groups: Any, size: int, name: str, members: str) -> tuple[np.ndarray, Tensor]:
    """The distinct values in sorted order, and each entry's place among them, shape (size,)."""
    try:
        values = np.asarray(groups.detach().cpu() if isinstance(groups, Tensor) else groups)
        keys, places = np.unique(values, return_inverse=True)
    except (TypeError, ValueError) as error:
        raise LPKError(f"{name} cannot be sorted ({error}); pass all numbers or all strings, none missing.") from error
    if values.shape not in ((size,), (size, 1)):
        raise LPKError(f"{name} has shape {values.shape}; pass one value for each of the {size} {members}.")
    return keys, torch.from_numpy(places.reshape(size))
