"""A recording of batches, opened to run any stretch of its steps again."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Integral
from typing import Any

from torch import nn

from lpk._data.batches import LossFn
from lpk._errors import LPKError
from lpk._interrupts import interruptible
from lpk._recording.batch_step import BatchStep, Checkpoint
from lpk._recording.module_floats import set_floats
from lpk._recording.reader import RecordingReader
from lpk._recording.reference_call import opened_for
from lpk._recording.rerunning.rerun import Rerun
from lpk._storage.files import PathLike


class BatchRecording:
    """A recording with a `rerun`, which has no state until one is loaded; `new_rerun` makes another.

    There is a checkpoint after each of `checkpoints` steps.
    """

    def __init__(
        self, reader: RecordingReader, model: nn.Module, loss_fn: LossFn, optimizer: Any, penalty: Any
    ) -> None:
        self.reader, start = reader, reader.start
        if start["record_as"] != "batches":
            raise LPKError(
                f'{reader.folder} holds shares, and this needs the batches; record with record_as="batches".'
            )
        if not len(reader):
            raise LPKError(f"{reader.folder} holds no step.")
        if start["has_penalty"] != (penalty is not None):
            advice = "with a penalty; pass it again as penalty=" if penalty is None else "without a penalty; pass none"
            raise LPKError(f"The recording was made {advice}.")
        self.new_rerun = partial(Rerun, model, loss_fn, penalty, start["optimizers"], optimizer, reader.step(1), reader)
        self.rerun, self.checkpoints = self.new_rerun(), {0, *reader.checkpoint_numbers()}
        last: BatchStep = reader.step(len(reader))
        self.samples, self._last_floats = last.samples, last.passes[-1].floats
        set_floats(self.rerun.module, start["floats"])

    @staticmethod
    def opened(
        folder: PathLike,
        model: nn.Module,
        loss_fn: LossFn,
        optimizer: Any,
        penalty: Any,
        require: Callable[[list[str]], None] = lambda kinds: None,
    ) -> "BatchRecording":
        """The recording in `folder`, with a warning if it ended early. `require` may refuse its kinds of optimizer."""
        reader = opened_for(folder, model, loss_fn)
        require(reader.start.get("optimizers", []))
        recording = BatchRecording(reader, model, loss_fn, optimizer, penalty)
        if reason := recording.reader.tracking_stopped or recording.reader.cut_short:
            warnings.warn(f"Only the recording's {len(recording)} steps are run again. {reason}", stacklevel=4)
        return recording

    def __len__(self) -> int:
        return len(self.reader)

    def checked_start(self, start: Any) -> int:
        if isinstance(start, bool) or not isinstance(start, Integral) or not 0 <= int(start) < len(self):
            raise LPKError(f"start={start!r} is out of range; pass a number of steps from 0 to {len(self) - 1}.")
        return int(start)

    def steps(self, first: int, last: int) -> Iterator[tuple[int, BatchStep]]:
        """The steps after step `first`, up to step `last`, with their numbers."""
        return ((number, self.reader.step(number)) for number in range(first + 1, last + 1))

    def checkpoint(self, number: int) -> Checkpoint:
        start = self.reader.start
        if number == 0:
            return Checkpoint(start["tracked"], start["buffers"], start["states"])
        return self.reader.checkpoint(number)

    def load(self, number: int) -> None:
        self.rerun.load(self.checkpoint(number))

    def load_final(self, final: Checkpoint) -> None:
        """Bring `rerun` to a state at the end of training, with its modules' floats as in the last pass."""
        self.rerun.load(final)
        set_floats(self.rerun.module, self._last_floats)

    def go_to_end(self) -> Checkpoint:
        """Bring `rerun` to the end of the recorded training, and return that state. Nothing is checked."""
        self.go_to(len(self))
        self.load_final(final := self.rerun.checkpoint())
        return final

    def go_to(self, number: int) -> None:
        """Bring `rerun` to where training was after so many steps, from the last checkpoint. Nothing is checked."""
        self.load(first := max(found for found in self.checkpoints if found <= number))
        with self.rerun.isolated(), interruptible():
            for _, step in self.steps(first, number):
                self.rerun.step(step)
