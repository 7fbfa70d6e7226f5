"""The model that training would have given without some samples."""

import copy
from typing import Any

import torch
from torch import nn

from lpk._data.batches import LossFn
from lpk._isolation.model import TrackedModel
from lpk._recording.batch_recording import BatchRecording
from lpk._run.selection import chosen
from lpk._storage.files import PathLike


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
    """
    recording = BatchRecording.opened(folder, model, loss_fn, optimizer, penalty)
    kept = (~chosen(() if without is None else without, recording.samples, "without")).double()
    rerun, start = recording.rerun, recording.checked_start(start)
    recording.retrain(kept, start)
    own, trained = dict(model.named_parameters()), {}
    for name, parameter in rerun.parameters.items():
        trained[id(own[name])] = nn.Parameter(parameter.detach().clone(), own[name].requires_grad)
    result, buffers = copy.deepcopy(model, trained), rerun.buffers()  # the memo stands for the parameters' copies
    for name, slots, key in TrackedModel(result, dict(result.named_parameters())).buffer_slots():
        slots[key] = buffers[name]
    return result
