"""The mean of each probe's gradient along the straight line of one step."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from lpk._gradients.forms.gradients import Gradients, WeightedSum, dots
from lpk._samples.sample_set import Evaluation
from lpk._storage.plain import stored_as
from lpk._weights import Weights

QUADRATURES = ("adaptive", "trapezoid", "left")

_NARROWEST_PANEL = 2.0**-11
# A loss that is noise at every scale would have all panels split to the narrowest. Nodes are therefore rationed:
# a block starts with a reserve for violent steps, and earns more with each step.
NODE_RESERVE, _NODES_EARNED = 4096, 64
# The part of rtol that quadrature may use up; the rest is for rounding, and for losses that turn back.
_SHARE_OF_RTOL = 0.5
# A panel is unexplained if its error is this many times what the bend in its slopes accounts for. So many of one width,
# whose errors add up to this many times the loss's rounding, show that the gradient is not the loss's derivative.
_BEYOND_BEND, _UNEXPLAINED_PANELS, _BEYOND_ROUNDING = 50, 4, 30


@stored_as("Integral")
@dataclass(frozen=True)
class Integral:
    """What a rule gives for one block of probes, which is the work that one rank does and sends to the others."""

    mean: Gradients  # each probe's mean gradient along the step
    movement: Tensor  # its inner product with the step
    nodes: int  # the number of passes inside the step
    mismatched: bool = False  # as in `Tolerance`, after the step


def nodes_after(nodes_left: int, integral: Integral) -> int:
    return min(NODE_RESERVE, nodes_left - integral.nodes + _NODES_EARNED)


@dataclass
class Tolerance:
    """Decides which probes may stop refining. A panel's error is known: the loss is measured at both its ends.

    `drift` is each probe's error so far, which has to stay within `allowance`. An error that would take it further
    out must be small enough for all later steps to repeat; any other may be a few times as large as if errors had
    random signs, which keeps single entries well within rtol.

    `mismatched` says that the gradient has been seen not to be the loss's derivative. No refinement removes the error
    that comes of that, so a panel is then also good enough once its slopes have settled.
    """

    drift: np.ndarray
    allowance: float
    step: int
    epsilon: float
    typical_loss: float
    nodes_left: int
    mismatched: bool = False
    # By width: for each row, the number of unexplained panels and the sum of their errors.
    _unexplained: dict[float, np.ndarray] = field(default_factory=dict)

    @staticmethod
    def for_step(
        step: int, initial: Tensor, losses: Tensor, drift: Tensor, rtol: float, epsilon: float, nodes_left: int
    ) -> "Tolerance":
        """The tolerance of one block. `initial` and `losses` are those of all probes, and `drift` is the block's."""
        allowance = _SHARE_OF_RTOL * rtol * float((losses - initial).square().mean().sqrt())
        return Tolerance(drift.numpy().copy(), allowance, step, epsilon, float(initial.abs().mean()), nodes_left)

    def accept(
        self, rows: np.ndarray, errors: np.ndarray, losses: np.ndarray, width: float, bend: np.ndarray | None
    ) -> np.ndarray:
        """Which `rows` are done with a panel. `bend` is Simpson's distance from the trapezoid rule, once tried."""
        size, drift = np.abs(errors), self.drift[rows]
        harmless = np.abs(drift + errors) <= np.maximum(self.allowance, np.abs(drift))
        random_signs, repeatable = 3 * math.sqrt(width / self.step), 0.1 * width / self.step
        limit = np.where(harmless, random_signs, repeatable) * self.allowance
        rounding = self.epsilon * (2 * np.abs(losses) + self.typical_loss)
        accepted = ~(size > np.maximum(limit, rounding))  # a NaN is accepted, to be reported later
        if bend is not None:
            self._look_for_mismatch(rows, np.where(~accepted & (size > _BEYOND_BEND * bend), size, 0), width, rounding)
            accepted |= self.mismatched & (bend <= np.maximum(random_signs * self.allowance, rounding))
            accepted |= width <= _NARROWEST_PANEL or self.nodes_left <= 0
        self.drift[rows[accepted]] += errors[accepted]
        return accepted

    def _look_for_mismatch(self, rows: np.ndarray, errors: np.ndarray, width: float, rounding: np.ndarray) -> None:
        """Count unexplained panels. One alone may hide a steep place, unless it is of the narrowest: a jump."""
        panels, total = self._unexplained.setdefault(width, np.zeros((2, len(self.drift))))
        panels[rows] += errors > 0
        total[rows] += errors
        enough = 1 if width <= _NARROWEST_PANEL else _UNEXPLAINED_PANELS
        self.mismatched |= bool(((panels[rows] >= enough) & (total[rows] > _BEYOND_ROUNDING * rounding)).any())


class _Node:
    """A point along a step. `losses`, `slopes` and quadrature `weights` cover all rows, evaluated or not."""

    def __init__(self, evaluation: Evaluation, slopes: Tensor, rows: np.ndarray, size: int) -> None:
        self.gradients, self.rows = evaluation.gradients, rows
        self.losses, self.slopes, self.weights = np.zeros((3, size))
        self.losses[rows], self.slopes[rows] = evaluation.losses.numpy(), slopes.numpy()


class _Refinement:
    """The splitting of a step into panels. It goes depth first, so that only a few nodes are held at a time."""

    def __init__(self, evaluate: Callable[[float, np.ndarray], _Node], tolerance: Tolerance, size: int) -> None:
        self.evaluate, self.tolerance = evaluate, tolerance
        self.mean, self.movement = WeightedSum(size), np.zeros(size)

    def panel(self, start: _Node, end: _Node, rows: np.ndarray, low: float, high: float) -> None:
        """Try the trapezoid rule, then Simpson's, then the two halves."""
        width, centre = high - low, (low + high) / 2
        rows = self._settle(rows, width, ((start, 1 / 2), (end, 1 / 2)))
        if not len(rows):
            return
        self.tolerance.nodes_left -= 1
        middle = self.evaluate(centre, rows)
        rows = self._settle(rows, width, ((start, 1 / 6), (middle, 2 / 3), (end, 1 / 6)))
        if len(rows):
            self.panel(start, middle, rows, low, centre)
            self.panel(middle, end, rows, centre, high)
        self.retire(middle)

    def _settle(self, rows: np.ndarray, width: float, rule: tuple[tuple[_Node, float], ...]) -> np.ndarray:
        """Apply `rule` to the rows for which it is good enough, and return the others."""
        before, after = rule[0][0].losses[rows], rule[-1][0].losses[rows]
        with np.errstate(invalid="ignore"):  # an infinite loss is reported by whoever asked for the integral
            errors = after - before - width * sum(weight * node.slopes[rows] for node, weight in rule)
            slopes = [node.slopes[rows] for node, _ in rule]
            bend = None if len(rule) == 2 else width / 3 * np.abs(slopes[0] - 2 * slopes[1] + slopes[2])
        accepted = self.tolerance.accept(rows, errors, after, width, bend)
        for node, weight in rule:
            node.weights[rows[accepted]] += width * weight
        return rows[~accepted]

    def retire(self, node: _Node) -> None:
        """Add a node, whose weights are now final, to the sums."""
        self.movement += node.weights * node.slopes
        rows = torch.from_numpy(node.rows) if len(node.rows) < len(node.weights) else None
        self.mean.add(node.gradients, torch.from_numpy(node.weights[node.rows]), rows)


def fixed_rule(nodes: list[Evaluation], step: Weights, max_elements: int) -> Integral:
    """Integrate with equal weights: the left rule with one node, and the trapezoid rule with two."""
    size = nodes[0].gradients.size
    summed, weights = WeightedSum(size), torch.full((size,), 1 / len(nodes), device="cpu")
    for node in nodes:
        summed.add(node.gradients, weights)
    mean = summed.total()
    return Integral(mean, mean.dot(step, max_elements), 0)


def adaptive_rule(
    start: Evaluation,
    end: Evaluation,
    inside: Callable[[float, np.ndarray | None], Evaluation],
    step: Weights,
    tolerance: Tolerance,
    max_elements: int,
) -> Integral:
    """Refine to `tolerance`. `inside(s, rows)` evaluates some rows, or all for None, at the fraction s of the step."""
    size, nodes_before = len(start.losses), tolerance.nodes_left
    rows = np.arange(size)

    def evaluate(fraction: float, rows: np.ndarray) -> _Node:
        evaluation = inside(fraction, rows if len(rows) < size else None)
        return _Node(evaluation, evaluation.gradients.dot(step, max_elements), rows, size)

    refinement = _Refinement(evaluate, tolerance, size)
    first_slopes, last_slopes = dots([(start.gradients, step), (end.gradients, step)], max_elements)
    first, last = _Node(start, first_slopes, rows, size), _Node(end, last_slopes, rows, size)
    refinement.panel(first, last, rows, 0.0, 1.0)
    refinement.retire(first)
    refinement.retire(last)
    movement, nodes = torch.from_numpy(refinement.movement), nodes_before - tolerance.nodes_left
    return Integral(refinement.mean.total(), movement, nodes, tolerance.mismatched)
