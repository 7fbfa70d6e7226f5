"""The model that training would have given without some samples."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from lpk._data.batches import LossFn
from lpk._isolation.model import TrackedModel
from lpk._recording.module_floats import floats_of, set_floats
from lpk._recording.rerunning.baseline import DRIFT_CAUSE, Baseline
from lpk._recording.rerunning.batch_recording import BatchRecording
from lpk._recording.rerunning.rerun import Rerun
from lpk._run.selection import chosen
from lpk._storage.files import PathLike
from lpk._weights import distance

# Drift is worth a warning from this share of how far training moved the weights, or of how far the removal did.
_OF_TRAVEL, _OF_EFFECT = 1e-3, 1e-2


@torch.inference_mode(False)
def retrain(
    folder: PathLike,
    model: nn.Module,
    loss_fn: LossFn,
    *,
    without: Any = (),
    start: int = 0,
    penalty: Any = None,
    optimizer: Any = None,
) -> nn.Module:
    """A new model, trained on the recorded batches, random numbers and schedule, but `without` some samples.

    Their loss terms are set to zero after the first `start` steps, and the other terms keep their weights. `without`
    has sample ids, or a boolean for each sample. `model` supplies only the architecture, and is left as it was.
    `loss_fn` and any `penalty` are those that were trained with; `optimizer` is needed if it is not torch's own.
    The whole recording is first run again unchanged, and refused unless every step comes out as it did.
    """
    recording = BatchRecording.opened(folder, model, loss_fn, optimizer, penalty)
    kept = (~chosen(() if without is None else without, recording.samples, "without")).double()
    baseline, rerun = Baseline(recording, recording.checked_start(start)), recording.rerun
    if not kept.all():
        baseline.retrain(kept)
    _warn_of_drift(baseline, distance(baseline.end.weights, rerun.parameters))
    return _copy_with_state_of(rerun, model)


def _warn_of_drift(baseline: Baseline, effect: float) -> None:
    """Warn if the unchanged rerun has drifted noticeably. `effect` is how far the removal moved the weights."""
    travel = distance(baseline.end.weights, baseline.recording.reader.start["untracked"] | baseline.at_start.weights)
    if baseline.drift > _OF_TRAVEL * travel or baseline.drift > _OF_EFFECT * effect > 0:
        of_effect = f", and {baseline.drift / effect:.0%} of what the removal moved them" if effect else ""
        warnings.warn(
            f"With nothing removed, the rerun drifts {baseline.drift:.2g} from the recorded weights: "
            f"{100 * baseline.drift / (travel or baseline.drift):.2g}% of how far training moved them{of_effect}. "
            f"{DRIFT_CAUSE} A difference of that size is no effect of a removal; a later start leaves less drift.",
            stacklevel=4,
        )


def _copy_with_state_of(rerun: Rerun, model: nn.Module) -> nn.Module:
    """A copy of `model` with the weights, buffers and floats of `rerun`."""
    own, copies = dict(model.named_parameters()), dict[int, Any]()
    for name, parameter in rerun.parameters.items():
        copies[id(own[name])] = nn.Parameter(parameter.detach().clone(), own[name].requires_grad)
    twins = dict(rerun.module.named_modules())
    for name, module in model.named_modules():  # pruning and weight_norm keep a computed weight, which has a graph
        for key, value in vars(module).items():
            if isinstance(value, Tensor) and not value.is_leaf:
                last = getattr(twins.get(name), key, None)
                copies[id(value)] = (last if isinstance(last, Tensor) else value).detach().clone()
    result, buffers = copy.deepcopy(model, copies), rerun.buffers()
    for name, slots, key in TrackedModel(result, dict(result.named_parameters())).tree().buffer_slots:
        slots[key] = buffers.get(name, slots[key])
    set_floats(result, floats_of(rerun.module))
    return result
