"""Running a whole recording again unchanged, with every step compared with its record."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from lpk._errors import LPKError
from lpk._recording.batch_step import BatchStep, Checkpoint
from lpk._recording.digests import digests_without_caches
from lpk._recording.rerunning.batch_recording import BatchRecording
from lpk._recording.rerunning.outcome import MOVE, Outcome
from lpk._recording.rerunning.rerun import Announce
from lpk._recording.rerunning.step_check import StepCheck, StepDiffers
from lpk._weights import distance

_PASS_THE_TRAINED_LOSS = (
    "Pass the loss_fn and penalty that were trained with. If they are, they or the model depend on something that is "
    "not recorded, such as a coefficient that the loop changes; put that in the batch, or in a float of a module."
)


class CheckedSteps:
    """Takes the `rerun` of a `recording` through its steps, in order from the first. Use it within `isolated`."""

    def __init__(self, recording: BatchRecording) -> None:
        self._recording, self._rerun = recording, recording.rerun
        self._check = StepCheck(recording.new_rerun())
        self._real: Checkpoint | None = None  # training's state after the last step, if the recording has it
        self._drift_at_checkpoint = 0.0
        self._drift_since = torch.zeros((), device="cpu")  # a digest of what the steps since then have added
        recording.load(0)

    @property
    def drift(self) -> float:
        """How far the rerun's weights are from the real ones: measured at a checkpoint, and else estimated."""
        return math.hypot(self._drift_at_checkpoint, float(self._drift_since.norm()))

    @property
    def is_at_checkpoint(self) -> bool:
        return self._real is not None

    def run(self, number: int, step: BatchStep, announce: Announce | None = None) -> None:
        """Run the next step, and refuse the recording if more than rounding keeps it from coming out as it did."""
        recording, drift, before = self._recording, self.drift, self._rerun.checkpoint()
        real_before, self._real = self._real, recording.checkpoint(number) if number in recording.checkpoints else None
        if self._real is not None:  # here the buffers that the step should have left alone are compared too
            step = replace(step, buffer_digests=digests_without_caches(self._real.buffers, before.buffers))
        found = Outcome.of(self._rerun, step, announce)
        with _refusing(number):
            if drift and real_before is not None:  # drift excuses much, and from the real weights there is none
                self._check.require_repeatable(step, real_before)
            self._check.require_as_recorded(step, before, found, drift)
            if number == len(recording):  # a twin that has not run the earlier steps shows state that is in no buffer
                self._check.require_repeatable(step, before, drift)
        self._drift_since = self._drift_since + (found.digests[MOVE] - step.move_digest)
        if self._real is not None:
            self._drift_at_checkpoint = distance(self._real.weights, self._rerun.parameters)
            self._drift_since.zero_()

    def restart(self) -> None:
        """Go on from training's own state, which there is if the rerun `is_at_checkpoint`."""
        assert self._real is not None
        self._rerun.load(self._real)
        self._drift_at_checkpoint = 0.0


@contextmanager
def _refusing(number: int) -> Iterator[None]:
    try:
        yield
    except StepDiffers as error:
        raise LPKError(
            f"Step {number} does not come out as it was recorded: {error}. {error.cause or _PASS_THE_TRAINED_LOSS}"
        ) from None
