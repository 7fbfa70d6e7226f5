"""A measured generalization gap for a run without held-out data."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lpk._data.batches import LossFn
from lpk._data.loaders import LoaderListener
from lpk._errors import LPKError, require_count, require_fraction
from lpk._recording.rerunning.baseline import DRIFT_CAUSE, DROWNS, Baseline
from lpk._recording.rerunning.batch_recording import BatchRecording
from lpk._recording.stored_batch import restored
from lpk._storage.files import PathLike
from lpk.bounds._gap import Gap
from lpk.bounds._training import measured_losses, seeded


@torch.inference_mode(False)
def cross_validated_gap(
    folder: PathLike,
    model: nn.Module,
    loss_fn: LossFn,
    train: Any,
    *,
    fraction: float = 0.1,
    folds: int = 1,
    measure: LossFn | None = None,
    delta: float = 0.01,
    penalty: Any = None,
    optimizer: Any = None,
) -> Gap:
    """Retrain a recording of batches without each of some random `folds`, each a `fraction` of `train`.

    The gap is how much more a fold's `measure`, by default its loss, rises than that of the other samples. `train` is
    the training set in the order of its ids: a batch, a Dataset, or a DataLoader of one. The other
    arguments are as for `removal.retrain`.
    """
    from scipy.stats import t

    require_fraction("fraction", fraction)
    require_fraction("delta", delta)
    require_count("folds", folds)
    recording = BatchRecording.opened(folder, model, loss_fn, optimizer, penalty)
    rerun, train = recording.rerun, getattr(train, "__wrapped__", train)
    train = LoaderListener(train).in_order() if isinstance(train, DataLoader) else train
    measure = rerun.adopted(loss_fn if measure is None else measure)

    def losses() -> Tensor:
        with seeded(0):  # so that a dataset which augments at random gives each model the same samples
            return measured_losses(rerun.module, measure, train, "train")

    recording.go_to_end()
    if (count := len(real := losses())) != recording.samples:
        raise LPKError(f"train has {count} samples, and the recording {recording.samples}; pass the training set.")
    first = recording.reader.step(1).trained_passes[0]
    of_first = measured_losses(rerun.module, measure, restored(first.batch, rerun.device), "a batch")
    _require_in_order(of_first, first.ids, real)
    if not 2 <= (size := round(fraction * count)) < count - 1 or folds * size > count:
        raise LPKError(
            f"{folds} folds of {size} samples cannot be left out of {count}: each needs two or more, and they must not "
            "overlap. Change fraction or folds."
        )
    baseline = Baseline(recording, 0)
    trained = losses()
    order, rises = torch.randperm(count, generator=torch.Generator("cpu").manual_seed(0), device="cpu"), []
    for fold in order.split(size)[:folds]:
        kept = trained.new_ones(count).index_fill_(0, fold, 0)
        baseline.retrain(kept)
        rise = losses() - trained
        rises.append(rise[fold] - rise[kept == 1].mean())
    found = torch.cat(rises)
    if not found.isfinite().all():
        raise LPKError("A loss is NaN or infinite, so there is no gap to measure; check the model and the data.")
    if (drift := float((trained - real).std() / found.square().mean().sqrt())) > DROWNS:
        warnings.warn(
            f"The reruns' drift drowns the effect: with nothing left out, a sample's measure already moves by "
            f"{drift:.0%} of what leaving it out does. {DRIFT_CAUSE} More folds average that out.",
            stacklevel=3,
        )
    # Even a model that has learned nothing has a gap, from the luck of its training set; that is the second term.
    error = math.sqrt(float(found.var()) / len(found) + float(trained.var()) / count)
    value, margin = float(found.mean()), float(t.isf(delta / 2, len(found) - 1)) * error
    return Gap(value, value - margin, value + margin, delta)


def _require_in_order(of_batch: Tensor, ids: Tensor, of_train: Tensor) -> None:
    """Refuse a `train` that has a recorded batch's losses elsewhere than at its `ids`. Augmented, they are nowhere."""
    nearest = torch.stack([(of_train - loss).abs().min() for loss in of_batch])
    blur = 1e-5 * of_batch.abs() + 1e-7
    is_found = (nearest <= blur).all() and nearest.median() < 0.01 * of_train.std() / len(of_train)  # not by chance
    if is_found and ((of_batch - of_train[ids]).abs() > 100 * blur).any():
        raise LPKError("train is in another order than in training; its row i must be the sample whose id was i.")
