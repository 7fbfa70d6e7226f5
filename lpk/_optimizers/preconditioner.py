"""An optimizer's step as a linear map of the gradient, and the adjoint of that map."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lpk._gradients.forms.gradients import Gradients
from lpk._gradients.forms.terms import Dense, Term, dense_sum, spans
from lpk._optimizers.matrices import SymmetricMap, side_by_side
from lpk._storage.plain import stored_as
from lpk._weights import Metric

# A number, or a tensor with an entry for each element of a parameter.
Diagonal = float | Tensor


def flat(value: Diagonal) -> Diagonal:
    return value.flatten() if isinstance(value, Tensor) else value


def product(a: Diagonal, b: Diagonal) -> Diagonal:
    """Without a pass over a tensor for a factor of 1."""
    if not isinstance(a, Tensor) and a == 1:
        return b
    return a if not isinstance(b, Tensor) and b == 1 else a * b


@stored_as("Update")
@dataclass(frozen=True, kw_only=True)
class Update:
    """One parameter's step. With g the gradient (negated if `maximize`) plus `weight_decay` times the weight w:

        m = carry * m + gain * g
        w = w - lr * (of_momentum * m + of_gradient * g) - shrink * w

    `lr` and `gain` may be tensors of the parameter's shape.
    """

    lr: float | Tensor
    carry: float = 0.0
    gain: float | Tensor = 1.0
    of_momentum: float = 1.0
    of_gradient: float = 0.0
    weight_decay: float = 0.0
    shrink: float = 0.0
    maximize: bool = False


@stored_as("Preconditioner")
@dataclass(frozen=True)
class Preconditioner:
    """The map of one step: an `Update` for each parameter that moved, and then the `matrix`, if there is one.

    `carries` says how much of its momentum a parameter carries into this step. One that is not listed there steps
    without momentum, and leaves any that it has alone.
    """

    updates: dict[str, Update]
    carries: dict[str, float]
    matrix: SymmetricMap | None

    def beside(self, other: "Preconditioner") -> "Preconditioner":
        """With the step of another optimizer, on other parameters."""
        matrix = side_by_side(self.matrix, other.matrix)
        return Preconditioner(self.updates | other.updates, self.carries | other.carries, matrix)

    def metric(self) -> dict[str, Diagonal]:
        """The learning rates, over the root of the second moment where there is one; flattened."""
        return {
            name: flat(update.lr * update.gain if isinstance(update.gain, Tensor) else update.lr)
            for name, update in self.updates.items()
        }

    def restarted(self, names: Collection[str]) -> "Preconditioner":
        """The same step, for parameters whose momentum was replaced before it: nothing earlier carries into it."""
        return replace(self, carries=self.carries | dict.fromkeys(names, 0.0)) if names else self

    def advance(
        self, name: str, earlier: Tensor | None, gradient: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """A parameter's new momentum and its move, from its `earlier` momentum. None stands for zero."""
        update, carry = self.updates[name], self.carries.get(name)
        momentum = None if gradient is None else gradient * flat(update.gain) if _scales(update.gain) else gradient
        if carry is not None and earlier is not None:
            momentum = earlier * carry if momentum is None else torch.add(momentum, earlier, alpha=carry)
        if momentum is None:
            return earlier, None
        if gradient is not None and update.of_gradient:
            direction = torch.add(momentum * -update.of_momentum, gradient, alpha=-update.of_gradient)
            move = direction.mul_(flat(update.lr))
        elif isinstance(update.lr, Tensor):
            move = torch.addcmul(momentum.new_zeros(()), momentum, update.lr.flatten(), value=-update.of_momentum)
        else:
            move = momentum * (-update.lr * update.of_momentum)
        return earlier if carry is None else momentum, move


def _scales(factor: Diagonal) -> bool:
    return isinstance(factor, Tensor) or factor != 1


class _Carried:
    """u for one parameter and some probes, as `scale` times `values`, so that decay costs no pass over it."""

    def __init__(self) -> None:
        self.values: Tensor | None = None
        self.scale = 1.0

    def add(self, mean: list[Term], update: Update) -> None:
        weight, first = update.of_momentum / self.scale, mean[0]
        if self.values is None:
            self.values = dense_sum(mean) * (flat(update.lr) * weight)
        elif not isinstance(update.lr, Tensor):
            for term in mean:
                term.add_to(self.values, update.lr * weight)
        else:
            for rows in spans(len(first), first.elements, 2**19):  # each piece is used while it is in the cache
                piece = dense_sum([term.take(rows) for term in mean])
                self.values[rows].addcmul_(piece, update.lr.flatten(), value=weight)

    def decay(self, carry: float) -> None:
        self.scale *= carry
        if abs(self.scale) < 1e-12:
            self.values = None if self.values is None else self.values.mul_(self.scale)
            self.scale = 1.0


class Adjoint:
    """Goes through steps backward in time, and says how a gradient given to each would move some probes' losses.

    With mean_t a probe's mean gradient along step t, and

        u_t = lr_t of_momentum_t mean_t + carry_{t+1} u_{t+1},

    a gradient g in step t moves the probe's loss by -<gain_t u_t + lr_t of_gradient_t mean_t, g>.
    """

    def __init__(self) -> None:
        self._carried: dict[str, _Carried] = {}
        self._later: dict[str, float] = {}

    def enter(self, step: Preconditioner, mean: Gradients) -> None:
        """Go back to `step`."""
        for name, carry in self._later.items():
            self._carried[name].decay(carry)
        self._step, self._later = step, step.carries
        self._mean = mean if step.matrix is None else step.matrix.apply(mean)
        for name in step.carries:
            carried = self._carried.setdefault(name, _Carried())
            if name in self._mean.terms:
                carried.add(self._mean.terms[name], step.updates[name])

    def directions(self, factors: Metric) -> tuple[Gradients, Metric]:
        """Vectors and a metric, whose inner product with a share of this step is its credit.

        `factors` are what the shares were multiplied by on their way to the optimizer.
        """
        vectors: dict[str, list[Term]] = {}
        metric: dict[str, Diagonal] = {}
        for name, update in self._step.updates.items():
            if name in factors and (found := self._direction(name, update)) is not None:
                signed_factor = product(flat(factors[name]), 1.0 if update.maximize else -1.0)
                vectors[name], metric[name] = found[0], product(found[1], signed_factor)
        return Gradients(self._mean.size, vectors), metric

    def _direction(self, name: str, update: Update) -> tuple[list[Term], Diagonal] | None:
        mean, lr, gain = self._mean.terms.get(name), flat(update.lr), flat(update.gain)
        if name not in self._step.carries:  # the mean can stay factored
            rate = product(gain, update.of_momentum) + update.of_gradient
            return None if mean is None else (mean, product(lr, rate))
        carried = self._carried[name]
        if carried.values is None:
            return None
        scaled_gain = product(gain, carried.scale)
        if update.of_gradient and mean is not None:
            return [Dense(carried.values * scaled_gain + dense_sum(mean) * (lr * update.of_gradient))], 1.0
        return [Dense(carried.values)], scaled_gain
