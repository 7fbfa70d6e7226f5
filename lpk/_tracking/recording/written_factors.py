"""From factors as they were measured to factors as the loop wrote them, so that a step can be repeated bit for bit."""

import math
import statistics
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lpk._tracking.capture.clips import SeenClip
from lpk._tracking.checks.gradient_check import Reconciliation
from lpk._tracking.checks.loss_weights import LossWeights
from lpk._weights import rounding_tolerance

# A factor passes for k or 1/k only where a factor at random would do so with at most this chance.
_BY_CHANCE = 0.1
_FLOAT32_BLUR = 1e-6


def rounded(number: float, tolerance: float) -> float:
    """`number` rounded to 1/k or to three digits, if either is within the relative `tolerance`."""
    for written in (1 / round(1 / number) if 1e-300 < abs(number) <= 1 else 0.0, float(f"{number:.2e}")):
        if abs(written - number) <= tolerance * abs(number):
            return written
    return number


def gradient_scale(outcome: Reconciliation, clips: Sequence[SeenClip], epsilon: float) -> float | None:
    """The factor on the gradient apart from the `clips`: a power of two, as from a loss scale, or else k or 1/k.

    None for any other. That is likely clipping by hand, whose factor would be another in a changed run.
    """
    clamped = {name for seen in clips if seen.clip.order is None for name in seen.clip.names}
    if any(isinstance(f, Tensor) and n not in clamped and f.min() < f.max() for n, f in outcome.factors.items()):
        return None
    factors = {name: outcome.common if isinstance(f, Tensor) else f for name, f in outcome.factors.items()}
    for seen in clips:
        factors |= {name: factors[name] / seen.factor for name in seen.clip.names if name in factors and seen.factor}
    scale, tolerance = statistics.median(factors.values() or [1.0]), rounding_tolerance(epsilon)
    if scale <= 0 or not clips and len(set(factors.values())) > 1:
        return None
    candidates, k = [2.0 ** round(math.log2(scale))], round(max(scale, 1 / scale))
    if 2 * k * tolerance <= _BY_CHANCE:
        candidates.append(float(k) if scale >= 1 else 1 / k)
    return next((written for written in candidates if abs(written - scale) <= tolerance * scale), None)


def loss_weights(measured: LossWeights, scale: float, epsilon: float) -> Tensor:
    """Each sample's weight s, from the gradients at the output: the loop's is s times that of `loss_fn`.

    A gradient there is good to a relative `blur`. Near saturation it is the difference of numbers of size 1, and so
    good to an absolute `floor`. A sample whose gradient is below that shows nothing, and gets the typical weight.
    """
    own, count = measured.own, len(measured.own)
    if not own.any():
        return torch.from_numpy(np.full(count, 1 / count / scale))
    blur = min(8 * epsilon, max(epsilon, _FLOAT32_BLUR))
    floor = min(blur, _FLOAT32_BLUR) * max(own.max(), 1.0)
    typical = measured.product.sum() / (own @ own)
    misfit = np.divide(measured.product - typical * own**2, own, out=np.zeros(count), where=own > 0)
    if np.linalg.norm(misfit) <= abs(typical) * np.linalg.norm(blur * own + floor):  # all have one weight
        is_mean = abs(typical * scale * count - 1) <= blur + floor / own.max()
        return torch.from_numpy(np.full(count, (1 / count if is_mean else rounded(typical * scale, blur)) / scale))
    weights = (measured.product + floor**2 * typical) / (own**2 + floor**2)
    return torch.from_numpy(np.where((measured.live == 0) & (own > floor), 0.0, weights))
