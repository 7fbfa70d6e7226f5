"""One answer to "why is this prediction wrong?": the causes, the samples to look at, and how far to trust them."""

import html
import textwrap
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lpk._errors import LPKError
from lpk._index.scores import Scores, query_of
from lpk._run.figures import OUTPUT, details_of
from lpk._run.run import Run
from lpk._run.selection import causes, listed, of_probe, probe_row, rows_drawn, shortened
from lpk.influence._figures import ProbeFigures, Result, figures_for
from lpk.influence._rankings import ranked
from lpk.influence._table import Table, row_column
from lpk.removal._check import EffectsCheck
from lpk.removal._effects import UNVERIFIED, Effects

_SHOWN = 10
# Contributions mostly cancel if their sizes add up to this many times their sum.
_CANCELLING = 10

_NONE_AGAINST = "No sample worked against the label. Add training samples like the probe, or train for longer."
_BUFFERS_DOMINATE = "Buffers, such as BatchNorm's running statistics, dominate"

_BY_ALIGNMENT, _BY_OUTPUT, _BY_NORMALIZED = "alignment", "the output part", "normalized contributions"
_BY_REMOVAL = "the effect of removal"
_SCORES = {
    _BY_REMOVAL: "the predicted change of the measure without the sample. Negative means that it would be lower",
    _BY_ALIGNMENT: "the cosine of a sample's gradient with the probe's. Positive is towards its label",
    _BY_OUTPUT: "what a sample did to the loss through the output layer. Negative lowered it",
    _BY_NORMALIZED: "a sample's contribution over the root of its self-influence. Negative lowered the loss",
}
# For each `by` of an index's query: the ranking's name, its score, and the step that leads to the other.
_ESTIMATES = {
    "alignment": (
        _BY_ALIGNMENT,
        "the cosine of a sample's gradients with the probe's, over the checkpoints. Positive is towards its label",
        'To rank what dropping each sample would do, query with by="removal".',
    ),
    "removal": (
        _BY_REMOVAL,
        "proportional to the predicted change of the measure without the sample. Negative means that it would be lower",
        'To find samples that share a feature with the probe, such as a planted trigger, query with by="alignment".',
    ),
}
_WHAT_TAUGHT = "To learn what taught a wrong answer, give the probe that answer as its label, and look towards it."


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """What `explain` found: all samples that worked `against` a probe's label, and `towards` it; the strongest first.

    `ranked_by` is "alignment", "the output part", "normalized contributions" or "the effect of removal". For a run,
    `causes` add up to the change in the probe's loss. `warnings` and `next_steps` are sentences.
    """

    against: Table
    towards: Table
    ranked_by: str
    causes: dict[str, float]
    warnings: list[str]
    next_steps: list[str]
    _heading: str
    _score: str
    _words: dict[str, list[Any]]

    def _tables(self) -> dict[str, Table]:
        return {"against": self.against, "towards": self.towards}

    def _columns(self, table: Table, count: int | None = None) -> dict[str, list[Any]]:
        columns: dict[str, Any] = {"sample": table.keys, "score": table.scores, **row_column(table)}
        words = {name: [values[sample] for sample in table.keys[:count]] for name, values in self._words.items()}
        return {name: column[:count].tolist() for name, column in columns.items()} | words

    def to_pandas(self) -> Any:
        """A DataFrame of both tables, with direction, sample, score and, where given, label, name and row."""
        import pandas

        against, towards = map(self._columns, self._tables().values())
        directions = [direction for direction, table in self._tables().items() for _ in table.keys]
        return pandas.DataFrame({"direction": directions} | {name: against[name] + towards[name] for name in against})

    def __repr__(self) -> str:
        def paragraphs(sentences: list[str]) -> list[str]:
            return [textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="    ") for text in sentences]

        lines = [self._heading, *(f"  {amount:+11.4g}  {cause}" for cause, amount in self.causes.items())]
        if self.warnings:
            lines += ["Take care", *paragraphs(self.warnings)]
        lines += [f"Ranked by {self.ranked_by}", *paragraphs([f"The score is {self._score}."])]
        for direction, table in self._tables().items():
            lines.append(f"{direction.capitalize()} its label: {len(table)} samples")
            lines += _aligned_lines(self._columns(table, _SHOWN)) if len(table) else []
        return "\n".join([*lines, "What to try next", *paragraphs(self.next_steps)])

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def explain(
    run: Result, probe: int | None, *, alignment: Any = None, labels: Any = None, names: Any = None
) -> Explanation:
    """Explain a probe's loss by the samples that moved it. None means the probes' mean loss. Print the result.

    Samples are ranked by `alignment`, the result of the function of that name, where it is given. Otherwise they are
    ranked by the output part or, if the run has none, by normalized contributions. `labels` and `names` have an entry
    for each training sample. Given the result of `removal.effects` or of `index.query`, it ranks by that.
    """
    figures = figures_for(run, probe)
    contributions, subject = figures.values, figures.subject
    given = {"label": labels, "name": names}
    words = {key: listed(values, len(contributions), f"{key}s") for key, values in given.items() if values is not None}
    if not isinstance(run, Run):
        if alignment is not None:
            what = "The effects of removals" if isinstance(run, Effects) else "An index's scores"
            raise LPKError(f"{what} are a ranking of their own; pass alignment with a Run.")
        if isinstance(run, Effects):
            return _explain_removals(run, probe, figures, words)
        return _explain_scores(run, probe, figures, words)
    ranked_by, scores = _ranking_scores(run, probe, alignment, contributions)
    harm = -scores if ranked_by == _BY_ALIGNMENT else scores
    trained_on = (run.times_seen > 0) | (contributions != 0)

    def table(direction: str, ids: Tensor) -> Table:
        title = f"Samples {direction} the label of {subject}, by {ranked_by}"
        if ranked_by == _BY_OUTPUT:
            return Table(ids.numpy(), scores[ids], title, "sample", _rows=rows_drawn(run))
        return Table(ids.numpy(), contributions[ids], title, "sample", scores[ids], _rows=rows_drawn(run))

    against, towards = table("against", ranked(harm, trained_on)), table("towards", ranked(-harm, trained_on))
    initial, final = (float(of_probe(losses, probe)) for losses in (run.initial_loss, run.final_loss))
    heading = f"The loss of {subject} went from {initial:.4g} to {final:.4g}"
    by_cause = causes(run, probe)
    warnings, next_steps = _warnings(run, contributions, by_cause), _next_steps(run, against, ranked_by, words)
    return Explanation(against, towards, ranked_by, by_cause, warnings, next_steps, heading, _SCORES[ranked_by], words)


def _both_sides(figures: ProbeFigures) -> list[Table]:
    """The samples against the probe's label and those towards it, ranked by the figures as they are."""
    row, subject, harm, wording = figures
    sides = {"against": ranked(harm * row, row != 0), "towards": ranked(-harm * row, row != 0)}
    return [
        Table(ids.numpy(), row[ids], f"Samples {direction} the label of {subject}", "sample", **wording)
        for direction, ids in sides.items()
    ]


def _doubts(check: EffectsCheck | None) -> list[str]:
    return [UNVERIFIED] if check is None else [] if check else [f"The prediction does not verify: {check.cause}"]


def _explain_removals(
    effects: Effects, probe: int | None, figures: ProbeFigures, words: dict[str, list[Any]]
) -> Explanation:
    against, towards = _both_sides(figures)
    first = against.keys[:_SHOWN].tolist()
    change = f"Without the first {len(first)} against the label, it should change by {figures.values[first].sum():+.4g}"
    steps = [f"{change}. Check that with lpk.removal.retrain(..., without={first})."] if first else [_NONE_AGAINST]
    heading = f"The measure of {figures.subject} ended at {float(of_probe(effects.final, probe)):.4g}"
    warnings = _doubts(effects.check)
    return Explanation(against, towards, _BY_REMOVAL, {}, warnings, steps, heading, _SCORES[_BY_REMOVAL], words)


def _explain_scores(
    scores: Scores, probe: int | None, figures: ProbeFigures, words: dict[str, list[Any]]
) -> Explanation:
    (against, towards), query = _both_sides(figures), query_of(scores)
    ranked_by, score, other_view = _ESTIMATES[query.by]
    warnings = [query.caveat, *(_doubts(scores.check) if query.by == "removal" else [])]
    warnings += [] if query.top is None else [f"Only the {query.top} highest and lowest scores were kept."]
    steps = [_where_to_look(against, words), _WHAT_TAUGHT, other_view]
    heading = f"At the last checkpoint, the measure of {figures.subject} is {float(of_probe(query.final, probe)):.4g}"
    return Explanation(against, towards, ranked_by, {}, warnings, steps, heading, score, words)


def _ranking_scores(run: Run, probe: int | None, alignment: Any, contributions: Tensor) -> tuple[str, Tensor]:
    """The ranking's name and scores; never raw contributions, as a deep net's largest gradients fill both lists."""
    if alignment is not None:
        return _BY_ALIGNMENT, of_probe(_checked_alignment(alignment, run), probe)
    if OUTPUT in (details_of(run).parts or {}) and (output := probe_row(run, probe, OUTPUT)[0]).any():
        return _BY_OUTPUT, output
    return _BY_NORMALIZED, torch.where(run.self_influence > 0, contributions / run.self_influence.sqrt(), 0)


def _checked_alignment(alignment: Any, run: Run) -> Tensor:
    try:
        values = alignment.cpu() if isinstance(alignment, Tensor) else alignment  # MPS would cast before it sends
        cosines = torch.as_tensor(values, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise LPKError(f"alignment is a {type(alignment).__name__}; pass what influence.alignment returned.") from error
    if cosines.shape != run.contributions.shape:
        raise LPKError(
            f"alignment has shape {tuple(cosines.shape)}, and the run has {tuple(run.contributions.shape)}. Compute it "
            "for all the run's probes and training samples; with probe_groups, average the rows of each group."
        )
    return cosines


def _warnings(run: Run, contributions: Tensor, by_cause: dict[str, float]) -> list[str]:
    found = [] if (verification := run.verify()) else [f"The run does not verify: {verification.cause}"]
    sizes, net, change = float(contributions.abs().sum()), by_cause["samples"], sum(by_cause.values())
    if sizes > _CANCELLING * abs(net):
        found.append(
            f"The contributions mostly cancel: their sizes add up to {sizes:.4g}, and together they moved the loss by "
            f"{net:+.4g}. A large one is then no sign of blame, even in a run that verifies."
        )
    for cause, amount in by_cause.items():
        if cause != "samples" and abs(amount) > max(abs(net), abs(change)) / 2:
            what = _BUFFERS_DOMINATE if cause == "buffers" else f"The term {cause!r} dominates"
            found.append(
                f"{what}: {amount:+.4g}, beside {net:+.4g} for all samples together. No sample is credited with that, "
                "so no ranking shows it."
            )
    return found


def _where_to_look(against: Table, words: dict[str, list[Any]]) -> str:
    if not (first := against.keys[:_SHOWN].tolist()):
        return _NONE_AGAINST
    look = "Look at the first samples against the label. If they resemble the probe, check their labels."
    if "label" in words:
        [(label, count)] = Counter(shortened(words["label"][sample], 40) for sample in first).most_common(1)
        look += f" {count} of the first {len(first)} have the label {label}." if count > 1 else ""
    return look


def _next_steps(run: Run, against: Table, ranked_by: str, words: dict[str, list[Any]]) -> list[str]:
    steps = [_where_to_look(against, words)]
    if len(against):
        steps.append("Correct or drop those that are wrong, and train again: lpk.removal predicts the effect.")
    if ranked_by == _BY_NORMALIZED:
        steps.append("Without an output part, wrong labels can be missed. Check lpk.influence.label_errors as well.")
    if ranked_by != _BY_ALIGNMENT:
        steps.append(
            "To find samples that share a feature with the probe, such as a planted trigger, give the probe the label "
            "that was predicted, pass alignment=lpk.influence.alignment(...), and look at those towards it."
        )
    if details_of(run).tokens is not None:
        steps.append("lpk.plot.tokens shows which tokens of a sample did it.")
    return steps


def _aligned_lines(columns: dict[str, list[Any]]) -> list[str]:
    texts = [
        [name, *(f"{value:+.4g}" if name == "score" else shortened(value, 60) for value in values)]
        for name, values in columns.items()
    ]
    padded = [[text.ljust(max(map(len, column))) for text in column] for column in texts]
    return [f"  {'  '.join(row)}".rstrip() for row in zip(*padded, strict=True)]
