"""The ledger of a recorded run, for probes chosen after training."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lpk._data.batches import LossFn
from lpk._errors import LPKError, NotFinite
from lpk._gradients.engine import Engine
from lpk._interrupts import interruptible
from lpk._isolation.own_work import own_work
from lpk._isolation.twin import SMALL_TENSOR_BYTES, Twin
from lpk._path.accountant import Accountant
from lpk._path.ledger.split import Parts, checked_patterns
from lpk._path.options import LedgerOptions
from lpk._path.result import RunOrigin
from lpk._path.step_record import ModelSnapshot
from lpk._progress import progress_bar
from lpk._ranks import Ranks
from lpk._recording.additions import LaterParts
from lpk._recording.reader import RecordingReader
from lpk._recording.reference_call import opened_for
from lpk._recording.rerunning.baseline import DRIFT_CAUSE
from lpk._recording.rerunning.batch_recording import BatchRecording
from lpk._recording.rerunning.checked_steps import CheckedSteps
from lpk._run.figures import details_of
from lpk._run.run import Run
from lpk._storage.files import PathLike
from lpk._tracking.tracker import Tracker
from lpk._weights import Weights

# Weights that are this close to a checkpoint's differ by the rounding of float64, which is not worth an entry.
_NO_DRIFT = 1e-12
_NOTICEABLE_DRIFT = 0.1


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
    options = replace(options, tokens=reader.start["tokens"] if tokens is None else bool(tokens), steps=len(reader))
    if reader.start["record_as"] == "shares":
        model = Twin(model, SMALL_TENSOR_BYTES).model if reader.additions else model
        parameters, later_parts = Weights(model.named_parameters()), LaterParts(model, reader.additions)
        later_parts.show_as_at(0)
        engine = Engine.of(model, loss_fn, memory_budget, only=reader.start["tracked"])
        accountant = _accountant_at_start(reader, engine, replace(options, parts=checked_patterns(parts, engine.model)))
        with own_work(engine.model.device), interruptible():
            accountant.add_probes(probes, probe_groups)
            _book_all(accountant, reader, parameters, later_parts, progress)
            accountant.settle()
            accountant.measure_final_loss()
            return accountant.result()
    settings = vars(options) | {"parts": parts, "probe_groups": probe_groups, "memory_budget": memory_budget}
    recording = BatchRecording(reader, model, loss_fn, optimizer, penalty)
    with recording.rerun.isolated():
        run = _tracked_again(recording, probes, settings, progress)
    _warn_of_drift(run)
    details = details_of(run)
    stopped = details.stopped or reader.tracking_stopped
    return replace(run, _details=replace(details, stopped=stopped, recording_stopped=reader.cut_short))


def _warn_of_drift(run: Run) -> None:
    if "drift" in run.other:
        share = float(run.other["drift"].norm() / run.contributions.sum(1).norm())
        if share > _NOTICEABLE_DRIFT:
            warnings.warn(
                f'other["drift"] is {share:.0%} of what the samples contributed. The contributions are those of a '
                f"rerun that strays so far from the real run. {DRIFT_CAUSE}",
                stacklevel=4,
            )


def _accountant_at_start(reader: RecordingReader, engine: Engine, options: LedgerOptions) -> Accountant:
    """Accounts with no step yet, for a recording of shares."""
    if options.tokens and not reader.start["tokens"]:
        raise LPKError(
            f"{reader.folder} was recorded without tokens=True, so its shares have no positions. Record it again."
        )
    origin = RunOrigin(reader.start["method"], reader.start["weights"], reader.start["epsilon"])
    snapshot = ModelSnapshot(reader.start["tracked"], reader.start["buffers"], {})
    return Accountant(engine, origin, snapshot, options, Ranks(), reader.start["untracked"])


def _book_all(
    accountant: Accountant, reader: RecordingReader, parameters: Weights, later_parts: LaterParts, progress: bool
) -> None:
    """Book the step records of a recording of shares."""
    if (stopped := reader.tracking_stopped) is not None:
        accountant.stop(stopped)
    if (cut_short := reader.cut_short) is not None:
        accountant.note_recording_stopped(cut_short)
    for number, step in enumerate(progress_bar(progress, "replay", reader, unit="step"), 1):
        if step.samples > accountant.totals.samples:
            accountant.reserve(step.samples, len(reader) - number + 1)
        if number - 1 in reader.additions:
            accountant.settle()
            later_parts.show_as_at(number)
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


class _RerunTracker(Tracker):
    """A tracker of so many `steps` that are run again, which may restart from the real state of training."""

    def __init__(self, *args: Any, steps: int, **options: Any) -> None:
        super().__init__(*args, **options)
        self._accountant.expect_steps(steps)

    @contextmanager
    def restarting(self) -> Iterator[None]:
        """A block between two steps that moves the model. What that does to the probes is booked as drift."""
        self._loop.settle()
        yield
        if self._loop.is_tracking:
            with own_work(self._model.device):
                self._accountant.book_drift(self._loop.watcher.snapshot())


def _tracked_again(recording: BatchRecording, probes: Any, settings: dict[str, Any], progress: bool) -> Run:
    """Train a recording of batches again, under a tracker with these `settings`."""
    rerun, checked = recording.rerun, CheckedSteps(recording)
    rerun.prepare(recording.reader.step(1))
    settings |= {"num_samples": recording.samples, "penalty": rerun.penalty}
    tracker = _RerunTracker(rerun.module, rerun.optimizers, rerun.loss_fn, probes, **settings)
    with tracker:
        steps = recording.steps(0, len(recording))
        for number, step in progress_bar(progress, "replay", steps, total=len(recording), unit="step"):
            with interruptible():
                checked.run(number, step, tracker.observe)
            if checked.is_at_checkpoint and checked.drift > _NO_DRIFT:
                with tracker.restarting():
                    checked.restart()
                    rerun.prepare(step)
    return tracker.result()
