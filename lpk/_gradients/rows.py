"""Which elements of a tensor belong to which sample."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """Samples run along `axis`; None means that there is one sample and all is its own.

    `order` says how that axis holds them: "plain" for one entry each, "blocks" for a flattened
    (samples, positions), and "interleaved" for a flattened (positions, samples).
    """

    axis: int | None
    order: str = "plain"

    def fits(self, shape: torch.Size, size: int) -> bool:
        if self.axis is None:
            return size == 1
        return shape[self.axis] == size if self.order == "plain" else shape[self.axis] % size == 0


@dataclass(frozen=True)
class Rows:
    """A layout for a batch of `size` samples."""

    layout: Layout
    size: int

    def before(self, axis: int) -> bool:
        """Whether samples run along an axis before `axis`."""
        return self.layout.axis is None or self.layout.axis < axis

    def split(self, tensor: Tensor) -> Tensor:
        """A view with a new first axis: entry i is sample i's part of `tensor`, with all of its axes."""
        axis = self.layout.axis
        if axis is None:
            return tensor[None]
        if self.layout.order == "interleaved":
            return tensor.unflatten(axis, (-1, self.size)).movedim(axis + 1, 0)
        return tensor.unflatten(axis, (self.size, -1)).movedim(axis, 0)

    def positions(self, tensor: Tensor, width: int) -> Tensor:
        """Shape (samples, positions, width), for a tensor whose last axes hold `width` features."""
        if self.layout.axis == 0 and self.layout.order != "interleaved":
            return tensor.reshape(self.size, -1, width)
        return self.split(tensor).reshape(self.size, -1, width)

    def only(self, tensor: Tensor, sample: int) -> Tensor:
        """`tensor` with every other sample's part set to zero."""
        masked = torch.zeros_like(tensor)
        self.split(masked)[sample] = self.split(tensor)[sample]
        return masked


def find_layout(plain: Tensor, weighted: Tensor, weights: Tensor, tolerance: float) -> Layout | None:
    """The layout under which weighting sample i's loss by weights[i] turns gradient `plain` into `weighted`."""
    size = len(weights)
    if size == 1:
        return Layout(None)
    layouts = [
        Layout(axis, order)
        for axis, length in enumerate(plain.shape)
        if length and length % size == 0
        for order in (("plain",) if length == size else ("blocks", "interleaved"))
    ]
    plain, weighted, weights = plain.cpu().double(), weighted.cpu().double(), weights.cpu()
    matching = []
    for layout in layouts:
        rows = Rows(layout, size)
        expected = rows.split(plain).reshape(size, -1) * weights[:, None]
        if (expected - rows.split(weighted).reshape(size, -1)).norm() <= tolerance * expected.norm():
            matching.append(layout)
    return matching[0] if len(matching) == 1 else None
