"""Checking, where a batch is made, what `collate_fn` did to the order of its samples.

Each *field* of the samples, such as their tokens or their labels, is looked for in the batch. `collate_fn` is never
called again: it may have state, or draw random numbers. The first line that holds gives the verdict.

| What is found | Verdict |
| --- | --- |
| Values in another order, beside an input that was not found | Unchecked: they may be a shuffled copy, as negatives |
| Values in another order, which tell the samples apart, and nothing against it | That order |
| Values in another order otherwise, or labels in another order | Disordered |
| Fields in order that tell the samples apart | The order was kept |
| Anything else | Unchecked |
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from lpk._data.fields import UNREADABLE, Arrangement, Field, Match, arrangements, fields_of

UNCHECKED, DISORDERED = "unchecked", "disordered"


class Collated(NamedTuple):
    """A batch of `size` samples. `order` has each row's place among those, or is UNCHECKED or DISORDERED."""

    batch: Any
    size: int
    order: list[int] | str


@dataclass(frozen=True)
class CheckedCollator:
    """A `collate_fn` that also says what became of the order. It can be pickled for a worker, if the inner one can."""

    collate_fn: Callable[[Any], Any]

    def __call__(self, samples: Any) -> Collated:
        size = len(samples) if isinstance(samples, list) else 0
        fields: list[Field | None] = []
        with suppress(*UNREADABLE):  # the fields are copied first, since collate_fn may edit the samples
            fields = fields_of(samples) if size > 1 else []
        batch = self.collate_fn(samples)
        if fields:
            with suppress(*UNREADABLE):
                return Collated(batch, size, _verdict(fields, batch, size))
        return Collated(batch, size, [0] if size == 1 else UNCHECKED)


def _verdict(all_fields: list[Field | None], batch: Any, size: int) -> list[int] | str:
    """The batch's order, by the table above. A field of None is one that cannot be read, such as an image object."""
    fields = [field for field in all_fields if field is not None and len(set(field.keys)) > 1]
    parts = list(arrangements(batch, size))
    kept, moved = _matches(fields, parts)
    if moved_values := [match for match in moved if not match.field.is_label]:
        explained = {match.part.path for match in (*kept, *moved)}
        best = max(moved_values, key=lambda match: len(set(match.keys)))
        if any(part.path not in explained and part.rivals(best.part) for part in parts):
            return UNCHECKED
        order = _places(best.keys, best.field)
        agree = all([match.field.keys[place] for place in order] == match.keys for match in (*kept, *moved))
        return order if agree and _distinct([best.field]) == _distinct(fields) else DISORDERED
    if any(match.shows_moved_labels() for match in moved):
        return DISORDERED
    # File names that are passed along say nothing of numbers that were not found.
    in_order = [match.field for match in kept]
    if not any(field.holds_data for field in in_order) and any(field.holds_data for field in fields):
        return UNCHECKED
    told_apart = _distinct(in_order) == (size if None in all_fields else _distinct(fields))
    return list(range(size)) if told_apart else UNCHECKED


def _matches(fields: list[Field], parts: list[Arrangement]) -> tuple[list[Match], list[Match]]:
    """The fields that are found in their order, and those found in another among the remaining parts of the batch."""
    by_field = [field.matches(parts) for field in fields]
    kept, moved = [match for matches in by_field for match in matches if match.keys == match.field.keys], []
    taken, values_kept = {match.part.path for match in kept}, any(not match.field.is_label for match in kept)
    for matches in by_field:
        if remaining := [match for match in matches if match.part.path not in taken]:
            best = max(remaining, key=lambda match: len(set(match.keys)))
            # Beside values that are in order, a field that seems to lose or repeat samples has only matched padding.
            if sorted(best.keys) == sorted(best.field.keys) or not (values_kept or best.field.is_label):
                moved.append(best)
    return kept, moved


def _distinct(fields: list[Field]) -> int:
    """The number of samples that the fields tell apart."""
    return len(set(zip(*(field.keys for field in fields), strict=True))) or 1


def _places(found: list[int], field: Field) -> list[int]:
    """The place of the sample with each key that was `found`. Samples that are alike are dealt out in their order."""
    places: dict[int, list[int]] = {}
    for place, key in enumerate(field.keys):
        places.setdefault(key, []).append(place)
    return [places[key].pop(0) if len(places[key]) > 1 else places[key][0] for key in found]
