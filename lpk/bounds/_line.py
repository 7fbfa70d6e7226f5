"""Each sample's mean gradient along a straight line in weight space, by Gauss's rule with as many nodes as it needs."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from lpk._data.batches import Batch
from lpk._errors import NotFinite
from lpk._gradients.engine import Engine
from lpk._gradients.forms.gradients import Gradients, WeightedSum
from lpk._isolation.values import PRESENT, ModelValues
from lpk._weights import Weights, working_dtype

FIRST_NODES, MOST_NODES = 8, 128
# The nodes are enough once the mean gradients explain the change in the losses to this relative error.
RTOL = 0.05


class Line:
    """The line from the weights `start` to the present ones, which are `start` + `delta`. Buffers stay as they are."""

    def __init__(self, engine: Engine, start: Weights) -> None:
        self._engine, self._start = engine, start
        parameters = engine.model.parameters
        self.delta = {n: parameters[n].detach().to(working_dtype(w.dtype)) - w for n, w in start.items()}

    def integrated(self, batch: Batch) -> Iterator[tuple[Gradients, Tensor]]:
        """Yield all of `batch` in parts, in any order. Samples with the largest residuals get twice the nodes.

        A part is its mean gradients, and a table of shape (3, samples): the initial losses, the final losses, and the
        residuals, which are the change in loss that those gradients do not explain.
        """
        initial, final = self._engine.losses(batch, ModelValues(self._start)), self._engine.losses(batch, PRESENT)
        allowed, nodes = self.allowed_error(initial, final) ** 2, FIRST_NODES
        while True:
            mean = self._mean_gradients(batch, nodes)
            residual = final - initial - mean.dot(self.delta, self._engine.max_elements)
            if not residual.isfinite().all():
                raise NotFinite(
                    "A loss or gradient is NaN or infinite on the line from start to the present weights, so there is "
                    "no bound. Check the weights at both ends, and the data."
                )
            table = torch.stack([initial, final, residual])
            squares, order = residual.square().sort()
            if (squares.cumsum(0) <= allowed).all() or nodes == MOST_NODES:
                yield mean, table
                return
            good = int((squares.cumsum(0) <= allowed / 2).sum())  # the other half is left for those that go on
            if good:
                yield mean.take(order[:good]), table[:, order[:good]]
            allowed, rest = allowed - float(squares[:good].sum()), order[good:]
            batch, initial, final, nodes = batch.take(rest.numpy()), initial[rest], final[rest], 2 * nodes

    def allowed_error(self, initial: Tensor, final: Tensor) -> float:
        """The largest norm that the residuals may have, for samples with these losses at the line's ends."""
        rounding = min(RTOL, 10 * max(self._engine.model.epsilon(), torch.finfo(torch.float32).eps))
        return RTOL * float((final - initial).norm()) + rounding * float(final.norm())

    def _mean_gradients(self, batch: Batch, nodes: int) -> Gradients:
        places, weights = np.polynomial.legendre.leggauss(nodes)
        mean = WeightedSum(batch.size)
        for place, weight in zip(((places + 1) / 2).tolist(), (weights / 2).tolist(), strict=True):
            at = ModelValues({name: start.add(self.delta[name], alpha=place) for name, start in self._start.items()})
            losses, gradients = self._engine.gradients(batch, at)
            mean.add(gradients, torch.full_like(losses, weight))
        return mean.total()
