"""A run's scores for each training sample, as a CSV file."""

import csv
import io
from pathlib import Path

from lpk import influence
from lpk._cli.captions import Captions
from lpk._run.run import Run
from lpk._storage.files import write_atomically

FIRST_CELL = '\ufeff"sample",'  # the mark tells Excel that it is UTF-8


def write(run: Run, captions: Captions, path: Path) -> None:
    given = {"name": captions.names, "label": captions.labels}
    texts = {name: list(map(_without_formula, column)) for name, column in given.items() if column}
    numbers = {"label_error_score": influence.label_errors(run), "self_influence": run.self_influence}
    if len(run.contributions):
        numbers["contribution_to_mean_loss"] = run.contributions.mean(0)
    columns = {"sample": captions.rows, **texts, **{name: column.tolist() for name, column in numbers.items()}}
    columns["times_seen"] = run.times_seen.tolist()
    content = io.StringIO()
    csv.writer(content, quoting=csv.QUOTE_NONNUMERIC).writerows([columns, *zip(*columns.values(), strict=True)])
    write_atomically(path, content.getvalue().encode("utf-8-sig", errors="replace"))


def _without_formula(text: str) -> str:
    """`text`, after an apostrophe if it begins like a formula: a spreadsheet runs such a cell, quoted or not."""
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@＝＋－＠")) or text.startswith(("\t", "\r")) else text
