"""Whether predicted removals agree with retraining."""

import math
import textwrap
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lpk._errors import LPKError, require_count, require_fraction
from lpk._progress import progress_bar
from lpk._recording.rerunning.baseline import DRIFT_CAUSE, DROWNS
from lpk._storage.plain import stored_as

_RESAMPLES, _LEAST_CORRELATION = 1000, 0.5
# Training is chaotic if so small a change of a subset's weights has this share of the effect of removing it.
_NUDGE, _CHAOTIC = 1e-3, 0.25
_NOTICEABLE_DRIFT = 0.01


@stored_as("EffectsCheck")
@dataclass(frozen=True, repr=False, eq=False)
class EffectsCheck:
    """`predicted` and `retrained`, shape (subsets, probes), are changes of the measure without each subset.

    `correlation` is the probes' mean rank correlation between the two, also called the linear datamodeling score.
    `slope` is that of the retrained changes against the predicted ones. Each interval has 95% of the results from
    resampling the subsets. `cause` is None if it passed. `drift` is how far an unchanged rerun ends from the real run,
    as a share of the retrained changes, for the median probe. Each subset had `subset_size` samples.
    """

    passed: bool
    correlation: float
    correlation_interval: tuple[float, float]
    slope: float
    slope_interval: tuple[float, float]
    chaotic: bool
    cause: str | None
    predicted: Tensor
    retrained: Tensor
    drift: float = 0.0
    subset_size: int = 0

    def __post_init__(self) -> None:
        for name in ("correlation_interval", "slope_interval"):  # a file gives lists
            object.__setattr__(self, name, tuple(getattr(self, name)))

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        verdict = "passed" if self.passed else "FAILED"
        lines = [f"Prediction {verdict}, by retraining without {len(self.predicted)} subsets"]
        for name, value, (low, high) in (
            ("rank correlation", self.correlation, self.correlation_interval),
            ("slope", self.slope, self.slope_interval),
        ):
            lines.append(f"  {name:<18}{value:.2f}  (95% interval {low:.2f} to {high:.2f})")
        if self.drift >= _NOTICEABLE_DRIFT:
            lines.append(f"  {'drift':<18}{self.drift:.0%} of the retrained changes")
        if self.cause:
            lines.append(textwrap.fill(f"Cause: {self.cause}", 100, initial_indent="  ", subsequent_indent="  "))
        return "\n".join(lines)


def _figures(predicted: np.ndarray, retrained: np.ndarray) -> np.ndarray:
    """The correlation and the slope, over the last two axes. A probe that is not predicted to move is left out."""
    from scipy.stats import rankdata

    def centred(values: np.ndarray) -> np.ndarray:
        return values - values.mean(-2, keepdims=True)

    x, y = centred(predicted), centred(retrained)
    a, b = (centred(rankdata(values, axis=-2)) for values in (predicted, retrained))
    with np.errstate(all="ignore"):
        correlations = (a * b).sum(-2) / np.sqrt((a * a).sum(-2) * np.maximum((b * b).sum(-2), 1e-9))
        slopes = np.where((a * a).sum(-2) > 0, (x * y).sum(-2) / (x * x).sum(-2), np.nan)
    figures = torch.from_numpy(correlations).nanmean(-1), torch.from_numpy(slopes).nanquantile(0.5, -1)
    return torch.stack(figures, -1).nan_to_num().numpy()


class Agreement(NamedTuple):
    """The figures of an `EffectsCheck`, in its order."""

    correlation: float
    correlation_interval: tuple[float, float]
    slope: float
    slope_interval: tuple[float, float]


def agreement(predicted: Tensor, retrained: Tensor) -> Agreement:
    """How well two tables of shape (subsets, probes) agree, with intervals from resampling the subsets."""
    x, y = predicted.numpy(), retrained.nan_to_num(0.0, 0.0, 0.0).numpy()
    draws = np.random.default_rng(0).integers(len(x), size=(_RESAMPLES, len(x)))
    chunks = np.array_split(draws, min(_RESAMPLES, 1 + x.size // 500))
    resampled = np.concatenate([_figures(x[rows], y[rows]) for rows in chunks])
    (correlation, slope), intervals = _figures(x, y).tolist(), np.quantile(resampled, [0.025, 0.975], axis=0).T.tolist()
    return Agreement(correlation, tuple(intervals[0]), slope, tuple(intervals[1]))


def random_subsets(ids: Tensor, subsets: int, fraction: float) -> list[Tensor]:
    """So many `subsets`, each a `fraction` of the `ids`, and the same in every call."""
    require_count("subsets", subsets)
    require_fraction("fraction", fraction)
    if subsets < 4:
        raise LPKError(f"subsets={subsets} is too few for a rank correlation; pass at least 4.")
    generator = torch.Generator("cpu").manual_seed(0)
    orders = (torch.randperm(len(ids), generator=generator, device="cpu") for _ in range(subsets))
    return [ids[order[: max(1, round(fraction * len(ids)))]] for order in orders]


def checked(
    if_removed: Tensor,
    subsets: list[Tensor],
    without: Callable[..., Tensor],
    drifts: Tensor,
    later_start: int | None,
    progress: bool,
) -> EffectsCheck:
    """Compare predictions for `subsets` with `without(ids, share=1)`, which retrains without that share of them.

    `drifts`, shape (probes,), is the change of the measure in a rerun with nothing removed.
    """
    predicted = torch.stack([if_removed[:, ids].sum(1) for ids in subsets])
    retrained = torch.stack([without(ids) for ids in progress_bar(progress, "retraining", subsets, unit="subset")])
    found, diverged = agreement(predicted, retrained), not retrained.isfinite().all()
    passed = found.correlation >= _LEAST_CORRELATION and found.correlation_interval[0] > 0 and not diverged
    chaotic, cause = False, None
    later = f" Predict for the last steps alone, with a later start such as {later_start}." if later_start else ""

    def share_of_effect(changes: Tensor) -> float:
        return float((changes.abs() / retrained.square().mean(0).sqrt()).nanmedian().nan_to_num(0.0, math.inf))

    drowned = None
    if (drift := share_of_effect(drifts)) > DROWNS:
        drowned = (
            f"The reruns' drift drowns the effect: with nothing removed, the measure already moves by {drift:.0%} of "
            f"what removing a subset does. {DRIFT_CAUSE}{later}"
        )
        warnings.warn(drowned, stacklevel=4)
    if not passed:
        noise = share_of_effect(without(subsets[0], _NUDGE))
        chaotic = noise > _CHAOTIC
        if diverged:
            cause = f"Training diverges without some of the subsets.{later}"
        elif drowned:
            cause = drowned
        elif chaotic:
            cause = (
                f"Training is too chaotic for any prediction: lowering a subset's weight by {_NUDGE:.1%} already moves "
                f"the measure by {noise:.0%} of what removing it does.{later}"
            )
        elif found.correlation >= _LEAST_CORRELATION:
            cause = "The subsets are too few to tell the correlation from chance; verify with more."
        else:
            cause = f"The effects of single samples do not add up to that of a subset. Try a smaller fraction.{later}"
    return EffectsCheck(passed, *found, chaotic, cause, predicted, retrained, drift, len(subsets[0]))
