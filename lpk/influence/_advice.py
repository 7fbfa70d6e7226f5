"""What `explain` says beside its tables: why to doubt a run's ranking, and what to try next."""

from collections import Counter
from typing import Any

from torch import Tensor

from lpk._run.figures import details_of, noisy_steps
from lpk._run.notes import NOTICES, early_noise
from lpk._run.run import Run
from lpk._run.selection import shortened
from lpk.influence._explanation import SHOWN
from lpk.influence._table import Table
from lpk.influence._views import BY_ALIGNMENT, BY_NORMALIZED, View

# Contributions mostly cancel if their sizes add up to this many times their sum.
_CANCELLING = 10

NONE_AGAINST = "No sample worked against the label. Add training samples like the probe, or train for longer."
WHAT_TAUGHT = "To learn what taught a wrong answer, use a probe with that answer as its label, and look towards it."
_WITH_ALIGNMENT = (
    "This view often misses samples that share a feature with the probe, such as a trigger word or a background. To "
    "find those, pass alignment=lpk.influence.alignment(model, loss_fn, probes, loader)."
)
_WITHOUT_ALIGNMENT = (
    "Without alignment=, explain ranks by what the samples did along the path: by the output part, which is best at "
    "wrong labels in images, or in a run that has none, by normalized contributions."
)
_BUFFERS_DOMINATE = "Buffers, such as BatchNorm's running statistics, dominate"


def doubts_about(run: Run, view: View, contributions: Tensor, by_cause: dict[str, float]) -> list[str]:
    """The warnings for a probe's `view`, given its `contributions` and the change in its loss `by_cause`."""
    found = [] if (verification := run.verify()) else [f"The run does not verify: {verification.cause}"]
    if view.name != BY_ALIGNMENT:
        if steps := noisy_steps(run):
            outcome = (
                "The scores leave those steps out." if view.steps_left_out else "All of this run is in those steps."
            )
            found.append(f"{early_noise(steps)} {outcome}")
        if step := details_of(run).notes.get("young_again"):
            found.append(NOTICES["young_again"].format(step=step))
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


def where_to_look(against: Table, words: dict[str, list[Any]]) -> str:
    if not (first := against.keys[:SHOWN].tolist()):
        return NONE_AGAINST
    look = "If the probe has its true label, look at the first samples against it, and check their labels."
    if "label" in words:
        [(label, count)] = Counter(shortened(words["label"][sample], 40) for sample in first).most_common(1)
        look += f" {count} of the first {len(first)} have the label {label}." if count > 1 else ""
    return look


def next_steps(run: Run, against: Table, ranked_by: str, words: dict[str, list[Any]]) -> list[str]:
    steps = [where_to_look(against, words)]
    if len(against):
        steps.append("Correct or drop any that are wrong, and train again: lpk.removal predicts the effect.")
    if ranked_by == BY_NORMALIZED:
        steps.append("Without an output part, wrong labels can be missed. Check lpk.influence.label_errors as well.")
    steps += [WHAT_TAUGHT, _WITHOUT_ALIGNMENT if ranked_by == BY_ALIGNMENT else _WITH_ALIGNMENT]
    if details_of(run).tokens is not None:
        steps.append("lpk.plot.tokens shows which tokens of a sample did it.")
    return steps
