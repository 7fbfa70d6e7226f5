"""Checking, where a batch is made, what `collate_fn` did to the order of its samples.

Each *field* of the samples, such as their tokens or their labels, is looked for in the batch. `collate_fn` is never
called again: it may have state, or draw random numbers.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from lpk._tracking.fields import Field, arrangements, fields_of, quietly

UNCHECKED, DISORDERED = "unchecked", "disordered"


class Collated(NamedTuple):
    """`order` gives each sample of `batch` its place among the `size` that were collated, or else is a verdict."""

    batch: Any
    size: int
    order: list[int] | str


@dataclass(frozen=True)
class CheckedCollator:
    """It can be pickled for a worker, if `collate_fn` can."""

    collate_fn: Callable[[Any], Any]

    def __call__(self, samples: Any) -> Collated:
        size = len(samples) if isinstance(samples, list) else 0
        fields = quietly(lambda: fields_of(samples)) if size > 1 else None  # first: collate_fn may edit the samples
        batch = self.collate_fn(samples)
        order = quietly(lambda: _order(fields, batch, size)) if fields else None
        return Collated(batch, size, [0] if size == 1 else order or UNCHECKED)


def _order(all_fields: list[Field | None], batch: Any, size: int) -> list[int] | str:
    """None among `all_fields` stands for one that cannot be read, such as an image object."""
    fields = [field for field in all_fields if field is not None and len(set(field.keys)) > 1]
    candidates = list(arrangements(batch, size))
    found = {field: keys for field in fields if (keys := field.best_match(candidates))}
    in_order = [field for field, keys in found.items() if keys == field.keys]
    permuted = [field for field, keys in found.items() if keys != field.keys and Counter(keys) == Counter(field.keys)]
    # Beside a field that is in order, one that seems to lose or repeat samples has only matched padding.
    moved = [field for field in found if field not in in_order] if all(f.is_label for f in in_order) else permuted

    if telling := [field for field in moved if not field.is_label]:
        best = max(telling, key=lambda field: len(set(field.keys)))
        order = _places(found[best], best)
        agree = all([field.keys[place] for place in order] == found[field] for field in (*in_order, *permuted))
        return order if agree and _distinct([best]) == _distinct(fields) else DISORDERED
    if _distinct(in_order) == (size if None in all_fields else _distinct(fields)):
        return list(range(size))
    return DISORDERED if permuted else UNCHECKED


def _distinct(fields: list[Field]) -> int:
    """How many samples they tell apart."""
    return len(set(zip(*(field.keys for field in fields), strict=True))) or 1


def _places(found: list[bytes], field: Field) -> list[int]:
    """Samples that are alike are dealt out in their order."""
    places: dict[bytes, list[int]] = {}
    for place, key in enumerate(field.keys):
        places.setdefault(key, []).append(place)
    return [places[key].pop(0) if len(places[key]) > 1 else places[key][0] for key in found]
