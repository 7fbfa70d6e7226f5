"""Whose rows are whose in one of lpk's own passes: proved from its graph where that can be done, or else labelled."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from lpk import _torch
from lpk._gradients.rows.graph import GATES, Graph, blocks_at
from lpk._gradients.rows.labelling import followers, labelled_rows
from lpk._gradients.rows.layouts import Blocks, Rows
from lpk._gradients.rows.outputs import TracedOutput, edge_of


class RowOwners:
    """Finds the `Rows` and the gradients of `outputs`, leaving out those that `losses` do not depend on.

    With `for_other_losses`, the rows are to serve another loss too, which may have a gradient where these have none, as
    beyond a hinge. They are then labelled with such gates made to leak.
    """

    def __init__(self, losses: Tensor, outputs: Sequence[TracedOutput], for_other_losses: bool = False) -> None:
        self._for_other_losses = for_other_losses
        self.losses, self._root = losses, edge_of(losses)
        self.graph = Graph([self._root.node])
        self.outputs = [output for output in outputs if output.edge.node in self.graph.inputs and output.shape.numel()]

    def hold_statistics(self) -> None:
        """Let gradients pass BatchNorm unchanged from now on, since in training mode it mixes the samples' ones."""
        for node in self.graph.nodes(".*BatchNorm.*"):
            node.register_hook(_unmixed)

    def _gradients(self, outputs: list[TracedOutput], weights: Tensor) -> dict[TracedOutput, Tensor]:
        """Return the weighted losses' gradients at `outputs` alone. That spares autograd a third of its work."""
        edges, weights = [output.edge for output in outputs], weights.to(self.losses)
        grads = _torch.gradients_at(edges, self.losses, weights) if edges else ()
        return {o: o.shaped(grad) for o, grad in zip(outputs, grads, strict=True) if grad is not None}

    @cached_property
    def gradients(self) -> dict[TracedOutput, Tensor]:
        """The gradient of the sum of the losses at each output."""
        return self._gradients(self.outputs, torch.ones_like(self.losses))

    @cached_property
    def proved(self) -> dict[TracedOutput, Blocks]:
        """The rows of those outputs for which the graph alone proves them."""
        if (size := len(self.losses)) == 1:
            return dict.fromkeys(self.outputs, Blocks(1))
        strides = self.graph.strides({self._root[:2]: 1}, size)
        found = {o: blocks_at(o.shape, stride, size) for o in self.outputs if (stride := strides.get(o.edge[:2]))}
        return {output: blocks for output, blocks in found.items() if blocks is not None}

    @cached_property
    def rows(self) -> dict[TracedOutput, Rows | None]:
        """The rows of each output, or None for one in which a row has several owners."""
        if len(self.proved) == len(self.outputs):
            return dict(self.proved)
        handles = [node.register_hook(_leaking) for node in self.graph.nodes(GATES)] if self._for_other_losses else []
        unproved = [output for output in self.outputs if output not in self.proved]
        leaders = followers(self.graph, unproved)
        found = self._labelled([output for output in unproved if output not in leaders])
        found |= {o: rows for o, leader in leaders.items() if (rows := found.get(leader)) and rows.before(1)}
        found |= self._labelled([output for output in leaders if output not in found])
        for handle in handles:
            handle.remove()
        return dict(self.proved) | found

    def _labelled(self, outputs: list[TracedOutput]) -> dict[TracedOutput, Rows | None]:
        """The rows of those of the `outputs` that get a gradient, as autograd labels them."""
        if not outputs:
            return {}
        plain = self._gradients(outputs, torch.ones_like(self.losses)) if self._for_other_losses else self.gradients
        asked = [output for output in outputs if output in plain]
        found = labelled_rows(
            [plain[output] for output in asked],
            lambda weights: list(self._gradients(asked, weights).values()),
            len(self.losses),
            narrow_range=torch.float16 in self.graph.dtypes(),
        )
        return dict(zip(asked, found, strict=True))


def _unmixed(inputs: Sequence[Tensor | None], outputs: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return (None if inputs[0] is None else outputs[0], *inputs[1:])


def _leaking(inputs: Sequence[Tensor | None], outputs: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """Let some gradient past a node, as a hook. All of it, and no more, might cancel where the true one does not."""
    arrived = outputs[0]

    def leaked(grad: Tensor | None, share: float) -> Tensor | None:
        if grad is None or arrived is None or grad.shape[: arrived.ndim] != arrived.shape:
            return grad
        return grad.add(arrived.to(grad)[(..., *[None] * (grad.ndim - arrived.ndim))], alpha=share)

    return tuple(leaked(grad, 0.37 * number) for number, grad in enumerate(inputs, 1))
