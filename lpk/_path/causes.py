"""Splitting each step by cause: the optimizer's update is linear, so every cause has a momentum of its own."""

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
    """`momenta` maps a cause to its flattened momentum for each parameter. No tensor is ever changed in place."""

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
        if earlier is not None:
            momentum = earlier * update.carry if momentum is None else momentum.add(earlier, alpha=update.carry)
        if momentum is None:
            return None
        if update.carry:
            self.momenta.setdefault(cause, {})[name] = momentum
        if push is not None and update.of_gradient:
            return torch.add(momentum * -update.of_momentum, push, alpha=-update.of_gradient).mul_(flat(update.lr))
        if isinstance(update.lr, Tensor):
            return (momentum * update.lr.flatten()).mul_(-update.of_momentum)
        return momentum * (-update.lr * update.of_momentum)

    def age(self) -> None:
        """What is left of the older samples' momentum becomes unattributed, and the newer samples become the older."""
        lost = self.momenta.setdefault("unattributed", {})
        for name, momentum in self.momenta.pop("older_samples", {}).items():
            lost[name] = _plus(lost.get(name), momentum)
        self.momenta["older_samples"] = self.momenta.pop("samples", {})
        if earlier := self.momenta.get("earlier_momentum"):  # it would decay into subnormal numbers, which are slow
            self.momenta["earlier_momentum"] = {name: m * (m.abs() > 1e-25) for name, m in earlier.items()}
