"""Ranking training samples by how long the model resisted them, which needs no probes."""

from typing import Any

from torch import Tensor

from lpk._errors import LPKError, require_fraction
from lpk._gradients.rows.layouts import places_within
from lpk._index.index import Index, statistics_of
from lpk._run.figures import details_of
from lpk._run.run import Run
from lpk._run.selection import grouped


def label_errors(run: Run | Index) -> Tensor:
    """A score for each sample, shape (n,), that is higher if its label is more likely wrong. It needs no probes.

    Only the order has meaning. The score is a sample's squared gradient at the model's output, summed along the path,
    so it remembers that a label was resisted even once it has been memorized. Where that was not recorded, as in a
    flow, it is `self_influence`. Wrong labels that agree with one another are resisted less; find those with `explain`.
    For an `Index` it is the sample's mean loss at the checkpoints, with half of the weight on the last.
    """
    if isinstance(run, Index):
        return statistics_of(run).difficulty.clone()
    if not isinstance(run, Run):
        raise LPKError(
            f"A result of the type {type(run).__name__} has no losses of training samples; pass a Run or an Index."
        )
    scores = details_of(run).output_influence
    return (run.self_influence if scores is None else scores).clone()


def core_set(run: Run | Index, fraction: float, *, labels: Any = None, skip: float = 0.0) -> Tensor:
    """The ids, in increasing order, of the `fraction` of the training samples that the model had most to learn from.

    Those are the highest by `label_errors`, and so are wrong labels: `skip` is the fraction of all samples to pass
    over at the very top. With `labels`, one for each sample, every class keeps its share. It needs no probes.
    """
    require_fraction("fraction", fraction)
    if skip != 0:
        require_fraction("skip", skip)
    if fraction + skip > 1:
        raise LPKError(f"fraction={fraction} and skip={skip} add up to more than all samples; lower one of them.")
    scores = label_errors(run)
    if isinstance(run, Run) and not run.times_seen.any():
        raise LPKError("This run has trained on no sample, so it cannot rank them. Train first.")
    order = scores.argsort(descending=True, stable=True)
    size = max(1, round(fraction * len(order)))
    order = order[min(round(skip * len(order)), len(order) - size) :]
    if labels is not None:
        classes = grouped(labels, len(scores), "labels", "training samples")[1]
        # Sorting by the relative place within one's class draws on all classes in proportion, for any size.
        own = classes[order]
        places = (places_within(own).double() + 0.5) / classes.bincount()[own]
        order = order[places.argsort(stable=True)]
    return order[:size].sort().values
