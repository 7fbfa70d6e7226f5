"""The part of a report that ranks training samples, for a run, for scores and for effects."""

from torch import Tensor

from lpk import influence
from lpk._cli.reporting.captions import Captions
from lpk._cli.reporting.page import row, table, tag
from lpk._index.scores import Scores, query_of
from lpk._run.run import Run
from lpk.influence._figures import Result

_PROBES_SHOWN, _GROUPS_SHOWN = 5, 30


def top_samples(result: Result, final: Tensor, about: str, captions: Captions) -> list[str]:
    """HTML for the probes' mean, and for those whose `final` figure is highest. `about` says what the scores are."""
    parts = [tag("h2", "Top samples"), tag("p", f"{about} A sample goes by its row in the data, counted from 0.")]
    figure, column = ("loss", "contribution") if isinstance(result, Run) else ("measure", "score")
    if has_mean := not isinstance(result, Scores) or query_of(result).top is None:
        parts += [tag("h3", f"For the probes' mean {figure}"), *_explanation(result, None, 10, captions)]
    if has_mean and captions.labels is not None:
        totals = influence.totals(result, captions.labels)
        largest = totals.contributions.abs().argsort(descending=True)[:_GROUPS_SHOWN].tolist()
        rows = [(totals.keys[place], f"{totals.contributions[place]:+.4g}") for place in largest]
        cut = f" (the largest {len(rows)} of {len(totals)})" if len(rows) < len(totals) else ""
        parts.append("<br>" + row(table(f"Totals by label{cut}", ("label", column), rows)))
    if len(final) > 1 or not has_mean:
        parts.append(tag("h3", f"For the probes with the highest final {figure}"))
        for probe in final.argsort(descending=True)[:_PROBES_SHOWN].tolist():
            called = ", ".join(texts[probe] for texts in (captions.probe_names, captions.probe_labels) if texts)
            initial = f"{result.initial_loss[probe]:.4g} → " if isinstance(result, Run) else ""
            parts.append(tag("h4", f"Probe {probe}{called and f' ({called})'}: {figure} {initial}{final[probe]:.4g}"))
            parts += _explanation(result, probe, 5, captions)
    return parts


def _explanation(result: Result, probe: int | None, count: int, captions: Captions) -> list[str]:
    """HTML for `influence.explain` on a probe. Of its next steps only the first is shown: the rest need Python."""
    explanation, tables = influence.explain(result, probe, labels=captions.labels), []
    for title, side in (("Against the label", explanation.against), ("Towards the label", explanation.towards)):
        scores = [f"{score:+.4g}" for score in side.scores[:count]]
        tables.append(sample_table(title, side.keys[:count].tolist(), scores, captions))
    causes = ", ".join(f"{cause} {amount:+.4g}" for cause, amount in explanation.causes.items())
    before = [f"By cause: {causes}.", *explanation.warnings] if isinstance(result, Run) else []
    before.append(f"Ranked by {explanation.ranked_by}.")
    after = explanation.next_steps[:1] if probe is not None else []
    return [*(tag("p", text) for text in before), row(*tables), *(tag("p", text) for text in after)]


def sample_table(title: str, ids: list[int], scores: list[str], captions: Captions) -> str:
    known = {name: texts for name, texts in (("name", captions.names), ("label", captions.labels)) if texts}
    columns = [[column[sample] for sample in ids] for column in (captions.rows, *known.values())]
    return table(title, ("sample", *known, "score"), zip(*columns, scores, strict=True))
