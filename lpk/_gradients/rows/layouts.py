"""Which elements of a tensor belong to which sample: equal blocks, or a label for each row."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lpk._gradients.forms.terms import Dense, Term

NO_OWNER = -1


def places_within(groups: Tensor) -> Tensor:
    """Count, for each entry of `groups`, how many before it are of the same group."""
    counts = groups.bincount()
    return groups.argsort(stable=True).argsort() - (counts.cumsum(0) - counts)[groups]


class Rows(ABC):
    """Says which parts of a tensor, and of any with the same leading axes, belong to each of `size` samples."""

    size: int

    @abstractmethod
    def before(self, axis: int) -> bool:
        """Whether the axes before `axis` tell the samples apart."""

    @abstractmethod
    def split(self, tensor: Tensor) -> Tensor:
        """Return `tensor` with a new first axis, whose entry i is sample i's part, with all of its axes."""

    @abstractmethod
    def sums(self, tensor: Tensor, shape: Sequence[int]) -> Term | None:
        """Sum each sample's part to `shape`, which has as many axes. Return None if that has no closed form."""

    @abstractmethod
    def owners(self, shape: Sequence[int]) -> Tensor:
        """Return each entry's sample in the batch, or NO_OWNER, for leading axes `shape` that tell samples apart."""

    def places(self, shape: Sequence[int]) -> Tensor:
        """Return `owners`, but numbered among these `size` samples, which may be fewer than the batch has."""
        return self.owners(shape)

    def only(self, tensor: Tensor, sample: int) -> Tensor:
        """Return `tensor` with the parts of all but `sample` set to zero."""
        leading = [1 if self.before(axis) else length for axis, length in enumerate(tensor.shape)]
        return tensor.masked_fill(self.places(leading).to(tensor.device) != sample, 0)

    def leaves_out(self, tensor: Tensor) -> bool:
        """Whether anything but zeros lies in rows that have no owner."""
        return False

    def spread(self, tensor: Tensor) -> Tensor:
        """Widen the first axis from these samples to all of the batch's, with zeros for those absent."""
        return tensor

    def positions(self, tensor: Tensor, width: int) -> Tensor:
        """Regroup a tensor whose last axes hold `width` features, into shape (size, positions, width)."""
        return self.split(tensor).reshape(self.size, -1, width)


@dataclass(frozen=True)
class Blocks(Rows):
    """Rows where samples take turns along `axis`, with `run` entries each. With no axis, one sample has all."""

    size: int
    axis: int | None = None
    run: int = 1

    @staticmethod
    def at(shape: Sequence[int], stride: int, size: int) -> "Blocks | None":
        """Return the blocks where element number e is sample (e // stride) % size's, or None if no axis shows that."""
        below = 1
        for axis in reversed(range(len(shape))):
            if stride % below == 0 and shape[axis] * below % (stride * size) == 0:
                return Blocks(size, axis, stride // below)
            below *= shape[axis] or 1
        return None

    def stride(self, shape: Sequence[int]) -> int:
        return self.run * math.prod(shape[(self.axis or 0) + 1 :])

    def before(self, axis: int) -> bool:
        return self.axis is None or self.axis < axis

    def split(self, tensor: Tensor) -> Tensor:
        if self.axis is None:
            return tensor[None]
        if self.axis == 0 and tensor.shape[0] == self.size * self.run:  # the usual case, in one call
            return tensor.unflatten(0, (self.size, self.run))
        turns = tensor.unflatten(self.axis, (-1, self.size, self.run))
        return turns.movedim(self.axis + 1, 0).flatten(self.axis + 1, self.axis + 2)

    def sums(self, tensor: Tensor, shape: Sequence[int]) -> Term | None:
        if self.axis is not None and shape[self.axis] != 1:
            return None
        return Dense(self.split(tensor).sum_to_size(self.size, *shape).reshape(self.size, -1))

    def positions(self, tensor: Tensor, width: int) -> Tensor:
        is_in_order = self.axis == 0 and tensor.shape[0] == self.size * self.run
        return (tensor if is_in_order else self.split(tensor)).reshape(self.size, -1, width)

    def owners(self, shape: Sequence[int]) -> Tensor:
        return torch.arange(math.prod(shape), device="cpu").view(shape) // self.stride(shape) % self.size


class Labelled(Rows):
    """Rows given by `owners`, which covers a tensor's first axes and has each row's sample in the batch, or NO_OWNER.

    Only samples that own a row count towards `size`. Their parts are padded with zeros to the longest.
    """

    def __init__(self, owners: Tensor, batch_size: int) -> None:
        self._owners, self._batch_size, self._axes = owners, batch_size, owners.ndim
        slots = owners.flatten() - NO_OWNER  # the first is for rows without an owner
        counts = slots.bincount(minlength=batch_size + 1)
        self._samples = counts[1:].nonzero()[:, 0]
        self.size, self.is_complete, self._counts = len(self._samples), not counts[0], counts[1:][self._samples]
        # Each row's place among the samples present; one past the last for a row with no owner.
        places = torch.cat([counts.new_full((1,), self.size), (counts[1:] > 0).cumsum(0) - 1])
        self._places = places.index_select(0, slots).view(owners.shape)

    @cached_property
    def _padded_rows(self) -> tuple[Tensor, Tensor]:
        """The numbers of each sample's rows, shape (size, longest), and the places there that are only padding."""
        places, counts = self._places.flatten(), self._counts
        steps = torch.arange(int(counts.max()), device=places.device)
        padding, starts = steps >= counts[:, None], counts.cumsum(0) - counts
        rows = (starts[:, None] + steps).masked_fill_(padding, 0)
        if not (places[1:] >= places[:-1]).all():  # most batches have each sample's rows after the last one's
            rows = places.argsort(stable=True)[rows]
        return rows, padding.flatten().nonzero()[:, 0]

    def before(self, axis: int) -> bool:
        return self._axes <= axis

    def split(self, tensor: Tensor) -> Tensor:
        if not self._axes:
            return tensor[None]
        (rows, padding), features = self._padded_rows, tensor.shape[self._axes :]
        parts = tensor.reshape(self._places.numel(), -1).index_select(0, rows.flatten())
        parts.index_fill_(0, padding, 0)
        return parts.view(self.size, *[1] * (self._axes - 1), -1, *features)

    def sums(self, tensor: Tensor, shape: Sequence[int]) -> Term:
        leading, features = tuple(shape[: self._axes]), shape[self._axes :]
        rows, slots = tensor.sum_to_size(*self._places.shape, *features), math.prod(leading)
        targets = self._places * slots + torch.arange(slots, device=tensor.device).view(leading)
        sums = tensor.new_zeros((self.size + 1) * slots, math.prod(features))
        sums.index_add_(0, targets.flatten(), rows.reshape(targets.numel(), -1))
        return Dense(sums[: self.size * slots].view(self.size, -1))

    def owners(self, shape: Sequence[int]) -> Tensor:
        return self._expanded(self._owners, shape)

    def places(self, shape: Sequence[int]) -> Tensor:
        return self._expanded(self._places.masked_fill(self._places == self.size, NO_OWNER), shape)

    def _expanded(self, labels: Tensor, shape: Sequence[int]) -> Tensor:
        return labels.view(labels.shape + (1,) * (len(shape) - self._axes)).expand(shape)

    def leaves_out(self, tensor: Tensor) -> bool:
        return not self.is_complete and bool(tensor[self._places == self.size].any())

    def spread(self, tensor: Tensor) -> Tensor:
        if self.size == self._batch_size:
            return tensor
        return tensor.new_zeros(self._batch_size, *tensor.shape[1:]).index_copy_(0, self._samples, tensor)


def by_sample(places: Tensor, size: int, *tensors: Tensor) -> list[Tensor]:
    """Regroup `tensors` into shape (size, positions, width). `places` names the samples along their first axis."""
    if torch.equal(places, torch.arange(size, device=places.device)):
        return [tensor.reshape(size, -1, tensor.shape[-1]) for tensor in tensors]
    if not (rows := Labelled(places.to(tensors[0].device), size)).size:
        return [tensor.new_zeros(size, 1, tensor.shape[-1]) for tensor in tensors]
    return [rows.spread(rows.positions(tensor, tensor.shape[-1])) for tensor in tensors]
