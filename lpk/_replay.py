"""The ledger of a recorded run, for probes chosen after training."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lpk._data.batches import LossFn
from lpk._errors import LPKError
from lpk._interrupts import interruptible
from lpk._memory import Budget
from lpk._path.ledger.split import Parts
from lpk._path.options import LedgerOptions
from lpk._progress import progress_bar
from lpk._recording.batch_recording import BatchRecording, checking
from lpk._recording.reference_call import opened_for
from lpk._recording.shares_replay import replay_shares
from lpk._run.figures import details_of
from lpk._run.run import Run
from lpk._storage.files import PathLike
from lpk._tracking.tracker import Tracker

# Steps that are run again go on from a checkpoint if they have drifted this far from it, as a share of the weights.
_MOST_DRIFT = 1e-5


@torch.inference_mode(False)
def replay(
    path: PathLike,
    model: nn.Module,
    loss_fn: LossFn,
    probes: Any,
    *,
    probe_groups: Any = None,
    parts: Parts | None = None,
    tokens: bool | None = None,
    quadrature: str = "adaptive",
    rtol: float = 1e-2,
    kernel: str = "final",
    memory_budget: int | None = None,
    spill_dir: PathLike | None = None,
    progress: bool = True,
    penalty: Any = None,
    optimizer: Any = None,
) -> Run:
    """The `Run` that tracking `probes` live would have given, from a folder written with `Tracker(record=path)`.

    `model` supplies only the architecture: its weights do not matter, and it is left as it was. The options are
    those of `Tracker`; `tokens` is by default as it was recorded. A recording of batches is trained again, so it needs
    the `loss_fn` and any `penalty` that were trained with, and any `optimizer` that is not torch's own.
    """
    options = LedgerOptions.checked(quadrature, rtol, kernel, spill_dir)
    if probes is None or isinstance(probes, str):
        raise LPKError("replay needs probes as a batch or a DataLoader; a recording does not hold the training set.")
    reader = opened_for(path, model, loss_fn)
    options = replace(options, tokens=reader.start["tokens"] if tokens is None else bool(tokens))
    if reader.start["record_as"] == "shares":
        return replay_shares(
            reader, model, loss_fn, probes, probe_groups, parts, options, Budget.of(memory_budget), progress
        )
    settings = vars(options) | {"parts": parts, "probe_groups": probe_groups, "memory_budget": memory_budget}
    recording = BatchRecording(reader, model, loss_fn, optimizer, penalty)
    with recording.rerun.isolated():
        run = _tracked_again(recording, probes, settings, progress)
    details = details_of(run)
    stopped = details.stopped or reader.tracking_stopped()
    return replace(run, _details=replace(details, stopped=stopped, recording_stopped=reader.cut_short()))


def _tracked_again(recording: BatchRecording, probes: Any, settings: dict[str, Any], progress: bool) -> Run:
    rerun = recording.rerun
    rerun.prepare(recording.reader.step(1))
    settings |= {"num_samples": recording.samples, "penalty": rerun.penalty}
    with Tracker(rerun.module, rerun.optimizers, rerun.loss_fn, probes, **settings) as tracker:
        steps = recording.steps(0, len(recording))
        for number, step in progress_bar(progress, "replay", steps, total=len(recording), unit="step"):
            with checking(number), interruptible():
                rerun.step(step, announce=tracker.observe)
            if number in recording.checkpoints[:-1] and _has_drifted(recording, number):
                recording.load(number)
    return tracker.result()


def _has_drifted(recording: BatchRecording, number: int) -> bool:
    weights, own = recording.checkpoint(number).weights, recording.rerun.parameters
    sizes = torch.stack([torch.stack([torch.dist(own[name].detach(), w), w.norm()]) for name, w in weights.items()])
    drift, size = sizes.norm(dim=0).tolist()
    return drift > _MOST_DRIFT * size
