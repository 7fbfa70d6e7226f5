"""Tables that could be misread: each gives the tidy table's figures, or words that name the cause."""

import re
from pathlib import Path

import numpy as np
import pytest

import lpk
from lpk._cli.reading import tables

AMOUNTS = [850 + 37 * i for i in range(12)]


def tidy():
    return [["a", "b", "y", "note"], *([f"{i}.5", str(b), ("no", "yes")[i % 2], "fine"] for i, b in enumerate(AMOUNTS))]


def read(rows, separator=",", ignore=("note",), **flags):
    Path("t.csv").write_text("".join(separator.join(row) + "\n" for row in rows), "utf-8")
    data = tables.read(Path("t.csv"), tables.Layout("y", None, ignore, **flags))
    return data.features(np.arange(len(data.targets))).tolist(), data.targets.tolist(), data.remarks


def changed(cells):
    """The tidy table with other text at some (line - 1, column)."""
    return [[cells.get((i, j), cell) for j, cell in enumerate(row)] for i, row in enumerate(tidy())]


def with_column(place, values):
    return changed({(i + 1, place): values[i % len(values)] for i in range(12)})


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({(3, 3): '"fine', (9, 3): 'about 5"'}, "quote in line 4 .* line 10"),
        ({(3, 3): '"', (4, 3): '"'}, "quote in line 4 .* line 5"),
        ({(3, 0): '"2.5', (6, 2): 'no"'}, "quote in line 4 .* line 7"),
        ({(3, 2): '"no', (4, 2): 'yes"'}, "quote in line 4 .* line 5"),
        ({(0, 3): '"note', (5, 3): 'fine"'}, "quote in line 1 .* line 6"),
        ({(0, 1): '"b', (5, 3): 'fine"'}, "quote in line 1 .* line 6"),
        ({(3, 3): '"fine'}, "from line 4 on .*stray quote"),
        ({(3, 1): "1,050"}, "Line 4 .* 5 cells.* thousands"),
    ],
)
def test_swallowed_and_long_rows_are_refused_by_their_line(cells, message):
    with pytest.raises(lpk.LPKError, match=message):
        read(changed(cells))


@pytest.mark.parametrize("note", ['"one\n\ntwo"', '"at\n\n1, 2, 3, x"', '"bought:\neggs, milk, tea, jam\n5"" nails"'])
def test_a_note_of_several_lines_is_read_and_remarked_on(note):
    *figures, remarks = read([["Title"], [], *changed({(3, 3): note})], skip_rows=1)
    assert (*figures, "") == read(tidy()) and "line breaks, such as lines 6 to 8" in remarks


def test_a_short_row_is_named_and_a_blank_one_is_not():
    rows = tidy()
    assert read([[*rows[0], ""], [], *rows[1:], [""] * 2]) == read(rows)
    del rows[5][3]
    for table in (rows, [[*row, ""] for row in rows]):
        *figures, remarks = read(table)
        assert (*figures, "") == read(tidy()) and "1 rows are short, such as line 6 " in remarks
    del rows[5][0]
    with pytest.raises(lpk.LPKError, match="'no' in row 4, among numbers.* line 6 with 2 cells of 4"):
        read(rows)


@pytest.mark.parametrize("place", [2, 3])
@pytest.mark.parametrize("other", ["Dark red", "dark  red", "dark\xa0red", "dark-red", "dark red.", "dark red\u200b"])
def test_texts_that_are_nearly_equal_are_named(place, other):
    remarks = read(with_column(place, ["blue", "dark red", other]), ignore=())[2]
    assert f"kept apart: 'dark red' (row 1) beside {other!r} (row 2)." in remarks
    assert "kept apart" not in read(with_column(place, ["A", "A+", "A-"]), ignore=())[2]


@pytest.mark.parametrize("pair", [("1.1", "1.10"), ("1", "01"), ("100", "1e2")])
def test_classes_that_are_equal_as_numbers_are_named(pair):
    assert (
        "taken as one: {!r} (row 2) beside {!r} (row 3).".format(*pair) in read(with_column(2, ["7", "7.0", *pair]))[2]
    )


def test_long_ids_stay_distinct_classes():
    ids = [str(10**18 + i) for i in range(3)]
    assert read(with_column(2, ids))[1] == ids * 4


def test_a_row_of_totals_is_named():
    assert read([*tidy(), ["72", str(sum(AMOUNTS)), "all", ""]])[2] == "Row 12 looks like totals; if so, remove it."


ENGLISH = with_column(1, [f"{b:,}" for b in AMOUNTS])
GERMAN = [[cell.translate(str.maketrans(",.", ".,")) for cell in row] for row in ENGLISH]


@pytest.mark.parametrize(
    ("rows", "separator", "ignore", "mark"),
    [
        (GERMAN, ";", [], ","),
        (GERMAN, ";", ["a"], ","),
        ([[f'"{cell}"' for cell in row] for row in GERMAN], ",", [], ","),
        (ENGLISH, "\t", [], "."),
        (ENGLISH, "\t", ["a"], "."),
    ],
)
def test_the_first_remedy_for_thousands_works(rows, separator, ignore, mark):
    with pytest.raises(lpk.LPKError, match="thousands") as refusal:
        read(rows, separator, ignore)
    offered = re.findall("--decimal '(.)'", str(refusal.value))
    assert mark in offered and (ignore or offered == [mark])
    assert read(rows, separator, ignore, decimal=mark)[:2] == read(tidy(), ignore=ignore)[:2]


def test_a_point_before_three_digits():
    whole, thirds = [row[1:] for row in GERMAN], with_column(0, ["1.050", "2.125"])
    for rows, separator in ((whole, ";"), (whole, ","), (thirds, "\t")):
        assert "if the point separates thousands, pass --decimal ','" in read(rows, separator)[2]
    assert read(thirds) == read(thirds, "\t", decimal=".") == read(with_column(0, ["1.05", "2.125"]), ";")
    features = read(with_column(0, ["1.050,5", "-2.000.000", "3\xa0000,25"]), ";", decimal=",")[0]
    assert [row[0] for row in features[:3]] == [1050.5, -2e6, 3000.25]


@pytest.mark.parametrize("decimal", [None, ".", ","])
def test_no_flag_is_offered_for_two_decimal_marks(decimal):
    with pytest.raises(lpk.LPKError, match="'a' has decimal points and column 'b' decimal commas") as refusal:
        read(with_column(1, ["2,5", "1.050"]), ";", decimal=decimal)
    assert "--decimal" not in str(refusal.value)


def test_points_that_may_separate_thousands_beside_dates_are_named():
    rows = changed({(i + 1, j): text for i in range(12) for j, text in enumerate([f"05.{i + 10}", f"1.{i + 100}"])})
    assert "if the point separates thousands" in read(rows, ";")[2]
    assert "'1.100' in row 0, read as one number" in read(rows, ";", ("note", "a"), decimal=",")[2]


def test_a_line_of_a_note_is_no_row_if_it_has_text_where_rows_have_numbers():
    *figures, remarks = read(changed({(3, 3): '"asked\ntwice, thrice, no, never"'}))
    assert (*figures, "") == read(tidy()) and "line breaks" in remarks


def test_a_target_that_was_rounded_to_minus_zero_gets_no_remark():
    assert not read(with_column(2, ["-0.0", "0.1", "0.0"]))[2]


@pytest.mark.parametrize("classes", [["1", "2", '"1,2"'], ["1", "2", "3", "4", "5", "6+"]])
def test_the_remedy_for_classes_that_look_like_numbers_works(classes):
    with pytest.raises(lpk.LPKError, match="if the values are classes, put a letter before every one") as refusal:
        read(with_column(2, classes))
    assert "--ignore" not in str(refusal.value)
    lettered = [re.sub(r"\d", r"c\g<0>", text, count=1) for text in classes]
    assert set(read(with_column(2, lettered))[1]) == {text.strip('"') for text in lettered}
