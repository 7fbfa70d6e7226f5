"""Solving a smooth flow panel by panel, with Gauss nodes on the solver's dense output.

The kernel stays out of the solver's state, where every stage would cost a copy of it. A panel is kept if the
probes' rates of change, summed over its nodes, give the change in their losses that is measured across it.
"""

import math

import numpy as np
import torch
from torch import Tensor

from lpk._errors import NotFinite
from lpk._flow.field import Field, Node, Panel

_SOLVER_STEPS = 4  # between two nodes
_NARROW = 0.01  # a panel that fails at this part of the time so far raises the suspicion of kinks
_MOST_NARROW_ERRORS = 100  # beyond these, narrowing is not working: the gradient may not be the loss's derivative


class Kinked(Exception):
    """The velocity jumps along the path, or for another reason no panel will be exact."""


class SmoothSolver:
    """`time_scale` is about the time in which the loss would reach 0 at its first rate."""

    def __init__(self, field: Field, start: Panel, duration: float, rtol: float) -> None:
        self._field, self._start, self._duration, self._rtol = field, start, duration, rtol
        self._epsilon = min(field.training.epsilon, torch.finfo(torch.float32).eps)
        loss, velocity = field.descent(start.weights)
        self._first_speed = float(velocity.norm())
        self.time_scale = min(abs(loss) / self._first_speed**2 if self._first_speed and loss else math.inf, duration)
        self._width, self._narrow_errors = self.time_scale, 0
        nodes, weights = np.polynomial.legendre.leggauss(3 if rtol > 1e-7 else 4)
        self._fractions, self._node_weights = (nodes + 1) / 2, weights / 2

    def advance(self, last: Panel, stop: float) -> Panel:
        """The next panel, which ends at `stop` or before. Raises Kinked or NotFinite."""
        velocity, elapsed = self._field.velocity(last.weights), last.time + self.time_scale
        while velocity.isfinite().all() and self._width > 1e-12 * elapsed:
            if (panel := self._try(last, stop, float(velocity.norm()))) is not None:
                return panel
            if self._narrow_errors > _MOST_NARROW_ERRORS or (
                self._width < _NARROW * elapsed and self._jumps(last.weights, _NARROW * elapsed * velocity)
            ):
                raise Kinked
        raise Kinked if velocity.isfinite().all() and self._narrow_errors else NotFinite

    def _jumps(self, weights: Tensor, step: Tensor) -> bool:
        """Along a short straight line, high differences of a smooth velocity vanish, however stiff the flow."""
        velocities = torch.stack([self._field.velocity(weights + step * k / 8) for k in range(9)])
        first, sixth = (float(velocities.diff(order, 0).norm(dim=1).max()) for order in (1, 6))
        return sixth > 0.1 * first + 1000 * self._epsilon * self._first_speed

    def _try(self, last: Panel, stop: float, speed: float) -> Panel | None:
        field, panels = self._field, math.ceil((stop - last.time) / self._width)
        width = (stop - last.time) / panels
        path = self._solve(last.weights, width, speed)
        if path is None:
            self._width = width / 2
            return None
        nodes, predicted = [], torch.zeros_like(last.losses)
        for weights, weight in zip(path[1:-1], (width * self._node_weights).tolist(), strict=True):
            velocity, probes = field.velocity(weights), field.probes_at(weights)
            direction, speed = field.unflatten(velocity), float(velocity.norm())
            predicted += weight * torch.cat([found.dot(direction, field.room) for found in probes.gradients()])
            nodes.append(Node(weight, speed, speed**2, probes, field.batch_at(probes)))
        with field.probes_at(path[-1]).entered():
            losses = field.probes.losses()
        error = losses - last.losses - predicted
        excess = float(error.norm().nan_to_num(math.inf)) / self._allowance(last, losses, error, width)
        growth = min(4.0, max(0.25, 0.8 * max(excess, 1e-9) ** (-1 / (2 * len(nodes)))))
        if not excess <= 1:
            self._width = width * growth
            self._narrow_errors += width < _NARROW**2 * (last.time + self.time_scale) and math.isfinite(excess)
            return None
        # An error that is only rounding does not shrink with the panel, so a good panel is always followed by a wider.
        self._width = max(width * max(growth, 1.1), self._width if panels == 1 else 0)
        return Panel(nodes, stop if panels == 1 else last.time + width, path[-1], losses, last.drift + error)

    def _allowance(self, last: Panel, losses: Tensor, error: Tensor, width: float) -> float:
        """While the error so far is small, panels' errors may be as large as if they had random signs."""
        initial, part = self._start.losses, width / self._duration
        whole = self._rtol * float((losses - initial).norm())
        share = 0.2 * math.sqrt(part) if (last.drift + error).norm() < 0.3 * whole else 0.1 * part
        own = 0.1 * self._rtol * float((losses - last.losses).norm())
        return max(1e-300, share * whole, own, self._epsilon * float(losses.norm() + initial.norm()))

    def _solve(self, weights: Tensor, width: float, speed: float) -> Tensor | None:
        """The weights at the panel's start, nodes and end; None if the solver gives up."""
        from torchdiffeq import odeint

        times = weights.new_tensor([0.0, *self._fractions, 1.0]) * width
        reach = float((weights - self._start.weights).norm()) + width * speed
        tolerance = min(1e-4, max(0.01 * self._rtol, 0.1 * self._epsilon)) * reach + 1e-300
        options = {"first_step": width, "step_t": times[-1:], "max_num_steps": _SOLVER_STEPS, "norm": torch.norm}
        try:
            return odeint(lambda _, w: self._field.velocity(w), weights, times, rtol=0, atol=tolerance, options=options)
        except AssertionError:  # how torchdiffeq reports too many steps, or a state that is not finite
            return None
