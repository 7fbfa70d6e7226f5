"""Which of the samples' mean losses shows wrong labels best, by how far the model has memorized its labels.

Recent losses are best until then, since early ones also show how far each sample was from the initial model.
"""

import numpy as np
import torch
from torch import Tensor

from lpk._run.loss_means import LossMeans

_HIGH, _HIGHEST = 0.95, 0.98  # quantiles of the samples' losses
# Labels are memorized once the highest losses stand out by less than the first share of what they did, or by less
# than the second if their fall is speeding up.
_MEMORIZED, _MEMORIZED_IF_FASTER = 0.5, 0.7
_FALLING = 0.9  # a smaller fall may be chance
_AGREEING = 0.9  # the quantile of the plain means that the highest recent losses must reach


def most_telling(means: LossMeans) -> Tensor:
    """A score for each sample, which reaches further back the more is memorized. NaN where the means are."""
    if not _plain_means_agree(means):
        return means.recent
    plain, later, recent = (_excess(own, _HIGHEST) for own in means)
    # The highest losses of a model that converges fall ever more slowly, and of one that memorizes ever faster.
    falls_faster = recent < _FALLING * later and recent * plain < later * later
    if recent < (_MEMORIZED_IF_FASTER if falls_faster else _MEMORIZED) * later:
        return _with_the_stubborn(means)
    return means.later if falls_faster else means.recent


def _plain_means_agree(means: LossMeans) -> bool:
    """Whether the samples with the highest recent losses have high plain means, and so large first losses hide none."""
    highest = means.recent >= _quantile(means.recent, _HIGHEST)
    return _quantile(means.plain[highest], 0.5) >= _quantile(means.plain, _AGREEING)


def _with_the_stubborn(means: LossMeans) -> Tensor:
    """The plain mean losses, raised for the few samples whose recent loss stands out more than their plain one.

    If wrong labels are too rare to reach the `_HIGHEST` quantile, the fall of the others only looks like memorizing.
    """
    scale = _excess(means.plain, _HIGH) / (_excess(means.recent, _HIGH) or torch.inf)
    rescaled = _quantile(means.plain, 0.5) + scale * (means.recent - _quantile(means.recent, 0.5))
    is_stubborn = means.recent > _quantile(means.recent, _HIGHEST)
    return torch.where(is_stubborn, rescaled.maximum(means.plain), means.plain)


def _excess(losses: Tensor, quantile: float) -> float:
    """How far this `quantile` of the losses stands above their median."""
    return _quantile(losses, quantile) - _quantile(losses, 0.5)


def _quantile(losses: Tensor, share: float) -> float:
    return float(np.nanquantile(losses.numpy(), share))  # torch's own refuses large tensors
