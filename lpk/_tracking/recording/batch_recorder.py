"""Making and writing the steps of a recording of batches from what the loop was seen to do."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from lpk import _torch
from lpk._errors import LPKError
from lpk._isolation.sandbox import Sandbox
from lpk._memory import format_bytes
from lpk._optimizers.reader import OptimizerReader, OptimizerUpdate
from lpk._path.accountant import Accountant
from lpk._path.step_record import ModelSnapshot, StepRecord
from lpk._ranks import Ranks
from lpk._recording.batch_step import BatchStep, Checkpoint, NotRepeatable, RecordedPass
from lpk._recording.digests import digest, digests_without_caches
from lpk._recording.stored_optimizers import groups_of, kind_of, states_of
from lpk._recording.writer import RecordingWriter
from lpk._tracking.capture.accumulation import Accumulation
from lpk._tracking.capture.clips import SeenClip
from lpk._tracking.capture.synchronized import NOT_RERUN
from lpk._tracking.checks.gradient_check import Reconciliation
from lpk._tracking.checks.loss_weights import LossWeights
from lpk._tracking.recording.diagnosis import cause_in_loss_fn
from lpk._tracking.recording.recorder import Recorder
from lpk._tracking.recording.repeater import Repeater
from lpk._tracking.recording.written_factors import gradient_scale, loss_weights, rounded
from lpk._weights import Weights

_STEPS_BETWEEN_CHECKS = 32
# People expect batches to take no more room than their data set, so their growth is told from this size on.
_WORTH_TELLING = 2**24
_PARTIAL_UPDATE = "The next step was interrupted after the optimizer had updated only some of the weights."
_OTHER_LOSS = (
    "The loop trains another loss than loss_fn, as under label smoothing or mixup. Make loss_fn the loss that is "
    "trained; removal.effects takes another as measure=. A loss that compares the samples of a batch, as with in-batch "
    "negatives, has no term for each sample, and cannot be recorded so."
)
_OTHER_FACTOR = "The gradient was scaled or clipped, and not by torch's clip_grad_norm_ or clip_grad_value_. Use those."
_OTHER_GRADIENT = "The gradient was not that of the samples' losses alone. Declare any regularizer as penalty=."
_EDITED = (
    "The optimizer does not train {}, and it changed, as a moving average of the weights does. Keep such a copy "
    "outside the model."
)
# By the keys of `lpk._run.notes`.
_NOTICED = {
    "other_loss": _OTHER_LOSS,
    **dict.fromkeys(("gradient", "rows", "coupled", "after_mean", "head"), _OTHER_GRADIENT),
    "update": (
        "The weights moved by something other than the optimizer's update. Leave them to the optimizer, and keep a "
        "moving average of them outside the model."
    ),
    "momentum": "The optimizer's state was cleared or replaced between steps.",
}


class BatchRecorder(Recorder):
    """Writes a recording of batches, in which each step is a `BatchStep`, with a checkpoint now and then.

    The first step, and one in every few after it, is run again to show that it can be; so is one that treats the
    buffers as none before it did. If the first cannot be, that is raised as a mistake in use.
    """

    def __init__(
        self, writer: RecordingWriter, accountant: Accountant, sandbox: Sandbox, reader: OptimizerReader, ranks: Ranks
    ) -> None:
        super().__init__(writer, accountant, sandbox.model)
        self._sandbox, self._penalty, self._repeater = sandbox, reader.penalty, Repeater(sandbox, reader)
        self._optimizers, self._kinds, self._ranks = reader.optimizers, list(map(kind_of, reader.optimizers)), ranks
        self._groups: dict[Optimizer, list[dict[str, Any]]] = {}  # as each optimizer had them at its last update
        self._before = ModelSnapshot({}, {}, {})  # the model as the step that is prepared found it
        self._states: dict[str, dict[str, Any]] | None = None  # the optimizers' before a step that is to be run again
        self._has_repeated_a_step, self._owes_growth = False, ranks.rank == 0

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
        self._states = self._checkpoint().states
        return {"optimizers": self._kinds, "states": self._states, "has_penalty": self._penalty is not None}

    def before_forward(self) -> None:
        if self.is_recording:
            self._repeater.before_forward(self._accountant.snapshot)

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
        if record.changes.buffers:  # if not, those passes left no trace
            own = [replace(one, rank=self._ranks.rank) for one in batches.discarded] + own
        self._before = self._accountant.snapshot
        everyone, sizes = zip(*self._ranks.gather((own, record.samples)), strict=True)
        passes = [one for of_rank in everyone for one in of_rank]
        if any(update.is_partial for update in updates):
            self._prepared = LPKError(_PARTIAL_UPDATE)
        elif any(map(_torch.synchronizes, self._sandbox.model.training_modules())):
            self._prepared = NotRepeatable(NOT_RERUN)
        elif untrained := record.changes.edited.keys() - record.changes.weights.keys():
            self._prepared = NotRepeatable(_EDITED.format(min(untrained)))
        elif reason := next((one for one in passes if isinstance(one, str)), None):
            self._prepared = NotRepeatable(self._cause_in_loss_fn(batches) or reason)
        elif "gradient" in record.summary.notes and (cause := self._cause_in_loss_fn(batches)):
            self._prepared = NotRepeatable(cause)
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
                buffer_digests=digests_without_caches(record.changes.buffers, self._before.buffers),
                number=self._accountant.totals.steps + 1,
            )

    def _cause_in_loss_fn(self, batches: Accumulation) -> str | None:
        return cause_in_loss_fn(self._sandbox, batches.batches[-1].batch) if self.is_recording else None

    def _weighted(
        self, one: RecordedPass | str, measured: LossWeights, scale: float, epsilon: float
    ) -> RecordedPass | str:
        if isinstance(one, str) or not measured.same_loss(epsilon):
            return one if isinstance(one, str) else _OTHER_LOSS
        weights = loss_weights(measured, scale, epsilon) / self._ranks.size
        losses = torch.tensor(measured.losses, dtype=torch.float32, device="cpu") if measured.at_output else None
        return replace(one, weights=weights, rank=self._ranks.rank, losses=losses)

    def write(self) -> None:
        """Also tells how fast the recording grows, once an epoch, or else the steps so far, are seen to be large."""
        super().write()
        steps = max(self.writer.steps_expected, self.writer.steps)
        if self._owes_growth and self.is_recording and (size := steps * self.writer.bytes_per_step) >= _WORTH_TELLING:
            self._owes_growth = False
            warnings.warn(
                f"The recording will grow by about {format_bytes(size)} every {steps} steps. It holds each batch as "
                "it was trained, anew in every epoch, and checkpoints.",
                stacklevel=2,
            )

    def _write(self, number: int, step: BatchStep | LPKError) -> None:
        if isinstance(step, LPKError):
            raise step
        if reason := next((reason for key, reason in _NOTICED.items() if key in self._accountant.totals.notes), None):
            raise NotRepeatable(reason)
        before, self._before = self._before, ModelSnapshot({}, {}, {})
        if self._addition is not None:
            self._repeater.forget_model()
            before = replace(before, buffers=self._addition.buffers | before.buffers)
        self._repeater.check(step, before, self._states)
        self._states, self._has_repeated_a_step = None, True
        self.writer.write(number, replace(step, exact_on=self._repeater.exact_on), self._addition)
        is_due = self.writer.is_checkpoint_due(3 * sum(w.nbytes for w in self._accountant.snapshot.weights.values()))
        if is_due or number % _STEPS_BETWEEN_CHECKS == 0:
            checkpoint = self._checkpoint()
            self._states = checkpoint.states
            if is_due:
                self.writer.write_checkpoint(checkpoint)

    def close(self, stopped: str | None = None) -> None:
        """Unless tracking has `stopped` early or the model has grown since, the last step gets a checkpoint."""
        if stopped is None and self.is_recording and self._addition is None:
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
