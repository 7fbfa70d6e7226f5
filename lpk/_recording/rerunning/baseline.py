"""A recording that has been run again unchanged and checked, for reruns without some samples to be compared with."""

import warnings

from torch import Tensor

from lpk._interrupts import interruptible
from lpk._recording.batch_step import BatchStep
from lpk._recording.rerunning.batch_recording import BatchRecording
from lpk._recording.rerunning.checked_steps import CheckedSteps

# Drift that is this share of an effect drowns it.
DROWNS = 0.25
DRIFT_CAUSE = (
    "Steps do not repeat to the last bit, as on a GPU, with another number of threads or where the loop weighs its "
    "samples unevenly, and training amplifies that. Between checkpoints, a slight change of loss_fn looks the same."
)
# Loss weights follow the losses if, in the order of those, they change this often and turn back at most this rarely.
_FEWEST_CHANGES, _MOST_TURNS, _FEWEST_SAMPLES = 5, 0.25, 4
_HELD_WEIGHTS = (
    "The loop's weights for the samples follow their losses, as under hard-example mining or a focal weight. They are "
    "held fixed as they were recorded, although the loop would have computed others without some samples. To have "
    "them computed again, apply them inside loss_fn."
)


class Baseline:
    """Runs the whole `recording` again unchanged, or refuses it, and leaves its rerun at the `end`.

    Up to step `start` the rerun restarts from each checkpoint. From there on it is left to itself, as a changed one
    is, and so ends `drift` away from the real weights.
    """

    def __init__(self, recording: BatchRecording, start: int) -> None:
        self.recording, self.start, rerun = recording, start, recording.rerun
        steps, changes, turns = CheckedSteps(recording), 0, 0
        self.at_start = rerun.checkpoint()
        with rerun.isolated(), interruptible():
            for number, step in recording.steps(0, len(recording)):
                steps.run(number, step)
                if number <= start and steps.is_at_checkpoint:
                    steps.restart()
                if number == start:
                    self.at_start = rerun.checkpoint()
                for directions in _directions_of_weights(step) if number > start else ():
                    changes, turns = changes + len(directions), turns + int(directions.diff().count_nonzero())
        self.end, self.drift = rerun.checkpoint(), steps.drift
        if changes >= _FEWEST_CHANGES and turns <= _MOST_TURNS * changes:
            warnings.warn(_HELD_WEIGHTS, stacklevel=4)

    def retrain(self, kept: Tensor) -> None:
        """Bring the rerun to the end, with each sample's loss terms times its entry of `kept` after `start` steps."""
        rerun = self.recording.rerun
        rerun.load(self.at_start)
        with rerun.isolated(), interruptible():
            for _, step in self.recording.steps(self.start, len(self.recording)):
                rerun.step(step, kept)


def _directions_of_weights(step: BatchStep) -> list[Tensor]:
    """For each pass, the sign of each change of its loss weights, from the sample of least loss to that of most."""
    found = []
    for one in step.trained_passes:
        if one.losses is not None and len(one.losses) >= _FEWEST_SAMPLES:
            changes = one.weights[one.losses.argsort()].diff()
            signs = changes[changes.abs() > max(1e-3, 8 * step.epsilon) * one.weights.abs().max()].sign()
            if 3 * len(signs) >= len(changes) or not one.weights.all():  # a few levels above 0 are weights of classes
                found.append(signs)
    return found
