"""What a report calls each training sample and each probe."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lpk._cli import files
from lpk._index.scores import Scores, query_of
from lpk._run.figures import Source, details_of
from lpk._run.run import Run
from lpk.influence._figures import Result


@dataclass(frozen=True)
class Captions:
    """Each training sample's row in the user's data, and the user's names and labels for samples and probes, if any.

    `row_names` and `row_labels` are the whole files of names and labels, with a line for each row, drawn or not.
    """

    rows: Sequence[int]
    names: list[str] | None
    labels: list[str] | None
    probe_names: list[str] | None
    probe_labels: list[str] | None
    row_names: list[str] | None
    row_labels: list[str] | None

    @staticmethod
    def read(
        run: Result, names: Path | None, labels: Path | None, probe_names: Path | None, probe_labels: Path | None
    ) -> "Captions":
        """Read files with a line for each row or probe. Without a file, use what `lpk verify` stored in `run`."""
        if isinstance(run, Scores):
            probes, samples = len(run.values), query_of(run).samples
        else:
            probes, samples = (run.contributions if isinstance(run, Run) else run.if_removed).shape
        drawn = details_of(run).source if isinstance(run, Run) else None
        source = drawn or Source(list(range(samples)), samples, [], None, None)
        members = "training samples" if source.total == samples else f"rows of its data, of which {samples} were drawn"
        row_names, row_labels = (files.read_lines(path, source.total, members) for path in (names, labels))

        def of_rows(lines: list[str] | None, stored: list[str] | None) -> list[str] | None:
            return stored if lines is None else [lines[row] for row in source.rows]

        return Captions(
            source.rows,
            of_rows(row_names, source.names),
            of_rows(row_labels, source.labels),
            files.read_lines(probe_names, probes, "probes") or source.probes or None,
            files.read_lines(probe_labels, probes, "probes"),
            row_names,
            row_labels,
        )
