"""Telling a mistake in use from a mishap in lpk's own work, and the words for each."""

from lpk._errors import DiskFull, LPKError, NotFinite, is_out_of_memory
from lpk._ranks import AnotherRankFailed

NO_BATCH = (
    "optimizer.step() was called, but lpk saw no batch go through the model and loss.backward() since the last step. "
    "Iterate over tracker.watch(loader), or call tracker.observe(batch, ids) before the forward pass. A pass inside "
    "torch.compile cannot be seen; run it uncompiled."
)
UNWRAPPED = (
    "The model is trained through a DistributedDataParallel or DataParallel wrapper that the Tracker was not given. "
    "Pass the DistributedDataParallel wrapper as the model."
)
OTHER_LOSS = (
    "The loop trains another loss than loss_fn. That is fine for label smoothing and the like, but if the loop "
    "reorders the rows of a batch, samples are being confused: call tracker.observe(batch, ids)."
)


def is_mistake(error: Exception) -> bool:
    return isinstance(error, LPKError) and not isinstance(error, NotFinite | DiskFull | AnotherRankFailed)


def reason_for(error: Exception) -> str:
    """The rest of a sentence, with the remedy where there is one."""
    if isinstance(error, NotFinite):
        return "a loss, gradient or weight became NaN or infinite. Lower the learning rate, or check that batch."
    if is_out_of_memory(error):
        return "lpk ran out of memory. Lower memory_budget, or pass fewer probes."
    if isinstance(error, LPKError):
        return str(error)[:1].lower() + str(error)[1:]
    if isinstance(error, OSError):
        return f"the disk failed ({error})."
    return f"one of lpk's own passes or products failed with {type(error).__name__}: {error}"
