"""Arguments, exit status, and what goes to which stream."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from lpk._cli import arrays, checks, files, function, report, summary
from lpk._errors import LPKError, require_count, require_fraction, require_positive

PASSED, FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LPKError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        options = _parser().parse_args(arguments)
        return _verify(options) if options.command == "verify" else _report(options)
    except LPKError as error:
        message = " ".join(str(error).split())
        print(f"lpk: {message}", file=sys.stderr)
        if "--json" in arguments:
            print(json.dumps({"passed": False, "relative_error": None, "error": message}))
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED


def _parser() -> _Parser:
    parser = _Parser(prog="lpk", description="Account for a PyTorch training run sample by sample.")
    parser.add_argument("--version", action="version", version=f"lpk {version('lpk')}")
    commands = parser.add_subparsers(dest="command", required=True)

    about = "check that the training samples' contributions add up to the measured change in loss"
    epilog = "Exit status: 0 passed, 1 failed, 2 bad input."
    add = commands.add_parser("verify", help=about, description=about, epilog=epilog, allow_abbrev=False).add_argument
    add(
        "target",
        nargs="?",
        metavar="RUN | FILE.py:FUNCTION",
        help="a saved run, or a function that returns (model, loss_fn, train[, held_out]); "
        "by default, a two-layer network on scikit-learn's digits",
    )
    add("--data", type=Path, metavar="FILE.npz", help="x and y, or x_train and y_train, for the two-layer network")
    add("--out", type=Path, metavar="DIR", help="write the figure and the runs there")
    add("--json", action="store_true", help="print one JSON object, and nothing else, on standard output")
    add("--rtol", type=float, help="the relative error to accept (1e-5 for a flow, 1e-3 with kinks, 1e-2 for SGD)")
    add("--samples", type=int, help=f"most samples to train on ({arrays.SAMPLES}; {function.SAMPLES} for a function)")
    add("--steps", type=int, help=f"SGD steps ({arrays.STEPS}; {function.STEPS} for a function)")
    add("--lr", type=float, help="SGD's learning rate (a stable one); the flow runs for a time of steps * lr")

    about = "write one self-contained HTML page about a saved run"
    add = commands.add_parser("report", help=about, description=about, allow_abbrev=False).add_argument
    add("run", type=Path, metavar="RUN", help="a file that run.save() wrote")
    add("--out", type=Path, metavar="FILE.html", help="the page, or a folder for it; by default it goes beside RUN")
    add("--names", type=Path, metavar="FILE", help="text with one line for each training sample: its name")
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
    """What was checked, in words, and the results."""
    target, training = options.target, (options.steps, options.lr, options.rtol)
    if target is None:
        problem = arrays.problem(options.data, options.samples)
        return problem.description, checks.train_and_check(problem, *training)
    if options.data is not None:
        raise LPKError(f"--data is for the built-in network, and {target} brings its own data. Pass only one of them.")
    if target.lower().endswith(".npz"):
        raise LPKError(f"{target} is named like data, not like a saved run. Pass it as --data {target}.")
    if target.endswith(".py") or ".py:" in target:
        path, name = function.split(target)
        with function.running(path):
            problem = function.problem(path, name, options.samples)
            return problem.description, checks.train_and_check(problem, *training)
    for name in ("samples", "steps", "lr"):
        if getattr(options, name) is not None:
            raise LPKError(f"--{name} sets up training, and a saved run is not trained again. Leave it out.")
    return f"The saved run {target}.", [checks.check_saved(files.read_run(Path(target)), options.rtol)]


def _report(options: argparse.Namespace) -> int:
    run, out = files.read_run(options.run), options.out or options.run.parent
    probes, samples = run.contributions.shape
    words = report.Words(
        names=files.read_lines(options.names, samples, "training samples"),
        labels=files.read_lines(options.labels, samples, "training samples"),
        probe_names=files.read_lines(options.probe_names, probes, "probes"),
        probe_labels=files.read_lines(options.probe_labels, probes, "probes"),
    )
    if out.is_dir() or not out.suffix:
        out = out / options.run.with_suffix(".html").name
    inputs = (options.run, options.names, options.labels, options.probe_names, options.probe_labels)
    if out.exists() and any(path and out.samefile(path) for path in inputs):
        raise LPKError(f"The page would replace {out}, which it is made from. Pass another --out.")
    files.make_folder(out.parent)
    report.write(run, options.run.name, words, out)
    print(f"Wrote {out}")
    return PASSED


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """The descriptor is moved as well, for what subprocesses and compiled code write."""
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
