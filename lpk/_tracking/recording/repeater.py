"""Running some steps again while training goes on, so that a recording that would not serve ends at once."""

from dataclasses import replace
from typing import Any

import torch

from lpk._errors import LPKError, is_out_of_memory
from lpk._isolation.own_work import own_work
from lpk._isolation.sandbox import Sandbox
from lpk._optimizers.reader import OptimizerReader
from lpk._path.step_record import ModelSnapshot
from lpk._recording.batch_step import BatchStep, Checkpoint, NotRepeatable
from lpk._recording.rerunning.loss_watch import arithmetic
from lpk._recording.rerunning.outcome import Outcome
from lpk._recording.rerunning.rerun import Rerun
from lpk._recording.rerunning.step_check import StepCheck, StepDiffers
from lpk._recording.stored_optimizers import kind_of
from lpk._tracking.faults import OBSERVE_CHANGES
from lpk._tracking.model_changes import differing

# If steps treat the buffers in more ways than this, a new way is no sign of anything.
_MOST_PATTERNS = 64
_OTHER_PASS = (
    "loss_fn must repeat the loop's pass from the batch alone, with no random numbers but torch's and no state but "
    f"buffers, and at the weights that the step began with; {OBSERVE_CHANGES}."
)


class Repeater:
    """Runs steps again on one twin. It is kept, since a new one would take over whatever has changed in the model.

    `exact_on` is as for a `BatchStep`, by the last step that was run.
    """

    def __init__(self, sandbox: Sandbox, reader: OptimizerReader) -> None:
        self._sandbox, self._reader = sandbox, reader
        self._twin: tuple[Rerun, StepCheck] | None = None
        self._forwards, self._moved_before = 0, False  # of the step under way
        self._patterns: set[Any] = set()
        self.exact_on: int | None = None

    def forget_model(self) -> None:
        """Make a new twin for the next step, since the model has gained parts."""
        self._twin = None

    def before_forward(self, last: ModelSnapshot) -> None:
        """Count a forward pass. At a step's first, note whether the buffers have moved since the `last` step."""
        if not self._forwards and last.buffers:
            with own_work(self._sandbox.model.device):
                self._moved_before = bool(differing(self._sandbox.model.buffers(), last.buffers))
        self._forwards += 1

    def check(self, step: BatchStep, before: ModelSnapshot, states: dict[str, dict[str, Any]] | None) -> None:
        """Raise NotRepeatable if `step` is run again from `before`, and comes out otherwise. Call it for every step.

        It is run if the optimizers' `states` are given. It is run without the optimizers if the model or its use of
        buffers is new, or if the model draws random numbers that are not recorded and may matter only now and then.
        """
        is_doubtful = self._has_new_pattern(step) or self._twin is None or self._twin[1].draws_elsewhere
        if states is None and not is_doubtful:
            return
        if states is None:
            step = replace(step, stepped=[], move_digest=torch.zeros_like(step.move_digest))
        if self._twin is None:
            model, optimizers = self._sandbox.model.module, self._reader.optimizers
            kinds = list(map(kind_of, optimizers))
            made = Rerun(model, self._sandbox.loss_fn, self._reader.penalty, kinds, optimizers, step)
            self._twin = made, StepCheck(made)
        rerun, check = self._twin
        try:
            with rerun.isolated():
                found = check.require_repeatable(step, Checkpoint(before.weights, before.buffers, states or {}))
                self.exact_on = arithmetic(rerun.device) if found.has_losses_of(Outcome.recorded(step)) else None
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, NotRepeatable):
                raise
            what = error if isinstance(error, LPKError) else f"it raised {type(error).__name__}: {error}"
            cause = error.cause if isinstance(error, StepDiffers) else None
            raise NotRepeatable(f"When the step is run again, {what}. {cause or _OTHER_PASS}") from error

    def _has_new_pattern(self, step: BatchStep) -> bool:
        """Whether `step` changed buffers, and no earlier step changed the same ones by as many passes."""
        pattern = len(step.passes), self._forwards, self._moved_before, tuple(step.buffer_digests)
        self._forwards, self._moved_before = 0, False
        if not step.buffer_digests or pattern in self._patterns or len(self._patterns) >= _MOST_PATTERNS:
            return False
        self._patterns.add(pattern)
        return True
