"""Splitting each step by cause: the optimizer's update is linear, so every cause has a momentum of its own."""

import itertools

import numpy as np
import torch
from torch import Tensor

from lpk._gradients.gradients import Weights
from lpk._path.step import Step
from lpk._path.updates import Update

# The samples' momentum is kept in two parts, so that the older can be written off when the sweep lets go of it.
SAMPLE_CAUSES = ("samples", "older_samples")


def flat(value: float | Tensor) -> float | Tensor:
    return value.flatten() if isinstance(value, Tensor) else value


def times(a: float | Tensor, b: float | Tensor) -> float | Tensor:
    """The product, without a pass over a tensor for a factor of 1."""
    if not isinstance(a, Tensor) and a == 1:
        return b
    return a if not isinstance(b, Tensor) and b == 1 else a * b


def _plus(a: Tensor | None, b: Tensor) -> Tensor:
    return b if a is None else a + b


class Causes:
    """`momenta` maps a cause to its flattened momentum for each parameter. They are never changed in place."""

    def __init__(self) -> None:
        self.momenta: dict[str, Weights] = {}

    def moves(self, step: Step, weights: Weights) -> dict[str, Weights]:
        """How far each cause moved the parameters in `step`, from `weights`; flattened."""
        if step.earlier_momentum:
            self.momenta["earlier_momentum"] = self.momenta.get("earlier_momentum", {}) | step.earlier_momentum
        moves: dict[str, Weights] = {}
        for name, update in step.updates.items():
            pushes = {cause: grads[name] for cause, grads in step.gradients.items() if name in grads}
            if update.maximize:
                pushes = {cause: -push for cause, push in pushes.items()}
            if update.weight_decay:
                pushes["weight_decay"] = update.weight_decay * weights[name].flatten()
            for cause in dict.fromkeys([*pushes, *self.momenta]):
                if (move := self._advance(cause, name, update, pushes.get(cause))) is not None:
                    moves.setdefault(cause, {})[name] = move
            if update.shrink:
                decay = moves.setdefault("weight_decay", {})
                decay[name] = _plus(decay.get(name), -update.shrink * weights[name].flatten())
        return moves if step.matrix is None else {c: step.matrix.times_vector(move) for c, move in moves.items()}

    def _advance(self, cause: str, name: str, update: Update, push: Tensor | None) -> Tensor | None:
        earlier = self.momenta.get(cause, {}).pop(name, None)
        momentum = None if push is None else torch.as_tensor(times(push, flat(update.gain)))
        if earlier is not None and momentum is None:
            momentum = earlier * update.carry
        elif earlier is not None and momentum is not None:
            momentum = torch.add(momentum, earlier, alpha=update.carry, out=None if momentum is push else momentum)
        if momentum is None:
            return None
        if update.carry:
            self.momenta.setdefault(cause, {})[name] = momentum
        if push is not None and update.of_gradient:
            return torch.add(momentum * -update.of_momentum, push, alpha=-update.of_gradient).mul_(flat(update.lr))
        if isinstance(update.lr, Tensor):
            return torch.addcmul(momentum.new_zeros(()), momentum, update.lr.flatten(), value=-update.of_momentum)
        return momentum * (-update.lr * update.of_momentum)

    def age(self) -> None:
        """What is left of the older samples' momentum becomes unattributed, and the newer samples become the older."""
        lost = self.momenta.setdefault("unattributed", {})
        for name, momentum in self.momenta.pop("older_samples", {}).items():
            lost[name] = _plus(lost.get(name), momentum)
        self.momenta["older_samples"] = self.momenta.pop("samples", {})
        if earlier := self.momenta.get("earlier_momentum"):  # it would decay into subnormal numbers, which are slow
            self.momenta["earlier_momentum"] = {name: m * (m.abs() > 1e-25) for name, m in earlier.items()}


def note_stray_movement(moves: dict[str, Weights], delta: Weights, weights: Weights) -> list[str]:
    """Add to `moves` what the update rule does not explain, where that is more than the rounding of the weights."""
    strays, squares = {}, []
    for name, step in delta.items():
        stray = step
        for move in moves.values():
            if name in move:
                stray = step - move[name] if stray is step else stray.sub_(move[name])
        strays[name] = stray
        squares += [vector @ vector for vector in (stray, step, weights[name].flatten())]
    stray_norms, step_norms, weight_norms = np.sqrt(torch.stack(squares).cpu().double().numpy()).reshape(-1, 3).T
    epsilon = np.array([torch.finfo(step.dtype).eps for step in delta.values()])
    beyond = stray_norms > epsilon * weight_norms + epsilon ** (2 / 3) * step_norms
    for name in itertools.compress(strays, beyond):
        lost = moves.setdefault("unattributed", {})
        lost[name] = _plus(lost.get(name), strays[name])
    return ["update"] if beyond.any() else []
