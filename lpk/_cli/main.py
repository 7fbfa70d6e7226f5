"""The `lpk` command's arguments and exit status, and what goes to which stream."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from lpk._cli import files
from lpk._cli.reading import arrays, tables
from lpk._cli.reporting import labels_to_check, page, report, scores
from lpk._cli.reporting.captions import Captions
from lpk._cli.verifying import checks, function, network, summary
from lpk._cli.verifying.label_checking import with_label_check
from lpk._errors import LPKError, require_count, require_fraction, require_positive
from lpk._run.run import Run

PASSED, FAILED, BAD_INPUT, INTERRUPTED, CLOSED_PIPE = 0, 1, 2, 130, 141
_DEFAULTED_FLAGS = ("ignore", "separator", "decimal", "skip_rows", "encoding", "missing")
_TABLE_FLAGS = ("target", "id", *_DEFAULTED_FLAGS)


class _Parser(argparse.ArgumentParser):
    """A parser that raises LPKError on bad arguments, so that they are reported like any other bad input."""

    def error(self, message: str) -> NoReturn:
        raise LPKError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        status = _run(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's own flush would fail again
        return CLOSED_PIPE


def _run(arguments: list[str]) -> int:
    try:
        options = _parser().parse_args(arguments)
        return _verify(options) if options.command == "verify" else _report(options)
    except BrokenPipeError:  # an OSError, but not bad input
        raise
    except (LPKError, OSError) as error:
        said = f"Could not use {error.filename or 'a file'}: {error.strerror}." if isinstance(error, OSError) else error
        message = " ".join(str(said).split())
        print(f"lpk: {message}", file=sys.stderr)
        if "--json" in arguments:
            print(json.dumps({"passed": False, "relative_error": None, "error": message}))
        return BAD_INPUT


def _parser() -> _Parser:
    parser = _Parser(prog="lpk", description="Account for a PyTorch training run sample by sample.")
    parser.add_argument("--version", action="version", version=f"lpk {version('lpk')}")
    commands = parser.add_subparsers(dest="command", required=True)

    about = "check that the training samples' contributions add up to the measured change in loss"
    epilog = "Exit status: 0 passed, 1 failed, 2 bad input."
    verify = commands.add_parser("verify", help=about, description=about, epilog=epilog, allow_abbrev=False)
    add = verify.add_argument
    add(
        "subject",
        nargs="?",
        metavar="RUN | FILE.py:FUNCTION",
        help="a saved run, or a function that returns (model, loss_fn, train[, held_out]); "
        "by default, a two-layer network on scikit-learn's digits",
    )
    add("--data", type=Path, metavar="FILE", help="for the two-layer network: a table, or an .npz with x and y")
    add("--task", choices=("classes", "regression"), help="what the data's target is (chosen from its values)")
    add("--held-out", type=float, metavar="FRACTION", help="the share of the data to hold out (a third); it may be 0")
    add("--out", type=Path, metavar="DIR", help="write the figure and the runs there, with the labels to check")
    add("--json", action="store_true", help="print one JSON object, and nothing else, on standard output")
    add("--rtol", type=float, help="the relative error to accept (1e-5 for a flow, 1e-3 with kinks, 1e-2 for SGD)")
    add("--samples", type=int, help=f"most samples to train on ({network.SAMPLES}; {function.SAMPLES} for a function)")
    add("--steps", type=int, help=f"SGD steps ({network.STEPS}; {function.STEPS} for a function)")
    add("--lr", type=float, help="SGD's learning rate (a stable one); the flow runs for a time of steps * lr")
    add = verify.add_argument_group("for a CSV or TSV file").add_argument
    add("--target", metavar="COLUMN", help="the column to predict")
    add("--id", metavar="COLUMN", help="a column of ids or names; it labels the report, and is not trained on")
    add("--ignore", action="append", metavar="COLUMN", help="a column to leave out; it may be repeated")
    add("--separator", metavar="CHARACTER", help='between the cells, or "tab" (found from the header)')
    add("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark, . or , (.); the other is thousands")
    add("--skip-rows", type=int, metavar="N", help="lines above the header (0)")
    add("--encoding", help="of the text (utf-8)")
    add("--missing", action="append", metavar="TEXT", help="what stands for a missing cell; it may be repeated")

    about = "write one self-contained HTML page about a saved run, or about saved scores or effects"
    add = commands.add_parser("report", help=about, description=about, allow_abbrev=False).add_argument
    add("run", type=Path, metavar="RUN", help="a file that save() wrote")
    add("--out", type=Path, metavar="FILE.html", help="the page, or a folder for it; by default it goes beside RUN")
    add("--csv", type=Path, metavar="FILE.csv", help="also write each training sample's scores there")
    add("--names", type=Path, metavar="FILE", help="text with one line for each row of the data: its name")
    add("--labels", type=Path, metavar="FILE", help="the same, with each sample's class or source")
    add("--probe-names", type=Path, metavar="FILE", help="text with one line for each probe: its name")
    add("--probe-labels", type=Path, metavar="FILE", help="the same, with each probe's class")
    return parser


def _verify(options: argparse.Namespace) -> int:
    requirements = {"rtol": require_fraction, "samples": require_count, "steps": require_count, "lr": require_positive}
    for name, require in requirements.items():
        if getattr(options, name) is not None:
            require(f"--{name}", getattr(options, name))
    out = options.out and options.out.absolute()  # the user's code may change directory
    if out:
        files.make_folder(out)
    with _stdout_to_stderr() if options.json else contextlib.nullcontext():
        subject, found = _checks(options)
    written = summary.write(found, out) if out else []
    print(summary.as_json(subject, found, written) if options.json else summary.as_text(subject, found, written))
    return PASSED if all(check.verification for check in found) else FAILED


def _checks(options: argparse.Namespace) -> tuple[str, list[checks.Check]]:
    """Check what the options name. Returns its description, and the results."""
    subject, training = options.subject, (options.steps, options.lr, options.rtol)
    if subject is None:
        problem = network.problem(data := _data(options), options.samples, options.held_out, options.task)
        if options.out:  # only a saved run can show them
            problem = with_label_check(problem, data, options.task)
        return problem.description, checks.train_and_check(problem, *training)
    _refuse_flags(options, ("task", "held_out", *_TABLE_FLAGS), f"is for --data, and {subject} brings its own")
    if options.data is not None:
        raise LPKError(f"--data is for the built-in network, and {subject} brings its own data. Pass only one of them.")
    if subject.lower().endswith((".npz", ".csv", ".tsv")):
        raise LPKError(f"{subject} is named like data, not like a saved run. Pass it as --data {subject}.")
    if subject.endswith(".py") or ".py:" in subject:
        path, name = function.split_target(subject)
        with function.as_script(path):
            problem = function.problem(path, name, options.samples)
            return problem.description, checks.train_and_check(problem, *training)
    _refuse_flags(options, ("samples", "steps", "lr"), "sets up training, and a saved run is not trained again")
    if not isinstance(run := files.read_result(Path(subject)), Run):
        raise LPKError(
            f"{subject} has estimates, and no ledger to check. `lpk report` shows them, with their last check."
        )
    check = checks.Check("saved", repr(run).splitlines()[0], run, *checks.judge(run, options.rtol))
    return f"The saved run {subject}.", [check]


def _refuse_flags(options: argparse.Namespace, names: Sequence[str], reason: str) -> None:
    for name in names:
        if getattr(options, name) is not None:
            raise LPKError(f"--{name.replace('_', '-')} {reason}. Leave it out.")


def _data(options: argparse.Namespace) -> network.Data:
    path = options.data
    if options.held_out is not None and not 0 <= options.held_out < 1:
        raise LPKError(f"--held-out={options.held_out} is out of range; pass a share of at least 0 and below 1.")
    suffix = ".npz" if path is None else path.suffix.lower()
    if suffix == ".npz" or options.target is None and suffix not in (".csv", ".tsv", ".txt"):
        _refuse_flags(options, _TABLE_FLAGS, "is for a table, given as --data FILE.csv")
        return arrays.read(path)
    if options.target is None:
        raise LPKError(f"{path} is a table, so it needs --target COLUMN: the name of the column to predict.")
    if options.separator in ("tab", "\\t"):
        options.separator = "\t"
    if (options.skip_rows or 0) < 0 or options.separator is not None and len(options.separator) != 1:
        raise LPKError('--skip-rows must be at least 0, and --separator one character or "tab".')
    given = {name: value for name in _DEFAULTED_FLAGS if (value := getattr(options, name))}
    return tables.read(path, tables.Layout(options.target, options.id, **given))


def _report(options: argparse.Namespace) -> int:
    run, out = files.read_result(options.run), options.out or options.run.parent
    lists = options.names, options.labels, options.probe_names, options.probe_labels
    captions = Captions.read(run, *lists)
    if out.is_dir() or not out.suffix:
        out = out / options.run.with_suffix(".html").name
    files.require_replaceable(out, [page.BEGINNING], "page", (options.run, *lists))
    if options.csv is not None:
        if options.csv.resolve() == out.resolve():
            raise LPKError(f"--csv and --out both name {out}; give each a file of its own.")
        beginnings = scores.FIRST_CELL, *labels_to_check.BEGINNINGS
        files.require_replaceable(options.csv, beginnings, "table of scores", (options.run, *lists))
        files.make_folder(options.csv.parent)
    files.make_folder(out.parent)
    report.write(run, options.run.name, captions, out)
    if options.csv is not None:
        scores.write(run, captions, options.csv)
    lines = [f"Wrote {path}" for path in (out, options.csv) if path]
    if (check := labels_to_check.stored_check(run)) is not None:  # last, so that it gives way to --csv
        lines.append(labels_to_check.write(check, captions, out, (options.run, *lists)))
    print(*lines, sep="\n")
    return PASSED


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Send standard output to standard error. The descriptor moves too, for subprocesses and compiled code."""
    stdout, saved = sys.stdout, os.dup(1)
    stdout.flush()
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
