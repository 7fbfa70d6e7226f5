"""The ledger of a recorded run, for probes chosen after training."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from lpk._errors import LPKError, NotFinite, require_module
from lpk._files import PathLike
from lpk._gradients.batches import LossFn
from lpk._gradients.engine import Engine
from lpk._gradients.gradients import Weights, working_dtype
from lpk._gradients.interception import unobserved
from lpk._gradients.model import TrackedModel
from lpk._gradients.sandbox import Sandbox, Values
from lpk._memory import Budget
from lpk._path.accountant import Accountant
from lpk._path.options import Options
from lpk._path.result import Origin
from lpk._path.split import Parts, checked_patterns
from lpk._path.step import Snapshot
from lpk._progress import progress_bar
from lpk._ranks import Ranks
from lpk._recording.folder import RecordingReader
from lpk._recording.reference_call import require_same_function
from lpk._run.run import Run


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
) -> Run:
    """The `Run` that tracking `probes` live would have given, from a folder written with `Tracker(record=path)`.

    `model` supplies only the architecture: its weights do not matter, and it is left as it was. The options are
    those of `Tracker`; `tokens` is by default as it was recorded.
    """
    options = Options.checked(quadrature, rtol, kernel, spill_dir)
    if probes is None or isinstance(probes, str):
        raise LPKError("replay needs probes as a batch or a DataLoader; a recording does not hold the training data.")
    require_module(model)
    parameters: Weights = dict(model.named_parameters())
    device = TrackedModel.of(model, parameters).device
    recording = RecordingReader(Path(path), device)
    start = recording.start
    initial = Values(start["tracked"] | start["untracked"], start["buffers"])
    _require_same_parameters(parameters, initial.weights)
    sandbox = Sandbox(TrackedModel(model, {name: parameters[name] for name in start["tracked"]}), loss_fn, fixed=True)
    if tokens and not start["tokens"]:
        raise LPKError(f"{path} was recorded without tokens=True, so its shares have no positions. Record it again.")
    by_token = start["tokens"] if tokens is None else bool(tokens)
    options = replace(options, parts=checked_patterns(parts, sandbox.model), tokens=by_token)
    if start["witness"] is not None:
        sandbox.run(lambda stand_in: require_same_function(stand_in, start["witness"], start["epsilon"]), initial)
    engine, origin = (
        Engine(sandbox, Budget.of(memory_budget)),
        Origin(start["method"], start["weights"], start["epsilon"]),
    )
    snapshot = Snapshot(start["tracked"], start["buffers"], {})
    accountant = Accountant(engine, origin, snapshot, options, Ranks(), start["untracked"])

    def replayed() -> Run:
        accountant.add_probes(probes, probe_groups)
        _book_all(accountant, recording, parameters, progress)
        accountant.settle()
        return accountant.result()

    return unobserved(replayed, device)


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


def _require_same_parameters(parameters: Weights, recorded: Weights) -> None:
    def form(weights: Weights, name: str) -> str:
        if name not in weights:
            return "absent"
        dtype = working_dtype(weights[name].dtype) if weights[name].is_floating_point() else weights[name].dtype
        return f"{tuple(weights[name].shape)} in {str(dtype).removeprefix('torch.')}"

    for name in (*recorded, *parameters):
        if form(parameters, name) != form(recorded, name):
            raise LPKError(
                f"This is a different model from the recorded one: parameter {name} is {form(parameters, name)} "
                f"here and {form(recorded, name)} in the recording."
            )
