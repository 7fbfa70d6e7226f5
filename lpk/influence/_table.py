"""The table in which rankings and totals are returned."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from lpk._run.selection import UNIT, shortened

_PRINTED_ROWS = 30


@dataclass(frozen=True, repr=False, eq=False)
class Table:
    """Sample ids or groups (`keys`) with what each did to the loss (`contributions`), both of shape (rows,).

    In a table of removal effects the number is what removing each would do, so its sign means the opposite, as does
    that of an index's score. If `lpk verify` drew the samples from a larger set, each one's row there is shown too.
    """

    keys: np.ndarray
    contributions: Tensor
    _title: str
    _key_name: str
    _scores: Tensor | None = None
    _column: str = "contribution"
    _unit: str = UNIT
    _rows: np.ndarray | None = None

    @property
    def scores(self) -> Tensor:
        """What the rows are ranked by: their contributions, unless `explain` has chosen something else."""
        return self.contributions if self._scores is None else self._scores

    def __len__(self) -> int:
        return len(self.keys)

    def _numbers(self) -> dict[str, Tensor]:
        return {self._column: self.contributions} | ({} if self._scores is None else {"score": self._scores})

    def to_numpy(self) -> np.ndarray:
        """A structured array of "sample" (or "group"), and any of "contribution", "if_removed", "score" and "row"."""
        columns = {self._key_name: self.keys} | {name: column.numpy() for name, column in self._numbers().items()}
        columns |= row_column(self)
        array = np.empty(len(self), [(name, column.dtype) for name, column in columns.items()])
        for name, column in columns.items():
            array[name] = column
        return array

    def to_pandas(self) -> Any:
        """A DataFrame with the columns of `to_numpy`."""
        import pandas

        return pandas.DataFrame(self.to_numpy())

    def __repr__(self) -> str:
        names, numbers = [shortened(key, 60) for key in self.keys[:_PRINTED_ROWS]], self._numbers()
        if column := row_column(self):
            names = [f"{name} (row {row})" for name, row in zip(names, column["row"], strict=False)]
        width = max(map(len, [self._key_name, *names]))
        unit = self._unit if self._scores is None else f"contributions in {self._unit}"
        lines = [f"{self._title} ({unit})", f"  {self._key_name:<{width}}" + "".join(f"{name:>14}" for name in numbers)]
        for row, name in enumerate(names):
            lines.append(f"  {name:<{width}}" + "".join(f"{column[row]:+14.4g}" for column in numbers.values()))
        if len(self) > len(names):
            lines.append(f"  and {len(self) - len(names)} more")
        return "\n".join(lines)


def row_column(table: Table) -> dict[str, np.ndarray]:
    """The column "row": each sample's row in the user's data. There is one only if `lpk verify` drew the samples."""
    return {} if table._rows is None else {"row": table._rows[table.keys]}
