"""The adjoint of the optimizer's steps: how a gradient given to each of them would move some probes' losses.

With mean_t a probe's mean gradient along step t, the coefficients of `Update`, and

    u_t = lr_t of_momentum_t mean_t + carry_{t+1} u_{t+1},

a gradient g in step t moves the probe's loss by -<gain_t u_t + lr_t of_gradient_t mean_t, g>.
"""

from collections.abc import Collection

from torch import Tensor

from lpk._gradients.forms.gradients import Gradients
from lpk._gradients.forms.terms import Dense, Term, dense_sum, spans
from lpk._optimizers.preconditioner import Diagonal, Preconditioner, Update
from lpk._weights import Metric


class _Carried:
    """One parameter's u for some probes, held as `scale` times `values`, so that decay costs no pass over it."""

    def __init__(self) -> None:
        self.values: Tensor | None = None
        self.scale = 1.0

    def add(self, mean: list[Term], update: Update) -> None:
        weight, first = update.of_momentum / self.scale, mean[0]
        if self.values is None:
            self.values = first.like.new_zeros(len(first), first.elements)
        if not isinstance(update.lr, Tensor):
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
    """Goes through steps backward in time, and keeps u for the parameters `names`.

    Call `enter` for each step, and then `directions`.
    """

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._carried: dict[str, _Carried] = {}
        self._later: dict[str, float] = {}

    def enter(self, step: Preconditioner, mean: Gradients) -> None:
        """Go back to `step`, along which the probes had the gradients `mean`."""
        for name, carry in self._later.items():
            self._carried[name].decay(carry)
        self._step, self._later = step, {name: step.carries[name] for name in self._names if name in step.carries}
        self._mean = mean if step.matrix is None else step.matrix.apply(mean)
        for name in self._later:
            if name not in self._carried:
                self._carried[name] = _Carried()
            if name in self._mean.terms:
                self._carried[name].add(self._mean.terms[name], step.updates[name])

    def directions(self, factors: Metric) -> tuple[Gradients, Metric]:
        """Return vectors, and a metric under which their inner product with a share of this step is its credit.

        `factors` are what the shares were multiplied by on their way to the optimizer.
        """
        vectors: dict[str, list[Term]] = {}
        metric: dict[str, Diagonal] = {}
        for name, update in self._step.updates.items():
            if name in factors and name in self._names and (found := self._direction(name, update)) is not None:
                vectors[name], metric[name] = found[0], _product(*found[1], factors[name], 1 if update.maximize else -1)
        return Gradients(self._mean.size, vectors), metric

    def _direction(self, name: str, update: Update) -> tuple[list[Term], list[Diagonal]] | None:
        """Return gain u + lr of_gradient mean for one parameter, as terms and the diagonals that multiply them."""
        mean = self._mean.terms.get(name)
        if name not in self._step.carries:  # the mean can stay factored
            return None if mean is None else (mean, [update.lr, update.gain * update.of_momentum + update.of_gradient])
        carried = self._carried[name]
        if carried.values is None:
            return None
        if update.of_gradient and mean is not None:
            at_once = dense_sum(mean) * _product(update.lr, update.of_gradient)
            return [Dense(at_once.add_(carried.values * _product(update.gain, carried.scale)))], []
        return [Dense(carried.values)], [update.gain, carried.scale]


def _product(*diagonals: Diagonal) -> Diagonal:
    """Return the product of `diagonals`, flattened. The numbers among them cost one pass over a tensor at most."""
    number, tensor = 1.0, None
    for diagonal in diagonals:
        if not isinstance(diagonal, Tensor):
            number *= diagonal
        else:
            tensor = diagonal.flatten() if tensor is None else tensor * diagonal.flatten()
    return number if tensor is None else tensor if number == 1 else tensor * number
