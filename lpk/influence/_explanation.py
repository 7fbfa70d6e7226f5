"""The result of `explain`, and how it is printed."""

import html
import textwrap
from dataclasses import dataclass
from typing import Any

from lpk._run.selection import shortened
from lpk.influence._table import Table, row_column

SHOWN = 10


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """What `explain` found: all samples that worked `against` a probe's label, and `towards` it; the strongest first.

    `ranked_by` is "alignment", "the output part", "normalized contributions" or "the effect of removal". For a run,
    `causes` add up to the change in the probe's loss. `warnings` and `next_steps` are sentences.
    """

    against: Table
    towards: Table
    ranked_by: str
    causes: dict[str, float]
    warnings: list[str]
    next_steps: list[str]
    _heading: str
    _score: str
    _words: dict[str, list[Any]]

    def _tables(self) -> dict[str, Table]:
        return {"against": self.against, "towards": self.towards}

    def _columns(self, table: Table, count: int | None = None) -> dict[str, list[Any]]:
        columns: dict[str, Any] = {"sample": table.keys, "score": table.scores, **row_column(table)}
        words = {name: [values[sample] for sample in table.keys[:count]] for name, values in self._words.items()}
        return {name: column[:count].tolist() for name, column in columns.items()} | words

    def to_pandas(self) -> Any:
        """A DataFrame of both tables, with direction, sample, score and, where given, label, name and row."""
        import pandas

        against, towards = map(self._columns, self._tables().values())
        directions = [direction for direction, table in self._tables().items() for _ in table.keys]
        return pandas.DataFrame({"direction": directions} | {name: against[name] + towards[name] for name in against})

    def __repr__(self) -> str:
        def paragraphs(sentences: list[str]) -> list[str]:
            return [textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="    ") for text in sentences]

        lines = [self._heading, *(f"  {amount:+11.4g}  {cause}" for cause, amount in self.causes.items())]
        if self.warnings:
            lines += ["Take care", *paragraphs(self.warnings)]
        lines += [f"Ranked by {self.ranked_by}", *paragraphs([f"The score is {self._score}."])]
        for direction, table in self._tables().items():
            lines.append(f"{direction.capitalize()} its label: {len(table)} samples")
            lines += _aligned_lines(self._columns(table, SHOWN)) if len(table) else []
        return "\n".join([*lines, "What to try next", *paragraphs(self.next_steps)])

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def _aligned_lines(columns: dict[str, list[Any]]) -> list[str]:
    texts = [
        [name, *(f"{value:+.4g}" if name == "score" else shortened(value, 60) for value in values)]
        for name, values in columns.items()
    ]
    padded = [[text.ljust(max(map(len, column))) for text in column] for column in texts]
    return [f"  {'  '.join(row)}".rstrip() for row in zip(*padded, strict=True)]
