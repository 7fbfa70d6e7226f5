"""Telling a mistake in use from a mishap in lpk's own work, and the words for each."""

from collections.abc import Sequence

from torch.optim import Optimizer

from lpk._errors import DiskFull, LPKError, NotFinite, WrongCount, is_out_of_memory
from lpk._ranks import AnotherRankFailed
from lpk._samples.cutting import COUPLED_REMEDY

NO_BATCH = (
    "optimizer.step() was called, but lpk saw no batch named since the last step. Iterate over "
    "tracker.watch(loader), or call tracker.observe(batch, ids) before the forward pass. Batches that are kept "
    "beyond their pass over the loader, as by itertools.cycle, need observe."
)
NO_BACKWARD = (
    "optimizer.step() was called, but lpk saw no loss.backward() on this thread since the batch was named. It cannot "
    "follow gradients that come from torch.autograd.grad, torch.func or a pass inside torch.compile."
)
SEVERAL_OPTIMIZERS = (
    "Each optimizer must step at most once after a backward pass, with no new batch, backward pass, result() or "
    "state_dict() between their steps."
)
NO_CALL = (
    "loss.backward() reached no layer that lpk had seen run on the batch. Name the batch before its forward pass, and "
    "run that pass without torch.compile. If the loop fuses the only trained layer with its loss, as TRL does with a "
    "head, call model.enable_input_require_grads() first."
)
STEP_IN_BACKWARD = (
    "optimizer.step() was called inside loss.backward(), before the gradient is whole. Step after the backward pass."
)
COUPLED = f"The losses from loss_fn depend on other samples of the batch, so no row has one owner. {COUPLED_REMEDY}"
LOST_ROWS = (
    "lpk could not tell which samples the rows of this pass belong to, since running loss_fn does not repeat it. If "
    "the loop changes the batch first, pass the result to tracker.observe(batch, ids); and let loss_fn move rows only "
    "as the loop does, with no random numbers but torch's."
)
UNWRAPPED = (
    "The model is trained through a DistributedDataParallel or DataParallel wrapper that the Tracker was not given. "
    "Pass the DistributedDataParallel wrapper as the model."
)
OBSERVE_CHANGES = "pass the batch to tracker.observe(batch, ids) after any change that the loop makes to it"
CHANGED_AFTER_RECORDING = (
    "The model was changed after its last step, as by loading a checkpoint or by a forward pass in training mode. The "
    "recording, and so lpk.removal, ends with the model as that step left it."
)
OTHER_LOSS = (
    "The loop trains another loss than loss_fn. That is fine for label smoothing and the like, but if the loop "
    "reorders the rows of a batch, samples are being confused: call tracker.observe(batch, ids)."
)


def no_step(optimizers: Sequence[Optimizer]) -> str:
    """The warning of a tracker that closes after backward passes, and whose `optimizers` never stepped."""
    names = " or ".join(type(own).__name__ for own in optimizers)
    return (
        f"lpk saw backward passes but no call of step() on the {names} that it follows, so it tracked no step. Give "
        "the Tracker the optimizer whose step() moves the weights. A GradScaler skips steps until its scale fits."
    )


def rows_do_not_fit(ids: int, error: Exception) -> str:
    """The message for an `error` of `loss_fn` on a training batch of so many `ids`, or on the outputs of its pass."""
    if isinstance(error, WrongCount):
        return (
            f"By loss_fn's count the batch has {error.count} samples, and there are {ids} ids for it. loss_fn must "
            "return one loss for each id. If collate_fn or the loop filters, splits or joins samples, name the ones "
            "that remain with tracker.observe(batch, ids)."
        )
    return (
        f"loss_fn failed on what the model was given in a pass over a batch of {ids} ids ({error}). If the loop "
        "filters, splits or joins batches, name the rows that it uses with tracker.observe(batch, ids)."
    )


def is_mistake(error: Exception) -> bool:
    """Whether `error` is the user's to mend, and is raised. Any other stops tracking, and training goes on."""
    return isinstance(error, LPKError) and not isinstance(error, NotFinite | DiskFull | AnotherRankFailed)


def reason_for(error: Exception) -> str:
    """Why `error` ends tracking or a recording, as the rest of a sentence, with the remedy where there is one."""
    if isinstance(error, NotFinite):
        return "a loss, gradient or weight became NaN or infinite. Lower the learning rate, or check that batch."
    if is_out_of_memory(error):
        return "lpk ran out of memory. Lower memory_budget, or pass fewer probes."
    if isinstance(error, LPKError):
        return str(error)[:1].lower() + str(error)[1:]
    if isinstance(error, OSError):
        return f"the disk failed ({error})."
    return f"one of lpk's own passes or products failed with {type(error).__name__}: {error}"
