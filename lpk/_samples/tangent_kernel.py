"""The loss tangent kernel."""

from typing import Any

from torch import Tensor, nn

from lpk._data.batches import LossFn
from lpk._gradients.engine import Engine
from lpk._interrupts import interruptible
from lpk._isolation.own_work import own_work
from lpk._isolation.values import PRESENT
from lpk._memory import require_memory
from lpk._samples.at_weights import GradientsAtWeights
from lpk._samples.sample_set import SampleSet


def loss_tangent_kernel(
    model: nn.Module, loss_fn: LossFn, a: Any, b: Any = None, *, memory_budget: int | None = None
) -> Tensor:
    """The matrix of <grad loss(a_i), grad loss(b_j)> at the present weights, in eval mode.

    `a` and `b` are batches or DataLoaders; `b` defaults to `a`. Gradients are with respect to the parameters that
    require them. The result is float64 on the CPU, with shape (samples in a, samples in b).
    """
    engine = Engine.of(model, loss_fn, memory_budget)
    keep_bytes = engine.budget.point(points=1 if b is None else 2)
    left = GradientsAtWeights(SampleSet(engine, a, "a"), PRESENT, keep_bytes)
    right = left if b is None else GradientsAtWeights(SampleSet(engine, b, "b"), PRESENT, keep_bytes)
    rows, columns = left.samples.size, right.samples.size
    require_memory(8 * rows * columns, f"A {rows} x {columns} kernel", "Pass fewer samples at a time.")
    with own_work(engine.model.device), interruptible():
        return left.gram(right)
