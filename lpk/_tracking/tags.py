"""What a forward pass leaves on the nodes of the user's graph, for the backward pass to find.

A tag goes when its node does. It must not refer to that node: Python cannot collect a cycle through the graph.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from lpk._errors import LPKError
from lpk._gradients.calls import Call, Output, OutputKey
from lpk._gradients.graph import Graph
from lpk._tracking.batch_matcher import TrainingBatch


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


@dataclass(frozen=True)
class Tag:
    """An output of `origin`, at `position` among its node's. `batch` may be the mistake of having none."""

    batch: TrainingBatch | LPKError
    origin: Call | ModuleCall
    key: OutputKey
    shape: torch.Size
    position: int


class Tagger:
    """Several trackers may follow one pass, and each sees its own tags."""

    def __init__(self) -> None:
        self._key = object()

    def tag(self, output: Output, origin: Call | ModuleCall, batch: TrainingBatch | LPKError) -> None:
        tag = Tag(batch, origin, output.key, output.shape, output.edge.output_nr)
        node: Any = output.edge.node
        node.metadata.setdefault(self._key, []).append(tag)

    def tags_in(self, graph: Graph) -> dict[Output, Tag]:
        tagged = [(node, tag) for node in graph.inputs for tag in node.metadata.get(self._key, ())]
        return {Output(tag.key, tag.shape, GradientEdge(node, tag.position)): tag for node, tag in tagged}

    def remove_from(self, graph: Graph) -> None:
        """Or a `loss` that the user keeps would keep the calls' inputs."""
        for node in graph.inputs:
            node.metadata.pop(self._key, None)
