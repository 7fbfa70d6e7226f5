"""The gradients of a set of samples at one point in weight space."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lpk._gradients.forms.gradients import Gradients
from lpk._gradients.forms.terms import spans
from lpk._isolation.values import ModelValues
from lpk._samples.sample_set import Evaluation, SampleSet
from lpk._weights import Metric

_STRIP = 256


class GradientsAtWeights:
    """The losses and gradients of `samples` at some `values`, which may come from a function that is called if needed.

    Each block is evaluated on demand. The first is kept, and more up to `keep_bytes`.
    """

    def __init__(self, samples: SampleSet, values: ModelValues | Callable[[], ModelValues], keep_bytes: int) -> None:
        self.samples, self._values, self._bytes_left = samples, values, keep_bytes
        self._kept: dict[int, Evaluation] = {}
        self._losses: dict[int, Tensor] = {}

    @staticmethod
    def holding(samples: SampleSet, gradients: list[Gradients]) -> "GradientsAtWeights":
        """One that holds given `gradients` for each block, such as means along a step, to take products of."""
        point = GradientsAtWeights(samples, ModelValues(), sum(found.nbytes for found in gradients))
        for block, found in enumerate(gradients):
            point.keep(block, Evaluation(torch.empty(0, device="cpu"), found))
        return point

    @cached_property
    def values(self) -> ModelValues:
        return self._values() if callable(self._values) else self._values

    def evaluate(self, block: int, rows: np.ndarray | None = None) -> Evaluation:
        if rows is None and block in self._kept:
            return self._kept[block]
        evaluation = self.samples.evaluate(self.values, block, rows)
        if rows is None:
            self.keep(block, evaluation)
        return evaluation

    def keep(self, block: int, evaluation: Evaluation) -> None:
        self._losses[block] = evaluation.losses
        size = evaluation.gradients.nbytes
        if block not in self._kept and (size <= self._bytes_left or not self._kept):
            self._bytes_left -= size
            self._kept[block] = evaluation

    def bytes_of_all(self) -> int:
        """The size of all samples' gradients, going by those that are kept."""
        kept = [evaluation.gradients for evaluation in self._kept.values()]
        return self.samples.size * sum(own.nbytes for own in kept) // max(1, sum(own.size for own in kept))

    def gradients(self) -> Iterator[Gradients]:
        return (self.evaluate(block).gradients for block in range(len(self.samples.blocks)))

    def losses(self) -> Tensor:
        blocks = range(len(self.samples.blocks))
        return torch.cat([self._losses[b] if b in self._losses else self.evaluate(b).losses for b in blocks])

    def gram(
        self,
        other: "GradientsAtWeights | None" = None,
        metric: Metric | None = None,
        transform: Callable[[Gradients], Gradients] | None = None,
    ) -> Tensor:
        """Inner products with the samples of `other`, or among these: float64, shape (rows, other's rows).

        A symmetric linear `transform` stands in for a metric that is not diagonal.
        """
        return self.grams(other or self, [metric], transform)[0]

    def grams(
        self,
        other: "GradientsAtWeights",
        metrics: Sequence[Metric | None],
        transform: Callable[[Gradients], Gradients] | None = None,
    ) -> list[Tensor]:
        """`gram` under each of the `metrics`, from one evaluation of the blocks."""
        shape, max_elements = (self.samples.size, other.samples.size), self.samples.engine.max_elements
        results = [torch.empty(shape, dtype=torch.float64, device="cpu") for _ in metrics]
        for i, rows in enumerate(self.samples.blocks):
            own = self.evaluate(i).gradients
            left = own if transform is None else transform(own)
            for j, columns in enumerate(other.samples.blocks[:i] if other is self else other.samples.blocks):
                right = other.evaluate(j).gradients
                for result, metric in zip(results, metrics, strict=True):
                    result[rows, columns] = left.products(right, metric, max_elements).cpu()
                    if other is self:
                        result[columns, rows] = result[rows, columns].T
            if other is self:
                for result, metric in zip(results, metrics, strict=True):
                    _fill_symmetric(result[rows, rows], left, own, metric, max_elements)
        return results


def _fill_symmetric(
    result: Tensor, left: Gradients, right: Gradients, metric: Metric | None, max_elements: int
) -> None:
    """Fill `result` with the products of `left` and `right`. Only the lower triangle is computed, in strips."""
    for rows in spans(left.size, 1, _STRIP):
        whole = left.size <= _STRIP
        above, own = (right, left) if whole else (right.take(slice(rows.stop)), left.take(rows))
        strip = own.products(above, metric, max_elements).cpu()
        corner = strip[:, rows]
        result[rows, rows] = (corner + corner.T).mul_(0.5)
        result[rows, : rows.start] = strip[:, : rows.start]
        result[: rows.start, rows] = strip[:, : rows.start].T
