"""The tensors of a pass whose rows are given owners: what calls and modules return."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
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
        if base is None or base.grad_fn is None or id(base) in sources:
            base = tensor
        whole = base.numel() == tensor.numel() and base.is_contiguous() and tensor.is_contiguous()
        return TracedOutput(key, tensor.shape, get_gradient_edge(base if whole else tensor))
