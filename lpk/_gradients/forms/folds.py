"""Shortening one axis of a gradient by adding its entries, each with a sign, into fewer slots."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Fold:
    """Adds entry i, times `signs[i]`, into slot `slots[i]` of `size`. Without `slots`, each entry keeps its place."""

    signs: Tensor
    slots: Tensor | None
    size: int

    @property
    def length(self) -> int:
        return len(self.signs)

    def __call__(self, tensor: Tensor, axis: int) -> Tensor:
        """A new tensor in which `axis`, counted from the end, has `size` entries in place of `length`."""
        signed = tensor * self.signs.to(tensor.dtype).view(-1, *[1] * (-1 - axis))
        if self.slots is None:
            return signed
        shape = list(tensor.shape)
        shape[axis] = self.size
        return tensor.new_zeros(shape).index_add_(axis, self.slots, signed)
