"""The data for the built-in network from a CSV or TSV file. pandas reads it; what it cannot work out has a flag."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lpk._cli.files import MOST_TEXT_BYTES, require_file
from lpk._cli.network import MOST_FEATURES, Data
from lpk._errors import LPKError, some_of
from lpk._run.selection import shortened

MOST_COLUMNS = 2000
# In any case, these stand for a missing target, and the second for a missing number.
_NO_TARGET = ("", "na", "n/a", "#n/a", "nan", "null")
_NO_NUMBER = (*_NO_TARGET, "none")
# A column is meant as numbers if this share of its cells or of its values are. Text with more values is names.
_MOSTLY, _MOST_CATEGORIES = 0.8, 50
_LAYOUT = "If there are lines above the header, pass --skip-rows N; if the columns are not split right, --separator."
# In order of preference, since a comma may be part of a column's name.
_SEPARATORS = ("\t", ";", ",", "|")
_WRITTEN_NUMBER = r"[-+−(]?[$€£]?\s?\d+([.,'\s]\d{3})*([.,]\d+)?\s?[%$€£)]?"


@dataclass(frozen=True)
class Layout:
    """The flags that say how a table is written and which columns are what."""

    target: str
    id: str | None
    ignore: Sequence[str] = ()
    separator: str | None = None
    decimal: str = "."
    skip_rows: int = 0
    encoding: str = "utf-8"
    missing: Sequence[str] = ()


@dataclass(frozen=True)
class _Column:
    """A column of features. Its `values` are numbers or, if there are `categories`, places among so many."""

    values: np.ndarray
    categories: int = 0

    def features(self, rows: np.ndarray) -> np.ndarray:
        return np.eye(self.categories)[self.values[rows]] if self.categories else self.values[rows, None]


def read(path: Path, layout: Layout) -> Data:
    """Read a table's features and targets. Rows are counted from 0 below the header, without blank ones."""
    header, cells = _cells(path, layout)
    target, named = (
        _column_number(header, name, path) if name is not None else None for name in (layout.target, layout.id)
    )
    skipped = {target, named, *(_column_number(header, name, path) for name in layout.ignore)}
    names = None if named is None else cells[named].to_numpy(object)
    cells = cells.mask(cells.isin(layout.missing), "")
    targets = _numbers(cells[target], layout.target, layout.decimal)
    has_target = ~cells[target].str.lower().isin(_NO_TARGET).to_numpy() if targets is None else ~np.isnan(targets)
    if has_target.sum() < 3:
        raise LPKError(f"{path} has {has_target.sum()} rows with a {layout.target!r}; it needs 3 or more.")

    columns, filled, categorical, left_out, unnamed = [], 0, [], [], 0
    for place, name in enumerate(header):
        if place in skipped or cells[place].str.lower().isin(_NO_TARGET).all():
            continue
        if not name:  # such as the index that pandas writes
            unnamed += 1
            continue
        if (numbers := _numbers(cells[place], name, layout.decimal)) is not None:
            filled += int((absent := np.isnan(numbers)).sum())
            columns.append(_Column(np.where(absent, np.median(numbers[~absent]), numbers)))
            continue
        codes, categories = cells[place].factorize(sort=True)
        if len(categories) > min(_MOST_CATEGORIES, max(2, len(cells) // 2)):
            left_out.append(name)
        else:
            columns.append(_Column(codes, len(categories)))
            categorical.append(name)
    if not 0 < (width := sum(column.categories or 1 for column in columns)) <= MOST_FEATURES:
        raise LPKError(f"{path} gives {width} features beside its target, and it needs from 1 to {MOST_FEATURES}.")
    remarks = (
        categorical and f"Categories are one-hot, with a blank as one of them: {_first_few(categorical)}.",
        filled and f"{filled} missing numbers are filled with their column's median.",
        left_out and f"Left out, as text with too many values: {_first_few(left_out)}.",
        unnamed and f"{unnamed} columns without a name are left out.",
        not has_target.all() and f"{(~has_target).sum()} rows without a target (blank or NA) are left out.",
    )
    return Data(
        str(path),
        lambda rows: np.hstack([column.features(rows) for column in columns]),
        cells[target].to_numpy(object) if targets is None else targets,
        np.flatnonzero(has_target),
        names,
        " ".join(str(remark) for remark in remarks if remark),
    )


def _cells(path: Path, layout: Layout) -> tuple[list[str], Any]:
    """The header, and a DataFrame of the text below it, whose columns are numbered."""
    import pandas

    require_file(path, "a CSV or TSV file", MOST_TEXT_BYTES, "Save a part of the rows; only a subsample is used.")
    try:
        text = unicodedata.normalize("NFC", path.read_text(layout.encoding)).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise LPKError(
            f"{path} is not text in {layout.encoding} ({error}). Save it as UTF-8, or pass --encoding, such as cp1252 "
            "for Excel on Windows or utf-16 for its Unicode text. A workbook or a compressed file must be saved as CSV."
        ) from error
    text = re.sub(r"\A\s*\n", "", "".join(text.split("\n", layout.skip_rows)[layout.skip_rows :]))
    if not text.strip():
        raise LPKError(f"{path} has no rows; it needs a header with the columns' names, and a row for each sample.")
    options = {"header": None, "dtype": str, "keep_default_na": False, "skipinitialspace": True, "engine": "python"}
    sniffer = csv.Sniffer()
    sniffer.preferred = [*_SEPARATORS]
    try:
        separator = layout.separator or sniffer.sniff(text.partition("\n")[0], "".join(_SEPARATORS)).delimiter
        if (count := text.partition("\n")[0].count(separator) + 1) > MOST_COLUMNS:
            raise LPKError(f"{path} has {count} columns, and the limit is {MOST_COLUMNS}. Save it as an .npz file.")
        cells = pandas.read_csv(io.StringIO(text), sep=separator, **options)
    except (csv.Error, ValueError) as error:
        raise LPKError(
            f"{path} cannot be read as a table ({error}). No row may have more cells than the header, and a cell that "
            f"begins with a quote must end with one. {_LAYOUT}"
        ) from error
    cells = cells.fillna("").apply(lambda column: column.str.strip())
    cells = cells[(cells != "").any(axis=1)]
    return [*cells.iloc[0]] if len(cells) else [], cells.iloc[1:].reset_index(drop=True)


def _column_number(header: list[str], name: str, path: Path) -> int:
    if (count := header.count(name := unicodedata.normalize("NFC", name))) > 1:
        raise LPKError(f"{path} has {count} columns called {name!r}; rename all but one.")
    if not count:
        raise LPKError(f"{path} has no column {name!r}; its header has {_first_few(header)}. {_LAYOUT}")
    return header.index(name)


def _numbers(cells: Any, name: str, decimal: str) -> np.ndarray | None:
    """A column as numbers, NaN where missing, or None if it is text. Refuses a mixture that may be either."""
    import pandas

    def parsed(texts: Any, mark: str) -> np.ndarray:
        texts = texts if mark == "." else texts.str.translate(str.maketrans(",.", ".,"))
        return pandas.to_numeric(texts, errors="coerce").to_numpy(np.float64, copy=True)

    numbers, present = parsed(cells, decimal), ~cells.str.lower().isin(_NO_NUMBER).to_numpy()
    if not present.any():
        return None
    if not (odd := present & ~np.isfinite(numbers)).any():
        return numbers
    example = f"Column {name!r} has {shortened(cells[int(odd.argmax())], 40)!r} in row {odd.argmax()}"
    if np.isfinite(parsed(cells[odd], other := "," if decimal == "." else ".")).all():
        raise LPKError(f"{example}. If that is a decimal mark, pass --decimal {other!r}; remove thousands separators.")
    words = cells[odd][~cells[odd].str.fullmatch(_WRITTEN_NUMBER)]
    if min(len(words) / present.sum(), words.nunique() / cells[present].nunique()) <= 1 - _MOSTLY:
        raise LPKError(
            f"{example}, among numbers. Write plain numbers, or pass --missing with a text that stands for a missing "
            f"one, or --ignore {name!r}."
        )
    return None


def _first_few(names: list[str]) -> str:
    return some_of([shortened(name, 30) for name in names], 8)
