"""Each training sample's mean loss over its visits, under three weightings of time.

A visit at time t weighs 1 in the `plain` mean, t in the `later` one, and t^6 in the `recent` one, which so rests on
about the last seventh of the run. The sums behind them add over steps and ranks, and subtract for a stretch.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_POWERS = np.array([0.0, 1.0, 6.0])
LOSS_SUMS = 2 * len(_POWERS)


class LossMeans(NamedTuple):
    """Each has shape (samples,), and is NaN for a sample whose loss was never seen."""

    plain: Tensor
    later: Tensor
    recent: Tensor

    @staticmethod
    def of(sums: Tensor) -> "LossMeans":
        """The means from the `sums` of all `loss_terms`, shape (samples, LOSS_SUMS)."""
        weighted, weights = sums.chunk(2, 1)
        return LossMeans(*(weighted / weights).masked_fill(weights <= 0, torch.nan).unbind(1))


def loss_terms(losses: np.ndarray, time: float) -> np.ndarray:
    """What a visit at `time` adds to its samples' sums: the weighted `losses`, then the weights. NaN adds nothing."""
    weights = (has_loss := ~np.isnan(losses))[:, None] * time**_POWERS
    return np.concatenate([np.where(has_loss, losses, 0)[:, None] * weights, weights], 1)
