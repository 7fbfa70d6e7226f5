"""What `lpk verify` shows of its checks: text, JSON and the figure."""

import io
import json
import math
import shlex
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lpk import plot
from lpk._cli.verifying.checks import Check
from lpk._run.bound import Bound
from lpk._run.figures import details_of
from lpk._run.verification import reason_for_verdict
from lpk._storage.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CHORD_FIELDS = ("value", "loss_bound", "sampling_error", "assumptions_not_met")


def as_text(subject: str, checks: list[Check], written: list[Path]) -> str:
    lines = [subject]
    for check in checks:
        parts = [repr(check.verification), *([f"  {check.note}"] if check.note else [])]
        if (source := details_of(check.run).source) is not None:
            worst = int(check.verification.residual.abs().nan_to_num(math.inf).argmax())
            parts.append(f"  Probe {worst} is {source.probes[worst]} of the data, counting from 0.")
        parts += [repr(bound) for bound in (_bound(check), check.chord) if bound is not None]
        if check.gap is not None:
            parts.append(f"Measured gap (held-out less training loss): {check.gap[-1]:.4g}")
        lines += ["", check.title, textwrap.indent("\n".join(parts), "  ")]
    lines += ["", *(f"Wrote {path}" for path in written)]
    if written and (source := details_of(checks[-1].run).source) and source.label_check and checks[-1].name != "saved":
        lines.append(f"For the labels to check, run: lpk report {shlex.quote(str(written[-1]))}")
    return "\n".join([*lines, "Passed." if all(check.verification for check in checks) else "FAILED."])


def as_json(subject: str, checks: list[Check], written: list[Path]) -> str:
    result = {
        "passed": all(check.verification for check in checks),
        "relative_error": np.max([check.verification.relative_error for check in checks]),
        "subject": subject,
        "checks": {check.name: _json_fields(check) for check in checks},
        "files": [str(path) for path in written],
    }
    finite = json.loads(json.dumps(result), parse_constant=lambda _: None)  # JSON has no NaN or infinity
    return json.dumps(finite)


def write(checks: list[Check], folder: Path) -> list[Path]:
    """Write the figure, and the runs that the command made, into `folder`. Returns their paths."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.3 * len(checks)), layout="constrained")
    for row, check in zip(figure.subfigures(len(checks), squeeze=False).flat, checks, strict=True):
        verdict = "passed" if check.verification else "FAILED"
        title = f"{check.title}: {verdict}, {reason_for_verdict(check.verification)}"
        row.suptitle(title, fontweight="bold", parse_math=False)
        left, middle, right = row.subplots(1, 3)
        plot.equivalence(check.run, ax=left)
        plot.residual(check.run, ax=middle)
        if _bound(check) is not None:
            plot.bound(check.run, check.gap, ax=right)
    written = [folder / "equivalence.png"]
    write_atomically(written[0], png(figure, dpi=100))
    for check in checks:
        if check.name != "saved":
            written.append(folder / f"{check.name}.safetensors")
            check.run.save(written[-1])
    return written


def png(figure: "Figure", dpi: int) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def _bound(check: Check) -> Bound | None:
    return check.run.bound() if len(check.run.history.time) else None


def _json_fields(check: Check) -> dict[str, Any]:
    verification, bound = check.verification, _bound(check)
    return {
        "passed": verification.passed,
        "relative_error": verification.relative_error,
        "rtol": verification.rtol,
        "cause": verification.cause,
        "note": check.note,
        "bound": bound and bound.value,
        "assumptions_not_met": list(bound.assumptions_not_met) if bound else [],
        "chord": check.chord and {name: getattr(check.chord, name) for name in _CHORD_FIELDS},
        "gap": None if check.gap is None else float(check.gap[-1]),
    }
