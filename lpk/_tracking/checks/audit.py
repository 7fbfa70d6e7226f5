"""Auditing a step's credit: the rows and rules that the live pass used, against autograd under random weights.

The ledger checks totals, which survive credit given to the wrong sample. A sum with a different weight for each sample
does not.
"""

import itertools
import random
from collections.abc import Iterable, Sequence

import torch

from lpk._gradients.rows.layouts import Rows
from lpk._gradients.rows.outputs import TracedOutput
from lpk._gradients.rows.ownership import RowOwners
from lpk._gradients.self_check import coarsest_rounding
from lpk._gradients.tracing.calls import LayerCall
from lpk._gradients.weighted_check import weighted_check
from lpk._isolation.model import TrackedModel
from lpk._tracking.capture.second_pass import SecondPass

FIRST_STEPS = 3
SHARE_OF_STEPS = 1 / 64
_MOST_GROUPS = 8
UsedCall = tuple[TracedOutput, LayerCall, Rows]


def is_audited(step: int) -> bool:
    """Whether a step is audited: the same on every rank and after resuming, and in step with no epoch."""
    return step <= FIRST_STEPS or random.Random(step).random() < SHARE_OF_STEPS


def audit(
    second_pass: SecondPass, model: TrackedModel, used: Sequence[UsedCall], skip: set[str], epsilon: float, room: int
) -> list[str] | None:
    """The parameters that fail, or None if none could be compared.

    `used` has the live calls in the order of the backward pass. They get the second pass's gradients, so that neither
    the loop's own loss nor BatchNorm's statistics come into it. The parameters in `skip` have autograd's own shares.
    `epsilon` is the rounding of the live pass. Parameters are compared in groups that take about `room` bytes.
    """
    matched = [(own, call, rows) for live, call, rows in used if (own := second_pass.counterpart(live, call))]
    unchecked = skip | second_pass.unmatched_parameters()
    epsilon, losses = max(epsilon, coarsest_rounding(second_pass.ownership.graph)), second_pass.losses

    def failures(names: set[str]) -> list[str] | None:
        calls = [(output, call, rows) for output, call, rows in matched if not names.isdisjoint(output.key.parameters)]
        grads = RowOwners(losses, [output for output, _, _ in calls]).gradients
        arrived = [(call, output.key.place, grads[output], rows) for output, call, rows in calls if output in grads]
        with torch.no_grad():
            shares = second_pass.choices.shares(arrived, len(losses), model, model.parameters.keys() - names)
        if not shares.terms or not all(grad.isfinite().all() for grad in grads.values()):
            return None
        failed = weighted_check(second_pass.model, losses, epsilon, names)(shares)
        return [name for name in shares.terms if name in failed]

    sizes = {name: size for name, size in _bytes_held(matched, model).items() if name not in unchecked}
    compared = [failed for names in _groups(sizes, room) if (failed := failures(names)) is not None]
    return [name for failed in compared for name in failed] if compared else None


def _bytes_held(used: Sequence[UsedCall], model: TrackedModel) -> dict[str, int]:
    """For each parameter, about what its audit holds: the gradients at its calls, its shares, and their sums."""
    sizes: dict[str, int] = {}
    for output, _, _ in used:
        for name in output.key.parameters:
            at_call = 3 * 4 * output.shape.numel() // len(output.key.parameters)
            sizes[name] = sizes.get(name, 3 * model.parameters[name].nbytes) + at_call
    return sizes


def _groups(sizes: dict[str, int], room: int) -> Iterable[set[str]]:
    """The names, cut into runs of about `room` bytes. Each run costs backward passes, so there are only a few."""
    room, groups = max(room, sum(sizes.values()) // _MOST_GROUPS, 1), dict[int, set[str]]()
    for name, end in zip(sizes, itertools.accumulate(sizes.values()), strict=True):
        groups.setdefault((end - 1) // room, set()).add(name)
    return groups.values()
