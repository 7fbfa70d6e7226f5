"""Remarks on classes and categories that a table may spell in two ways. A column is a pandas Series of text."""

import re
import unicodedata
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from lpk._errors import some_of


def texts_kept_apart(cells: Any, name: str) -> str | None:
    """A remark on values of the column `name` that differ only in case, spacing or punctuation, if there are any."""
    values = cells.drop_duplicates()
    if not (alike := _alike(values, map(_bare, values))):
        return None
    return (
        f"In {name!r}, values that differ only in case, spacing or punctuation are kept apart: {alike}. If they mean "
        "the same, spell them alike."
    )


def numbers_taken_as_one(cells: Any, numbers: np.ndarray, name: str) -> str | None:
    """A remark on values of the target `name` that are equal only as `numbers`, such as 1.1 and 1.10, if any are."""
    plain = cells.str.replace(r"[.,]0{1,2}$", "", regex=True).replace("-0", "0")  # 1.0 is surely 1, and -0.0 is 0
    is_new = ~plain.duplicated().to_numpy()
    rows = is_new & ~np.isnan(numbers)
    if not (alike := _alike(cells[rows], numbers[rows].tolist())):
        return None
    return (
        f"In {name!r}, values that are equal as numbers are taken as one: {alike}. If they are different classes, "
        "put a letter before every value."
    )


def _alike(values: Any, keys: Iterable[Hashable]) -> str:
    """Words for the first few pairs of `values` that have the same key, with their rows. Empty if there are none."""
    first: dict[Hashable, tuple[int, str]] = {}
    pairs = []
    for (row, value), key in zip(values.items(), keys, strict=True):
        if (earlier := first.setdefault(key, (row, value)))[0] != row:
            pairs.append(" beside ".join(f"{text[:30]!r} (row {at})" for at, text in (earlier, (row, value))))
    return some_of(pairs, 3) if pairs else ""


def _bare(text: str) -> str:
    """`text` in lower case, without spaces, invisible characters, hyphens in words, and quotes or stops at its ends."""
    letters = "".join(unicodedata.normalize("NFKC", text).casefold().split())
    letters = re.sub(r"(?<=[^\W\d])[-_](?=[^\W\d])", "", letters)
    return "".join(filter(str.isprintable, letters)).strip("\"'").rstrip(".,;")
