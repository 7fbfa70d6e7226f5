"""Keeping a recording in step with the accounts. A fault in here ends the recording and nothing else."""

import warnings
from collections.abc import Callable

from lpk._data.batches import Batch
from lpk._errors import LPKError
from lpk._path.accountant import Accountant
from lpk._path.step_record import StepRecord
from lpk._recording.batch_step import BatchStep, NotRepeatable
from lpk._recording.writer import RecordingWriter
from lpk._tracking.faults import reason_for
from lpk._tracking.recording.batch_recorder import BatchRecorder

_STEPS_BETWEEN_CHECKS = 32
_OUTDATED = (
    "The model was changed after its last step, as by loading a checkpoint or by a forward pass in training mode. The "
    "recording, and so lpk.removal, ends with the model as that step left it."
)
# A step as it is written, or why it cannot be.
Recorded = StepRecord | BatchStep | str


class Recorder:
    """`batches` is set for a recording of batches. `refusal` is for the loop to raise, at the first step."""

    def __init__(self, writer: RecordingWriter, batches: BatchRecorder | None, accountant: Accountant) -> None:
        self.writer, self.batches, self._accountant = writer, batches, accountant
        self.refusal: LPKError | None = None

    def begin(self, batch: Batch) -> None:
        """Call it before each training pass."""
        self.writer.require_resumed()

        def work() -> None:
            snapshot, batches = self._accountant.snapshot, self.batches
            self.writer.begin(batch, snapshot, {} if batches is None or batches.is_checked else batches.begin(snapshot))

        self._attempt(work)

    def write(self, number: int, step: Recorded) -> None:
        """Call it once the step is booked. Writing it again does no harm."""

        def work() -> None:
            if isinstance(step, StepRecord):
                return self.writer.write(number, step)
            assert self.batches is not None
            self.writer.write(number, self.batches.checked(step, self._accountant.totals.notes))
            snapshot = self._accountant.snapshot
            is_due = self.writer.is_checkpoint_due(3 * sum(weight.nbytes for weight in snapshot.weights.values()))
            if is_due or number % _STEPS_BETWEEN_CHECKS == 0:
                self.batches.check_next(checkpoint := self.batches.checkpoint(snapshot))
                if is_due:
                    self.writer.write_checkpoint(checkpoint)
            return None

        self._attempt(work)

    def warn_if_outdated(self, model_has_changed: Callable[[], bool]) -> None:
        if self.batches is not None and self._accountant.totals.recording_stopped is None and model_has_changed():
            warnings.warn(_OUTDATED, stacklevel=2)

    def close(self, stopped: str | None = None) -> None:
        """`stopped` says why tracking ended early. Otherwise the last step gets a checkpoint."""
        if stopped is None and (batches := self.batches) is not None:
            self._attempt(lambda: self.writer.write_checkpoint(batches.checkpoint(self._accountant.snapshot)))
        self.writer.close(stopped=stopped)

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            if self._accountant.totals.recording_stopped is None:
                work()
        except Exception as error:
            stopped = f"The recording ended after {self.writer.steps} steps: {reason_for(error)}"
            self.writer.close(finished=False, cut_short=stopped)
            self._accountant.note_recording_stopped(stopped)
            if isinstance(error, NotRepeatable) and self.batches is not None and not self.batches.is_checked:
                advice = 'Or else use record_as="shares", which takes any loop and serves replay alone.'
                self.refusal = LPKError(
                    f'With record_as="batches", lpk must be able to repeat a step. {error} {advice}'
                )
            else:
                warnings.warn(f"lpk stopped recording, and goes on tracking. {stopped}", stacklevel=3)
