"""Measuring the weight that the loop's loss gives each sample.

A share is s_i times the gradient of sample i's loss. The bound needs s_i, and a sum taken for a mean would inflate
it while the ledger still added up. The gradient that `loss_fn` sends to the model's outputs, beside the one that
the loop sent, gives s_i.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lpk import _torch
from lpk._data.batches import Batch
from lpk._gradients.engine import Engine
from lpk._gradients.forms.gradients import Gradients, add_gradients
from lpk._gradients.rows.layouts import Blocks
from lpk._gradients.rows.outputs import TracedOutput
from lpk._tracking.capture.own_loss import OwnLoss
from lpk._weights import rounding_tolerance


@dataclass(frozen=True)
class LossWeights:
    """Norms of the loop's gradient and of `loss_fn`'s for each sample, and their inner product.

    `at_output` says that they were taken at the model's output, and not at its parameters. `is_alike` says that both
    gradients went through the same head under the same autocast, so that a saturated loss is rounded alike in them.
    `absent` marks the samples that have no loss, if there are any: their entries of `losses` are another sample's.
    """

    live: np.ndarray
    own: np.ndarray
    product: np.ndarray
    losses: np.ndarray
    at_output: bool
    is_alike: bool = False
    absent: np.ndarray | None = None

    @staticmethod
    def joined(batches: list["LossWeights"]) -> "LossWeights":
        if len(batches) == 1:
            return batches[0]
        live, own, product, losses = np.concatenate([[s.live, s.own, s.product, s.losses] for s in batches], 1)
        at_output, is_alike = all(batch.at_output for batch in batches), all(batch.is_alike for batch in batches)
        absent = np.isnan(np.concatenate([batch.own_losses() for batch in batches]))
        return LossWeights(live, own, product, losses, at_output, is_alike, absent)

    def own_losses(self) -> np.ndarray:
        """The losses, with NaN for a sample that has none."""
        return self.losses if self.absent is None else np.where(self.absent, np.nan, self.losses)

    def inverse(self) -> np.ndarray:
        """1 / |s_i|, or 0 for a sample that was not trained on."""
        return np.divide(self.own, self.live, out=np.zeros(self.own.shape), where=self.live > 0)

    def signed(self) -> np.ndarray:
        """s_i, or 0 for a sample whose own loss has no gradient."""
        return np.divide(self.product, self.own**2, out=np.zeros_like(self.own), where=self.own > 0)

    def common(self) -> tuple[float, float]:
        """The one weight that best fits all samples, and the cosine of that fit. Both are NaN without a gradient."""
        product, live, own = map(float, (self.product.sum(), self.live @ self.live, self.own @ self.own))
        return (product / own, product / (live * own) ** 0.5) if live * own > 0 else (np.nan, np.nan)

    def known(self) -> int:
        """The number of samples whose gradient is known: one of weight 0 shows nothing of it."""
        return int(((self.live > 0) | (self.own == 0)).sum())

    def mean(self) -> float:
        """The mean of |s_i| over the samples that were trained on and have a gradient, or 0 if there is none."""
        shown = (self.live > 0) & (self.own > 0)
        sizes = self.live[shown] / self.own[shown]
        return float(sizes.sum() / sizes.size) if sizes.size else 0.0

    def same_loss(self, epsilon: float) -> bool:
        """Whether the loop's loss is `loss_fn` up to a weight for each sample."""
        trained = self.live > 0
        along = self.product[trained] / self.live[trained]
        across = float((self.own[trained] - along) @ (self.own[trained] + along))
        tolerance = max(1e-2, 4 * rounding_tolerance(epsilon))
        epsilon = torch.finfo(torch.float32).eps if self.is_alike else epsilon
        rounding = len(trained) * (8 * epsilon) ** 2  # the gradient of a saturated loss is mostly rounding
        return across <= tolerance**2 * float(self.own @ self.own) + rounding


def measure_loss_weights(
    engine: Engine, batch: Batch, at_outputs: LossWeights | None, shares: Gradients
) -> LossWeights:
    """The weights that the loop's loss gave the samples of `batch`: those `at_outputs`, or else from its `shares`."""
    measured = at_outputs or _at_parameters(engine, batch.to(engine.model.device), shares)
    # A sample with no labelled token has the mean loss 0/0, and no share: it is left out.
    absent = ~np.isfinite(measured.losses) & (measured.live == 0)
    if absent.any() and not absent.all():
        measured.own[absent] = measured.product[absent] = 0
        measured.losses[absent] = measured.losses[~absent][0]
        return replace(measured, absent=absent)
    return measured


def weights_at_outputs(own_loss: OwnLoss, live_gradients: dict[TracedOutput, Tensor]) -> LossWeights | None:
    """Measured at each sample's last output, the only place where the loop's gradient came straight from the loss."""
    figures = None
    for output in sorted(live_gradients, key=lambda output: -_torch.edge_order(output.edge)):
        rows, own = own_loss.rows[output], own_loss.gradients.get(output)
        if rows is None or own is None or not rows.size:
            continue
        own, live = rows.positions(own, 1)[..., 0], rows.positions(live_gradients[output], 1)[..., 0].to(own.dtype)
        norms = torch.linalg.vector_norm(live, dim=1), torch.linalg.vector_norm(own, dim=1)
        here = rows.spread(torch.stack([*norms, torch.linalg.vecdot(live, own)], 1))
        figures = here if figures is None else torch.where(figures[:, 1:2] > 0, figures, here)
        if isinstance(rows, Blocks):
            break
    if figures is None or own_loss.losses is None:
        return None
    live_norm, own_norm, product, losses = (
        torch.cat([figures.T, own_loss.losses[None].to(figures)]).cpu().double().numpy()
    )
    return LossWeights(live_norm, own_norm, product, losses, at_output=True, is_alike=own_loss.under_autocast)


def _at_parameters(engine: Engine, batch: Batch, shares: Gradients) -> LossWeights:
    """Measured by a whole pass, for a loop whose outputs `loss_fn` does not reach through the same modules."""
    losses, gradients = engine.gradients(batch)
    live, own = shares.norms(engine.max_elements), gradients.norms(engine.max_elements)
    both = add_gradients([shares.scaled(torch.where(live > 0, own / live, 0.0)), gradients]).norms(engine.max_elements)
    cosine = torch.where(own > 0, (both / own).square() / 2 - 1, 0.0)
    return LossWeights(live.numpy(), own.numpy(), (cosine * live * own).numpy(), losses.numpy(), False)
