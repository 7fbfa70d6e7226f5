"""A set of samples at one point in weight space."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lpk._gradients.gradients import Gradients, Metric, Weights
from lpk._gradients.isolation import Sandbox, weights_set
from lpk._gradients.samples import Evaluation, Samples
from lpk._gradients.terms import spans

_STRIP = 256


@contextmanager
def model_at(sandbox: Sandbox, weights: Weights, buffers: Weights) -> Iterator[None]:
    with weights_set(sandbox.parameters, weights), sandbox.buffers_set(buffers):
        yield


class Point:
    """Evaluates blocks on demand, and keeps as many as the budget allows.

    Weights and buffers that are not given are the model's own. Weights may come from a function, called if needed.
    """

    def __init__(self, samples: Samples, weights: Weights | Callable[[], Weights], buffers: Weights) -> None:
        self.samples, self._weights, self.buffers = samples, weights, buffers
        self._kept: dict[int, Evaluation] = {}
        self._losses: dict[int, Tensor] = {}
        self._room_left = samples.engine.budget // 4

    @staticmethod
    def holding(samples: Samples, gradients: list[Gradients]) -> "Point":
        """Given gradients for each block, such as means along a step, to take products of."""
        point = Point(samples, {}, {})
        point._kept = {block: Evaluation(torch.empty(0), found) for block, found in enumerate(gradients)}
        return point

    @cached_property
    def weights(self) -> Weights:
        return self._weights() if callable(self._weights) else self._weights

    def entered(self) -> AbstractContextManager[None]:
        return model_at(self.samples.engine.sandbox, self.weights, self.buffers)

    def evaluate(self, block: int, rows: np.ndarray | None = None) -> Evaluation:
        if rows is None and block in self._kept:
            return self._kept[block]
        with self.entered():
            evaluation = self.samples.evaluate(block, rows)
        if rows is None:
            self.keep(block, evaluation)
        return evaluation

    def keep(self, block: int, evaluation: Evaluation) -> None:
        self._losses[block] = evaluation.losses
        if block not in self._kept and evaluation.gradients.nbytes <= self._room_left:
            self._room_left -= evaluation.gradients.nbytes
            self._kept[block] = evaluation

    def gradients(self) -> Iterator[Gradients]:
        return (self.evaluate(block).gradients for block in range(len(self.samples.blocks)))

    def losses(self) -> Tensor:
        blocks = range(len(self.samples.blocks))
        return torch.cat([self._losses[b] if b in self._losses else self.evaluate(b).losses for b in blocks])

    def gram(
        self,
        other: "Point | None" = None,
        metric: Metric | None = None,
        transform: Callable[[Gradients], Gradients] | None = None,
    ) -> Tensor:
        """Inner products with the samples of `other`, or among these: float64, shape (rows, other's rows).

        A symmetric linear `transform` stands in for a metric that is not diagonal.
        """
        other = other or self
        result = torch.empty(self.samples.size, other.samples.size, dtype=torch.float64)
        room = self.samples.engine.room
        for i, rows in enumerate(self.samples.blocks):
            own = self.evaluate(i).gradients
            left = own if transform is None else transform(own)
            for j, columns in enumerate(other.samples.blocks[:i] if other is self else other.samples.blocks):
                result[rows, columns] = left.products(other.evaluate(j).gradients, metric, room)
                if other is self:
                    result[columns, rows] = result[rows, columns].T
            if other is self:
                _fill_symmetric(result[rows, rows], left, own, metric, room)
        return result


def _fill_symmetric(result: Tensor, left: Gradients, right: Gradients, metric: Metric | None, room: int) -> None:
    """Only the lower triangle is computed, in strips."""
    for rows in spans(left.size, 1, _STRIP):
        whole = left.size <= _STRIP
        above, own = (right, left) if whole else (right.take(slice(rows.stop)), left.take(rows))
        strip = own.products(above, metric, room)
        corner = strip[:, rows]
        result[rows, rows] = (corner + corner.T).mul_(0.5)
        if rows.start:
            result[rows, : rows.start] = strip[:, : rows.start]
            result[: rows.start, rows] = strip[:, : rows.start].T
