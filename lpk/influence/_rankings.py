"""Sorting and summing a probe's contributions."""

from typing import Any

import torch
from torch import Tensor

from lpk._errors import require_count
from lpk._run.run import Run
from lpk._run.selection import chosen, grouped, probe_row
from lpk.influence._table import Table


def helpful(
    run: Run, probe: int | None = None, *, count: int = 10, part: str | None = None, among: Any = None
) -> Table:
    """Up to `count` samples that lowered a probe's loss, the strongest first. None means the probes' mean loss.

    `part` names one of `run.parts` to rank by. `among` limits the samples to some ids, or to a mask of booleans.
    """
    return _strongest(run, probe, count, part, among, -1)


def harmful(
    run: Run, probe: int | None = None, *, count: int = 10, part: str | None = None, among: Any = None
) -> Table:
    """As `helpful`, for the samples that raised the loss. To find what caused a mistake, use `explain`."""
    return _strongest(run, probe, count, part, among, 1)


def totals(run: Run, groups: Any, probe: int | None = None, *, part: str | None = None, among: Any = None) -> Table:
    """Contributions summed by group, in the groups' sorted order. `groups` has a class or a name for each sample.

    `part` and `among` are as in `helpful`. A group with no sample `among` those chosen is left out.
    """
    row, subject = probe_row(run, probe, part)
    (keys, members), mask = grouped(groups, len(row), "groups", "training samples"), chosen(among, len(row))
    present, sums = members[mask].unique(), row.new_zeros(len(keys)).index_add(0, members[mask], row[mask])
    return Table(keys[present.numpy()], sums[present], f"Totals for {subject}", "group")


def ranked(strengths: Tensor, mask: Tensor) -> Tensor:
    """The ids in `mask` whose strength is positive, the strongest first."""
    ids = torch.argsort(strengths, descending=True, stable=True)
    return ids[(mask & (strengths > 0))[ids]]


def _strongest(run: Run, probe: int | None, count: int, part: str | None, among: Any, sign: int) -> Table:
    require_count("count", count)
    row, subject = probe_row(run, probe, part)
    ids = ranked(sign * row, chosen(among, len(row)))[:count]
    return Table(ids.numpy(), row[ids], f"Most {'harmful' if sign > 0 else 'helpful'} samples for {subject}", "sample")
