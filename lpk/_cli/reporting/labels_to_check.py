"""A report's "Labels to check": the section of the page, and the CSV file with the whole list."""

import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lpk import influence
from lpk._cli import files
from lpk._cli.reporting import scores
from lpk._cli.reporting.captions import Captions
from lpk._cli.reporting.page import row, table, tag
from lpk._cli.reporting.top_samples import sample_table
from lpk._errors import LPKError
from lpk._run.figures import details_of
from lpk._run.label_check import LabelCheck
from lpk._run.run import Run
from lpk.influence._figures import Result

BEGINNINGS = ('\ufeff"row","label","suggested_label",', '\ufeff"row","name","label","suggested_label",')
_ROWS_SHOWN, _SAMPLES_SHOWN = 25, 10
_CAVEAT = "A high score marks a wrong label, or a sample that is only hard."


def stored_check(result: Result) -> LabelCheck | None:
    """The check of the labels that `lpk verify` stored in `result`, if it has one."""
    source = details_of(result).source if isinstance(result, Run) else None
    return None if source is None else source.label_check


def section(run: Run, captions: Captions) -> list[str]:
    """HTML for the first suspects of the run's stored check or, without one, of `influence.label_errors`."""
    if (check := stored_check(run)) is None:
        return [tag("h2", "Labels to check"), *_from_training(run, captions)]
    columns = {name.replace("_", " "): cells[:_ROWS_SHOWN] for name, cells in _suspects(check, captions).items()}
    columns["score"] = [f"{score:.4g}" for score in columns["score"]]
    caption = f"The {len(columns['row'])} highest scores of {len(check.rows)}"
    return [
        tag("h2", "Labels to check"),
        tag("p", check.method),
        tag("p", f"{_CAVEAT} Rows count from 0. lpk report writes all that were checked to a CSV file of their own."),
        table(caption, [*columns], zip(*columns.values(), strict=True)),
    ]


def write(check: LabelCheck, captions: Captions, page: Path, inputs: Iterable[Path | None]) -> str:
    """Write the whole list beside `page`, unless another file is in the way. Return a line that says which it was."""
    path, columns = page.with_name(f"{page.stem}-labels.csv"), _suspects(check, captions)
    for name in columns.keys() - {"row", "score"}:  # a negative number is no formula, and should stay a number
        columns[name] = [
            x if re.fullmatch(r"-[\d.]+(e[-+]\d+)?", x) else scores.without_formula(x) for x in columns[name]
        ]
    try:
        files.require_replaceable(path, BEGINNINGS, "list of labels", inputs)
        scores.write_columns(columns, path)
    except (LPKError, OSError) as error:
        reason = error.strerror if isinstance(error, OSError) else "another file is there"
        return f"Did not write the labels to check to {path}: {reason}. Give the page another name with --out."
    return f"Wrote {path}"


def _suspects(check: LabelCheck, captions: Captions) -> dict[str, list[Any]]:
    """The columns of the list, with the highest scores first.

    Lines from `--labels` that only rename the classes stand for them. Any others become the column "group".
    """
    rows, labels, suggestions = check.rows.tolist(), check.labels, check.suggestions
    names = check.names if captions.row_names is None else [captions.row_names[row] for row in rows]
    groups = None if captions.row_labels is None else [captions.row_labels[row] for row in rows]
    if groups is not None:
        renamed, pairs = dict(zip(labels, groups, strict=True)), set(zip(labels, groups, strict=True))
        if len(pairs) == len(renamed) == len(set(groups)) and renamed.keys() >= set(suggestions):
            labels, suggestions, groups = groups, [renamed[label] for label in suggestions], None
    columns = {"row": rows, "name": names, "label": labels, "suggested_label": suggestions, "group": groups}
    columns["score"], order = check.scores.tolist(), check.scores.argsort(descending=True, stable=True).tolist()
    return {name: [cells[place] for place in order] for name, cells in columns.items() if cells is not None}


def _from_training(run: Run, captions: Captions) -> list[str]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        found = influence.label_errors(run)
    ids = found.argsort(descending=True, stable=True)[:_SAMPLES_SHOWN].tolist()
    covered = f"This covers the run's {len(found)} training samples"
    if (source := details_of(run).source) is not None and source.total > len(found):
        covered += f", and not the other {source.total - len(found)} rows of its data"
    lines = [f"The labels that training resisted most. {covered}. {_CAVEAT}", *(str(w.message) for w in caught)]
    highest = sample_table("Highest scores", ids, [f"{found[sample]:.4g}" for sample in ids], captions)
    return [*(tag("p", line) for line in lines), row(highest)]
