"""The measured generalization gap."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from lpk._data.batches import LossFn
from lpk._errors import LPKError, require_fraction
from lpk.bounds._training import measured_losses


@dataclass(frozen=True)
class Gap:
    """The held-out loss less the training loss. From `low` to `high` is its confidence interval at 1 - `delta`."""

    value: float
    low: float
    high: float
    delta: float


def held_out_gap(model: nn.Module, loss_fn: LossFn, train: Any, held_out: Any, *, delta: float = 0.01) -> Gap:
    """Measure the gap of a trained model, in eval mode. `train` and `held_out` are batches or DataLoaders.

    The interval is Student's for the held-out mean; the training loss is known exactly.
    """
    from scipy.stats import t

    require_fraction("delta", delta)
    seen = measured_losses(model, loss_fn, train, "train")
    unseen = measured_losses(model, loss_fn, held_out, "held_out")
    if len(unseen) < 2:
        raise LPKError("held_out has one sample, and an interval needs at least two; pass more.")
    value = float(unseen.mean() - seen.mean())
    if not math.isfinite(value):
        raise LPKError("A loss is NaN or infinite, so there is no gap to measure; check the model and the data.")
    margin = float(t.isf(delta / 2, len(unseen) - 1) * float(unseen.std())) / math.sqrt(len(unseen))
    return Gap(value, value - margin, value + margin, delta)
