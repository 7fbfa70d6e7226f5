"""One answer to "why is this prediction wrong?": the causes, the samples to look at, and how far to trust them."""

from typing import Any

from torch import Tensor

from lpk._errors import LPKError
from lpk._index.scores import Scores, query_of
from lpk._run.figures import OUTPUT
from lpk._run.run import Run
from lpk._run.selection import causes, listed, of_probe, probe_row, rows_drawn
from lpk.influence._advice import NONE_AGAINST, WHAT_TAUGHT, doubts_about, next_steps, where_to_look
from lpk.influence._explanation import SHOWN, Explanation
from lpk.influence._figures import ProbeFigures, Result, figures_for
from lpk.influence._rankings import ranked
from lpk.influence._table import Table
from lpk.influence._views import BY_ALIGNMENT, BY_OUTPUT, MEANINGS, view_of
from lpk.removal._check import EffectsCheck
from lpk.removal._effects import UNVERIFIED, Effects

_BY_REMOVAL = "the effect of removal"
_REMOVAL_SCORE = "the predicted change of the measure without the sample. Negative means that it would be lower"
# For each `by` of an index's query: the ranking's name, its score, and the step that leads to the other.
_ESTIMATES = {
    "alignment": (
        BY_ALIGNMENT,
        "the cosine of a sample's gradients with the probe's, over the checkpoints. Positive is towards its label",
        'To rank what dropping each sample would do, query with by="removal".',
    ),
    "removal": (
        _BY_REMOVAL,
        f"proportional to {_REMOVAL_SCORE}",
        'To find samples that share a feature with the probe, such as a planted trigger, query with by="alignment".',
    ),
}


def explain(
    run: Result, probe: int | None, *, alignment: Any = None, labels: Any = None, names: Any = None
) -> Explanation:
    """Explain a probe's loss by the samples that moved it. None means the probes' mean loss. Print the result.

    Pass `alignment`, the result of the function of that name, to rank by it: that finds the most kinds of culprit.
    Otherwise samples are ranked by the output part or, if the run has none, by normalized contributions, and without
    the credit of the first steps of an optimizer such as Adam. `labels` and `names` have an entry for each training
    sample. Given the result of `removal.effects` or of `index.query`, it ranks by that.
    """
    figures = figures_for(run, probe)
    given, size = {"label": labels, "name": names}, len(figures.values)
    words = {key: listed(values, size, f"{key}s") for key, values in given.items() if values is not None}
    if isinstance(run, Run):
        return _explain_run(run, probe, alignment, figures, words)
    if alignment is not None:
        what = "The effects of removals" if isinstance(run, Effects) else "An index's scores"
        raise LPKError(f"{what} are a ranking of their own; pass alignment with a Run.")
    if isinstance(run, Effects):
        return _explain_removals(run, probe, figures, words)
    return _explain_scores(run, probe, figures, words)


def _explain_run(
    run: Run, probe: int | None, alignment: Any, figures: ProbeFigures, words: dict[str, list[Any]]
) -> Explanation:
    view, contributions = view_of(run, probe, alignment), figures.values
    harm = -view.scores if view.name == BY_ALIGNMENT else view.scores
    amounts = probe_row(run, probe, OUTPUT)[0] if view.name == BY_OUTPUT else contributions
    trained_on = (run.times_seen > 0) | (contributions != 0)

    def table(direction: str, ids: Tensor) -> Table:
        title = f"Samples {direction} the label of {figures.subject}, by {view.name}"
        scores = None if view.name == BY_OUTPUT and not view.steps_left_out else view.scores[ids]
        return Table(ids.numpy(), amounts[ids], title, "sample", scores, _rows=rows_drawn(run))

    against, towards = table("against", ranked(harm, trained_on)), table("towards", ranked(-harm, trained_on))
    initial, final = (float(of_probe(losses, probe)) for losses in (run.initial_loss, run.final_loss))
    heading, by_cause = f"The loss of {figures.subject} went from {initial:.4g} to {final:.4g}", causes(run, probe)
    warnings, steps = doubts_about(run, view, contributions, by_cause), next_steps(run, against, view.name, words)
    left_out = f". The first {view.steps_left_out} steps do not count" if view.steps_left_out else ""
    score = MEANINGS[view.name] + left_out
    return Explanation(against, towards, view.name, by_cause, warnings, steps, heading, score, words)


def _both_sides(figures: ProbeFigures) -> list[Table]:
    """The samples against the probe's label and those towards it, ranked by the figures as they are."""
    row, subject, harm, wording = figures
    sides = {"against": ranked(harm * row, row != 0), "towards": ranked(-harm * row, row != 0)}
    return [
        Table(ids.numpy(), row[ids], f"Samples {direction} the label of {subject}", "sample", **wording)
        for direction, ids in sides.items()
    ]


def _doubts_from_check(check: EffectsCheck | None) -> list[str]:
    return [UNVERIFIED] if check is None else [] if check else [f"The prediction does not verify: {check.cause}"]


def _explain_removals(
    effects: Effects, probe: int | None, figures: ProbeFigures, words: dict[str, list[Any]]
) -> Explanation:
    against, towards = _both_sides(figures)
    first = against.keys[:SHOWN].tolist()
    change = f"Without the first {len(first)} against the label, it should change by {figures.values[first].sum():+.4g}"
    steps = [f"{change}. Check that with lpk.removal.retrain(..., without={first})."] if first else [NONE_AGAINST]
    heading = f"The measure of {figures.subject} ended at {float(of_probe(effects.final, probe)):.4g}"
    warnings = _doubts_from_check(effects.check)
    return Explanation(against, towards, _BY_REMOVAL, {}, warnings, steps, heading, _REMOVAL_SCORE, words)


def _explain_scores(
    scores: Scores, probe: int | None, figures: ProbeFigures, words: dict[str, list[Any]]
) -> Explanation:
    (against, towards), query = _both_sides(figures), query_of(scores)
    ranked_by, score, other_view = _ESTIMATES[query.by]
    warnings = [query.caveat, *(_doubts_from_check(scores.check) if query.by == "removal" else [])]
    warnings += [] if query.top is None else [f"Only the {query.top} highest and lowest scores were kept."]
    steps = [where_to_look(against, words), WHAT_TAUGHT, other_view]
    heading = f"At the last checkpoint, the measure of {figures.subject} is {float(of_probe(query.final, probe)):.4g}"
    return Explanation(against, towards, ranked_by, {}, warnings, steps, heading, score, words)
