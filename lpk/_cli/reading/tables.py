"""The data for the built-in network from a CSV or TSV file: which columns are features, and which rows are usable."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lpk._cli.reading import cells, notation, spellings
from lpk._cli.verifying.network import MOST_CLASSES, MOST_FEATURES, Data
from lpk._errors import LPKError, some_of
from lpk._run.selection import shortened

_MOST_CATEGORIES = 50  # text with more values is names


@dataclass(frozen=True)
class Layout:
    """The flags that say how a table is written and which columns are what."""

    target: str
    id: str | None
    ignore: Sequence[str] = ()
    separator: str | None = None
    decimal: str | None = None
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
    target = unicodedata.normalize("NFC", layout.target)
    table = cells.read(path, layout.encoding, layout.skip_rows, layout.separator, target)
    try:
        return _data(path, table, layout)
    except LPKError as error:  # an odd row may be the true cause
        raise LPKError(" ".join([str(error), *table.remarks])) from None


def _data(path: Path, table: cells.Cells, layout: Layout) -> Data:
    header, body = table.header, table.body.mask(table.body.isin(layout.missing), "")
    target = _column_number(header, layout.target, path)
    named = None if layout.id is None else _column_number(header, layout.id, path)
    skipped = {target, named, *(_column_number(header, name, path) for name in layout.ignore)}
    others = [place for place in body if place not in skipped and _has_value(body[place]).any()]
    features = [place for place in others if header[place]]  # not the index that pandas writes
    used = {place: body[place] for place in (target, *features)}
    numbers = notation.read_numbers(used, table, layout.decimal, target)
    numeric = {place: body[place] for place in numbers}
    doubts = [] if layout.decimal else notation.check_points(numeric, table)
    doubts += notation.remark_on_thousands(numeric, table, layout.decimal)

    targets, has_target, on_targets = _targets(body[target], numbers.get(target), layout.target)
    if has_target.sum() < 3:
        raise LPKError(f"{path} has {has_target.sum()} rows with a {layout.target!r}; it needs 3 or more.")
    columns, on_features = _features(body[features], numbers, header)
    if not 0 < (width := sum(column.categories or 1 for column in columns)) <= MOST_FEATURES:
        raise LPKError(f"{path} gives {width} features beside its target, and it needs from 1 to {MOST_FEATURES}.")
    remarks = (
        *on_features,
        len(others) > len(features) and f"{len(others) - len(features)} columns without a name are left out.",
        not has_target.all() and f"{(~has_target).sum()} rows without a target (blank or NA) are left out.",
        has_target[-1] and _ends_in_totals(numbers) and f"Row {len(body) - 1} looks like totals; if so, remove it.",
        on_targets,
        *table.remarks,
        *doubts,
    )
    return Data(
        str(path),
        lambda rows: np.hstack([column.features(rows) for column in columns]),
        targets,
        np.flatnonzero(has_target),
        None if named is None else table.body[named].to_numpy(object),
        " ".join(str(remark) for remark in remarks if remark),
    )


def _targets(texts: Any, numbers: np.ndarray | None, name: str) -> tuple[np.ndarray, np.ndarray, str | None]:
    """The targets as numbers or as text, a mask of the rows that have one, and a remark on how they are spelled."""
    has_target = _has_value(texts) if numbers is None else ~np.isnan(numbers)
    if numbers is None or _are_long_ids(texts[has_target], numbers[has_target]):
        return texts.to_numpy(object), has_target, spellings.texts_kept_apart(texts[has_target], name)
    return numbers, has_target, spellings.numbers_taken_as_one(texts, numbers, name)


def _are_long_ids(texts: Any, numbers: np.ndarray) -> bool:
    """Whether these targets are classes with so many digits that some are equal as floating-point `numbers`."""
    return texts.str.isdecimal().all() and len(np.unique(numbers)) < texts.str.lstrip("0").nunique() <= MOST_CLASSES


def _features(body: Any, numbers: dict[int, np.ndarray], header: list[str]) -> tuple[list[_Column], list[str]]:
    """The columns of `body` as features, and remarks on them. Those that are not among `numbers` are text."""
    columns, filled, categorical, left_out, spelled = [], 0, [], [], []
    for place in body:
        if place in numbers:
            filled += int((absent := np.isnan(numbers[place])).sum())
            columns.append(_Column(np.where(absent, np.median(numbers[place][~absent]), numbers[place])))
            continue
        codes, categories = body[place].factorize(sort=True)
        if len(categories) > min(_MOST_CATEGORIES, max(2, len(body) // 2)):
            left_out.append(header[place])
        else:
            columns.append(_Column(codes, len(categories)))
            categorical.append(header[place])
            spelled.append(spellings.texts_kept_apart(body[place], header[place]))
    remarks = (
        categorical and f"Categories are one-hot, with a blank as one of them: {_first_few(categorical)}.",
        *spelled,
        filled and f"{filled} missing numbers are filled with their column's median.",
        left_out and f"Left out, as text with too many values: {_first_few(left_out)}.",
    )
    return columns, [str(remark) for remark in remarks if remark]


def _ends_in_totals(numbers: dict[int, np.ndarray]) -> bool:
    """Whether in most of these columns the last number is the sum of the others, and larger than any of them."""
    with np.errstate(all="ignore"):
        sums = [abs(np.nansum(x[:-1]) / x[-1] - 1) < 1e-3 and not (x[:-1] >= x[-1]).any() for x in numbers.values()]
    return 2 * sum(sums) > len(sums)


def _has_value(texts: Any) -> np.ndarray:
    return ~texts.str.lower().isin(notation.NO_TARGET).to_numpy(bool)


def _column_number(header: list[str], name: str, path: Path) -> int:
    if (count := header.count(name := unicodedata.normalize("NFC", name))) > 1:
        raise LPKError(f"{path} has {count} columns called {name!r}; rename all but one.")
    if not count:
        raise LPKError(f"{path} has no column {name!r}; its header has {_first_few(header)}. {cells.LAYOUT_FLAGS}")
    return header.index(name)


def _first_few(names: list[str]) -> str:
    return some_of([shortened(name, 30) for name in names], 8)
