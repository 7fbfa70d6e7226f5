"""Making and writing the steps of a recording of batches from what the loop was seen to do."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from lpk._errors import LPKError, is_out_of_memory
from lpk._isolation.sandbox import Sandbox
from lpk._optimizers.reader import OptimizerReader, OptimizerUpdate
from lpk._path.accountant import Accountant
from lpk._path.step_record import StepRecord
from lpk._ranks import Ranks
from lpk._recording.batch_step import BatchStep, Checkpoint, NotRepeatable, RecordedPass, digest
from lpk._recording.rerun import Rerun
from lpk._recording.stored_optimizers import groups_of, kind_of, states_of
from lpk._recording.writer import RecordingWriter
from lpk._tracking.capture.accumulation import Accumulation
from lpk._tracking.capture.clips import SeenClip
from lpk._tracking.checks.gradient_check import Reconciliation
from lpk._tracking.checks.loss_weights import LossWeights
from lpk._tracking.faults import OBSERVE_CHANGES
from lpk._tracking.recording.recorder import Recorder
from lpk._tracking.recording.written_factors import gradient_scale, loss_weights, rounded
from lpk._weights import Weights

_STEPS_BETWEEN_CHECKS = 32
_PARTIAL_UPDATE = "The next step was interrupted after the optimizer had updated only some of the weights."
_OTHER_LOSS = (
    "The loop trains another loss than loss_fn, as under label smoothing or mixup. Make loss_fn the loss that is "
    "trained; removal.effects takes another as measure=."
)
_OTHER_FACTOR = "The gradient was scaled or clipped, and not by torch's clip_grad_norm_ or clip_grad_value_. Use those."
_OTHER_GRADIENT = "The gradient was not that of the samples' losses alone. Declare any regularizer as penalty=."
# By the keys of `lpk._run.notes`.
_NOTICED = {
    "other_loss": _OTHER_LOSS,
    **dict.fromkeys(("gradient", "rows", "coupled", "after_mean"), _OTHER_GRADIENT),
    "update": "The weights moved by something other than the optimizer's update. Leave them to the optimizer.",
    "momentum": "The optimizer's state was cleared or replaced between steps.",
}


class BatchRecorder(Recorder):
    """Writes a recording of batches, in which each step is a `BatchStep`, with a checkpoint now and then.

    The first step, and one in every few after it, is run again to show that it can be. If the first cannot, that is
    raised as a mistake in use.
    """

    def __init__(
        self, writer: RecordingWriter, accountant: Accountant, sandbox: Sandbox, reader: OptimizerReader, ranks: Ranks
    ) -> None:
        super().__init__(writer, accountant)
        self._model, self._loss_fn, self._penalty = sandbox.model, sandbox.loss_fn, reader.penalty
        self._optimizers, self._kinds, self._ranks = reader.optimizers, list(map(kind_of, reader.optimizers)), ranks
        self._groups: dict[Optimizer, list[dict[str, Any]]] = {}  # as each optimizer had them at its last update
        self._before: Checkpoint | None = None  # of the next step, if that is to be run again
        self._rerun: Rerun | None = None  # kept, since a new one would take over whatever has changed in the model
        self._has_repeated_a_step = False

    @property
    def keeps_final_model(self) -> bool:
        return self.is_recording

    def _checkpoint(self) -> Checkpoint:
        """Training as the last booked step left it."""
        snapshot = self._accountant.snapshot
        named = (*self._model.module.named_parameters(), *self._model.parameters.items())
        states = states_of(self._optimizers, {id(parameter): name for name, parameter in named})
        return Checkpoint(snapshot.weights, snapshot.buffers, states)

    def _for_start(self) -> dict[str, Any]:
        if self._has_repeated_a_step:
            return {}
        self._before = self._checkpoint()
        return {"optimizers": self._kinds, "states": self._before.states, "has_penalty": self._penalty is not None}

    def before_update(self, optimizer: Optimizer) -> None:
        self._groups[optimizer] = groups_of(optimizer, {id(p): name for name, p in self._model.parameters.items()})

    def prepare(
        self,
        record: StepRecord,
        delta: Weights,
        batches: Accumulation,
        clips: Sequence[SeenClip] | None,
        updates: Sequence[OptimizerUpdate],
        outcome: Reconciliation,
    ) -> None:
        """Prepares a `BatchStep`, or else the error that says why the step cannot be run again."""
        clips, epsilon, stepped = clips or (), batches.epsilon, [update.optimizer for update in updates]
        scale = gradient_scale(outcome, clips, epsilon)
        pairs = zip(batches.passes or (), batches.weights, strict=True)
        own = [self._weighted(one, measured, scale or 1.0, epsilon) for one, measured in pairs]
        everyone, sizes = zip(*self._ranks.gather((own, record.samples)), strict=True)
        passes = [one for of_rank in everyone for one in of_rank]
        if any(update.is_partial for update in updates):
            self._prepared = LPKError(_PARTIAL_UPDATE)
        elif reason := next((one for one in passes if isinstance(one, str)), None):
            self._prepared = NotRepeatable(reason)
        elif scale is None:
            self._prepared = NotRepeatable(_OTHER_GRADIENT if "unattributed" in outcome.gradients else _OTHER_FACTOR)
        else:
            for idle in set(self._optimizers).difference(stepped):
                self.before_update(idle)
            gradient = {name: grad for update in updates for name, grad in update.gradient.items()}
            self._prepared = BatchStep(
                passes=passes,
                penalty=rounded(outcome.penalty_weight * scale, max(1e-4, epsilon)) / scale,
                scale=scale,
                clips=[seen.clip for seen in clips],
                groups=[self._groups[optimizer] for optimizer in self._optimizers],
                stepped=list(map(self._optimizers.index, stepped)),
                with_gradient=list(gradient),
                gradient_digest=digest(gradient.values()),
                move_digest=digest(delta[name] for name in gradient),
                epsilon=epsilon,
                samples=max(sizes),
            )

    def _weighted(
        self, one: RecordedPass | str, measured: LossWeights, scale: float, epsilon: float
    ) -> RecordedPass | str:
        if isinstance(one, str) or not measured.same_loss(epsilon):
            return one if isinstance(one, str) else _OTHER_LOSS
        return replace(one, weights=loss_weights(measured, scale, epsilon) / self._ranks.size, rank=self._ranks.rank)

    def _write(self, number: int, step: BatchStep | LPKError) -> None:
        if isinstance(step, LPKError):
            raise step
        if reason := next((reason for key, reason in _NOTICED.items() if key in self._accountant.totals.notes), None):
            raise NotRepeatable(reason)
        if self._before is not None:
            self._repeat(step, self._before)
            self._before, self._has_repeated_a_step = None, True
        self.writer.write(number, step)
        is_due = self.writer.is_checkpoint_due(3 * sum(w.nbytes for w in self._accountant.snapshot.weights.values()))
        if is_due or number % _STEPS_BETWEEN_CHECKS == 0:
            self._before = self._checkpoint()
            if is_due:
                self.writer.write_checkpoint(self._before)

    def _repeat(self, step: BatchStep, before: Checkpoint) -> None:
        """Raise NotRepeatable unless `step`, run again from `before`, comes out as it did."""
        if self._rerun is None:
            self._rerun = Rerun(self._model.module, self._loss_fn, self._penalty, self._kinds, self._optimizers, step)
        self._rerun.load(before)
        try:
            with self._rerun.isolated():
                self._rerun.step(step)
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, NotRepeatable):
                raise
            what = error if isinstance(error, LPKError) else f"it raised {type(error).__name__}: {error}"
            raise NotRepeatable(
                f"When the step is run again, {what}. loss_fn must repeat the loop's pass from the batch alone, "
                f"with no random numbers but torch's and no state but buffers; {OBSERVE_CHANGES}."
            ) from error

    def close(self, stopped: str | None = None) -> None:
        """Unless tracking has `stopped` early, the last step gets a checkpoint."""
        if stopped is None and self.is_recording:
            with self._ending_on_fault():
                self.writer.write_checkpoint(self._checkpoint())
        super().close(stopped)

    def _report(self, error: Exception, stopped: str) -> None:
        if isinstance(error, NotRepeatable) and not self._has_repeated_a_step:
            self._refusal = LPKError(
                f'With record_as="batches", lpk must be able to repeat a step. {error} Or else use record_as="shares", '
                "which takes any loop and serves replay alone."
            )
        else:
            super()._report(error, stopped)
