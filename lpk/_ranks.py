"""The processes that share one piece of work. With a single process every operation is the identity."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lpk._plain import from_plain, to_plain

_T = TypeVar("_T")


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls in the same order."""

    group: Any = None
    rank: int = 0
    size: int = 1

    @staticmethod
    def of(group: Any = None) -> "Ranks":
        """The ranks of a process group, by default of the whole job."""
        if not dist.is_available() or not dist.is_initialized():
            return Ranks()
        return Ranks(group, dist.get_rank(group), dist.get_world_size(group))

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        device = "cuda" if dist.get_backend(self.group) == "nccl" else tensor.device
        total = tensor.to(device, memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(total, group=self.group)
        return total.to(tensor.device)

    def gather(self, value: _T, device: torch.device | str = "cpu") -> list[_T]:
        """Every rank's `value`, which must be something that `to_plain` takes."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, to_plain(value, lambda t: t.detach().to("cpu", copy=True)), group=self.group)
        return [from_plain(item, lambda tensor: tensor.to(device)) for item in values]

    def first(self, value: _T, device: torch.device | str = "cpu") -> _T:
        """The `value` of rank 0."""
        return self.gather(value if self.rank == 0 else None, device)[0]  # type: ignore[return-value]

    def map(self, function: Callable[[int], _T], count: int, device: torch.device | str = "cpu") -> Iterator[_T]:
        """`function` of 0 ... count - 1, in order and on every rank; each is computed by one rank."""
        for start in range(0, count, self.size):
            index = start + self.rank
            yield from self.gather(function(index) if index < count else None, device)[: count - start]  # type: ignore[misc]
