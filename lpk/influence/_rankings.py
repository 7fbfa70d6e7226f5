"""Sorting and summing a probe's contributions, or the effects of removing its samples."""

from typing import Any

import torch
from torch import Tensor

from lpk._errors import LPKError, require_count
from lpk._run.run import Run
from lpk._run.selection import chosen, grouped, of_probe, probe_row, rows_drawn, subject_of
from lpk.influence._table import Table
from lpk.removal._effects import SIGN, Effects


def helpful(
    run: Run | Effects, probe: int | None = None, *, count: int = 10, part: str | None = None, among: Any = None
) -> Table:
    """Up to `count` samples that lowered a probe's loss, the strongest first. None means the probes' mean loss.

    `part` names one of `run.parts` to rank by. `among` limits the samples to some ids, or to a mask of booleans.
    For the result of `removal.effects`, these are the samples without which the measure would be highest.
    """
    return _strongest(run, probe, count, part, among, -1)


def harmful(
    run: Run | Effects, probe: int | None = None, *, count: int = 10, part: str | None = None, among: Any = None
) -> Table:
    """As `helpful`, for the samples that raised the loss. To find what caused a mistake, use `explain`."""
    return _strongest(run, probe, count, part, among, 1)


def totals(
    run: Run | Effects, groups: Any, probe: int | None = None, *, part: str | None = None, among: Any = None
) -> Table:
    """Contributions summed by group, in the groups' sorted order. `groups` has a class or a name for each sample.

    `part` and `among` are as in `helpful`. A group with no sample `among` those chosen is left out.
    """
    row, subject, _, words = _reading(run, probe, part)
    (keys, members), mask = grouped(groups, len(row), "groups", "training samples"), chosen(among, len(row))
    present, sums = members[mask].unique(), row.new_zeros(len(keys)).index_add(0, members[mask], row[mask])
    return Table(keys[present.numpy()], sums[present], f"Totals for {subject}", "group", **words)


def ranked(strengths: Tensor, mask: Tensor) -> Tensor:
    """The ids in `mask` whose strength is positive, the strongest first."""
    ids = torch.argsort(strengths, descending=True, stable=True)
    return ids[(mask & (strengths > 0))[ids]]


def words_for(effects: Effects) -> dict[str, Any]:
    """The name of a table's column, and what it means."""
    status = "unverified" if effects.check is None else "verified" if effects.check else "FAILED its verification"
    return {"_column": "if_removed", "_unit": f"{SIGN}; {status}"}


def removal_row(effects: Effects, probe: int | None) -> tuple[Tensor, str]:
    return of_probe(effects.if_removed, probe), subject_of(effects.if_removed, probe)


def _reading(run: Run | Effects, probe: int | None, part: str | None) -> tuple[Tensor, str, int, dict[str, Any]]:
    """A probe's row, the words for the probe, the sign that means harm, and the words for a table."""
    if not isinstance(run, Effects):
        return *probe_row(run, probe, part), 1, {}
    if part is not None:
        raise LPKError("The effects of removals have no parts; leave part= out.")
    return *removal_row(run, probe), -1, words_for(run)


def _strongest(run: Run | Effects, probe: int | None, count: int, part: str | None, among: Any, sign: int) -> Table:
    require_count("count", count)
    row, subject, harm, words = _reading(run, probe, part)
    ids = ranked(sign * harm * row, chosen(among, len(row)))[:count]
    title = f"Most {'harmful' if sign > 0 else 'helpful'} samples for {subject}"
    rows = None if isinstance(run, Effects) else rows_drawn(run)
    return Table(ids.numpy(), row[ids], title, "sample", _rows=rows, **words)
