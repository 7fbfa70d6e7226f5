"""A set of samples at one point in weight space."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from lpk._gradients.gradients import Gradients, Metric, Weights
from lpk._gradients.isolation import weights_set
from lpk._gradients.samples import Evaluation, Samples


class Point:
    """Evaluates blocks on demand, and keeps as many as the budget allows.

    Weights and buffers that are not given are the model's own.
    """

    def __init__(self, samples: Samples, weights: Weights, buffers: Weights) -> None:
        self.samples, self.weights, self.buffers = samples, weights, buffers
        self._kept: dict[int, Evaluation] = {}
        self._losses: dict[int, np.ndarray] = {}
        self._room_left = samples.engine.budget // 4

    @contextmanager
    def entered(self) -> Iterator[None]:
        sandbox = self.samples.engine.sandbox
        with weights_set(sandbox.parameters, self.weights), sandbox.buffers_set(self.buffers):
            yield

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
        if evaluation.gradients.nbytes <= self._room_left:
            self._room_left -= evaluation.gradients.nbytes
            self._kept[block] = evaluation

    def losses(self) -> np.ndarray:
        blocks = range(len(self.samples.blocks))
        return np.concatenate([self._losses[b] if b in self._losses else self.evaluate(b).losses for b in blocks])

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
        for i, rows in enumerate(self.samples.blocks):
            own = self.evaluate(i).gradients
            left = own if transform is None else transform(own)
            for j, columns in enumerate(other.samples.blocks[: i + 1] if other is self else other.samples.blocks):
                right = own if other is self and i == j else other.evaluate(j).gradients
                block = left.gram(right, metric, self.samples.engine.room)
                if other is self and i == j:
                    torch.add(block, block.T, out=result[rows, columns]).mul_(0.5)
                    continue
                result[rows, columns] = block
                if other is self:
                    result[columns, rows] = block.T
        return result
