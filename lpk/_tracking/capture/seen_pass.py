"""What a recording of batches keeps of one training pass, taken while the model is still as the pass found it."""

import torch

from lpk._recording.batch_step import NotRepeatable, RecordedPass
from lpk._recording.module_floats import floats_of
from lpk._recording.stored_batch import stored
from lpk._tracking.capture.backward_pass import BatchGradients
from lpk._tracking.faults import OBSERVE_CHANGES

_OTHER_INPUT = (
    f"The model was not given what loss_fn gives it for the batch, as under augmentation or mixup: {OBSERVE_CHANGES}."
)


def seen_pass(found: BatchGradients) -> RecordedPass | str:
    """The pass that gave `found`, as yet without its loss weights and rank; or else why it cannot be run again."""
    batch, finder = found.batch, found.finder
    if not finder.own_loss.had_live_inputs():
        return _OTHER_INPUT
    try:
        data = stored(batch.batch.data)
    except NotRepeatable as error:
        return str(error)
    states, expected = [], batch.random_state
    for call in finder.module_calls:
        follows = all(map(torch.equal, call.random_before, expected))
        states.append([call.module, None if follows else call.random_before])
        expected = call.random_after or expected
    in_eval = [name for name, module in found.model.module.named_modules() if not module.training]
    floats = floats_of(found.model.module)
    autocast = None if finder.autocast is None else str(finder.autocast).removeprefix("torch.")
    return RecordedPass(
        data, batch.ids, torch.empty(0, device="cpu"), batch.random_state, states, in_eval, floats, autocast, 0
    )
