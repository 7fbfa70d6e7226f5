"""The views by which `explain` ranks a run's samples for a probe."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lpk._errors import LPKError
from lpk._run.figures import OUTPUT, details_of, steps_left_out
from lpk._run.run import Run
from lpk._run.selection import early_row, of_probe, probe_row

BY_ALIGNMENT, BY_OUTPUT, BY_NORMALIZED = "alignment", "the output part", "normalized contributions"
MEANINGS = {
    BY_ALIGNMENT: "the cosine of a sample's gradient with the probe's. Positive is towards its label",
    BY_OUTPUT: "what a sample did to the loss through the output layer. Negative lowered it",
    BY_NORMALIZED: "a sample's contribution over the root of its self-influence. Negative lowered the loss",
}


class View(NamedTuple):
    """A ranking's `name`, and its `scores` of shape (n,), in which the run's first `steps_left_out` do not count."""

    name: str
    scores: Tensor
    steps_left_out: int = 0


def view_of(run: Run, probe: int | None, alignment: Any) -> View:
    """The first view that the run has. Raw contributions are none: a deep net's largest gradients fill both lists."""
    if alignment is not None:
        return View(BY_ALIGNMENT, of_probe(_checked_alignment(alignment, run), probe))
    left_out = steps_left_out(run)
    part = OUTPUT if OUTPUT in (details_of(run).parts or {}) and probe_row(run, probe, OUTPUT)[0].any() else None
    row = probe_row(run, probe, part)[0] - (early_row(run, probe, part) if left_out else 0)
    if part == OUTPUT:
        return View(BY_OUTPUT, row, left_out)
    return View(BY_NORMALIZED, torch.where(run.self_influence > 0, row / run.self_influence.sqrt(), 0), left_out)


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
