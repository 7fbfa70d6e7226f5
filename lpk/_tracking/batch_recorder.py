"""Making the steps of a recording of batches from what the loop was seen to do, if they can be run again."""

import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lpk._errors import LPKError, is_out_of_memory
from lpk._gradients.batches import LossFn
from lpk._gradients.gradients import Weights, rounding_tolerance
from lpk._gradients.model import TrackedModel
from lpk._path.step import Snapshot
from lpk._ranks import Ranks
from lpk._recording.batch_step import BatchStep, Checkpoint, NotRepeatable, Pass, digest
from lpk._recording.rerun import Differs, Rerun
from lpk._recording.stored_batch import stored
from lpk._recording.stored_optimizers import groups_of, kind_of, states_of
from lpk._tracking.backward_pass import BatchGradients
from lpk._tracking.clips import SeenClip
from lpk._tracking.gradient_check import Reconciliation
from lpk._tracking.loss_weights import LossWeights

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

    passes: Sequence[Pass | str]
    weights: Sequence[LossWeights]
    clips: Sequence[SeenClip]
    groups: dict[Optimizer, list[dict[str, Any]]]
    epsilon: float


def seen_pass(found: BatchGradients) -> Pass | str:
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
    in_eval = [name for name, module in found.model.module.named_modules() if not module.training]
    autocast = None if finder.autocast is None else str(finder.autocast).removeprefix("torch.")
    return Pass(data, batch.ids, torch.empty(0, device="cpu"), batch.random_state, states, in_eval, autocast, 0)


class BatchRecorder:
    """Every rank must make the same calls."""

    def __init__(
        self, model: TrackedModel, loss_fn: LossFn, penalty: Any, optimizers: Sequence[Optimizer], ranks: Ranks
    ) -> None:
        self._model, self._loss_fn, self._penalty, self._optimizers = model, loss_fn, penalty, optimizers
        self._ranks, self._kinds = ranks, list(map(kind_of, optimizers))
        self._first: Checkpoint | None = None
        self.is_checked = False

    def _names(self) -> dict[int, str]:
        named = (*self._model.module.named_parameters(), *self._model.parameters.items())
        return {id(parameter): name for name, parameter in named}

    def groups(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        return groups_of(optimizer, {id(parameter): name for name, parameter in self._model.parameters.items()})

    def checkpoint(self, snapshot: Snapshot) -> Checkpoint:
        return Checkpoint(snapshot.weights, snapshot.buffers, states_of(self._optimizers, self._names()))

    def begin(self, snapshot: Snapshot) -> dict[str, Any]:
        """Call it before each training pass until `is_checked`. Returns what the start of a recording needs."""
        self._first = self.checkpoint(snapshot)
        return {"optimizers": self._kinds, "states": self._first.states, "has_penalty": self._penalty is not None}

    def step(
        self, seen: SeenStep, outcome: Reconciliation, gradient: Weights, delta: Weights, samples: int
    ) -> BatchStep | str:
        """With the passes of all ranks; or else why it cannot be run again."""
        clips, groups, epsilon = seen.clips, seen.groups, seen.epsilon
        scale = _scale(outcome, clips, epsilon)
        own = [self._weighted(*pair, scale or 1.0, epsilon) for pair in zip(seen.passes, seen.weights, strict=True)]
        everyone, sizes = zip(*self._ranks.gather((own, samples)), strict=True)
        found = [one for of_rank in everyone for one in of_rank]
        if reason := next((one for one in found if isinstance(one, str)), None):
            return reason
        if scale is None:
            return _OTHER_GRADIENT if "unattributed" in outcome.gradients else _OTHER_FACTOR
        return BatchStep(
            passes=found,
            penalty=_rounded(outcome.penalty_weight * scale, max(1e-4, epsilon)) / scale,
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

    def _weighted(self, one: Pass | str, measured: LossWeights, scale: float, epsilon: float) -> Pass | str:
        if isinstance(one, str) or not measured.same_loss(epsilon):
            return one if isinstance(one, str) else _OTHER_LOSS
        return replace(one, weights=_loss_weights(measured, scale, epsilon) / self._ranks.size, rank=self._ranks.rank)

    def checked(self, step: BatchStep | str, notes: Collection[str]) -> BatchStep:
        """The first step is run again. Of later ones, the `notes` of the run tell."""
        if isinstance(step, str):
            raise NotRepeatable(step)
        if reason := next((reason for key, reason in _NOTICED.items() if key in notes), None):
            raise NotRepeatable(reason)
        if not self.is_checked and self._first is not None:
            rerun = Rerun(self._model.module, self._loss_fn, self._penalty, self._kinds, self._optimizers, step)
            rerun.load(self._first)
            try:
                rerun.isolated(lambda: rerun.step(step))
            except Exception as error:
                if is_out_of_memory(error) or isinstance(error, NotRepeatable):
                    raise
                what = error if isinstance(error, Differs | LPKError) else f"it raised {type(error).__name__}: {error}"
                raise NotRepeatable(
                    f"When the step is run again, {what}. loss_fn must repeat the loop's pass from the batch alone, "
                    f"with no random numbers but torch's and no state but buffers; {_OBSERVE}."
                ) from error
            self._first, self.is_checked = None, True
        return step


def _rounded(number: float, tolerance: float) -> float:
    """A measured factor as it was written, if that is 1/k or a number of three digits."""
    for written in (1 / round(1 / number) if 1e-300 < abs(number) <= 1 else 0.0, float(f"{number:.2e}")):
        if abs(written - number) <= tolerance * abs(number):
            return written
    return number


def _scale(outcome: Reconciliation, clips: Sequence[SeenClip], epsilon: float) -> float | None:
    """The factor on the gradient apart from the `clips`. None unless that is a whole number, or one over it."""
    factors = {n: outcome.common if isinstance(f, Tensor) else f for n, f in outcome.factors.items()}
    clamped = {name for seen in clips if seen.clip.order is None for name in seen.clip.names}
    if any(isinstance(f, Tensor) and n not in clamped and f.min() < f.max() for n, f in outcome.factors.items()):
        return None
    for seen in clips:
        factor = seen.factor()
        factors |= {name: factors[name] / factor for name in seen.clip.names if name in factors and factor}
    scale, tolerance = statistics.median(factors.values() or [1.0]), 8 * rounding_tolerance(epsilon)
    if not scale or not clips and len(set(factors.values())) > 1:
        return None
    written = round(scale) if abs(scale) >= 1 else 1 / round(1 / scale)
    if epsilon > 1e-4 and scale > 0:  # half precision blurs it, and a loss scale is a power of two
        written = power if abs((power := 2.0 ** round(np.log2(scale))) - scale) <= tolerance * scale else written
    return float(written) if abs(written - scale) <= tolerance * abs(scale) else None


def _loss_weights(measured: LossWeights, scale: float, epsilon: float) -> Tensor:
    """Each sample's. One whose loss is flat shows nothing of its own, and gets the typical weight."""
    squares, largest = measured.own**2, measured.own.max()
    if not largest:
        return torch.from_numpy(np.full(len(squares), 1 / len(squares) / scale))
    typical, blur = measured.product.sum() / squares.sum(), 8 * epsilon
    misfit = np.abs(measured.product - typical * squares)
    if (misfit <= blur * abs(typical) * measured.own * (measured.own + max(largest, 1.0))).all():
        alike = 1 / len(squares) if abs(typical * scale * len(squares) - 1) <= blur else _rounded(typical * scale, blur)
        return torch.from_numpy(np.full(len(squares), alike / scale))
    damping = (blur * largest) ** 2
    weights = (measured.product + damping * typical) / (squares + damping)
    return torch.from_numpy(np.where((measured.live == 0) & (measured.own > blur * largest), 0.0, weights))
