"""A result's scores for each training sample, as a CSV file."""

import csv
import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lpk import influence
from lpk._cli.reporting.captions import Captions
from lpk._index.scores import query_of
from lpk._run.run import Run
from lpk._storage.files import write_atomically
from lpk.influence._figures import Result
from lpk.removal._effects import Effects

FIRST_CELL = '\ufeff"sample",'  # the mark tells Excel that it is UTF-8


def write(result: Result, captions: Captions, path: Path) -> None:
    samples, numbers = _numbers(result)
    given = {"name": captions.names, "label": captions.labels}
    texts = {name: [without_formula(column[i]) for i in samples] for name, column in given.items() if column}
    columns: dict[str, list[Any]] = {"sample": [captions.rows[i] for i in samples], **texts}
    columns |= {name: column.tolist() for name, column in numbers.items()}
    write_columns(columns, path)


def write_columns(columns: dict[str, list[Any]], path: Path) -> None:
    """Write a CSV file that a spreadsheet opens as UTF-8. Users' texts must have passed `without_formula`."""
    content = io.StringIO()
    csv.writer(content, quoting=csv.QUOTE_NONNUMERIC).writerows([columns, *zip(*columns.values(), strict=True)])
    write_atomically(path, content.getvalue().encode("utf-8-sig", errors="replace"))


def _numbers(result: Result) -> tuple[Sequence[int], dict[str, Tensor]]:
    """The sample of each row, and the columns of numbers. Scores that were kept with `top` have a row for each."""
    if isinstance(result, Run):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # on samples seen too rarely, which `times_seen` shows
            numbers = {"label_error_score": influence.label_errors(result), "self_influence": result.self_influence}
        if len(result.contributions):
            numbers["contribution_to_mean_loss"] = result.contributions.mean(0)
        return range(len(result.times_seen)), numbers | {"times_seen": result.times_seen}
    if isinstance(result, Effects):
        return range(result.if_removed.shape[1]), {"mean_if_removed": result.if_removed.mean(0)}
    if (query := query_of(result)).top is None:
        return range(query.samples), {f"mean_estimated_{query.by}": result.values.mean(0)}
    probes = torch.arange(len(result.values), device="cpu").repeat_interleave(result.values.shape[1])
    return result.samples.flatten().tolist(), {"probe": probes, f"estimated_{query.by}": result.values.flatten()}


def without_formula(text: str) -> str:
    """`text`, after an apostrophe if it begins like a formula: a spreadsheet runs such a cell, quoted or not."""
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@＝＋－＠")) or text.startswith(("\t", "\r")) else text
