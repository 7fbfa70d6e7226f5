"""The kernel among the probes, summed over steps on nodes that all probes share."""

import torch
from torch import Tensor

from lpk._gradients.gradients import Metric
from lpk._gradients.point import Point
from lpk._memory import require_room
from lpk._path.step import Step
from lpk._path.updates import metric_of


class PathKernel:
    """`total` is None once a step has had an indefinite metric, which defines no kernel.

    A step's end is the next one's start, so its term is put off until both metrics are known: one product a step.
    """

    def __init__(self, size: int, keep_history: bool) -> None:
        self.total: Tensor | None = torch.zeros(size, size, dtype=torch.float64, device="cpu")
        self.history: list[Tensor] | None = [] if keep_history else None
        self._owed: tuple[Point, Metric, float] | None = None

    def add(self, nodes: list[tuple[Point, float]], step: Step) -> None:
        if step.matrix is not None and step.matrix.absolute() is not step.matrix:
            self.total = self._owed = self.history = None
        if self.total is None:
            return
        metric = {name: metric_of(update) for name, update in step.updates.items()}
        for point, weight in nodes:
            if step.matrix is not None:
                self.total.add_(point.gram(metric=metric, transform=step.matrix.times), alpha=weight)
            elif self._owed is not None and self._owed[0] is point:
                earlier, ratio = self._owed[1], self._owed[2] / weight
                both = {name: _plus(metric.get(name, 0.0), value, ratio) for name, value in earlier.items()}
                self._owed = (point, {**metric, **both}, weight)
            else:
                self.settle()
                self._owed = (point, metric, weight)
        if self.history is not None:
            self.settle()
            self.history.append(self.total.clone())

    @property
    def owes(self) -> bool:
        return self._owed is not None

    def settle(self) -> None:
        """Add the term that was put off. It may run the model."""
        if self._owed is not None and self.total is not None:
            point, metric, weight = self._owed
            self.total.add_(point.gram(metric=metric), alpha=weight)
        self._owed = None

    def require_room(self, steps: int) -> None:
        if self.history is not None and self.total is not None:
            what = f"A history of {len(self.total)} x {len(self.total)} kernels over {steps} steps"
            require_room(2 * self.total.nbytes * (len(self.history) + steps), what, 'Pass kernel="final".')


def _plus(a: float | Tensor, b: float | Tensor, times: float) -> float | Tensor:
    return torch.add(a, b, alpha=times) if isinstance(a, Tensor) else a + times * b
