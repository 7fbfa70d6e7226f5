"""The numbers in a table's columns, with their decimal marks and thousands separators.

A column is a pandas Series of text. `decimal` is the mark that the user passed, or None: then it is a point, and a
comma is not taken for a thousands separator, since it may be a decimal mark.
"""

from typing import Any

import numpy as np

from lpk._cli.reading.cells import Cells
from lpk._errors import LPKError
from lpk._run.selection import shortened

# In any case, these stand for a missing target, and the second for a missing number.
NO_TARGET = ("", "na", "n/a", "#n/a", "nan", "null")
_NO_NUMBER = (*NO_TARGET, "none")
# A column is meant as numbers if this share of its cells or of its values are.
_MOSTLY = 0.8
_WRITTEN_NUMBER = r"[-+−(]?[$€£]?\s?\d+([.,'\s]\d{3})*([.,]\d+)?\s?[%$€£)]?"
_POINT_OR_THOUSANDS = r"[-+]?[1-9]\d{0,2}\.\d{3}"
_AS_CLASSES = "if the values are classes, put a letter before every one"
_MEANINGS = {
    ",": "--decimal ',' if commas are decimal marks and points separate thousands",
    ".": "--decimal '.' if points are decimal marks and commas separate thousands",
}


def read_numbers(columns: dict[int, Any], table: Cells, decimal: str | None, target: int) -> dict[int, np.ndarray]:
    """The numbers of those `columns` that hold numbers, NaN where missing. Refuses a mixture of numbers and text."""
    found = {}
    for place, cells in columns.items():
        numbers, present = _parsed(cells, decimal), _present(cells)
        if (odd := present & ~np.isfinite(numbers)).any():
            way_out = _AS_CLASSES if place == target else f"pass --ignore {table.header[place]!r}"
            if _fitting_marks(cells):
                raise LPKError(f"{_cell(table, place, odd)}. {_remedy_for_marks(columns, table, way_out)}")
            if (strays := _strays_among_numbers(cells, present, odd)) is not None:
                raise LPKError(
                    f"{_cell(table, place, strays)}, among numbers. Write plain numbers with one decimal mark, or "
                    f"pass --missing with a text that stands for a missing one, or {way_out}."
                )
        elif present.any():
            found[place] = numbers
    return found


def check_points(columns: dict[int, Any], table: Cells) -> list[str]:
    """Return a remark if the points in these `columns` of numbers, read as decimal marks, may separate thousands.

    Where decimal commas in the `table`'s other columns make that likely, refuse it.
    """
    pointed = {place: cells.str.contains(".", regex=False).to_numpy(bool) for place, cells in columns.items()}
    pointed = {place: rows for place, rows in pointed.items() if rows.any()}
    doubtful = [place for place in pointed if columns[place][pointed[place]].str.fullmatch(_POINT_OR_THOUSANDS).all()]
    if not doubtful:
        return []
    among_hundreds = [place for place in doubtful if columns[place].str.fullmatch(r"[-+]?\d{2,3}").any()]
    example = _cell(table, first := (among_hundreds or doubtful)[0], pointed[first])
    commas = [place for place in table.body if place not in columns and _fitting_marks(table.body[place]) == {","}]
    may_be_european = len(doubtful) == len(pointed)  # no other column shows that points are decimal marks
    if may_be_european and commas and table.separator == ";":
        raise LPKError(
            f"{example}, and column {table.header[commas[0]]!r} has decimal commas. Pass --decimal ',' if that point "
            "separates thousands, or --decimal '.' if it is a decimal mark."
        )
    if commas or among_hundreds or table.separator == ";" or may_be_european and table.separator != ",":
        remedy = "pass --decimal ','" if may_be_european else "remove it"
        return [f"{example}, read with a decimal point; if the point separates thousands, {remedy}."]
    return []


def remark_on_thousands(columns: dict[int, Any], table: Cells, decimal: str | None) -> list[str]:
    """Return a remark with an example, if any of these `columns` of numbers were read with thousands separators."""
    marks = {None: r"['’\s]", ".": r"[,'’\s]", ",": r"[.'’\s]"}[decimal]
    for place, cells in columns.items():
        if (rows := cells.str.contains(marks).to_numpy(bool)).any():
            return [f"{_cell(table, place, rows)}, read as one number with thousands separators."]
    return []


def _parsed(cells: Any, decimal: str | None) -> np.ndarray:
    """The cells as numbers, NaN where they are none. Thousands must be in groups of three."""
    import pandas

    texts = cells.str.translate(str.maketrans(",.", ".,")) if decimal == "," else cells
    numbers = pandas.to_numeric(texts, errors="coerce").to_numpy(np.float64, copy=True)
    thousands = r"[,'’\s]" if decimal else r"['’\s]"
    grouped = np.isnan(numbers)
    grouped[grouped] = texts[grouped].str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}({thousands}\d{{3}})+(\.\d*)?")
    numbers[grouped] = texts[grouped].str.replace(thousands, "", regex=True).map(float)
    return numbers


def _present(cells: Any) -> np.ndarray:
    return ~cells.str.lower().isin(_NO_NUMBER).to_numpy(bool)


def _fitting_marks(cells: Any) -> set[str]:
    """The decimal marks with which every cell is a number or missing. A column of text has none."""
    values = (distinct := cells.drop_duplicates())[_present(distinct)]
    return {mark for mark in _MEANINGS if np.isfinite(_parsed(values, mark)).all()}


def _remedy_for_marks(columns: dict[int, Any], table: Cells, way_out: str) -> str:
    """What to do about a column that needs a `--decimal`: a flag that suits all others, or else the `way_out`."""
    fitting = {other: marks for other, cells in columns.items() if (marks := _fitting_marks(cells))}
    if common := set.intersection(*fitting.values()):
        return f"Pass {', or '.join(meaning for mark, meaning in _MEANINGS.items() if mark in common)}."
    point, comma = (next(other for other, marks in fitting.items() if marks == {mark}) for mark in ".,")
    return (
        f"Column {table.header[point]!r} has decimal points and column {table.header[comma]!r} decimal commas. Write "
        f"all numbers with one decimal mark, or {way_out}."
    )


def _strays_among_numbers(cells: Any, present: np.ndarray, odd: np.ndarray) -> np.ndarray | None:
    """If a column seems meant as numbers although its `odd` cells are not, a mask of the oddest. Otherwise None."""
    is_word = odd & ~cells.str.fullmatch(_WRITTEN_NUMBER).to_numpy(bool)
    if min(is_word.sum() / present.sum(), cells[is_word].nunique() / cells[present].nunique()) <= 1 - _MOSTLY:
        return is_word if is_word.any() else odd
    return None


def _cell(table: Cells, place: int, rows: np.ndarray) -> str:
    """Words for the first cell of the column at `place` that the mask `rows` selects."""
    row = int(rows.argmax())
    return f"Column {table.header[place]!r} has {shortened(table.body[place][row], 40)!r} in row {row}"
