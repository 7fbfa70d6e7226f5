"""Following a flow whose velocity jumps, as a ReLU network's does.

Such a flow slides along kinks, and a sample on a kink acts through a mixture of its gradients on the two sides.
Products of gradients at single points then miss the identity by percents, however many points are taken. Short
straight steps find that mixture by themselves, and the probes' gradients are integrated along each of them.
"""

import math

import numpy as np
import torch
from torch import Tensor

from lpk._errors import NotFinite
from lpk._flow.field import FlowField, Node, Panel
from lpk._path.quadrature.rules import NODE_RESERVE, Integral, Tolerance, adaptive_rule, nodes_after
from lpk._samples.at_weights import GradientsAtWeights
from lpk._samples.sample_set import Evaluation

FINEST_RTOL = 1e-3
_STEP = 0.01  # as a part of the time so far
_MOST_SHRINKING = 16


class KinkedSolver:
    """Follows the flow by short straight steps, each of which is a panel with one node."""

    def __init__(self, field: FlowField, start: Panel, time_scale: float, rtol: float) -> None:
        self._field, self._initial, self._time_scale = field, start.losses, time_scale
        self._rtol, self._width, self._steps = max(rtol, FINEST_RTOL), math.inf, 0
        self._nodes_left = [NODE_RESERVE] * len(field.probes.blocks)
        self._end: GradientsAtWeights | None = None

    def advance(self, last: Panel, stop: float) -> Panel:
        """The next step, which ends at `stop` or before. Raises NotFinite."""
        field = self._field
        loss, velocity = field.descent(last.weights)
        longest = _STEP * (last.time + self._time_scale)
        self._width = min(longest, 1.05 * self._width)
        while True:
            steps = math.ceil((stop - last.time) / self._width)
            width = (stop - last.time) / steps
            weights = last.weights + width * velocity
            next_loss, next_velocity = field.descent(weights)
            is_shortest = width < longest / _MOST_SHRINKING
            calm = is_shortest or not self._overshoots(last.weights, width, velocity, next_velocity)
            if calm and next_loss <= loss + 1e-3 * float(self._initial.abs().mean()):
                break
            self._width = width / 2
            if not self._width > 1e-12 * longest:
                raise NotFinite
        start, self._end = self._end or field.probes_at(last.weights), field.probes_at(weights)
        self._steps += 1
        integrals = [self._integrate(block, last, weights, start, self._end) for block in range(len(self._nodes_left))]
        losses = self._end.losses()
        error = losses - last.losses - torch.cat([integral.movement for integral in integrals])
        if not error.isfinite().all():
            raise NotFinite
        means = GradientsAtWeights.holding(field.probes, [integral.mean for integral in integrals])
        power = max(0.0, float(velocity @ (velocity + next_velocity)) / 2)
        node = Node(width, float(velocity.norm()), power, means, field.batch_at(start))
        return Panel([node], stop if steps == 1 else last.time + width, weights, losses, last.drift + error)

    def _overshoots(self, weights: Tensor, width: float, velocity: Tensor, next_velocity: Tensor) -> bool:
        """Whether the velocity turns back gradually, from curvature. At a kink it jumps, which no step avoids."""
        if velocity @ next_velocity > 0:
            return False
        bend = self._field.velocity(weights + width / 2 * velocity) - (velocity + next_velocity) / 2
        return bool(bend.norm() < 0.1 * (next_velocity - velocity).norm())

    def _integrate(
        self, block: int, last: Panel, weights: Tensor, start: GradientsAtWeights, end: GradientsAtWeights
    ) -> Integral:
        """Integrate one block of the probes' gradients along the straight step from `last` to `weights`."""
        field = self._field

        def inside(fraction: float, rows: np.ndarray | None) -> Evaluation:
            return field.probes_at(torch.lerp(last.weights, weights, fraction)).evaluate(block, rows)

        drift = last.drift[field.probes.blocks[block]]
        tolerance = Tolerance.for_step(
            self._steps, self._initial, end.losses(), drift, self._rtol, field.probes.epsilon, self._nodes_left[block]
        )
        step, at_start = field.unflatten(weights - last.weights), start.evaluate(block)
        integral = adaptive_rule(at_start, end.evaluate(block), inside, step, tolerance, field.max_elements)
        self._nodes_left[block] = nodes_after(self._nodes_left[block], integral)
        return integral
