"""Finding the values of single samples in a batch, where they may be stacked, padded, joined, listed or cast."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lpk._data.batches import leaves
from lpk._data.byte_search import SampleBytes
from lpk._storage.plain import raw_bytes

Path = tuple[Any, ...]
# What is raised for data of a kind that cannot be compared. It must not end loading.
UNREADABLE = (TypeError, ValueError, RuntimeError, OverflowError)
# Text is compared as a tensor of its code points, in a dtype that data does not come in.
_TEXT = torch.uint32


@dataclass(frozen=True)
class Arrangement:
    """The part of a batch at `path`, as a row for each sample; or as one row that holds them all, end to end."""

    path: Path
    rows: Sequence[Tensor] | Tensor

    def rivals(self, other: "Arrangement") -> bool:
        """Whether this part may be the same data as `other`, after some arithmetic. A mask may not."""
        first = self.rows[0]
        alike = len(self.rows) == len(other.rows) and first.shape == other.rows[0].shape
        return alike and first.is_floating_point() and not ((first == 0) | (first == 1)).all()


@dataclass(frozen=True)
class Match:
    """A field that was found in a `part` of the batch. `keys` are the field's, in the order that the part has."""

    field: "Field"
    part: Arrangement
    keys: list[int]

    def shows_moved_labels(self) -> bool:
        """Whether these are moved labels, and neither renamed ones nor a column with the same few numbers by chance."""
        names = [path[-1] for path in (self.field.path, self.part.path) if path and isinstance(path[-1], str)]
        if len(names) == 2 and not (names[0].startswith(names[1]) or names[1].startswith(names[0])):
            return False
        classes = len(set(self.keys))
        return len(set(zip(self.field.keys, self.keys, strict=True))) > classes or classes > 3


class Field:
    """A copy of each sample's value at `path`. Samples have equal `keys` if their values are equal."""

    def __init__(self, path: Path, values: list[Tensor]) -> None:
        self._dtype = next((value.dtype for value in values if value.is_floating_point()), values[0].dtype)
        self._copies, self._sizes = [_copy(value, self._dtype) for value in values], [value.numel() for value in values]
        self._cast = {self._dtype: SampleBytes(self._copies, self._dtype.itemsize)}
        self.path, self.keys, self._is_scalar = path, self._cast[self._dtype].keys, set(self._sizes) == {1}
        self.is_label = self._is_scalar and all(float(value).is_integer() for value in values)
        self.holds_data = not self.is_label and self._dtype != _TEXT

    def matches(self, parts: Iterable[Arrangement]) -> list[Match]:
        """The first part that has the samples in their order; or else all parts that have at least two of them."""
        found = []
        for part in parts:
            match = Match(self, part, self._keys_in(part.rows))
            if match.keys == self.keys:
                return [match]
            if len(set(match.keys)) > 1:
                found.append(match)
        return found

    def _keys_in(self, rows: Sequence[Tensor] | Tensor) -> list[int]:
        """The keys of the samples that `rows` hold, in their order there. Empty if they hold anything else."""
        first = rows[0]
        loses_digits = self._dtype.is_floating_point and not first.is_floating_point() and not self.is_label
        only_one_is_text = (self._dtype == _TEXT) != (first.dtype == _TEXT)
        if loses_digits or only_one_is_text or not self._fits(len(rows), first.numel()):
            return []
        if (samples := self._as(first.dtype)).keys != self.keys:  # the cast has made some samples alike
            return []
        if len(rows) == 1:
            return samples.end_to_end(raw_bytes(first))
        if not samples.any_in(bytes(raw_bytes(first))):
            return []
        if isinstance(rows, Tensor):  # it may have a row for each of many thousand tokens, so it is converted at once
            return samples.row_by_row(list(raw_bytes(rows).reshape(len(rows), -1)))
        return samples.row_by_row(list(map(raw_bytes, rows)))

    def _fits(self, rows: int, row_size: int) -> bool:
        """Whether such rows can hold the samples. A few that the samples just fill are joined sideways, like edges."""
        if self._is_scalar:
            return row_size == 1 and (rows == len(self.keys) or not self.is_label)
        sideways = 1 < rows < len(self.keys) / 2 and rows * row_size == sum(self._sizes)
        return row_size >= min(self._sizes) and not sideways

    def _as(self, dtype: torch.dtype) -> SampleBytes:
        if dtype not in self._cast:
            values = [copy and _copy(torch.frombuffer(copy, dtype=self._dtype), dtype) for copy in self._copies]
            self._cast[dtype] = SampleBytes(values, dtype.itemsize)
        return self._cast[dtype]


def _copy(value: Tensor, dtype: torch.dtype) -> bytearray:
    """The bytes of `value` as `dtype`, in one pass from any device."""
    if content := bytearray(value.numel() * dtype.itemsize):
        torch.frombuffer(content, dtype=dtype).view_as(value).copy_(value)
    return content


def _leaf_tensors(tree: Any) -> Iterator[tuple[Path, Tensor | None]]:
    """Each leaf as a tensor, or None. A tuple of plain values, or a list with text in it, is taken apart."""
    for path, leaf in leaves(tree):
        if isinstance(leaf, Tensor):
            yield path, leaf.detach().to_dense()
        elif isinstance(leaf, str):  # with a mark at each end, so that no text is part of another
            yield path, torch.frombuffer(bytearray(f"\0{leaf}\0".encode("utf-32-le", "replace")), dtype=_TEXT)
        elif isinstance(leaf, tuple) or isinstance(leaf, list) and any(isinstance(item, str) for item in leaf):
            yield from (((*path, n), tensor) for n, item in enumerate(leaf) for _, tensor in _leaf_tensors(item))
        elif leaf is not None:
            try:
                array = np.require(np.asarray(leaf), requirements="W")  # torch takes no read-only array
                yield path, torch.from_numpy(array.ravel()).view(array.shape)
            except UNREADABLE:
                yield path, None


def fields_of(samples: list[Any]) -> list[Field | None]:
    """A field for each leaf of the samples, or None for a leaf that cannot be read or that some samples lack."""
    parts = [dict(_leaf_tensors(sample)) for sample in samples]
    paths = dict.fromkeys(itertools.chain(*parts))
    columns = {path: [value for sample in parts if (value := sample.get(path)) is not None] for path in paths}
    return [Field(path, column) if len(column) == len(samples) else None for path, column in columns.items()]


def arrangements(batch: Any, size: int) -> Iterator[Arrangement]:
    """Each way in which the tensors and lists of a batch may hold the `size` samples that it was made from."""
    lists: dict[Path, list[Tensor]] = {}
    for path, tensor in _leaf_tensors(batch):
        if tensor is not None:
            for place in (place for place, key in enumerate(path) if isinstance(key, int)):
                lists.setdefault((*path[:place], None, *path[place + 1 :]), []).append(tensor)
            if tensor.ndim and tensor.numel():
                yield from (Arrangement(path, rows) for rows in _as_rows(tensor, size))
    for path, rows in lists.items():
        if len(rows) > 1 and len({(row.dtype, row.ndim) for row in rows}) == 1:
            yield Arrangement(path, rows)


def _as_rows(tensor: Tensor, size: int) -> Iterator[Sequence[Tensor] | Tensor]:
    yield from (tensor, [tensor])
    if tensor.ndim > 1 and tensor.shape[1] == size:  # time first
        yield tensor.transpose(0, 1)
    if len(tensor) > size and len(tensor) % size == 0:  # pairs: side by side, or all first halves first
        yield from (tensor.unflatten(0, (size, -1)), tensor.unflatten(0, (-1, size)).transpose(0, 1))
