"""Making the steps of a recording of batches from what the loop was seen to do, if they can be run again."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.optim import Optimizer

from lpk._data.batches import LossFn
from lpk._errors import LPKError, is_out_of_memory
from lpk._isolation.model import TrackedModel
from lpk._path.step_record import ModelSnapshot
from lpk._ranks import Ranks
from lpk._recording.batch_step import BatchStep, Checkpoint, NotRepeatable, RecordedPass, digest
from lpk._recording.rerun import Rerun, StepDiffers
from lpk._recording.stored_batch import stored
from lpk._recording.stored_optimizers import groups_of, kind_of, states_of
from lpk._tracking.capture.backward_pass import BatchGradients
from lpk._tracking.checks.gradient_check import Reconciliation
from lpk._tracking.checks.loss_weights import LossWeights
from lpk._tracking.recording.clips import SeenClip
from lpk._tracking.recording.written_factors import gradient_scale, loss_weights, rounded
from lpk._weights import Weights

_OBSERVE = "pass the batch to tracker.observe(batch, ids) after any change that the loop makes to it"
_OTHER_INPUT = (
    f"The model was not given what loss_fn gives it for the batch, as under augmentation or mixup: {_OBSERVE}."
)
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


@dataclass(frozen=True)
class SeenStep:
    """`passes` and `weights` have an entry for each batch. `groups` are those of the optimizers that stepped."""

    passes: Sequence[RecordedPass | str]
    weights: Sequence[LossWeights]
    clips: Sequence[SeenClip]
    groups: dict[Optimizer, list[dict[str, Any]]]
    epsilon: float


def seen_pass(found: BatchGradients) -> RecordedPass | str:
    """Without its weights and its rank; or else why it cannot be run again."""
    batch, finder = found.batch, found.finder
    if not finder.own_loss.had_live_inputs():
        return _OTHER_INPUT
    try:
        data = stored(batch.batch.data)
    except NotRepeatable as error:
        return str(error)
    states, expected = [], batch.random_state
    for call in finder.module_calls:
        follows = all(map(torch.equal, call.random_before, expected))
        states.append([call.module, None if follows else call.random_before])
        expected = call.random_after or expected
    modules = dict(found.model.module.named_modules())
    in_eval = [name for name, module in modules.items() if not module.training]
    numbers = [
        [name, key, value] for name, own in modules.items() for key, value in vars(own).items() if type(value) is float
    ]
    autocast = None if finder.autocast is None else str(finder.autocast).removeprefix("torch.")
    return RecordedPass(
        data, batch.ids, torch.empty(0, device="cpu"), batch.random_state, states, in_eval, numbers, autocast, 0
    )


class BatchRecorder:
    """Every rank must make the same calls."""

    def __init__(
        self, model: TrackedModel, loss_fn: LossFn, penalty: Any, optimizers: Sequence[Optimizer], ranks: Ranks
    ) -> None:
        self._model, self._loss_fn, self._penalty, self._optimizers = model, loss_fn, penalty, optimizers
        self._ranks, self._kinds = ranks, list(map(kind_of, optimizers))
        self._before: Checkpoint | None = None  # of the next step, if that is to be run again
        self._rerun: Rerun | None = (
            None  # it is kept, since a new one would take over whatever has changed in the model
        )
        self.is_checked = False

    def _names(self) -> dict[int, str]:
        named = (*self._model.module.named_parameters(), *self._model.parameters.items())
        return {id(parameter): name for name, parameter in named}

    def groups(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        return groups_of(optimizer, {id(parameter): name for name, parameter in self._model.parameters.items()})

    def checkpoint(self, snapshot: ModelSnapshot) -> Checkpoint:
        return Checkpoint(snapshot.weights, snapshot.buffers, states_of(self._optimizers, self._names()))

    def begin(self, snapshot: ModelSnapshot) -> dict[str, Any]:
        """Call it before each training pass until `is_checked`. Returns what the start of a recording needs."""
        self._before = self.checkpoint(snapshot)
        return {"optimizers": self._kinds, "states": self._before.states, "has_penalty": self._penalty is not None}

    def check_next(self, before: Checkpoint) -> None:
        self._before = before

    def step(
        self, seen: SeenStep, outcome: Reconciliation, gradient: Weights, delta: Weights, samples: int
    ) -> BatchStep | str:
        """With the passes of all ranks; or else why it cannot be run again."""
        clips, groups, epsilon = seen.clips, seen.groups, seen.epsilon
        scale = gradient_scale(outcome, clips, epsilon)
        own = [self._weighted(*pair, scale or 1.0, epsilon) for pair in zip(seen.passes, seen.weights, strict=True)]
        everyone, sizes = zip(*self._ranks.gather((own, samples)), strict=True)
        found = [one for of_rank in everyone for one in of_rank]
        if reason := next((one for one in found if isinstance(one, str)), None):
            return reason
        if scale is None:
            return _OTHER_GRADIENT if "unattributed" in outcome.gradients else _OTHER_FACTOR
        return BatchStep(
            passes=found,
            penalty=rounded(outcome.penalty_weight * scale, max(1e-4, epsilon)) / scale,
            scale=scale,
            clips=[each.clip for each in clips],
            groups=[groups.get(optimizer) or self.groups(optimizer) for optimizer in self._optimizers],
            stepped=[self._optimizers.index(optimizer) for optimizer in groups],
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

    def checked(self, step: BatchStep | str, notes: Collection[str]) -> BatchStep:
        """The first step is run again, and any that `check_next` has asked for. Of others, the run's `notes` tell."""
        if isinstance(step, str):
            raise NotRepeatable(step)
        if reason := next((reason for key, reason in _NOTICED.items() if key in notes), None):
            raise NotRepeatable(reason)
        if self._before is not None:
            rerun = self._rerun = self._rerun or Rerun(
                self._model.module, self._loss_fn, self._penalty, self._kinds, self._optimizers, step
            )
            rerun.load(self._before)
            try:
                rerun.isolated(lambda: rerun.step(step))
            except Exception as error:
                if is_out_of_memory(error) or isinstance(error, NotRepeatable):
                    raise
                what = (
                    error if isinstance(error, StepDiffers | LPKError) else f"it raised {type(error).__name__}: {error}"
                )
                raise NotRepeatable(
                    f"When the step is run again, {what}. loss_fn must repeat the loop's pass from the batch alone, "
                    f"with no random numbers but torch's and no state but buffers; {_OBSERVE}."
                ) from error
            self._before, self.is_checked = None, True
        return step
