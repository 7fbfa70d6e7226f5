"""Booking the step records of a recording of shares."""

from dataclasses import replace
from typing import Any

from torch import nn

from lpk._data.batches import LossFn
from lpk._errors import LPKError, NotFinite
from lpk._gradients.engine import Engine
from lpk._interrupts import interruptible
from lpk._isolation.model import TrackedModel
from lpk._isolation.own_work import own_work
from lpk._isolation.sandbox import Sandbox
from lpk._memory import Budget
from lpk._path.accountant import Accountant
from lpk._path.ledger.split import Parts, checked_patterns
from lpk._path.options import LedgerOptions
from lpk._path.result import RunOrigin
from lpk._path.step_record import ModelSnapshot
from lpk._progress import progress_bar
from lpk._ranks import Ranks
from lpk._recording.folder import RecordingReader
from lpk._run.run import Run
from lpk._weights import Weights


def replay_shares(
    recording: RecordingReader,
    model: nn.Module,
    loss_fn: LossFn,
    probes: Any,
    probe_groups: Any,
    parts: Parts | None,
    options: LedgerOptions,
    budget: Budget,
    progress: bool,
) -> Run:
    """The Run that booking each step of `recording` gives for these probes."""
    start, parameters = recording.start, Weights(model.named_parameters())
    if options.tokens and not start["tokens"]:
        raise LPKError(
            f"{recording.folder} was recorded without tokens=True, so its shares have no positions. Record it again."
        )
    sandbox = Sandbox(TrackedModel(model, {name: parameters[name] for name in start["tracked"]}), loss_fn, fixed=True)
    options = replace(options, parts=checked_patterns(parts, sandbox.model))
    origin = RunOrigin(start["method"], start["weights"], start["epsilon"])
    snapshot = ModelSnapshot(start["tracked"], start["buffers"], {})
    accountant = Accountant(Engine(sandbox, budget), origin, snapshot, options, Ranks(), start["untracked"])
    with own_work(sandbox.model.device), interruptible():
        accountant.add_probes(probes, probe_groups)
        _book_all(accountant, recording, parameters, progress)
        accountant.settle()
        return accountant.result()


def _book_all(accountant: Accountant, recording: RecordingReader, parameters: Weights, progress: bool) -> None:
    if (stopped := recording.tracking_stopped()) is not None:
        accountant.stop(stopped)
    if (cut_short := recording.cut_short()) is not None:
        accountant.note_recording_stopped(cut_short)
    for number, step in enumerate(progress_bar(progress, "replay", recording, unit="step"), 1):
        if step.samples > accountant.totals.samples:
            accountant.reserve(step.samples, len(recording) - number + 1)
        if joined := step.changes.joined:
            if absent := joined.keys() - parameters.keys():
                raise LPKError(
                    f"The recorded model gained a parameter {min(absent)} at step {number}; this one lacks it."
                )
            accountant.join({name: parameters[name] for name in joined}, joined)
        try:
            accountant.book(step)
        except NotFinite:
            accountant.stop(f"At step {number}, a probe's loss or gradient became NaN or infinite.")
            return
