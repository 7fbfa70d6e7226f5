"""One HTML page about a run, with no script and nothing to fetch."""

import base64
from collections.abc import Callable, Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from lpk import influence, plot
from lpk._cli.captions import Captions
from lpk._cli.checks import judge
from lpk._cli.summary import png
from lpk._run.figures import ledger_terms
from lpk._run.run import Run
from lpk._run.verification import leeway, reason_for_verdict
from lpk._storage.files import write_atomically

_PROBES_SHOWN, _GROUPS_SHOWN = 5, 30
_UNIT = "Amounts are in loss units. Negative means that the loss was lowered."
BEGINNING = "<!doctype html>"
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 62rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere }
header { border-left: .5rem solid #777; background: #f3f3f3; padding: .1rem 1.2rem }
header.passed { border-color: #1b7837; background: #eef7ee }
header.failed { border-color: #b2182b; background: #fbeeee }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #ccc }
.row { display: flex; flex-wrap: wrap; gap: 1rem 2rem; align-items: flex-start }
.row > * { flex: 0 1 30rem; min-width: 0 }
img { width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
caption { text-align: left; font-weight: 600 }
th, td { text-align: left; padding: .15rem .6rem; border-bottom: 1px solid #e4e4e4 }
th { white-space: nowrap }
th:last-child, td:last-child { text-align: right; white-space: nowrap }
</style>"""


def write(run: Run, name: str, captions: Captions, path: Path) -> None:
    parts = [_HEAD, _tag("title", f"lpk report: {name}"), _verdict(run, name)]
    if len(run.initial_loss):
        figures = [_figure(plot.equivalence, run), _figure(plot.residual, run)]
        if run.kernel is not None and len(run.kernel) > 1:
            figures.append(_figure(plot.kernel, run, captions.probe_labels))
        parts += [*_ledger(run), *_bound(run), _tag("h2", "Figures"), _row(*figures), *_top_samples(run, captions)]
    else:
        parts += _bound(run)
    page = "\n".join([*parts, *_label_errors(run, captions), "</html>\n"])
    write_atomically(path, page.encode(errors="replace"))  # a file's name need not be valid Unicode


def _verdict(run: Run, name: str) -> str:
    if len(run.initial_loss):
        check, note = judge(run)
        style, heading = ("passed", "Equivalence passed") if check else ("failed", "Equivalence FAILED")
        reason = reason_for_verdict(check)
        error = f"The ledger {'adds' if check else 'does not add'} up to the measured change in the probes' losses"
        first = f"{error}: {reason}, at rtol {check.rtol:g}" if reason.startswith("relative") else reason.capitalize()
        excuse = leeway(run) if check and check.relative_error > check.rtol else None
        lines = [f"{first}.", excuse, check.cause and f"Cause: {check.cause}", note]
    else:
        style, heading = "", "Not verified"
        lines = ["This run has no probes, so it has no ledger to check.", run.stopped]
    lines.append(f"{name}. {repr(run).splitlines()[0]}.")
    return f'<header class="{style}">{_tag("h1", heading)}{"".join(_tag("p", x) for x in lines if x)}</header>'


def _ledger(run: Run) -> list[str]:
    terms = {"initial loss": run.initial_loss, **ledger_terms(run), "final loss": run.final_loss}
    rows = [(name, f"{term.mean():+.5g}") for name, term in terms.items()]
    table = _table("From the initial to the final loss", ("term", "mean over probes"), rows)
    return [_tag("h2", "Ledger"), _tag("p", _UNIT), _row(table, _figure(plot.ledger, run))]


def _bound(run: Run) -> list[str]:
    if not len(run.history.time):
        return [_tag("h2", "Bound"), _tag("p", "This run has no steps, so it has no bound.")]
    bound = run.bound()
    lines = [_tag("p", line.strip()) for line in repr(bound).split("Assumptions not met:")[0].strip().splitlines()]
    if bound.assumptions_not_met:
        items = "".join(_tag("li", assumption) for assumption in bound.assumptions_not_met)
        lines += [_tag("p", "Assumptions not met:"), f"<ul>{items}</ul>"]
    return [_tag("h2", "Bound"), _row(f"<div>{''.join(lines)}</div>", _figure(plot.bound, run))]


def _top_samples(run: Run, captions: Captions) -> list[str]:
    caveat = "They describe the path that training took, not what would happen without a sample."
    caveat += " A sample goes by its row in the data, counted from 0."
    parts = [_tag("h2", "Top samples"), _tag("p", f"{_UNIT} {caveat}"), _tag("h3", "For the probes' mean loss")]
    parts += _explanation(run, None, 10, captions)
    if captions.labels is not None:
        totals = influence.totals(run, captions.labels)
        largest = totals.contributions.abs().argsort(descending=True)[:_GROUPS_SHOWN].tolist()
        rows = [(totals.keys[place], f"{totals.contributions[place]:+.4g}") for place in largest]
        cut = f" (the largest {len(rows)} of {len(totals)})" if len(rows) < len(totals) else ""
        parts.append("<br>" + _row(_table(f"Totals by label{cut}", ("label", "contribution"), rows)))
    if len(run.final_loss) > 1:
        parts.append(_tag("h3", "For the probes with the highest final loss"))
        for probe in run.final_loss.argsort(descending=True)[:_PROBES_SHOWN].tolist():
            called = ", ".join(texts[probe] for texts in (captions.probe_names, captions.probe_labels) if texts)
            course = f"loss {run.initial_loss[probe]:.4g} → {run.final_loss[probe]:.4g}"
            parts.append(_tag("h4", f"Probe {probe}{called and f' ({called})'}: {course}"))
            parts += _explanation(run, probe, 5, captions)
    return parts


def _explanation(run: Run, probe: int | None, count: int, captions: Captions) -> list[str]:
    """HTML for `influence.explain` on a probe. Of its next steps only the first is shown: the rest need Python."""
    explanation, tables = influence.explain(run, probe, labels=captions.labels), []
    for title, table in (("Against the label", explanation.against), ("Towards the label", explanation.towards)):
        scores = [f"{score:+.4g}" for score in table.scores[:count]]
        tables.append(_sample_table(title, table.keys[:count].tolist(), scores, captions))
    causes = ", ".join(f"{cause} {amount:+.4g}" for cause, amount in explanation.causes.items())
    before = [f"By cause: {causes}.", *explanation.warnings, f"Ranked by {explanation.ranked_by}."]
    after = explanation.next_steps[:1] if probe is not None else []
    return [*(_tag("p", text) for text in before), _row(*tables), *(_tag("p", text) for text in after)]


def _label_errors(run: Run, captions: Captions) -> list[str]:
    scores = influence.label_errors(run)
    ids = scores.argsort(descending=True, stable=True)[:10].tolist()
    about = "The labels that training resisted most. A high score marks a wrong label, or a sample that is only hard."
    table = _sample_table("Highest scores", ids, [f"{scores[sample]:.4g}" for sample in ids], captions)
    return [_tag("h2", "Labels to check"), _tag("p", about), _row(table)]


def _sample_table(title: str, ids: list[int], scores: list[str], captions: Captions) -> str:
    known = {name: texts for name, texts in (("name", captions.names), ("label", captions.labels)) if texts}
    columns = [[column[sample] for sample in ids] for column in (captions.rows, *known.values())]
    return _table(title, ("sample", *known, "score"), zip(*columns, scores, strict=True))


def _tag(tag: str, text: object) -> str:
    """`text` inside an HTML `tag`. All text enters the page here, and is escaped."""
    return f"<{tag}>{escape(str(text))}</{tag}>"


def _table(caption: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head = "".join(_tag("th", column) for column in columns)
    body = "".join(f"<tr>{''.join(_tag('td', cell) for cell in row)}</tr>" for row in rows)
    return f"<table>{_tag('caption', caption)}<tr>{head}</tr>{body}</table>"


def _row(*parts: str) -> str:
    return f'<div class="row">{"".join(parts)}</div>'


def _figure(draw: Callable[..., Any], *arguments: Any) -> str:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.4, 3.8), layout="constrained")
    title = draw(*arguments, ax=figure.subplots()).get_title()
    return f'<img alt="{escape(title)}" src="data:image/png;base64,{base64.b64encode(png(figure, dpi=130)).decode()}">'
