"""Tables with a row for each sample or each step, which a step can add to without changing them for earlier holders."""

import numpy as np
import torch
from torch import Tensor

from lpk._storage.plain import stored_as


def zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float64, device="cpu")


def grown(table: Tensor, rows: int) -> Tensor:
    """`table` with at least `rows` rows; doubling keeps the cost linear when they are asked for a few at a time."""
    if rows <= table.shape[0]:
        return table
    larger = table.new_zeros(max(rows, 2 * len(table)), *table.shape[1:])
    larger[: len(table)] = table
    return larger


def appended(table: Tensor, count: int, row: np.ndarray) -> Tensor:
    """`table` with `row` after its first `count` rows, where no holder of those looks."""
    table = grown(table, count + 1)
    table.numpy()[count] = row
    return table


@stored_as("Table", "values")
class SampleTable:
    """A table with a row for each sample, and perhaps some to spare, which is too large to copy at each step.

    So a `draft` holds new values for a few rows. It writes them into the memory that it shares with the earlier table
    only when its own `values` are asked for, which is after its step has been booked. Writing them twice does no harm.
    """

    def __init__(self, values: Tensor) -> None:
        self._values = values
        self._draft: tuple[np.ndarray, Tensor] | None = None

    @property
    def values(self) -> Tensor:
        if self._draft is not None:
            ids, rows = self._draft
            self._values.numpy()[ids] = rows.numpy()
            self._draft = None
        return self._values

    def grown(self, rows: int) -> "SampleTable":
        return SampleTable(grown(self.values, rows))

    def draft(self, ids: Tensor) -> "SampleTable":
        """A table whose rows `ids` can be added to."""
        distinct = np.array(sorted(set(ids.tolist())))
        table = SampleTable(grown(self.values, int(distinct[-1]) + 1))
        table._draft = distinct, torch.from_numpy(table._values.numpy()[distinct])
        return table

    def copy(self, rows: int) -> "SampleTable":
        """A copy with just so many `rows`, stored column by column."""
        values = self.values[:rows]
        copied = zeros(values.shape[1], rows).T
        copied[: len(values)] = values
        return SampleTable(copied)

    def add(self, ids: Tensor, columns: slice, amounts: Tensor) -> None:
        """Add a row of `amounts` to some `columns` of each row in `ids`. Only for a `draft` or a `copy`."""
        if self._draft is None:
            self._values[:, columns].index_add_(0, ids.cpu(), amounts)
            return
        distinct, rows = self._draft
        rows[:, columns].index_add_(0, torch.from_numpy(distinct.searchsorted(ids.cpu().numpy())), amounts)
