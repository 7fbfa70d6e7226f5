"""The ledger of a recorded run, for probes chosen after training."""

from pathlib import Path
from typing import Any

from torch import nn

from lpk._errors import LPKError, NotFinite
from lpk._files import PathLike
from lpk._gradients.batches import LossFn
from lpk._gradients.engine import Engine
from lpk._gradients.gradients import Weights, working_dtype
from lpk._gradients.isolation import Sandbox, weights_set
from lpk._gradients.samples import Samples
from lpk._memory import resolve_budget
from lpk._path.ledger import Ledger, Options
from lpk._path.recording import Recording
from lpk._path.result import assemble
from lpk._path.totals import Totals
from lpk._path.witness import require_same_function
from lpk._progress import progress_bar
from lpk._ranks import Ranks
from lpk._run.run import Run


def replay(
    path: PathLike,
    model: nn.Module,
    loss_fn: LossFn,
    probes: Any,
    *,
    probe_groups: Any = None,
    quadrature: str = "adaptive",
    rtol: float = 1e-2,
    kernel: str = "final",
    memory_budget: int | None = None,
    spill_dir: PathLike | None = None,
    progress: bool = True,
) -> Run:
    """The `Run` that tracking `probes` live would have given, from a folder written with `Tracker(record=path)`.

    `model` supplies only the architecture: its weights do not matter, and it is left as it was. The options are
    those of `Tracker`.
    """
    options = Options(quadrature, rtol, kernel, spill_dir)
    if probes is None or isinstance(probes, str):
        raise LPKError("replay needs probes as a batch or a DataLoader; a recording does not hold the training data.")
    parameters: Weights = dict(model.named_parameters()) if isinstance(model, nn.Module) else {}
    sandbox = Sandbox(model, parameters)
    recording = Recording(Path(path), sandbox.device)
    start, totals = recording.start, Totals()
    initial = start["tracked"] | start["untracked"]
    _require_same_parameters(parameters, initial)
    sandbox.parameters = {name: parameters[name] for name in start["tracked"]}
    engine = Engine(sandbox, loss_fn, resolve_budget(memory_budget))
    with weights_set(parameters, initial), sandbox.buffers_set(start["buffers"]):
        with sandbox.isolated():
            require_same_function(sandbox, start["witness"], start["epsilon"])
            samples = Samples(engine, probes, "probes", probe_groups)
            ledger = Ledger(samples, start["tracked"], start["buffers"], options, Ranks())
        totals.stopped = recording.stopped
        for step, shares, count in progress_bar(progress, "replay", recording, unit="step"):
            if count > totals.samples:
                ledger.reserve(count, len(recording) - totals.steps)
                totals.reserve(count)
            if step.changes.joined:
                with sandbox.isolated():
                    ledger.settle()
                sandbox.parameters |= {name: parameters[name] for name in step.changes.joined}
                engine.reset()
            for name, weight in step.changes.edited.items():  # `weights_set` puts the caller's own values back
                parameters[name].data = weight
            try:
                with sandbox.isolated():
                    notes = ledger.add(step, shares)
            except NotFinite:
                totals.stopped = f"At step {totals.steps + 1}, a probe's loss or gradient became NaN or infinite."
                break
            totals.add(step.summary, notes)
        with sandbox.isolated():
            ledger.settle()
            return assemble(totals, ledger, options, start["method"], start["weights"], start["epsilon"], Ranks())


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
