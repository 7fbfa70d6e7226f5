"""What a forward pass leaves on the nodes of the user's graph, for the backward pass to find.

A tag goes when its node does. It must not refer to that node: Python cannot collect a cycle through the graph.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from lpk._data.batches import leaves
from lpk._errors import LPKError
from lpk._gradients.rows.graph import Graph
from lpk._gradients.rows.outputs import OutputKey, TracedOutput
from lpk._gradients.tracing.calls import LayerCall
from lpk._tracking.batches.matcher import TrainingBatch
from lpk._weights import rounding_tolerance


@dataclass(frozen=True, eq=False)
class ModuleCall:
    """One call of an outermost module: its detached arguments and a copy of its `result`. `number` counts them.

    `unchanged` says that nothing wrote to the result before it was copied. The random states are empty for a module
    inside one that the self-check knows.
    """

    module: str
    args: Any
    kwargs: Any
    result: Any
    random_before: list[Tensor]
    random_after: list[Tensor]
    unchanged: bool
    number: int
    autocast: torch.dtype | None

    def returned(self, key: OutputKey) -> Tensor:
        return dict(leaves(self.result, objects=False))[key.place]

    def had(self, args: Any, kwargs: Any, only_activations: bool = False) -> bool:
        """Whether the tensors among these arguments are as the live call's were."""
        live = dict(leaves((self.args, self.kwargs)))
        return all(
            same_values(leaf, live[path])
            for path, leaf in leaves((args, kwargs))
            if isinstance(leaf, Tensor) and isinstance(live.get(path), Tensor)
            if leaf.grad_fn is not None or not only_activations
        )


def same_values(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are equal within rounding: some kernels add in another order each time."""
    if a.shape != b.shape:
        return False
    floating = a.is_floating_point() and b.is_floating_point()
    tolerance = rounding_tolerance(max(torch.finfo(t.dtype).eps for t in (a, b))) if floating else 0.0
    a, b = a.detach().to_dense(), b.to_dense().to(a)
    if (equal := torch.equal(a, b)) or not floating:
        return equal
    return torch.allclose(a, b, tolerance, tolerance * float(b.nan_to_num(0, 0, 0).abs().mean()), equal_nan=True)


@dataclass(frozen=True)
class Tag:
    """An output of `origin`, at `position` among its node's. `batch` may be the mistake of having none."""

    batch: TrainingBatch | LPKError
    origin: LayerCall | ModuleCall
    key: OutputKey
    shape: torch.Size
    position: int


class Tagger:
    """Leaves tags on nodes and finds them again. Several trackers may follow one pass, and each sees its own."""

    def __init__(self) -> None:
        self._key = object()

    def tag(self, output: TracedOutput, origin: LayerCall | ModuleCall, batch: TrainingBatch | LPKError) -> None:
        tag = Tag(batch, origin, output.key, output.shape, output.edge.output_nr)
        node: Any = output.edge.node
        node.metadata[self._key] = [*node.metadata.get(self._key, ()), tag]

    def tags_in(self, graph: Graph) -> dict[TracedOutput, Tag]:
        tagged = [
            (node, tag) for node in graph.inputs if self._key in node.metadata for tag in node.metadata[self._key]
        ]
        return {TracedOutput(tag.key, tag.shape, GradientEdge(node, tag.position)): tag for node, tag in tagged}

    def remove_from(self, graph: Graph) -> None:
        """Take the tags off `graph`, or a `loss` that the user keeps would keep the calls' inputs."""
        for node in graph.inputs:
            if self._key in node.metadata:
                del node.metadata[self._key]
