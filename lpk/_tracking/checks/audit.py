"""Auditing a step's credit: the rows and rules that the live pass used, against autograd under random weights.

The ledger checks totals, which survive credit given to the wrong sample. A sum with a different weight for each sample
does not.
"""

import random
from collections.abc import Sequence

import torch

from lpk._gradients.rows.layouts import Rows
from lpk._gradients.rows.outputs import TracedOutput
from lpk._gradients.self_check import coarsest_rounding, weighted_check
from lpk._gradients.tracing.calls import LayerCall
from lpk._isolation.model import TrackedModel
from lpk._tracking.capture.second_pass import SecondPass

FIRST_STEPS = 3
SHARE_OF_STEPS = 1 / 64
UsedCall = tuple[TracedOutput, LayerCall, Rows]


def is_audited(step: int) -> bool:
    """Whether a step is audited: the same on every rank and after resuming, and in step with no epoch."""
    return step <= FIRST_STEPS or random.Random(step).random() < SHARE_OF_STEPS


def audit(
    second_pass: SecondPass, model: TrackedModel, used: Sequence[UsedCall], skip: set[str], epsilon: float
) -> list[str] | None:
    """The parameters that fail, or None if none could be compared.

    `used` has the live calls in the order of the backward pass. They get the second pass's gradients, so that neither
    the loop's own loss nor BatchNorm's statistics come into it. The parameters in `skip` have autograd's own shares.
    `epsilon` is the rounding of the live pass.
    """
    gradients, arrived = second_pass.ownership.gradients, []
    for output, call, rows in used:
        if (counterpart := second_pass.counterpart(output, call)) in gradients:
            arrived.append((call, output.key.place, gradients[counterpart], rows))
    unchecked = skip | second_pass.unmatched_parameters()
    with torch.no_grad():
        shares = second_pass.choices.shares(arrived, len(second_pass.losses), model, unchecked)
    if not shares.terms or not all(grad.isfinite().all() for _, _, grad, _ in arrived):
        return None
    epsilon = max(epsilon, coarsest_rounding(second_pass.ownership.graph))
    failed = weighted_check(second_pass.model, second_pass.losses, epsilon)(shares)
    return [name for name in shares.terms if name in failed]
