"""The predicted effect of removing each training sample on each probe."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lpk._data.batches import LossFn
from lpk._errors import LPKError
from lpk._gradients.engine import Engine
from lpk._gradients.forms.terms import spans
from lpk._interrupts import interruptible
from lpk._isolation.model import IsolatedModel, TrackedModel
from lpk._isolation.sandbox import Sandbox
from lpk._memory import Budget, require_memory
from lpk._progress import progress_bar
from lpk._recording.rerunning.baseline import Baseline
from lpk._recording.rerunning.batch_recording import BatchRecording
from lpk._samples.sample_set import SampleSet
from lpk._storage import files
from lpk._storage.files import PathLike
from lpk._weights import Weights
from lpk.removal._check import EffectsCheck, checked, random_subsets
from lpk.removal._statistics import normalized_by, running_statistics
from lpk.removal._sweep import PROBE_COPIES, Sweep
from lpk.removal._update_adjoint import require_differentiable

SIGN = "predicted change of the measure without the sample; positive means that it would be higher"
UNVERIFIED = "The prediction is unverified: call verify() before you act on it."


@dataclass(frozen=True, repr=False, eq=False)
class Effects:
    """`if_removed`, shape (probes, samples), predicts how each probe's `final` measure changes without each sample.

    Positive means that the measure would be higher. The removal is from all but the first `start` steps.
    """

    if_removed: Tensor
    final: Tensor
    start: int
    _steps: int
    _rerunning: tuple[Baseline, SampleSet] | None  # what `verify` needs; a file does not keep it
    _checks: list[EffectsCheck] = field(default_factory=list)

    @property
    def check(self) -> EffectsCheck | None:
        """What `verify` last found, or None if it has not been called."""
        return self._checks[-1] if self._checks else None

    @torch.inference_mode(False)
    def verify(self, *, subsets: int = 10, fraction: float = 0.02, progress: bool = True) -> EffectsCheck:
        """Retrain without so many random `subsets`, each a `fraction` of the samples, and compare. Print the result.

        It passes if the rank correlation is at least 0.5, and its interval is above 0.
        """
        if self._rerunning is None:
            raise LPKError("Effects from a file cannot be verified again, since it has no probes. Call effects again.")
        (baseline, probes), recording = self._rerunning, self._rerunning[0].recording
        steps = recording.steps(self.start, len(recording))
        seen = {sample for _, step in steps for one in step.trained_passes for sample in one.ids.tolist()}
        drawn = random_subsets(torch.tensor(sorted(seen), device="cpu"), subsets, fraction)
        recording.load_final(baseline.end)
        unchanged = probes.losses()

        def without(ids: Tensor, share: float = 1.0) -> Tensor:
            baseline.retrain(self.if_removed.new_ones(recording.samples).index_fill_(0, ids, 1 - share))
            return probes.losses() - unchanged

        later = self.start + 2 * (len(recording) - self.start) // 3
        drift, advised = unchanged - self.final, later if later > self.start else None
        self._checks.append(checked(self.if_removed, drawn, without, drift, advised, progress))
        return self._checks[-1]

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically, for `lpk.load` and `lpk report`. It keeps the last check."""
        stored = {"if_removed": self.if_removed, "final": self.final, "start": self.start, "steps": self._steps}
        files.write(path, "effects", stored | {"check": self.check})

    def __repr__(self) -> str:
        probes, samples = self.if_removed.shape
        steps = f"steps {self.start + 1} to {self._steps}"
        heading = f"Effects of removing each of {samples} samples from {steps}, on {probes} probes"
        return f"{heading}\n  if_removed: {SIGN}\n{UNVERIFIED if self.check is None else self.check}"


def read_effects(path: PathLike) -> Effects:
    stored = files.read(path, "effects")
    checks = [] if stored["check"] is None else [stored["check"]]
    return Effects(stored["if_removed"], stored["final"], stored["start"], stored["steps"], None, checks)


@torch.inference_mode(False)
def effects(
    folder: PathLike,
    model: nn.Module,
    loss_fn: LossFn,
    probes: Any,
    *,
    measure: LossFn | None = None,
    probe_groups: Any = None,
    start: int = 0,
    penalty: Any = None,
    optimizer: Any = None,
    memory_budget: int | None = None,
    progress: bool = True,
) -> Effects:
    """Predict, to first order, how `retrain(without=[i], start=start)` would change each probe's final measure.

    Each batch's curvature is taken as its Gauss-Newton matrix, so this is not the exact derivative.
    `measure(model, batch)` gives a number for each probe, in eval mode; by default it is `loss_fn`. `probes` and
    `probe_groups` are as for `Tracker`, and the other arguments as for `retrain`. Call `verify()` on the result.
    """
    if probes is None or isinstance(probes, str):
        raise LPKError("effects needs probes as a batch or a DataLoader; a recording does not hold the training set.")
    budget = Budget.of(memory_budget)
    recording = BatchRecording.opened(folder, model, loss_fn, optimizer, penalty, require_differentiable)
    rerun, start = recording.rerun, recording.checked_start(start)
    final = recording.go_to_end()
    trained = {name: rerun.parameters[name].requires_grad_() for name in final.weights}
    sandbox = Sandbox(TrackedModel(rerun.module, trained), rerun.adopted(loss_fn if measure is None else measure))
    try:
        samples = SampleSet(Engine(sandbox, budget), probes, "probes", probe_groups)
    except LPKError as error:
        if measure is None:
            raise
        raise LPKError(f"measure must be differentiable, and in all else like a loss_fn. As one: {error}") from error
    what = f"The effects of {recording.samples} samples on {samples.size} probes"
    require_memory(16 * recording.samples * samples.size, what, "Pass fewer probes, or group them with probe_groups.")
    measured, rows = samples.losses(), []
    baseline = Baseline(recording, start)  # it costs a training, so the arguments are checked first
    each = PROBE_COPIES * sum(weight.nbytes for weight in final.weights.values())
    blocks = list(spans(samples.size, each, budget.total - 2 * budget.work))
    with progress_bar(progress, "effects", total=len(blocks) * (len(recording) - start), unit="step") as bar:
        for block in blocks:
            recording.load_final(final)
            sweep = Sweep(recording, *sandbox.run(partial(_gradients, probes=samples, rows=block)), budget)
            with rerun.isolated(), interruptible():
                sweep.run(start, bar.update)
            rows.append(sweep.derivatives.neg_())
    if not measured.isfinite().all():
        raise LPKError("A probe's measure is NaN or infinite at the end of training; check the probes.")
    if not (if_removed := torch.cat(rows)).isfinite().all():
        raise LPKError(
            "Training is too chaotic for any prediction: the derivatives overflow on their way back through it. "
            f"Predict for the last steps alone, with a later start such as {start + 2 * (len(recording) - start) // 3}."
        )
    return Effects(if_removed, measured, start, len(recording), (baseline, samples))


def _gradients(model: IsolatedModel, probes: SampleSet, rows: slice) -> tuple[Weights, Weights]:
    """The gradients of these rows' measures: at the weights, and at the running statistics of each BatchNorm."""
    statistics = running_statistics(model.module)
    inputs = [*model.parameters.values(), *statistics.values()]
    found = [tensor.new_zeros(rows.stop - rows.start, *tensor.shape) for tensor in inputs]
    for place, row in enumerate(range(rows.start, rows.stop)):
        batches = probes.row(row)
        for batch in batches:
            with normalized_by(model.module, statistics), interruptible():
                total = model.losses(batch).sum()
            grads = torch.autograd.grad(total / sum(own.size for own in batches), inputs, materialize_grads=True)
            for table, grad in zip(found, grads, strict=True):
                table[place] += grad.to_dense()
    count = len(model.parameters)
    return dict(zip(model.parameters, found[:count], strict=True)), dict(zip(statistics, found[count:], strict=True))
