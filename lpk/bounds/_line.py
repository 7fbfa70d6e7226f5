"""Each sample's mean gradient along a straight line in weight space, by Gauss's rule with as many nodes as it needs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lpk._data.batches import Batch
from lpk._errors import NotFinite
from lpk._gradients.engine import Engine
from lpk._gradients.forms.gradients import Gradients, add_gradients
from lpk._isolation.sandbox import PRESENT, ModelValues
from lpk._weights import Weights, working_dtype

FIRST_NODES, MOST_NODES = 8, 128
# The nodes are enough once the mean gradients explain the change in the losses to this relative error.
RTOL = 0.05


@dataclass(frozen=True)
class LineIntegrals:
    """Samples' `mean` gradients on the line, their losses at its ends, and the change that those do not explain."""

    mean: Gradients
    initial: Tensor
    final: Tensor
    residual: Tensor

    def take(self, rows: Tensor) -> "LineIntegrals":
        return LineIntegrals(self.mean.take(rows), self.initial[rows], self.final[rows], self.residual[rows])


class Line:
    """The line from the weights `start` to the present ones, which are `start` + `delta`. Buffers stay as they are."""

    def __init__(self, engine: Engine, start: Weights) -> None:
        self._engine, self._start = engine, start
        parameters = engine.model.parameters
        self.delta = {n: parameters[n].detach().to(working_dtype(w.dtype)) - w for n, w in start.items()}

    def integrated(self, batch: Batch) -> Iterator[LineIntegrals]:
        """Yield integrals for all of `batch`, in any order. Samples with the largest residuals get twice the nodes."""
        initial, final = self._engine.losses(batch, ModelValues(self._start)), self._engine.losses(batch, PRESENT)
        allowed, nodes = self.allowed_error(initial, final) ** 2, FIRST_NODES
        while True:
            found = self._with_nodes(batch, nodes, initial, final)
            squares, order = found.residual.square().sort()
            good = int((squares.cumsum(0) <= allowed).sum())
            if good == batch.size or nodes == MOST_NODES:
                yield found
                return
            good = int((squares.cumsum(0) <= allowed / 2).sum())  # the other half is left for those that go on
            if good:
                yield found.take(order[:good])
            allowed, rest = allowed - float(squares[:good].sum()), order[good:]
            batch, initial, final, nodes = batch.take(rest.numpy()), initial[rest], final[rest], 2 * nodes

    def allowed_error(self, initial: Tensor, final: Tensor) -> float:
        """The largest norm that the residuals may have, for samples with these losses at the line's ends."""
        rounding = min(RTOL, 10 * max(self._engine.model.epsilon(), torch.finfo(torch.float32).eps))
        return RTOL * float((final - initial).norm()) + rounding * float(final.norm())

    def _with_nodes(self, batch: Batch, nodes: int, initial: Tensor, final: Tensor) -> LineIntegrals:
        places, weights = np.polynomial.legendre.leggauss(nodes)
        summands: list[Gradients] = []
        for place, weight in zip(((places + 1) / 2).tolist(), (weights / 2).tolist(), strict=True):
            at = ModelValues({name: start.add(self.delta[name], alpha=place) for name, start in self._start.items()})
            summands.append(self._engine.gradients(batch, at)[1].scaled(final.new_full((batch.size,), weight)))
            if len(summands) >= FIRST_NODES:
                summands = [add_gradients(summands)]
        mean = add_gradients(summands)
        residual = final - initial - mean.dot(self.delta, self._engine.max_elements)
        if not residual.isfinite().all():
            raise NotFinite(
                "A loss or gradient is NaN or infinite on the line from start to the present weights, so there is no "
                "bound. Check the weights at both ends, and the data."
            )
        return LineIntegrals(mean, initial, final, residual)
