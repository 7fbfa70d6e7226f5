"""A recording of batches, opened to run any stretch of its steps again."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from torch import Tensor, nn

from lpk._data.batches import LossFn
from lpk._errors import LPKError
from lpk._interrupts import interruptible
from lpk._recording.batch_step import BatchStep, Checkpoint
from lpk._recording.reader import RecordingReader
from lpk._recording.reference_call import opened_for
from lpk._recording.rerun import Rerun, StepDiffers
from lpk._storage.files import PathLike


class BatchRecording:
    """A recording with a `rerun` that stands at its start. There is a checkpoint after each of `checkpoints` steps."""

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
        self.rerun = Rerun(model, loss_fn, penalty, start["optimizers"], optimizer, reader.step(1))
        self.checkpoints = [0, *reader.checkpoint_numbers()]
        self.samples: int = reader.step(len(reader)).samples
        self.load(0)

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
            warnings.warn(f"Only the recording's {len(recording)} steps are run again. {reason}", stacklevel=3)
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
        self.restore(self.checkpoint(number))

    def restore(self, checkpoint: Checkpoint) -> None:
        self.rerun.share(self.reader.start["untracked"])  # some of them may have been trained since
        self.rerun.load(checkpoint)

    def go_to(self, number: int) -> None:
        """Bring `rerun` to where training was after so many steps."""
        self.load(first := max(found for found in self.checkpoints if found <= number))
        with self.rerun.isolated(), interruptible():
            for later, step in self.steps(first, number):
                with checking(later):
                    self.rerun.step(step)

    def retrain(self, kept: Tensor, start: int) -> None:
        """Bring `rerun` to the end, with each sample's loss terms times its entry of `kept` after `start` steps.

        Up to the first step that this changes, and in that step as it was, all is checked against the recording.
        """
        self.go_to(start)
        rerun, is_as_recorded = self.rerun, True
        with rerun.isolated(), interruptible():
            for number, step in self.steps(start, len(self)):
                with checking(number):
                    if is_as_recorded and any((kept[one.ids] != 1).any() for one in step.passes):
                        is_as_recorded, before = False, rerun.checkpoint()
                        rerun.step(step)
                        self.restore(before)
                    rerun.step(step, None if is_as_recorded else kept)
                if is_as_recorded and number in self.checkpoints:  # so that rounding does not add up
                    self.load(number)


@contextmanager
def checking(number: int) -> Iterator[None]:
    """A block that runs step `number` again. If the step comes out otherwise, the error says what may be the cause."""
    try:
        yield
    except StepDiffers as error:
        raise LPKError(
            f"Step {number} does not come out as it was recorded: {error}. Pass the loss_fn, penalty and optimizer "
            "that were trained with. If they are, the loop did something that is not recorded, or this machine "
            "rounds otherwise and training is chaotic; use the same device, torch and number of threads."
        ) from None
