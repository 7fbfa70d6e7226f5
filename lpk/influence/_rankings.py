"""Sorting and summing a probe's contributions, its scores, or the effects of removing its samples."""

import warnings
from typing import Any

import torch
from torch import Tensor

from lpk._errors import require_count, some_of
from lpk._index.scores import Scores, require_all_samples
from lpk._run.figures import details_of
from lpk._run.notes import early_noise
from lpk._run.run import Run
from lpk._run.selection import chosen, early_row, grouped
from lpk.influence._figures import Result, figures_for
from lpk.influence._table import Table
from lpk.removal._effects import SIGN, Effects


def helpful(
    run: Result, probe: int | None = None, *, count: int = 10, part: str | None = None, among: Any = None
) -> Table:
    """Up to `count` samples that lowered a probe's loss, the strongest first. None means the probes' mean loss.

    `part` names one of `run.parts` to rank by. `among` limits the samples to some ids, or to a mask of booleans.
    For the result of `removal.effects`, these are the samples without which the measure would be highest. For
    an index's `Scores`, they are those that score highest. A warning names any that owe their place to the first steps
    of an optimizer such as Adam, whose credit `explain` leaves out.
    """
    return _strongest(run, probe, count, part, among, -1)


def harmful(
    run: Result, probe: int | None = None, *, count: int = 10, part: str | None = None, among: Any = None
) -> Table:
    """Like `helpful`, but the samples that raised the loss. To find what caused a mistake, use `explain`."""
    return _strongest(run, probe, count, part, among, 1)


def totals(run: Result, groups: Any, probe: int | None = None, *, part: str | None = None, among: Any = None) -> Table:
    """Contributions summed by group, in the groups' sorted order. `groups` has a class or a name for each sample.

    `part` and `among` are as in `helpful`. A group with no sample `among` those chosen is left out.
    """
    if isinstance(run, Scores):
        require_all_samples(run, "totals")
    row, subject, _, wording = figures_for(run, probe, part)
    wording["_rows"] = None  # the keys are groups
    (keys, members), mask = grouped(groups, len(row), "groups", "training samples"), chosen(among, len(row))
    present, sums = members[mask].unique(), row.new_zeros(len(keys)).index_add(0, members[mask], row[mask])
    largest = int(members[mask].bincount(minlength=1).max())
    if isinstance(run, Effects) and run.check and largest > run.check.subset_size:
        wording["_unit"] = (
            f"{SIGN}; unverified: the largest group has {largest} samples, and so is larger than the subsets of "
            f"{run.check.subset_size} that verify() tried. Measure a group's effect with removal.retrain"
        )
    return Table(keys[present.numpy()], sums[present], f"Totals for {subject}", "group", **wording)


def ranked(strengths: Tensor, mask: Tensor) -> Tensor:
    """The ids in `mask` whose strength is positive, the strongest first."""
    ids = torch.argsort(strengths, descending=True, stable=True)
    return ids[(mask & (strengths > 0))[ids]]


def _strongest(run: Result, probe: int | None, count: int, part: str | None, among: Any, sign: int) -> Table:
    require_count("count", count)
    row, subject, harm, wording = figures_for(run, probe, part)
    ids = ranked(sign * harm * row, chosen(among, len(row)))[:count]
    if isinstance(run, Run):
        _warn_of_early_credit(run, ids, early_row(run, probe, part)[ids] / row[ids])
    title = f"Most {'harmful' if sign > 0 else 'helpful'} samples for {subject}"
    return Table(ids.numpy(), row[ids], title, "sample", **wording)


def _warn_of_early_credit(run: Run, ids: Tensor, early_shares: Tensor) -> None:
    if (early := details_of(run).early_credit) is not None and (swayed := ids[early_shares > 0.5].tolist()):
        warnings.warn(
            f"{len(swayed)} of these {len(ids)} samples ({some_of(swayed)}) have most of their credit from the first "
            f"steps, which explain leaves out where there are later ones. {early_noise(early.steps)}",
            stacklevel=4,
        )
