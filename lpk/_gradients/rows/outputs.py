"""The tensors of a pass whose rows are given owners: what calls and modules return."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lpk import _torch


class OutputKey(NamedTuple):
    """What stays the same about an output from pass to pass."""

    maker: Any  # a torch function, or a module's name
    parameters: tuple[str, ...]
    place: Any  # which of the maker's outputs this is
    ndim: int


@dataclass(frozen=True, eq=False)
class TracedOutput:
    """A tensor that a call or a module returned. `edge` is where its gradient arrives in the autograd graph."""

    key: OutputKey
    shape: torch.Size
    edge: GradientEdge

    @staticmethod
    def of(tensor: Tensor, key: OutputKey, sources: Collection[int]) -> "TracedOutput":
        if (node := tensor.grad_fn) is not None and type(node).__name__ == "ToCopyBackward0":
            # Mixed precision hands back a cast of the output, while the loss may have been taken from the original.
            original, position = node.next_functions[0]
            if original is not None and original.next_functions:
                return TracedOutput(key, tensor.shape, GradientEdge(original, position))
        # An in-place change to a view takes the view's node out of the graph, so its base's is used instead.
        base = _torch.view_base(tensor)
        if base is None or base.grad_fn is None or id(base) in sources or not _is_all_of(tensor, base):
            base = tensor
        return TracedOutput(key, tensor.shape, edge_of(base))

    def shaped(self, grad: Tensor) -> Tensor:
        """The gradient that arrived at the `edge`, dense and in this output's shape."""
        is_ready = grad.layout is torch.strided and grad.shape == self.shape
        return grad if is_ready else grad.to_dense().reshape(self.shape)


def edge_of(tensor: Tensor) -> GradientEdge:
    """Where the gradient of `tensor` arrives. Only a leaf and a function written in Python need torch's help."""
    if (node := tensor.grad_fn) is None or isinstance(node, BackwardCFunction):
        return get_gradient_edge(tensor)
    return GradientEdge(node, tensor.output_nr)


def _is_all_of(view: Tensor, base: Tensor) -> bool:
    return base.numel() == view.numel() and base.is_contiguous() and view.is_contiguous()
