"""Finding the bytes of samples among those of a batch. A sample is found only where all its bytes are.

Samples may be large, so none is hashed: they are sorted and compared, which ends at the first byte that differs.
"""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np

# Between samples that are joined there may be a few special tokens, and after the last some padding.
_MOST_GAP_BYTES, _LEAST_FILLED = 64, 0.75
_PIECE_BYTES = 32


class SampleBytes:
    """The samples' `values`, `width` bytes to an element. A sample's *key* is the first place that has its value."""

    def __init__(self, values: list[bytearray], width: int) -> None:
        self._values, self._width, self._by_value = values, width, sorted(range(len(values)), key=values.__getitem__)
        self.keys = list(range(len(values)))
        for earlier, later in itertools.pairwise(self._by_value):
            self.keys[later] = self.keys[earlier] if values[earlier] == values[later] else later
        self._by_value = [place for place in self._by_value if self.keys[place] == place]

    def any_in(self, row: bytes) -> bool:
        return any(_holds(row, value) for value in self._values)

    def row_by_row(self, rows: Sequence[np.ndarray]) -> list[int]:
        """The key of the longest sample in each row of bytes, whatever is around it. Empty if some row has none."""
        if self._values == [row.data for row in rows]:
            return self.keys
        contents = list(map(bytes, rows))
        distinct = len(list(itertools.groupby(sorted(contents))))
        no_repeats = len(rows) == len(self.keys) and distinct >= len(self._by_value)
        if no_repeats and all(map(_holds, contents, self._values)):
            return self.keys
        longest_first = np.array(sorted(self._by_value, key=lambda key: (-len(self._values[key]), key)))
        changes, keys = np.array([self._changes(self._values[key]) for key in longest_first]), []
        for row in contents:
            if (key := self._start_of(row)) is None or len(self._values[key]) < len(row):
                possible = longest_first[changes <= self._changes(row)]  # padding adds few, so the first are likely
                key = next((int(key) for key in possible if _holds(row, self._values[key])), None)
            if key is None:
                return []
            keys.append(key)
        # Rows that differ are not one sample twice: one was edited, and holds a short sample by chance.
        return keys if len(set(keys)) == distinct else []

    def end_to_end(self, row: np.ndarray) -> list[int]:
        """The keys of the samples that are joined in one row of bytes. Empty if they do not account for it."""
        if any(self._values[b].startswith(self._values[a]) for a, b in itertools.pairwise(self._by_value)):
            return []  # where one sample is the start of another, the joined values do not show their order
        keys, start, end, longest = [], 0, 0, max(map(len, self._values))
        while start <= end + _MOST_GAP_BYTES:
            if (key := self._start_of(bytes(row[start : start + longest]))) is None:
                start += self._width
            else:
                keys.append(key)
                start = end = start + len(self._values[key])
        # A sample that is not found was dropped only if there is no room for it; otherwise it may have been edited.
        filled, all_found = sum(len(self._values[key]) for key in keys), sorted(keys) == sorted(self.keys)
        return keys if filled == len(row) or (all_found and end >= _LEAST_FILLED * len(row)) else []

    def _start_of(self, content: bytes | bytearray) -> int | None:
        """The key of the last sample that sorts no later than `content`, if `content` starts with it."""
        key = self._by_value[bisect.bisect_right(self._by_value, content, key=lambda key: self._values[key]) - 1]
        return key if content.startswith(self._values[key]) else None

    def _changes(self, content: bytes | bytearray) -> int:
        """How many elements differ from the one before. No sample has more than a row that holds it."""
        elements = np.frombuffer(content, f"u{min(self._width, 8)}")
        return int(np.count_nonzero(elements[1:] != elements[:-1]))


def _holds(row: bytes, value: bytearray) -> bool:
    """Whether `value` is in `row`. Searching for a long value is slow, so the row's ends and a piece come first."""
    if (room := len(row) - len(value)) <= 0:
        return row == value
    start, end = len(value) // 2, len(value) // 2 + _PIECE_BYTES
    at_an_end = row.startswith(value) or row.endswith(value)
    return at_an_end or (row.find(value[start:end], start, end + room) >= 0 and value in row)
