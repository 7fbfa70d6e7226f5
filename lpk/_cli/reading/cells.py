"""Splitting a CSV or TSV file into its cells, and checking that its quotes and its rows' lengths make a table."""

import csv
import io
import re
import statistics
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lpk._cli.files import MOST_TEXT_BYTES, require_file
from lpk._errors import LPKError
from lpk._run.selection import shortened

MOST_COLUMNS = 2000
LAYOUT_FLAGS = "If there are lines above the header, pass --skip-rows N; if columns are not split right, --separator."
# In order of preference, since a comma may be part of a column's name.
_SEPARATORS = ("\t", ";", ",", "|")
_QUOTES = "A cell that begins with a quote runs to the next one; remove a stray quote, or double it in a quoted cell."


@dataclass(frozen=True)
class Cells:
    """A table as text. `body` is a DataFrame of the rows that are not blank, with numbered rows and columns.

    `remarks` are sentences on what was odd about the rows, and may be a mistake.
    """

    header: list[str]
    body: Any
    separator: str
    remarks: list[str]


class _Row(NamedTuple):
    """The cells of a row, and the first and last line that it takes in the file, counted from 1."""

    cells: list[str]
    first_line: int
    last_line: int


def read(path: Path, encoding: str, skip_rows: int, separator: str | None, target: str) -> Cells:
    """Read the cells below the first `skip_rows` lines. The `target` column helps to tell a row from a line of text."""
    import pandas

    lines = _lines(path, encoding, skip_rows)
    separator, rows = _rows(path, lines, separator)
    remarks = [*_check_quotes(path, rows, lines, separator, target), *_check_lengths(path, rows)]
    width = len(header := rows[0].cells)
    padded = [row.cells + [""] * (width - len(row.cells)) for row in rows[1:]]
    return Cells(header, pandas.DataFrame(padded, columns=range(width), dtype=object), separator, remarks)


def _lines(path: Path, encoding: str, skip_rows: int) -> list[str]:
    """The file's lines with their endings. Those to be skipped are emptied, so that the others keep their numbers."""
    require_file(path, "a CSV or TSV file", MOST_TEXT_BYTES, "Save a part of the rows; only a subsample is used.")
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding)).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise LPKError(
            f"{path} is not text in {encoding} ({error}). Save it as UTF-8, or pass --encoding, such as cp1252 "
            "for Excel on Windows or utf-16 for its Unicode text. A workbook or a compressed file must be saved as CSV."
        ) from error
    return [line if place >= skip_rows else "" for place, line in enumerate(io.StringIO(text))]


def _rows(path: Path, lines: list[str], separator: str | None) -> tuple[str, list[_Row]]:
    """The separator, and the rows that are not blank, from the header on."""
    sniffer, rows, done = csv.Sniffer(), list[_Row](), 0
    sniffer.preferred = [*_SEPARATORS]
    if header := next((line.rstrip("\n") for line in lines if line.strip()), None):
        try:
            separator = separator or sniffer.sniff(header, "".join(_SEPARATORS)).delimiter
        except csv.Error as error:
            raise LPKError(f"{path} has no columns in {shortened(header, 40)!r}. {LAYOUT_FLAGS}") from error
        if (count := header.count(separator) + 1) > MOST_COLUMNS:
            raise LPKError(f"{path} has {count} columns, and the limit is {MOST_COLUMNS}. Save it as an .npz file.")
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for found in reader:
                if any(cells := [cell.strip() for cell in found]):
                    rows.append(_Row(cells, done + 1, reader.line_num))
                done = reader.line_num
        except csv.Error as error:
            raise LPKError(
                f"{path} cannot be read as a table from line {done + 1} on ({error}): "
                f"{shortened(lines[done].strip(), 60)!r}. {_QUOTES} {LAYOUT_FLAGS}"
            ) from error
    if not rows or separator is None:
        raise LPKError(f"{path} has no rows; it needs a header with the columns' names, and a row for each sample.")
    return separator, rows


def _check_quotes(path: Path, rows: list[_Row], lines: list[str], separator: str, target: str) -> list[str]:
    """Refuse a quoted cell that has swallowed rows. Return a remark if there are other cells of several lines.

    A row of several lines has swallowed others if two of its lines would be rows without their quotes: they have the
    usual number of cells, no text where all other rows have numbers, and in the target's place another row's target
    or, if those are numbers, a number.
    """
    if not (tall := [row for row in rows if row.last_line > row.first_line]):
        return []
    width = statistics.mode(len(row.cells) for row in rows)
    names = [cell.strip(' "\n') for cell in lines[rows[0].first_line - 1].split(separator)]
    place = next((header.index(target) for header in (rows[0].cells, names) if target in header), width)
    targets = {target, *(row.cells[place] for row in rows if place < len(row.cells))} - {""}
    are_numbers = any(map(_is_number, targets))
    flat = [row.cells for row in rows[1:] if row.last_line == row.first_line and len(row.cells) == width]
    numeric = [place for place, column in enumerate(zip(*flat, strict=True)) if all(map(_is_number, column))]

    def is_row(line: str) -> bool:
        cells = [cell.strip(' "\n') for cell in line.split(separator)]
        is_whole = place < len(cells) == width and all(_is_number(cells[own] or "0") for own in numeric)
        return is_whole and (cells[place] in targets or are_numbers and _is_number(cells[place]))

    for row in tall:
        if sum(map(is_row, lines[row.first_line - 1 : row.last_line])) > 1:
            raise LPKError(
                f"A quote in line {row.first_line} of {path}, {shortened(lines[row.first_line - 1].strip(), 60)!r}, "
                f"makes one cell of the rows down to line {row.last_line}. {_QUOTES} If it is meant as one cell, "
                "remove its line breaks."
            )
    longest = max(tall, key=lambda row: row.last_line - row.first_line)
    return [
        f"{len(tall)} rows have a quoted cell with line breaks, such as lines {longest.first_line} to "
        f"{longest.last_line}, which are read as one row; if they are several, remove the stray quote."
    ]


def _is_number(text: str) -> bool:
    return re.fullmatch(r"[-+]?\d[\d.,eE+-]*", text) is not None


def _check_lengths(path: Path, rows: list[_Row]) -> list[str]:
    """Refuse a row that is longer than the header. Return a remark on short ones: some programs omit last blanks."""
    header, *body = rows
    if long := next((row for row in body if len(row.cells) > len(header.cells)), None):
        raise LPKError(
            f"Line {long.first_line} of {path} has {len(long.cells)} cells, more than the {len(header.cells)} of the "
            f"header in line {header.first_line}. A cell with the separator in it, such as a number with a decimal "
            f"comma or thousands, must be in quotes. {LAYOUT_FLAGS}"
        )
    named = max(place for place, name in enumerate(header.cells, 1) if name)
    width = max([named, *(len(row.cells) for row in body)])
    if not (short := [row for row in body if len(row.cells) < width]):
        return []
    return [
        f"{len(short)} rows are short, such as line {short[0].first_line} with {len(short[0].cells)} cells of {width}. "
        "Their last cells are taken as blank; if an earlier one is missing, add its separator."
    ]
