"""Finding the values of single samples in a batch, where they may be stacked, padded, joined, listed or cast."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from lpk._data.batches import leaves
from lpk._storage.plain import raw_bytes

_T = TypeVar("_T")
Path = tuple[Any, ...]
# Between samples that are joined there may be a few special tokens, and after the last some padding.
_MOST_GAP_BYTES = 64
_LEAST_FILLED = 0.75
# Text is compared as a tensor of its code points, in a dtype that data does not come in.
_TEXT = torch.uint32


def quietly(work: Callable[[], _T]) -> _T | None:
    """Data of a kind that cannot be compared must not end loading."""
    try:
        return work()
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


@dataclass(frozen=True)
class Arrangement:
    """The part of a batch at `path`, as a row for each sample; or as one row that holds them all, end to end."""

    path: Path
    rows: Sequence[Tensor] | Tensor

    def rivals(self, other: "Arrangement") -> bool:
        """Whether it may be the same data as `other`, after some arithmetic. A mask may not."""
        first = self.rows[0]
        alike = len(self.rows) == len(other.rows) and first.shape == other.rows[0].shape
        return alike and first.is_floating_point() and not ((first == 0) | (first == 1)).all()


@dataclass(frozen=True)
class Match:
    """`keys` are those of `field`, in the order in which `part` has them."""

    field: "Field"
    part: Arrangement
    keys: list[bytes]

    @property
    def is_permutation(self) -> bool:
        return Counter(self.keys) == Counter(self.field.keys)

    def shows_moved_labels(self) -> bool:
        """Another column may hold the same few numbers by chance, and the labels may have been renamed."""
        names = [path[-1] for path in (self.field.path, self.part.path) if path and isinstance(path[-1], str)]
        if len(names) == 2 and not (names[0].startswith(names[1]) or names[1].startswith(names[0])):
            return False
        classes = len(set(self.keys))
        return len(set(zip(self.field.keys, self.keys, strict=True))) > classes or classes > 3


class Field:
    """The value at `path` of each sample. `keys` are their bytes."""

    def __init__(self, path: Path, values: list[Tensor]) -> None:
        self.path, self._values, self._cast = path, values, dict[torch.dtype, list[bytes]]()
        self.keys = self._as(values[0].dtype)
        self._is_scalar = all(value.numel() == 1 for value in values)
        self.is_label = self._is_scalar and all(float(value).is_integer() for value in values)
        self.holds_data = not self.is_label and values[0].dtype != _TEXT

    def _as(self, dtype: torch.dtype) -> list[bytes]:
        if dtype not in self._cast:
            self._cast[dtype] = [_bytes(value.to(dtype)) for value in self._values]
        return self._cast[dtype]

    def best_match(self, parts: Iterable[Arrangement]) -> Match | None:
        """A part that has the samples in their order, or else the one that has the most of them."""
        best, most = None, 1
        for part in parts:
            match = Match(self, part, [self.keys[place] for place in self._places_in(part.rows)])
            if match.keys == self.keys:
                return match
            if (distinct := len(set(match.keys))) > most:
                best, most = match, distinct
        return best

    def _places_in(self, rows: Sequence[Tensor] | Tensor) -> list[int]:
        first, own = rows[0], self._values[0]
        loses_digits = own.is_floating_point() and not first.is_floating_point() and not self.is_label
        only_one_is_text = (own.dtype == _TEXT) != (first.dtype == _TEXT)
        if loses_digits or only_one_is_text or (self._is_scalar and first.numel() > 1):
            return []
        values = self._as(first.dtype)
        if len(set(values)) < len(set(self.keys)):
            return []
        return _end_to_end(_bytes(first), values) if len(rows) == 1 else _row_by_row(rows, values)


def _bytes(tensor: Tensor) -> bytes:
    return raw_bytes(tensor).tobytes()


def _each_row(rows: Sequence[Tensor] | Tensor) -> list[bytes]:
    """A tensor may have a row for each of many thousand nodes or tokens, so it is converted at once."""
    if isinstance(rows, Tensor):
        return [row.tobytes() for row in raw_bytes(rows).reshape(len(rows), -1)]
    return list(map(_bytes, rows))


def _row_by_row(rows: Sequence[Tensor] | Tensor, values: list[bytes]) -> list[int]:
    """A row is the longest sample that it holds, whatever is around it."""
    first = _bytes(rows[0])
    if not any(value in first for value in values):
        return []
    contents = _each_row(rows)
    no_repeats = len(rows) == len(values) and len(set(contents)) >= len(set(values))
    if no_repeats and all(value in content for value, content in zip(values, contents, strict=True)):
        return list(range(len(rows)))
    longest_first = sorted(range(len(values)), key=lambda place: -len(values[place]))
    places = []
    for content in contents:
        if (place := next((place for place in longest_first if values[place] in content), None)) is None:
            return []
        places.append(place)
    # Rows that differ are not one sample twice: one was edited, and holds a short sample by chance.
    return places if len(set(places)) == len(set(contents)) else []


def _end_to_end(content: bytes, values: list[bytes]) -> list[int]:
    """Where one sample is the start of another, the joined values do not show their order."""
    if any(later.startswith(earlier) for earlier, later in itertools.pairwise(sorted(set(values)))):
        return []
    places, position = list[int](), 0
    while (found := _next_sample(content, position, values, expected=len(places))) is not None:
        start, place = found
        places.append(place)
        position = start + len(values[place])
    filled = sum(len(values[place]) for place in places)
    # A sample that is not found was dropped only if there is no room for it; otherwise it may have been edited.
    all_found = Counter(values[place] for place in places) == Counter(values)
    return places if filled == len(content) or (all_found and position >= _LEAST_FILLED * len(content)) else []


def _next_sample(content: bytes, position: int, values: list[bytes], expected: int) -> tuple[int, int] | None:
    """Where it starts, and its place among the `values`."""
    if expected < len(values) and content.startswith(values[expected], position):
        return position, expected
    starts = (content.find(value, position, position + len(value) + _MOST_GAP_BYTES) for value in values)
    return min(((start, place) for place, start in enumerate(starts) if start >= 0), default=None)


def _parts(tree: Any) -> Iterator[tuple[Path, Tensor | None]]:
    """Each leaf as a tensor, or None. A tuple of plain values, or a list with text in it, is taken apart."""
    for path, leaf in leaves(tree):
        if isinstance(leaf, Tensor):
            yield path, leaf.detach().to_dense()
        elif isinstance(leaf, str):  # with a mark at each end, so that no text is part of another
            yield path, torch.frombuffer(bytearray(f"\0{leaf}\0".encode("utf-32-le", "replace")), dtype=_TEXT)
        elif isinstance(leaf, tuple) or isinstance(leaf, list) and any(isinstance(item, str) for item in leaf):
            yield from (((*path, place), tensor) for place, item in enumerate(leaf) for _, tensor in _parts(item))
        elif leaf is not None:
            yield path, quietly(lambda: torch.from_numpy(np.array(leaf)))  # noqa: B023


def fields_of(samples: list[Any]) -> list[Field | None]:
    """None stands for one that cannot be read, or that some samples lack."""
    parts = [dict(_parts(sample)) for sample in samples]
    paths = dict.fromkeys(itertools.chain(*parts))
    columns = {path: [value for sample in parts if (value := sample.get(path)) is not None] for path in paths}
    return [Field(path, column) if len(column) == len(samples) else None for path, column in columns.items()]


def arrangements(batch: Any, size: int) -> Iterator[Arrangement]:
    """For a batch that was made from `size` samples."""
    lists: dict[Path, list[Tensor]] = {}
    for path, tensor in _parts(batch):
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
