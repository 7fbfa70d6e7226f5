"""An optimizer's step as a linear map of the gradient: an `Update` for each parameter, in a `Preconditioner`."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lpk._optimizers.matrices import SymmetricMap, side_by_side
from lpk._storage.plain import stored_as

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
        return {name: flat(u.lr * u.gain if isinstance(u.gain, Tensor) else u.lr) for name, u in self.updates.items()}

    def restarted(self, names: Collection[str]) -> "Preconditioner":
        """Return this step with no momentum carried into it for the parameters `names`, whose momentum was replaced."""
        return replace(self, carries=self.carries | dict.fromkeys(names, 0.0)) if names else self

    def advance(
        self, name: str, earlier: Tensor | None, gradient: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return a parameter's new momentum and its move, from its `earlier` momentum. None stands for zero."""
        update, carry = self.updates[name], self.carries.get(name)
        has_gain = isinstance(update.gain, Tensor) or update.gain != 1
        momentum = gradient * flat(update.gain) if has_gain and gradient is not None else gradient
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
