"""One HTML page about a run, with no script and nothing to fetch."""

import base64
from collections.abc import Callable, Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from lpk import influence, plot
from lpk._cli.checks import judge
from lpk._cli.summary import png
from lpk._cli.words import Words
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


def write(run: Run, name: str, words: Words, path: Path) -> None:
    parts = [_HEAD, _text("title", f"lpk report: {name}"), _verdict(run, name)]
    if len(run.initial_loss):
        parts += [*_ledger(run), *_bound(run), *_figures(run, words), *_top_samples(run, words)]
    else:
        parts += _bound(run)
    page = "\n".join([*parts, *_label_errors(run, words), "</html>\n"])
    write_atomically(path, page.encode(errors="replace"))  # a file's name need not be valid Unicode


def _verdict(run: Run, name: str) -> str:
    if len(run.initial_loss):
        check, note = judge(run)
        style, heading = ("passed", "Equivalence passed") if check else ("failed", "Equivalence FAILED")
        reason = reason_for_verdict(check)
        error = f"The ledger {'adds' if check else 'does not add'} up to the measured change in the probes' losses"
        lines = [
            f"{error}: {reason}, at rtol {check.rtol:g}."
            if reason.startswith("relative")
            else f"{reason.capitalize()}.",
            leeway(run) if check and check.relative_error > check.rtol else None,
            check.cause and f"Cause: {check.cause}",
            note,
        ]
    else:
        style, heading = "", "Not verified"
        lines = ["This run has no probes, so it has no ledger to check.", run.stopped]
    lines.append(f"{name}. {repr(run).splitlines()[0]}.")
    return f'<header class="{style}">{_text("h1", heading)}{"".join(_text("p", x) for x in lines if x)}</header>'


def _ledger(run: Run) -> list[str]:
    terms = {"initial loss": run.initial_loss, **ledger_terms(run), "final loss": run.final_loss}
    rows = [(name, f"{term.mean():+.5g}") for name, term in terms.items()]
    table = _table("From the initial to the final loss", ("term", "mean over probes"), rows)
    return [_text("h2", "Ledger"), _text("p", _UNIT), _row(table, _figure(plot.ledger, run))]


def _bound(run: Run) -> list[str]:
    if not len(run.history.time):
        return [_text("h2", "Bound"), _text("p", "This run has no steps, so it has no bound.")]
    bound = run.bound()
    lines = [_text("p", line.strip()) for line in repr(bound).split("Assumptions not met:")[0].strip().splitlines()]
    if bound.assumptions_not_met:
        items = "".join(_text("li", assumption) for assumption in bound.assumptions_not_met)
        lines += [_text("p", "Assumptions not met:"), f"<ul>{items}</ul>"]
    return [_text("h2", "Bound"), _row(f"<div>{''.join(lines)}</div>", _figure(plot.bound, run))]


def _figures(run: Run, words: Words) -> list[str]:
    figures = [_figure(plot.equivalence, run), _figure(plot.residual, run)]
    if run.kernel is not None and len(run.kernel) > 1:
        figures.append(_figure(plot.kernel, run, words.probe_labels))
    return [_text("h2", "Figures"), _row(*figures)]


def _top_samples(run: Run, words: Words) -> list[str]:
    caveat = "They describe the path that training took, not what would happen without a sample."
    caveat += " A sample goes by its row in the data, counted from 0."
    parts = [_text("h2", "Top samples"), _text("p", f"{_UNIT} {caveat}"), _text("h3", "For the probes' mean loss")]
    parts += _explanation(run, None, 10, words)
    if words.labels is not None:
        totals = influence.totals(run, words.labels)
        largest = totals.contributions.abs().argsort(descending=True)[:_GROUPS_SHOWN].tolist()
        rows = [(totals.keys[place], f"{totals.contributions[place]:+.4g}") for place in largest]
        caption = "Totals by label" + (
            f" (the largest {len(rows)} of {len(totals)})" if len(rows) < len(totals) else ""
        )
        parts.append(f"<br>{_row(_table(caption, ('label', 'contribution'), rows))}")
    if len(run.final_loss) > 1:
        parts.append(_text("h3", "For the probes with the highest final loss"))
        for probe in run.final_loss.argsort(descending=True)[:_PROBES_SHOWN].tolist():
            called = ", ".join(texts[probe] for texts in (words.probe_names, words.probe_labels) if texts)
            course = f"loss {run.initial_loss[probe]:.4g} → {run.final_loss[probe]:.4g}"
            parts.append(_text("h4", f"Probe {probe}{called and f' ({called})'}: {course}"))
            parts += _explanation(run, probe, 5, words)
    return parts


def _explanation(run: Run, probe: int | None, count: int, words: Words) -> list[str]:
    """Of what to try next, the rest is for Python."""
    explanation, tables = influence.explain(run, probe, labels=words.labels), []
    for caption, table in (("Against the label", explanation.against), ("Towards the label", explanation.towards)):
        scores = [f"{score:+.4g}" for score in table.scores[:count]]
        tables.append(_samples(caption, table.keys[:count].tolist(), "score", scores, words))
    causes = ", ".join(f"{cause} {amount:+.4g}" for cause, amount in explanation.causes.items())
    before = [f"By cause: {causes}.", *explanation.warnings, f"Ranked by {explanation.ranked_by}."]
    after = explanation.next_steps[:1] if probe is not None else []
    return [*(_text("p", text) for text in before), _row(*tables), *(_text("p", text) for text in after)]


def _label_errors(run: Run, words: Words) -> list[str]:
    scores = influence.label_errors(run)
    ids = scores.argsort(descending=True, stable=True)[:10].tolist()
    about = "The labels that training resisted most. A high score marks a wrong label, or a sample that is only hard."
    table = _samples("Highest scores", ids, "score", [f"{scores[sample]:.4g}" for sample in ids], words)
    return [_text("h2", "Labels to check"), _text("p", about), _row(table)]


def _samples(caption: str, ids: list[int], quantity: str, values: list[str], words: Words) -> str:
    known = {name: texts for name, texts in (("name", words.names), ("label", words.labels)) if texts}
    rows = [
        (words.rows[i], *(texts[i] for texts in known.values()), value) for i, value in zip(ids, values, strict=True)
    ]
    return _table(caption, ("sample", *known, quantity), rows)


def _text(tag: str, text: object) -> str:
    """All text enters the page here, and is escaped."""
    return f"<{tag}>{escape(str(text))}</{tag}>"


def _table(caption: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head = "".join(_text("th", column) for column in columns)
    body = "".join(f"<tr>{''.join(_text('td', cell) for cell in row)}</tr>" for row in rows)
    return f"<table>{_text('caption', caption)}<tr>{head}</tr>{body}</table>"


def _row(*parts: str) -> str:
    return f'<div class="row">{"".join(parts)}</div>'


def _figure(draw: Callable[..., Any], *arguments: Any) -> str:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.4, 3.8), layout="constrained")
    title = draw(*arguments, ax=figure.subplots()).get_title()
    return f'<img alt="{escape(title)}" src="data:image/png;base64,{base64.b64encode(png(figure, dpi=130)).decode()}">'
