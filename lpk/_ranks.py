"""The processes that share one piece of work. With a single process every operation is the identity."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lpk._errors import LPKError
from lpk._storage.plain import from_plain, to_plain
from lpk._torch.devices import as_current, moved

_T = TypeVar("_T")


class AnotherRankFailed(LPKError):
    """Another rank could not go on. All ranks have been told, so none need report it."""


@dataclass(frozen=True)
class Ranks:
    """The processes of a group, and this one's place among them. All must make the same calls in the same order.

    A rank that cannot go on calls `report_failure` in place of its next call, and that call raises on the others.
    Under a backend that takes nothing from the CPU, such as NCCL, messages go through `device`, which is the model's.
    """

    group: Any = None
    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")

    @staticmethod
    def of(group: Any = None, model: nn.Module | None = None) -> "Ranks":
        """The ranks of a process group, by default of the whole job."""
        if not dist.is_available() or not dist.is_initialized():
            return Ranks()
        devices = [p.device for p in itertools.islice(model.parameters(), 1)] if isinstance(model, nn.Module) else []
        return Ranks(group, dist.get_rank(group), dist.get_world_size(group), *devices)

    @property
    def needs_a_device(self) -> bool:
        return self.size > 1 and self._carrier(torch.device("cpu")).type != "cpu"

    def _carrier(self, own: torch.device) -> torch.device:
        """The device from which to send what lies on `own`. The current one is the last resort: few scripts set it."""
        kinds = [entry.partition(":")[0] for entry in dist.get_backend_config(self.group).split(",")]  # "cuda:nccl"
        return next((device for device in (own, self.device) if device.type in kinds), torch.device(kinds[0]))

    def confirm(self) -> None:
        """Raise unless every rank has come this far."""
        if self.size > 1 and self._all_reduced(torch.zeros(1, device="cpu")):
            raise AnotherRankFailed("another rank could not go on; its warning has the reason.")

    def report_failure(self) -> None:
        if self.size > 1:
            self._all_reduced(torch.ones(1, device="cpu"))

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        self.confirm()
        return self._all_reduced(tensor)

    def _all_reduced(self, tensor: Tensor) -> Tensor:
        total = tensor.to(self._carrier(tensor.device), memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(total, group=self.group)
        return total.to(tensor.device)

    def gather(self, value: _T, device: torch.device | str = "cpu") -> list[_T]:
        """Every rank's `value`, which must be something that `to_plain` takes."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        message = to_plain(value)
        self.confirm()
        with as_current(self._carrier(torch.device("cpu"))):
            dist.all_gather_object(values, message, group=self.group)
        return [from_plain(item, lambda tensor: moved(tensor, device)) for item in values]

    def first(self, value: _T, device: torch.device | str = "cpu") -> _T:
        """The `value` of rank 0."""
        return self.gather(value if self.rank == 0 else None, device)[0]  # type: ignore[return-value]

    def map(self, function: Callable[[int], _T], count: int, device: torch.device | str = "cpu") -> Iterator[_T]:
        """`function` of 0 ... count - 1, in order and on every rank; each is computed by one rank."""
        for start in range(0, count, self.size):
            index = start + self.rank
            yield from self.gather(function(index) if index < count else None, device)[: count - start]  # type: ignore[misc]
