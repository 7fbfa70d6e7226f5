"""Keeping a recording in step with the accounts. A fault in here ends the recording and nothing else."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from lpk._data.batches import Batch
from lpk._errors import LPKError
from lpk._isolation.model import TrackedModel
from lpk._path.accountant import Accountant
from lpk._path.step_record import StepRecord
from lpk._recording.additions import Addition, Layout
from lpk._recording.writer import RecordingWriter
from lpk._tracking.faults import reason_for


class Recorder:
    """Writes a recording of shares, in which each step is its `StepRecord`. Every rank must make the same calls.

    For each step the loop calls `begin`, `before_forward`, `before_update`, `prepare` and `write`, in this order.
    """

    def __init__(self, writer: RecordingWriter, accountant: Accountant, model: TrackedModel) -> None:
        self.writer, self._accountant, self._model = writer, accountant, model
        self._layout: Layout | None = None  # of the model that the recording knows
        self._unknown: set[str] = set()  # the parameters that the model had when it was resumed, and the recording not
        self._addition: Addition | None = None  # to be written before the next step
        self._prepared: Any = None
        self._refusal: LPKError | None = None  # to be raised once the step is booked

    @property
    def is_recording(self) -> bool:
        return self._accountant.totals.recording_stopped is None

    @property
    def keeps_final_model(self) -> bool:
        """Whether the recording is used to get the trained model back, which a later change would make outdated."""
        return False

    def resume(self, bookmark: Sequence[Any] | None, steps: int) -> None:
        """Go on after `steps`, with the `bookmark` that the writer gave then."""
        known = self.writer.resume(bookmark, steps)
        self._layout, self._addition = Layout(self._model.module), None
        self._unknown = dict(self._model.module.named_parameters()).keys() - known

    def begin(self, batch: Batch) -> None:
        """Write the start of the recording, if this is its first batch, and note what the model has gained."""
        self.writer.require_resumed()
        if self.is_recording:
            with self._ending_on_fault():
                self.writer.begin(batch, self._accountant.snapshot, self._for_start())
                self._follow_layout()

    def _follow_layout(self) -> None:
        if self._unknown:
            raise LPKError(
                f"The model was resumed with a parameter {min(self._unknown)} that it lacked in the state's last step. "
                "Add new parts after load_state_dict()."
            )
        self._layout = self._layout or Layout(self._model.module)
        self._addition = self._layout.addition(self._addition)

    def _for_start(self) -> dict[str, Any]:
        """What the first file holds beside the model."""
        return {}

    def before_forward(self) -> None:
        """Note what the recording needs of a forward pass that is about to run, whether it is trained on or not."""

    def before_update(self, optimizer: Optimizer) -> None:
        """Note what the recording needs of an optimizer that is about to step."""

    def prepare(self, record: StepRecord, *sources: Any, **named_sources: Any) -> None:
        """Make what is to be written for `record`, with all ranks' samples. `BatchRecorder` needs its sources too."""
        self._prepared = self.writer.whole(record)

    def write(self) -> None:
        """Write the step that was prepared, now that it is booked."""
        step, self._prepared = self._prepared, None
        if self.is_recording:
            with self._ending_on_fault():
                self._write(self._accountant.totals.steps, step)
                if self._addition is not None:
                    self._layout, self._addition = Layout(self._model.module), None
        if (refusal := self._refusal) is not None:
            self._refusal = None
            raise refusal

    def _write(self, number: int, step: Any) -> None:
        self.writer.write(number, step, self._addition)

    def close(self, stopped: str | None = None) -> None:
        """End the recording. `stopped` says why tracking ended early, if it did."""
        self._prepared = None
        self.writer.close(stopped=stopped)

    @contextmanager
    def _ending_on_fault(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            stopped = f"The recording ended after {self.writer.steps} steps: {reason_for(error)}"
            self.writer.close(cut_short=stopped)
            self._accountant.note_recording_stopped(stopped)
            self._report(error, stopped)

    def _report(self, error: Exception, stopped: str) -> None:
        warnings.warn(f"lpk stopped recording, and goes on tracking. {stopped}", stacklevel=2)
