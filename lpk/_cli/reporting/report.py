"""One HTML page about a saved run, or about saved scores or effects."""

from pathlib import Path

from lpk import plot
from lpk._cli.reporting import labels_to_check, page
from lpk._cli.reporting.captions import Captions
from lpk._cli.reporting.page import figure, header, row, table, tag
from lpk._cli.reporting.top_samples import top_samples
from lpk._cli.verifying.checks import judge
from lpk._index.scores import Scores, query_of
from lpk._run.figures import ledger_terms
from lpk._run.run import Run
from lpk._run.verification import leeway, reason_for_verdict
from lpk.influence._figures import Result
from lpk.removal._effects import UNVERIFIED, Effects

_UNIT = "Amounts are in loss units. Negative means that the loss was lowered."
_CAVEAT = "They describe the path that training took, not what would happen without a sample."
_OTHER_VIEW = (
    "These rankings find wrong labels, and often miss a shared feature such as a trigger word. For those, call "
    "lpk.influence.explain with alignment=, or report an index's scores."
)


def write(result: Result, name: str, captions: Captions, path: Path) -> None:
    parts = _of_run(result, name, captions) if isinstance(result, Run) else _of_estimates(result, name, captions)
    page.write(f"lpk report: {name}", parts, path)


def _of_estimates(result: Scores | Effects, name: str, captions: Captions) -> list[str]:
    check, predicts = result.check, isinstance(result, Effects) or query_of(result).by == "removal"
    lines = [UNVERIFIED if check is None else ". ".join(repr(check).splitlines()[:2]) + "."] if predicts else []
    lines += [f"Cause: {check.cause}"] if check is not None and check.cause else []
    if isinstance(result, Effects):
        heading, final = "Predicted effects of removal", result.final
        about = (
            "A score is the predicted change of the measure without the sample. Positive means that it would be higher."
        )
    else:
        heading, final = f"Estimates {query_of(result).basis}", query_of(result).final
        about = "Positive means that the sample helps the probe."
        lines.append(query_of(result).caveat)
    lines.append(f"{name}. {repr(result).splitlines()[0]}.")
    return [
        header(None if check is None else check.passed, heading, lines),
        *top_samples(result, final, about, captions),
    ]


def _of_run(run: Run, name: str, captions: Captions) -> list[str]:
    parts = []
    if len(run.initial_loss):
        figures = [figure(plot.equivalence, run), figure(plot.residual, run)]
        if run.kernel is not None and len(run.kernel) > 1:
            figures.append(figure(plot.kernel, run, captions.probe_labels))
        parts += [*_ledger(run), *_bound(run), tag("h2", "Figures"), row(*figures)]
        parts += top_samples(run, run.final_loss, f"{_UNIT} {_CAVEAT} {_OTHER_VIEW}", captions)
    else:
        parts += _bound(run)
    labels, are_first = labels_to_check.section(run, captions), labels_to_check.stored_check(run) is not None
    return [_verdict(run, name), *(labels + parts if are_first else parts + labels)]


def _verdict(run: Run, name: str) -> str:
    if len(run.initial_loss):
        check, note = judge(run)
        passed, heading = check.passed, "Equivalence passed" if check else "Equivalence FAILED"
        reason = reason_for_verdict(check)
        error = f"The ledger {'adds' if check else 'does not add'} up to the measured change in the probes' losses"
        first = f"{error}: {reason}, at rtol {check.rtol:g}" if reason.startswith("relative") else reason.capitalize()
        excuse = leeway(run) if check and check.relative_error > check.rtol else None
        lines = [f"{first}.", excuse, check.cause and f"Cause: {check.cause}", note]
    else:
        passed, heading = None, "Not verified"
        lines = ["This run has no probes, so it has no ledger to check.", run.stopped]
    lines.append(f"{name}. {repr(run).splitlines()[0]}.")
    return header(passed, heading, lines)


def _ledger(run: Run) -> list[str]:
    terms = {"initial loss": run.initial_loss, **ledger_terms(run), "final loss": run.final_loss}
    rows = [(name, f"{term.mean():+.5g}") for name, term in terms.items()]
    amounts = table("From the initial to the final loss", ("term", "mean over probes"), rows)
    return [tag("h2", "Ledger"), tag("p", _UNIT), row(amounts, figure(plot.ledger, run))]


def _bound(run: Run) -> list[str]:
    if not len(run.history.time):
        return [tag("h2", "Bound"), tag("p", "This run has no steps, so it has no bound.")]
    bound = run.bound()
    lines = [tag("p", line.strip()) for line in repr(bound).split("Assumptions not met:")[0].strip().splitlines()]
    if bound.assumptions_not_met:
        items = "".join(tag("li", assumption) for assumption in bound.assumptions_not_met)
        lines += [tag("p", "Assumptions not met:"), f"<ul>{items}</ul>"]
    return [tag("h2", "Bound"), row(f"<div>{''.join(lines)}</div>", figure(plot.bound, run))]
