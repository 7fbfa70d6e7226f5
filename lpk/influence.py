"""Questions about training samples, answered from a run: which helped, which harmed, which to check, which to keep.

Contributions are in loss units, and negative means that the loss was lowered. They describe the path that training
took; they are not what would happen without the sample.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lpk._errors import LPKError, require_count, require_fraction
from lpk._run.figures import details_of
from lpk._run.run import Run
from lpk._run.selection import UNIT, grouped, probe_row

__all__ = ["Table", "core_set", "harmful", "helpful", "label_errors", "totals"]

_PRINTED_ROWS = 30


@dataclass(frozen=True, repr=False, eq=False)
class Table:
    """`keys`, shape (rows,), are sample ids or groups, and `contributions`, shape (rows,), is what each of them did."""

    keys: np.ndarray
    contributions: Tensor
    _title: str
    _key_name: str

    def __len__(self) -> int:
        return len(self.keys)

    def to_numpy(self) -> np.ndarray:
        """A structured array with the fields "sample" (or "group") and "contribution"."""
        array = np.empty(len(self), [(self._key_name, self.keys.dtype), ("contribution", np.float64)])
        array[self._key_name], array["contribution"] = self.keys, self.contributions.numpy()
        return array

    def to_pandas(self) -> Any:
        """A DataFrame with the columns of `to_numpy`. It needs pandas."""
        import pandas

        return pandas.DataFrame(self.to_numpy())

    def __repr__(self) -> str:
        names = [str(key) for key in self.keys[:_PRINTED_ROWS]]
        width = max(map(len, [self._key_name, *names]))
        lines = [f"{self._title} ({UNIT})", f"  {self._key_name:<{width}}  contribution"]
        lines += [f"  {name:<{width}}  {value:+12.4g}" for name, value in zip(names, self.contributions, strict=False)]
        if len(self) > len(names):
            lines.append(f"  and {len(self) - len(names)} more")
        return "\n".join(lines)


def helpful(run: Run, probe: int | None = None, *, count: int = 10) -> Table:
    """Up to `count` samples that lowered a probe's loss, the strongest first. None means the probes' mean loss."""
    return _strongest(run, probe, count, -1, "helpful")


def harmful(run: Run, probe: int | None = None, *, count: int = 10) -> Table:
    """Up to `count` samples that raised a probe's loss, the strongest first. None means the probes' mean loss."""
    return _strongest(run, probe, count, 1, "harmful")


def totals(run: Run, groups: Any, probe: int | None = None) -> Table:
    """Contributions summed by group, in the groups' sorted order. `groups` has a class or a name for each sample."""
    row, subject = probe_row(run, probe)
    keys, members = grouped(groups, len(row), "groups", "training samples")
    return Table(keys, row.new_zeros(len(keys)).index_add(0, members, row), f"Totals for {subject}", "group")


def label_errors(run: Run) -> Tensor:
    """Shape (n,), higher for a label that is more likely wrong. Only the order has meaning. It needs no probes.

    The score is a sample's squared gradient at the model's output, summed along the path, so it remembers that a label
    was resisted even once it has been memorized. Where that was not recorded, as in a flow, it is `self_influence`.
    """
    scores = details_of(run).output_influence
    return (run.self_influence if scores is None else scores).clone()


def core_set(run: Run, fraction: float, *, labels: Any = None, skip: float = 0.0) -> Tensor:
    """The ids, in increasing order, of the `fraction` of the training samples that the model had most to learn from.

    Those are the highest by `label_errors`, and so are wrong labels: `skip` is the fraction of all samples to pass
    over at the very top. With `labels`, one for each sample, every class keeps its share. It needs no probes.
    """
    require_fraction("fraction", fraction)
    if skip != 0:
        require_fraction("skip", skip)
    if fraction + skip > 1:
        raise LPKError(f"fraction={fraction} and skip={skip} add up to more than all samples; lower one of them.")
    scores = label_errors(run)
    if not run.times_seen.any():
        raise LPKError("This run has trained on no sample, so it cannot rank them. Train first.")
    order = scores.argsort(descending=True, stable=True)
    size = max(1, round(fraction * len(order)))
    order = order[min(round(skip * len(order)), len(order) - size) :]
    if labels is not None:
        classes = grouped(labels, len(scores), "labels", "training samples")[1]
        # Sorting by the relative place within one's class draws on all classes in proportion, for any size.
        places, sizes = torch.zeros(len(order), dtype=torch.float64, device="cpu"), classes.bincount()
        for label, members in enumerate(sizes):
            within = classes[order] == label
            places[within] = (torch.arange(int(within.sum()), dtype=torch.float64, device="cpu") + 0.5) / members
        order = order[places.argsort(stable=True)]
    return order[:size].sort().values


def _strongest(run: Run, probe: int | None, count: int, sign: int, word: str) -> Table:
    require_count("count", count)
    row, subject = probe_row(run, probe)
    ids = (sign * row).argsort(descending=True, stable=True)
    ids = ids[sign * row[ids] > 0][:count]
    return Table(ids.numpy(), row[ids], f"Most {word} samples for {subject}", "sample")
