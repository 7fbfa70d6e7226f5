"""The loss tangent kernel."""

from typing import Any

from torch import Tensor, nn

from lpk._gradients.batches import LossFn
from lpk._gradients.engine import Engine, trainable_parameters
from lpk._gradients.isolation import Sandbox
from lpk._gradients.point import Point
from lpk._gradients.samples import Samples
from lpk._memory import require_room, resolve_budget


def loss_tangent_kernel(
    model: nn.Module, loss_fn: LossFn, a: Any, b: Any = None, *, memory_budget: int | None = None
) -> Tensor:
    """The matrix of <grad loss(a_i), grad loss(b_j)> at the present weights, in eval mode.

    `a` and `b` are batches or DataLoaders; `b` defaults to `a`. Gradients are with respect to the parameters that
    require them. The result is float64 on the CPU, with shape (samples in a, samples in b).
    """
    engine = Engine(Sandbox(model, trainable_parameters(model)), loss_fn, resolve_budget(memory_budget))
    with engine.sandbox.isolated():
        left = Point(Samples(engine, a, "a"), {}, {})
        right = left if b is None else Point(Samples(engine, b, "b"), {}, {})
        rows, columns = left.samples.size, right.samples.size
        require_room(8 * rows * columns, f"A {rows} x {columns} kernel", "Pass fewer samples at a time.")
        return left.gram(right)
