"""Ranking training samples by how long the model resisted them, which needs no probes."""

import warnings
from typing import Any

import torch
from torch import Tensor

from lpk._errors import LPKError, require_fraction, some_of
from lpk._gradients.rows.layouts import places_within
from lpk._index.index import Index, statistics_of
from lpk._run.figures import details_of
from lpk._run.loss_means import LossMeans
from lpk._run.run import Run
from lpk._run.selection import grouped
from lpk.influence._memorizing import most_telling


def label_errors(run: Run | Index) -> Tensor:
    """A score for each sample, shape (n,), that is higher if its label is more likely wrong. It needs no probes.

    The score is a sample's mean loss over its visits, with nearly all weight on the last quarter of the run. As
    the model memorizes its labels, late losses show less, and earlier visits get more weight. Samples that were never
    seen come last, and a warning names them. For an `Index` it is the mean loss at the checkpoints, with half of the
    weight on the last. A run from before format version 5 has no losses, and gives the score of `core_set`.
    """
    if isinstance(run, Index):
        return statistics_of(run).difficulty.clone()
    if not isinstance(run, Run):
        raise LPKError(
            f"A result of the type {type(run).__name__} has no losses of training samples; pass a Run or an Index."
        )
    sums = details_of(run).loss_sums
    _warn_of_too_few_visits(run)
    if sums is None or not sums.any():
        return _summed_squared_gradients(run)
    scores = most_telling(LossMeans.of(sums))
    return scores.nan_to_num(min(0.0, 2 * float(scores.nan_to_num().min())))  # last, also among negative losses


def _warn_of_too_few_visits(run: Run) -> None:
    visits = run.times_seen
    if unseen := torch.nonzero(visits == 0)[:, 0].tolist():
        warnings.warn(
            f"{len(unseen)} of the {len(visits)} samples were never seen in training, so their labels are unchecked "
            f"and they come last: {some_of(unseen, 10)}. They are those with run.times_seen == 0.",
            stacklevel=3,
        )
    if details_of(run).method != "flow" and 2 * (visits == 1).sum() > (visits > 0).sum():
        warnings.warn(
            "Most samples were seen only once, and those that came early score high whatever their label. "
            "Rank by the trained model's loss on each sample instead, as label_errors(lpk.build_index(...)) does.",
            stacklevel=3,
        )


def _summed_squared_gradients(run: Run) -> Tensor:
    """Each sample's, along the path: at the model's output or, where those were not recorded, at the weights."""
    scores = details_of(run).output_influence
    return (run.self_influence if scores is None else scores).clone()


def core_set(run: Run | Index, fraction: float, *, labels: Any = None, skip: float = 0.0) -> Tensor:
    """The ids, in increasing order, of the `fraction` of the training samples that the model had most to learn from.

    Those have the largest squared gradient at the model's output, summed along the path; in a flow, the largest
    `self_influence`; and in an `Index`, the highest `label_errors`. Wrong labels do too: `skip` is the fraction of all
    samples to pass over at the very top. With `labels`, one for each sample, every class keeps its share.
    """
    require_fraction("fraction", fraction)
    if skip != 0:
        require_fraction("skip", skip)
    if fraction + skip > 1:
        raise LPKError(f"fraction={fraction} and skip={skip} add up to more than all samples; lower one of them.")
    scores = _summed_squared_gradients(run) if isinstance(run, Run) else label_errors(run)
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
