"""Differentiating some probes' final measure through a whole run, in the weights of the samples' loss terms.

The run is gone through backward in stretches. Each is run again from its start, and only its steps are held.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lpk._errors import LPKError
from lpk._gradients.forms.terms import spans
from lpk._interrupts import interruptible, uninterrupted
from lpk._memory import Budget
from lpk._optimizers.preconditioner import Update
from lpk._optimizers.registry import stepped_by
from lpk._recording.batch_step import BatchStep, RecordedPass
from lpk._recording.rerunning.batch_recording import BatchRecording
from lpk._torch import patches
from lpk._weights import Weights, rounding_tolerance
from lpk.removal._curvature import Curvature
from lpk.removal._statistics import Observed, observing
from lpk.removal._update_adjoint import SecondMoment, UpdateAdjoint, back_through_clip, linearized

# Copies of the weights: for a step that is held, and for a probe.
STEP_COPIES, PROBE_COPIES = 5, 6
# More than so many numbers of activations at a time fall out of the cache.
_CACHED_ELEMENTS = 2**23
# The running statistics are no longer followed once so little of them is left.
_NEGLIGIBLE = 1e-12


@dataclass(frozen=True)
class _HeldStep:
    """A step that waits for the way back: `weights` and `buffers` as it found them, and each clip's gradient."""

    step: BatchStep
    weights: Weights
    buffers: Weights
    unclipped: list[Weights]
    updates: dict[str, tuple[Update, SecondMoment | None]]


def _held(recording: BatchRecording, step: BatchStep) -> _HeldStep:
    """Run `step` again, and keep what the way back through it needs."""
    rerun = recording.rerun
    trained, buffers = rerun.prepare(step), rerun.buffers()
    weights = {name: parameter.detach().clone() for name, parameter in trained.items()}

    def gradient_of(names: list[str]) -> Weights:
        return {name: grad.to_dense().clone() for name in names if (grad := rerun.parameters[name].grad) is not None}

    rerun.backward(step)
    unclipped = []
    for clip in step.clips:
        unclipped.append(gradient_of(clip.names))
        rerun.clip(clip)
    gradient = gradient_of(step.with_gradient)
    had_state = {id(p) for own in rerun.optimizers for p, state in own.state.items() if state}
    rerun.update(step)
    names, updates = {id(parameter): name for name, parameter in trained.items() if name in gradient}, {}
    before = {key: (gradient[name], weights[name]) for key, name in names.items()}
    for optimizer in (rerun.optimizers[place] for place in step.stepped):
        for p in stepped_by(optimizer, before):
            updates[names[id(p.parameter)]] = linearized(optimizer, p, id(p.parameter) in had_state)
    return _HeldStep(step, weights, buffers, unclipped, updates)


def _latest_first(recording: BatchRecording, start: int, most_steps: int) -> Iterator[_HeldStep]:
    """The steps after `start`, last first. A stretch longer than `most_steps` is cut by checkpoints in memory."""
    ends = sorted({start, len(recording), *(number for number in recording.checkpoints if number > start)})
    for first, last in reversed(list(itertools.pairwise(ends))):
        length = max(most_steps, math.isqrt(last - first))
        starts, rerun = range(first, last, length), recording.rerun
        recording.go_to(first)
        checkpoints = [rerun.checkpoint()]
        for number, step in recording.steps(first, starts[-1]):
            rerun.step(step)
            if number in starts:
                checkpoints.append(rerun.checkpoint())
        for begin in reversed(starts):
            rerun.load(checkpoints.pop())
            steps = recording.steps(begin, min(last, begin + length))
            held = [_held(recording, step) for _, step in steps]
            while held:
                yield held.pop()


class Sweep:
    """Goes back through a run, to give the `derivatives` of the final measure, shape (probes, samples).

    `at_weights` and `at_statistics` are that measure's gradients, with a first axis for the probes. They are used up.
    """

    def __init__(self, recording: BatchRecording, at_weights: Weights, at_statistics: Weights, budget: Budget) -> None:
        self._recording, self._rerun, self._budget = recording, recording.rerun, budget
        self._adjoints = {name: UpdateAdjoint(grad) for name, grad in at_weights.items()}
        self._at_statistics, self._left = at_statistics, dict.fromkeys(at_statistics, 1.0)
        self._probes, self._can_batch = len(next(iter(at_weights.values()))), True
        self.derivatives = torch.zeros(self._probes, recording.samples, dtype=torch.float64, device="cpu")

    def run(self, start: int, after_step: Callable[[], object]) -> None:
        weight_bytes = sum(adjoint.weight[0].nbytes for adjoint in self._adjoints.values())
        fitting = self._budget.work // (STEP_COPIES * weight_bytes)
        for held in _latest_first(self._recording, start, min(fitting, 4 * math.isqrt(len(self._recording) - start))):
            self._back_through(held)
            after_step()

    def _back_through(self, held: _HeldStep) -> None:
        step, rerun = held.step, self._rerun
        with torch.no_grad():
            gammas = {name: self._adjoints[name].back_through(*linear) for name, linear in held.updates.items()}
            for clip, gradient in reversed(list(zip(step.clips, held.unclipped, strict=True))):
                back_through_clip(clip, gradient, gammas)
            for name in held.weights.keys() - gammas.keys():
                gammas[name] = torch.zeros_like(self._adjoints[name].weight)
            for name, weight in held.weights.items():
                rerun.parameters[name].data = weight
        rerun.prepare(step)
        buffers = [held.buffers]
        for one, following in itertools.pairwise(step.passes):  # a pass may read what the one before it left
            rerun.set_buffers(buffers[-1])
            if one.rank == following.rank and held.buffers:
                rerun.losses(one)
            buffers.append(rerun.buffers() if one.rank == following.rank else held.buffers)
        for one, own in zip(step.passes[::-1], buffers[::-1], strict=True):
            losses, observed = self._forward(one, own, step.epsilon)
            weights = step.scale * one.weights if len(one.weights) else one.weights.new_zeros(len(one.ids))
            with self._unfused():  # a checkpoint runs its part of the pass again
                products = self._through(losses, weights, gammas, observed if one.rank == 0 else [])
            self.derivatives.index_add_(1, one.ids, products * weights)
        if step.penalty:
            weight = torch.tensor([step.scale * step.penalty], dtype=torch.float64, device="cpu")
            self._through(rerun.penalty(rerun.module).reshape(1), weight, gammas, [], exact=True)

    @contextmanager
    def _unfused(self) -> Iterator[None]:
        """A block without the fused kernels, which have no second derivative."""
        is_recurrent = any(isinstance(module, nn.RNNBase) for module in self._rerun.module.modules())
        recurrence = patches.unfused_recurrence if is_recurrent else nullcontext()
        with uninterrupted(), patches.unfused_attention, recurrence, interruptible():
            yield

    def _forward(self, one: RecordedPass, buffers: Weights, epsilon: float) -> tuple[Tensor, list[Observed]]:
        """Run the pass `one` from these `buffers`, so that it can be differentiated twice."""
        rerun, observed = self._rerun, list[Observed]()
        rerun.set_buffers(buffers)
        with self._unfused(), observing(rerun.module, observed) if self._at_statistics else nullcontext():
            losses = rerun.losses(one)
        if rerun.device.type != "cpu":  # there a fused kernel draws its dropout in a way of its own
            rerun.set_buffers(buffers)
            if torch.dist(losses, rerun.losses(one)) > 16 * rounding_tolerance(max(epsilon, 1e-4)) * losses.norm():
                raise LPKError(
                    "The run's fused attention or recurrent layers drew dropout that cannot be drawn again with second "
                    "derivatives. Train with that dropout off, or with eager attention."
                )
        return losses, observed

    def _through(
        self, losses: Tensor, weights: Tensor, gammas: Weights, observed: list[Observed], exact: bool = False
    ) -> Tensor:
        """Adds to the adjoints of the weights, and returns each gamma's product with the gradient of each loss."""
        observed, at_observed = [each for each in observed if each.module in self._at_statistics], []
        for each in observed:
            at_observed.append(each.share * self._at_statistics[each.module])
            self._at_statistics[each.module] *= 1 - each.share
            self._left[each.module] *= 1 - each.share
        self._at_statistics = {n: grad for n, grad in self._at_statistics.items() if self._left[n] > _NEGLIGIBLE}
        parameters = [self._rerun.parameters[name] for name in gammas]
        curvature = Curvature(losses, weights, parameters, [each.values for each in observed], exact)
        curvature.can_batch, products = self._can_batch, []
        for rows in spans(self._probes, curvature.elements, min(self._budget.max_elements, _CACHED_ELEMENTS)):
            own, moved = curvature.products([g[rows] for g in gammas.values()], [g[rows] for g in at_observed])
            products.append(own)
            for name, grad in zip(gammas, moved, strict=True):
                self._adjoints[name].weight[rows] += grad.to_dense()
        self._can_batch = curvature.can_batch
        return torch.cat(products).cpu().double()
