"""An optimizer's step as a linear map of the gradient: an `Update` for each parameter, in a `Preconditioner`."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from torch import Tensor

from lpk._optimizers.matrices import SymmetricMap, side_by_side
from lpk._storage.plain import stored_as
from lpk._torch.multiples import add_multiples, multiples
from lpk._weights import Weights

# A number, or a tensor with an entry for each element of a parameter.
Diagonal = float | Tensor


def flat(value: Diagonal) -> Diagonal:
    return value.flatten() if isinstance(value, Tensor) else value


def product(a: Diagonal, b: Diagonal) -> Diagonal:
    """Return a * b, without a pass over a tensor for a factor of 1."""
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
    """The map of one step: an `Update` for each parameter that moved, and then the `matrix`, if there is one."""

    updates: dict[str, Update]
    # How much of its momentum a parameter carries into this step. One not listed steps without it, and leaves it alone.
    carries: dict[str, float]
    matrix: SymmetricMap | None

    def beside(self, other: "Preconditioner") -> "Preconditioner":
        """Return this step joined with that of another optimizer, which has other parameters."""
        matrix = side_by_side(self.matrix, other.matrix)
        return Preconditioner(self.updates | other.updates, self.carries | other.carries, matrix)

    def metric(self) -> dict[str, Diagonal]:
        """Return each parameter's learning rate, over the root of its second moment if it has one, flattened."""
        rates = {name: u.lr * u.gain if isinstance(u.gain, Tensor) else u.lr for name, u in self.updates.items()}
        return {name: rate if type(rate) is float else flat(rate) for name, rate in rates.items()}

    def steps_of_gain(self) -> float:
        """For how many further steps a `gain` that is a tensor acts through the momentum, until under 2% is left."""
        carry = max((abs(u.carry) for u in self.updates.values() if isinstance(u.gain, Tensor)), default=0.0)
        return round(4 * carry / (1 - carry)) if carry < 1 else math.inf

    def restarted(self, names: Collection[str]) -> "Preconditioner":
        """Return this step with no momentum carried into it for the parameters `names`, whose momentum was replaced."""
        return replace(self, carries=self.carries | dict.fromkeys(names, 0.0))

    def advance(self, earlier: Weights, gradient: Weights, move: Weights) -> Weights:
        """Return the momentum after the step, from the `earlier` one, and add the step's move to `move` in place.

        A parameter that is left out of any of them stands for zero.
        """
        updates, carries = self.updates, self.carries
        gains = {name: flat(update.gain) for name, update in updates.items() if name in gradient}
        # Where the momentum is only the gradient, it needs no copy.
        as_given = {n: gradient[n] for n, g in gains.items() if n not in carries and isinstance(g, float) and g == 1}
        momentum = multiples(gradient, {name: gains[name] for name in gains if name not in as_given})
        add_multiples(momentum, earlier, carries)

        diagonals = {name: update.lr.flatten() for name, update in updates.items() if isinstance(update.lr, Tensor)}
        rates = {name: 1.0 if name in diagonals else float(update.lr) for name, update in updates.items()}
        of_momentum = {name: -rates[name] * update.of_momentum for name, update in updates.items()}
        add_multiples(move, momentum | as_given, of_momentum, diagonals)
        if of_gradient := {name: -rates[name] * u.of_gradient for name, u in updates.items() if u.of_gradient}:
            add_multiples(move, gradient, of_gradient, diagonals)
        return earlier | {name: momentum[name] for name in carries if name in momentum}
