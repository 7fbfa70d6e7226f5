"""Finding the values of single samples in a batch, where they may be stacked, padded, joined, listed or cast."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from lpk._gradients.batches import leaves
from lpk._plain import raw_bytes

_T = TypeVar("_T")
# Part of a batch, as a row for each sample; or as one row that holds them all, end to end.
Arrangement = Sequence[Tensor] | Tensor
# Between samples that are joined there may be a few special tokens, and after the last some padding.
_MOST_GAP_BYTES = 64
_LEAST_FILLED = 0.75


def quietly(work: Callable[[], _T]) -> _T | None:
    """Data of a kind that cannot be compared must not end loading."""
    try:
        return work()
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


class Field:
    """One value of each sample. `keys` are their bytes."""

    def __init__(self, values: list[Tensor]) -> None:
        self._values, self._cast = values, dict[torch.dtype, list[bytes]]()
        self.keys = self._as(values[0].dtype)
        self._is_scalar = all(value.numel() == 1 for value in values)
        # A label is weak evidence: another column may hold the same numbers by chance.
        self.is_label = self._is_scalar and not values[0].is_floating_point()

    def _as(self, dtype: torch.dtype) -> list[bytes]:
        if dtype not in self._cast:
            self._cast[dtype] = [_bytes(value.to(dtype)) for value in self._values]
        return self._cast[dtype]

    def best_match(self, candidates: Iterable[Arrangement]) -> list[bytes]:
        """The keys in the order of the batch: their own if some part has it, or else that of the fullest part."""
        best: list[bytes] = []
        for rows in candidates:
            if (found := [self.keys[place] for place in self._places_in(rows)]) == self.keys:
                return found
            if len(set(found)) > max(1, len(set(best))):
                best = found
        return best

    def _places_in(self, rows: Arrangement) -> list[int]:
        first = rows[0]
        loses_digits = self._values[0].is_floating_point() and not first.is_floating_point()
        if loses_digits or self._is_scalar and first.numel() > 1 or first.dtype == torch.bool != self._values[0].dtype:
            return []
        values = self._as(first.dtype)
        if len(set(values)) < len(set(self.keys)):
            return []
        return _end_to_end(_bytes(first), values) if len(rows) == 1 else _row_by_row(rows, values)


def _bytes(tensor: Tensor) -> bytes:
    return raw_bytes(tensor).tobytes()


def _row_by_row(rows: Arrangement, values: list[bytes]) -> list[int]:
    """A row is the longest sample that it holds, whatever is around it."""
    if not any(value in first for first in [_bytes(rows[0])] for value in values):
        return []
    contents = [_bytes(row) for row in rows]
    if (
        len(rows) == len(values)
        and len(set(contents)) >= len(set(values))
        and all(map(bytes.__contains__, contents, values))
    ):
        return list(range(len(rows)))
    longest_first = sorted(range(len(values)), key=lambda place: -len(values[place]))
    places = []
    for content in contents:
        if (place := next((place for place in longest_first if values[place] in content), None)) is None:
            return []
        places.append(place)
    return places


def _end_to_end(content: bytes, values: list[bytes]) -> list[int]:
    """Where one sample is the start of another, the joined values do not show their order."""
    if any(later.startswith(earlier) for earlier, later in itertools.pairwise(sorted(set(values)))):
        return []
    places, position = list[int](), 0
    while True:
        expected = (
            [len(places)] if len(places) < len(values) and content.startswith(values[len(places)], position) else []
        )
        ends = {p: position + len(values[p]) + _MOST_GAP_BYTES for p in expected or range(len(values))}
        if not (starts := [(at, p) for p, end in ends.items() if (at := content.find(values[p], position, end)) >= 0]):
            return places if position >= _LEAST_FILLED * len(content) else []
        start, place = min(starts)
        places.append(place)
        position = start + len(values[place])


def _parts(tree: Any) -> Iterator[tuple[tuple[Any, ...], Tensor | None]]:
    """Each leaf as a tensor, or None. A tuple of plain values, or a list with text in it, is taken apart."""
    for path, leaf in leaves(tree):
        if isinstance(leaf, Tensor):
            yield path, leaf.detach().to_dense()
        elif isinstance(leaf, str):  # with a mark at each end, so that no text is part of another
            yield path, torch.frombuffer(bytearray(b"\0%b\0" % leaf.encode(errors="replace")), dtype=torch.uint8)
        elif isinstance(leaf, tuple) or isinstance(leaf, list) and any(isinstance(item, str) for item in leaf):
            yield from (((*path, place), tensor) for place, item in enumerate(leaf) for _, tensor in _parts(item))
        elif leaf is not None:
            yield path, quietly(lambda: torch.from_numpy(np.array(leaf)))  # noqa: B023


def fields_of(samples: list[Any]) -> list[Field | None]:
    """None stands for one that cannot be read, or that some samples lack."""
    parts = [dict(_parts(sample)) for sample in samples]
    paths = dict.fromkeys(itertools.chain(*parts))
    columns = ([value for sample in parts if (value := sample.get(path)) is not None] for path in paths)
    return [Field(column) if len(column) == len(samples) else None for column in columns]


def arrangements(batch: Any, size: int) -> Iterator[Arrangement]:
    """For a batch that was made from `size` samples."""
    lists: dict[Any, list[Tensor]] = {}
    for path, tensor in _parts(batch):
        if tensor is None:
            continue
        for place in (place for place, key in enumerate(path) if isinstance(key, int)):
            lists.setdefault((path[:place], path[place + 1 :]), []).append(tensor)
        if not tensor.ndim or not tensor.numel():
            continue
        yield from (tensor, [tensor])
        if tensor.ndim > 1 and tensor.shape[1] == size:  # time first
            yield tensor.transpose(0, 1)
        if len(tensor) > size and len(tensor) % size == 0:  # pairs: side by side, or all first halves first
            yield from (tensor.unflatten(0, (size, -1)), tensor.unflatten(0, (-1, size)).transpose(0, 1))
    yield from (rows for rows in lists.values() if len(rows) > 1)
