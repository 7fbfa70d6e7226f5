"""Picking a probe's figures out of a run, and choosing or grouping its samples, as tables and plots both do."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lpk._errors import LPKError, checked_place, require_choice
from lpk._run.figures import REST, details_of, ledger_terms, parts_of
from lpk._run.run import Run

_MOST_CHARACTERS = 2**20
UNIT = "loss units; negative lowered the loss"


def _probe_slice(probes: int, probe: Any) -> slice:
    """The slice that picks `probe` among so many `probes`, or all of them for None."""
    if not probes:
        raise LPKError("This run has no probes, so it has no contributions. Pass probes= to the Tracker.")
    if probe is None:
        return slice(0, probes)
    return slice(place := checked_place("probe", probe, probes), place + 1)


def of_probe(figures: Tensor, probe: Any) -> Tensor:
    """A probe's entry along the first axis, or for None the mean."""
    return figures[_probe_slice(len(figures), probe)].mean(0)


def subject_of(figures: Tensor, probe: Any) -> str:
    """What a title calls the entry that `of_probe` picks: "probe 3", or "the mean of 8 probes"."""
    rows = _probe_slice(len(figures), probe)
    return f"probe {rows.start}" if rows.stop == rows.start + 1 else f"the mean of {rows.stop} probes"


def probe_row(run: Run, probe: Any, part: str | None = None) -> tuple[Tensor, str]:
    """A probe's contributions or a `part` of them, shape (n,), and what a title calls that probe and part."""
    if part is None:
        return of_probe(run.contributions, probe), subject_of(run.contributions, probe)
    require_choice("part", part, parts := parts_of(run, _probe_slice(len(run.contributions), probe)))
    return parts[part].mean(0), f"{subject_of(run.contributions, probe)}, in the part {part!r}"


def early_row(run: Run, probe: Any, part: str | None = None) -> Tensor:
    """How much of a `probe_row` is the run's `EarlyCredit`, shape (n,)."""
    row, details = torch.zeros_like(run.times_seen), details_of(run)
    if (early := details.early_credit) is None:
        return row
    if part is None:
        table = early.total
    elif part == REST:
        table = early.total - sum(map(early.part, details.parts or ()))
    else:
        table = early.part(part)
    return row.index_add_(0, early.samples, of_probe(table, probe))


def causes(run: Run, probe: Any) -> dict[str, float]:
    return {cause: float(of_probe(term, probe)) for cause, term in ledger_terms(run).items()}


def chosen(among: Any, size: int, name: str = "among") -> Tensor:
    """The samples that the argument `name` selects, as a mask of shape (size,). It is a mask, ids, or None for all."""
    mask = torch.full((size,), among is None, device="cpu")
    if among is None:
        return mask
    given = np.asarray(among.cpu() if isinstance(among, Tensor) else list(among) if isinstance(among, Set) else among)
    if given.dtype.kind == "b" and given.shape == (size,):
        return torch.from_numpy(given.copy())
    if given.ndim != 1 or given.size and given.dtype.kind not in "iu":
        raise LPKError(
            f"{name} has shape {given.shape} and dtype {given.dtype}; pass sample ids, or a boolean for each of the "
            f"{size} training samples."
        )
    if given.size and not 0 <= given.min() <= given.max() < size:
        raise LPKError(f"{name} has ids from {given.min()} to {given.max()}, and this run's go from 0 to {size - 1}.")
    if given.size == size > 2 and given.max() <= 1:
        raise LPKError(f"{name} has a 0 or a 1 for each sample; if it is a mask, pass it as booleans.")
    return mask.index_fill(0, torch.from_numpy(given.astype(np.int64)), True)


def listed(values: Any, size: int, name: str) -> list[Any]:
    """The user's argument `name` as a plain list, checked to have one value for each of `size` training samples."""
    if isinstance(values, str | Mapping | Set) or not isinstance(values, Iterable):
        raise LPKError(f"{name} is a {type(values).__name__}; pass a list, in the order of the training samples.")
    if isinstance(values, Tensor | np.ndarray) and values.shape[1:] == (1,):
        values = values[:, 0]
    found = values.tolist() if hasattr(values, "tolist") else list(values)
    if len(found) != size:
        raise LPKError(f"{name} has {len(found)} entries; pass one value for each of the {size} training samples.")
    return [value.tolist() if isinstance(value, Tensor) else value for value in found]


def shortened(value: Any, length: int) -> str:
    """`value` as one line of at most `length` characters, without any that a terminal would act on."""
    value = f"{value:.7g}" if isinstance(value, float) else value
    text = " ".join("".join(c if c.isprintable() else " " for c in str(value)).split())
    return text if len(text) <= length else f"{text[: length - 1]}…"


def grouped(groups: Any, size: int, name: str, members: str) -> tuple[np.ndarray, Tensor]:
    """The distinct values of `groups` in sorted order, and each entry's place among them, shape (size,)."""
    if isinstance(groups, list | tuple) and len(groups) == size and all(isinstance(text, str) for text in groups):
        place_of = {text: place for place, text in enumerate(sorted(set(groups)))}
        is_wide = len(place_of) * max(map(len, place_of), default=0) > _MOST_CHARACTERS  # numpy pads all to the longest
        keys = np.array([*place_of], object if is_wide else str)
        return keys, torch.tensor([place_of[text] for text in groups], device="cpu")
    try:
        values = np.asarray(groups.detach().cpu() if isinstance(groups, Tensor) else groups)
        keys, places = np.unique(values, return_inverse=True)
    except (TypeError, ValueError) as error:
        raise LPKError(f"{name} cannot be sorted ({error}); pass all numbers or all strings, none missing.") from error
    if values.shape not in ((size,), (size, 1)):
        raise LPKError(f"{name} has shape {values.shape}; pass one value for each of the {size} {members}.")
    return keys, torch.from_numpy(places.reshape(size))


def rows_drawn(run: Run) -> np.ndarray | None:
    """Each sample's row in the user's data, if `lpk verify` trained on only some of the rows."""
    source = details_of(run).source
    return None if source is None or len(source.rows) == source.total else np.array(source.rows)
