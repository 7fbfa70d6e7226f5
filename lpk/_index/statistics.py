"""The few numbers for each training sample that an index keeps in memory."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lpk._index.features import are_finite
from lpk._index.store import Shard

# The weights are capped at this quantile, so that a few samples cannot make up the whole curvature.
_CAP = 0.99


@dataclass(frozen=True)
class SampleStatistics:
    """Means over the checkpoints, each of shape (n,). They are 0 for a sample that is not `finite`.

    | Field | Value |
    | --- | --- |
    | `strength` | The gradient's norm |
    | `curvature` | Its square over the loss, which is about the loss's second derivative along the gradient |
    | `difficulty` | The loss, with half of the weight on the last checkpoint's |
    | `negative` | Whether a loss was below 0 |
    """

    finite: Tensor
    strength: Tensor
    curvature: Tensor
    difficulty: Tensor
    negative: Tensor

    @staticmethod
    def empty(size: int) -> "SampleStatistics":
        dtypes = torch.bool, torch.float64, torch.float64, torch.float64, torch.bool
        return SampleStatistics(*(torch.zeros(size, dtype=dtype, device="cpu") for dtype in dtypes))

    def fill(self, span: range, shard: Shard) -> None:
        rows, finite = slice(span.start, span.stop), are_finite(shard.losses, shard.norms)
        losses, norms = (values.where(finite[:, None], 0) for values in (shard.losses, shard.norms))
        self.finite[rows], self.strength[rows], self.negative[rows] = finite, norms.mean(1), (losses < 0).any(1)
        self.curvature[rows] = (norms.square() / losses).where(losses > 0, 0).mean(1)
        self.difficulty[rows] = (losses.mean(1) + losses[:, -1]) / 2

    def weights(self) -> Tensor:
        """Each sample's weight in the matrix H, with a mean of 1: by its `curvature`, where that has a meaning."""
        capped = self.curvature.clamp(max=float(np.quantile(self.curvature[self.finite].numpy(), _CAP)))
        if self.negative.any() or not 0 < capped.sum() < torch.inf:
            return self.finite.double()
        return capped / capped[self.finite].mean()
