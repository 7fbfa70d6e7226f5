"""The kernel among the probes, summed over steps on nodes that all probes share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lpk._memory import require_memory
from lpk._optimizers.preconditioner import Diagonal, Preconditioner
from lpk._path.ledger.table import zeros
from lpk._samples.at_weights import GradientsAtWeights
from lpk._weights import Metric


@dataclass(frozen=True)
class _Term:
    """A term of the kernel: `weight` times the inner products of the probes' gradients at `point`, under `metric`."""

    point: GradientsAtWeights
    metric: Metric
    weight: float


@dataclass(frozen=True)
class PathKernel:
    """The kernel so far. A step makes a new one."""

    total: Tensor
    history: tuple[Tensor, ...] | None  # the total after each step, if that is kept
    # A step's end is the next one's start, so its term waits until both metrics are known: one product a step.
    put_off: _Term | None = None

    @staticmethod
    def opened(size: int, keep_history: bool) -> "PathKernel":
        require_memory(24 * size**2, f"The kernel among {size} probes", 'Pass kernel="none", or fewer probes.')
        return PathKernel(zeros(size, size), () if keep_history else None)

    def after(self, nodes: list[tuple[GradientsAtWeights, float]], step: Preconditioner) -> "PathKernel | None":
        """The kernel with a step's `nodes` added; None if its metric is indefinite, since that defines no kernel."""
        if step.matrix is not None and step.matrix.absolute() is not step.matrix:
            return None
        kernel, metric = self, step.metric()
        for point, weight in nodes:
            if step.matrix is not None:
                kernel = kernel._plus(point.gram(metric=metric, transform=step.matrix.apply), weight)
            elif (earlier := kernel.put_off) is not None and earlier.point is point:
                ratio = earlier.weight / weight
                both = {name: _added(metric.get(name, 0.0), value, ratio) for name, value in earlier.metric.items()}
                kernel = PathKernel(kernel.total, kernel.history, _Term(point, metric | both, weight))
            else:
                kernel = PathKernel(kernel.settled().total, kernel.history, _Term(point, metric, weight))
        if self.history is None:
            return kernel
        total = kernel.settled().total
        return PathKernel(total, (*self.history, total))

    def settled(self) -> "PathKernel":
        """The kernel with the term that was put off added. That may run the model."""
        if (term := self.put_off) is None:
            return self
        return PathKernel(self._plus(term.point.gram(metric=term.metric), term.weight).total, self.history)

    def _plus(self, products: Tensor, weight: float) -> "PathKernel":
        return PathKernel(torch.add(self.total, products, alpha=weight, out=products), self.history, self.put_off)

    def require_memory(self, steps: int) -> None:
        if self.history is not None:
            what = f"A history of {len(self.total)} x {len(self.total)} kernels over {steps} steps"
            require_memory(2 * self.total.nbytes * (len(self.history) + steps), what, 'Pass kernel="final".')


def _added(a: Diagonal, b: Diagonal, weight: float) -> Diagonal:
    return torch.add(a, b, alpha=weight) if isinstance(a, Tensor) else a + weight * b
