"""A pass's gradient as a function of its loss weights and of the model's weights, to first order.

The derivative in the weights is the Gauss-Newton matrix J^T H J, with J the Jacobian of the model's output and H the
loss's Hessian in that output. The output is where the last matrix products or convolutions end. If the loss also takes
in something from before those, there is no such place, and the whole Hessian is used.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from lpk import _torch
from lpk._errors import LPKError, is_out_of_memory
from lpk._gradients.rows.graph import LAYERS, Graph
from lpk._interrupts import interruptible, uninterrupted
from lpk._torch import patches


def _outputs(graph: Graph, parameters: Sequence[Tensor]) -> list[Any]:
    """Edges of the graph, and parameters, that together hold all that the losses depend on."""
    network = Graph(graph.nodes(LAYERS)).inputs
    entries = {
        edge
        for node, inputs in graph.inputs.items()
        for edge in inputs
        if node not in network and edge[0] is not None and (edge[0] in network or not graph.inputs[edge[0]])
    }
    before = Graph(earlier for node, _ in entries for earlier, _ in graph.inputs[node]).inputs
    if not entries or any(node in before for node, _ in entries):
        return list(parameters)
    return [GradientEdge(*edge) if graph.inputs[edge[0]] else edge[0].variable for edge in entries]


def _scaled_once(counts: Tensor, grads: Sequence[Tensor]) -> tuple[Tensor]:
    """A hook in front of a lookup with `scale_grad_by_freq`, whose division by `counts` belongs to the gradient alone.

    torch leaves it out of that gradient's derivative, and repeats it in every later pass.
    """
    (grad,) = grads
    return (grad / counts + (grad - grad / counts).detach() if torch.is_grad_enabled() else grad * counts,)


class Curvature:
    """The derivatives of the gradient of the sum of `weights` times `losses`: the whole Hessian if `exact`.

    `statistics` are further results of the pass, through which a gradient may come back.
    """

    def __init__(
        self, losses: Tensor, weights: Tensor, parameters: Sequence[Tensor], statistics: Sequence[Tensor], exact: bool
    ) -> None:
        graph = Graph([losses.grad_fn])
        self._parameters, self._statistics = list(parameters), list(statistics)
        self._weights = weights.to(losses, copy=True).requires_grad_()
        self._outputs = list(parameters) if exact else _outputs(graph, parameters)
        for node in graph.nodes("Embedding"):
            if _torch.saved(node, "scale_grad_by_freq"):
                words = _torch.saved(node, "indices")
                node.register_prehook(functools.partial(_scaled_once, words.flatten().bincount()[words][..., None]))
        self._gradient = torch.autograd.grad(losses, parameters, self._weights, create_graph=True, allow_unused=True)
        edges = [(node, 0) for node, inputs in graph.inputs.items() if inputs]
        self.elements = sum(math.prod(_torch.edge_shape(edge)) for edge in edges)
        self.can_batch = True

    def products(self, directions: Sequence[Tensor], at_statistics: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Multiply by some probes' `directions`, one for each parameter, given their gradients at the statistics.

        Returns each direction's inner product with the gradient of each loss, shape (probes, samples), and for each
        parameter the curvature times the direction, plus what comes back from the statistics.
        """
        if self.can_batch and len(directions[0]) > 1:
            try:
                with uninterrupted(), patches.quiet_vmap, interruptible():
                    return torch.vmap(self._of_one)(list(directions), list(at_statistics))
            except RuntimeError as error:  # a real fault comes up again below
                if is_out_of_memory(error):
                    raise
                self.can_batch = False
        try:
            rows = range(len(directions[0]))
            found = [self._of_one([d[row] for d in directions], [g[row] for g in at_statistics]) for row in rows]
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise LPKError(
                f"Predicting removals needs the model's second derivatives, and autograd has none here ({error}). "
                "Replace that layer or loss, or use removal.retrain."
            ) from error
        return torch.stack([own for own, _ in found]), [*map(torch.stack, zip(*(own for _, own in found), strict=True))]

    def _of_one(self, directions: list[Tensor], at_statistics: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        pairs = [(g, d) for g, d in zip(self._gradient, directions, strict=True) if g is not None and g.requires_grad]
        at_weights, *at_outputs = _pulled_back(pairs, [self._weights, *self._outputs])
        reached = [(output, grad) for output, grad in zip(self._outputs, at_outputs, strict=True) if grad is not None]
        found = _pulled_back([*reached, *zip(self._statistics, at_statistics, strict=True)], self._parameters)
        filled = [
            torch.zeros_like(p) if grad is None else grad for p, grad in zip(self._parameters, found, strict=True)
        ]
        return torch.zeros_like(self._weights) if at_weights is None else at_weights, filled


def _pulled_back(pairs: Sequence[tuple[Any, Tensor]], inputs: Sequence[Any]) -> Sequence[Tensor | None]:
    if not pairs:
        return [None] * len(inputs)
    outputs, grads = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, inputs, grads, retain_graph=True, allow_unused=True)
