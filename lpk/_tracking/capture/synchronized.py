"""`SyncBatchNorm` across ranks, restated as a BatchNorm with given statistics, so that lpk's passes send no message.

torch runs it in an autograd function, where no mode sees a call with gradients. Its last kernel shows the statistics.
"""

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge

from lpk import _torch
from lpk._errors import LPKError
from lpk._gradients.rows.graph import Graph
from lpk._isolation.own_work import in_own_work
from lpk._isolation.replaced_calls import Replacement

NOT_RERUN = (
    "SyncBatchNorm takes its statistics from all ranks at once, and a recording of batches is run again a batch at a "
    'time. Use record_as="shares", or BatchNorm.'
)
_STATISTICS = "lpk statistics"


def as_batch_norm(module: str, args: tuple[Any, ...], result: Tensor) -> tuple[Any, ...]:
    """The arguments for `F.batch_norm` that give the `result` of `torch.batch_norm_elemt(*args)` in `module`.

    Call it once the result has its node, which then keeps the statistics for `with_live_statistics`.
    """
    data, weight, bias, mean, inverse_deviation, eps = args
    variance = inverse_deviation.pow(-2) - eps
    if (node := result.grad_fn) is not None:
        node.metadata[_STATISTICS] = module, mean, variance  # type: ignore[index]
        node.register_prehook(_refuse_own_pass)
    return data, mean, variance, weight, bias, False, 0.0, eps


def _refuse_own_pass(grads: Any) -> None:
    if in_own_work():  # the node would wait for the other ranks, or take a message that is meant for training
        raise LPKError(
            "A parameter in front of a SyncBatchNorm needs a backward pass for each sample, which the ranks cannot "
            "make together. Freeze the parameters that no layer rule covers, or use BatchNorm."
        )


def with_live_statistics(graph: Graph) -> Iterator[tuple[str, Replacement]]:
    """For `replaced_calls`: have each SyncBatchNorm of a twin, in eval mode, normalize as it did in `graph`."""
    for node in sorted(graph.nodes("SyncBatchNorm"), key=lambda node: _torch.edge_order(GradientEdge(node, 0))):
        if _STATISTICS in node.metadata:
            module, mean, variance = node.metadata[_STATISTICS]
            yield module, functools.partial(_normalized, mean, variance)


def _normalized(mean: Tensor, variance: Tensor, forward: Any, args: Any, kwargs: Any) -> Any:
    _torch.buffer_slots(forward.__self__).update(running_mean=mean, running_var=variance)
    return forward(*args, **kwargs)
