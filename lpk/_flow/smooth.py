"""Solving a smooth flow panel by panel, with Gauss nodes on the solver's path.

The kernel stays out of the solver's state, where every stage would cost a copy of it. A panel is kept if the
probes' rates of change, summed over its nodes, give the change in their losses that is measured across it.
"""

import math

import numpy as np
import torch
from torch import Tensor

from lpk._errors import NotFinite
from lpk._flow.chebyshev import Chebyshev
from lpk._flow.dopri import by_dopri
from lpk._flow.field import FlowField, Node, Panel

_STIFF = 3  # a panel is stiff if its width times the curvature passes this
_LATER = 1.5  # where the stiff solver was of no use, it is tried again at this multiple of the time
_NARROW = 0.01  # a panel that fails at this part of the time so far raises the suspicion of kinks
_MOST_NARROW_ERRORS = 100  # beyond these, narrowing is not working: the gradient may not be the loss's derivative
_ZOOMS = 5  # a bend that is still sharp at 4**-5 of a narrow panel is a kink


class KinkFound(Exception):
    """The velocity jumps along the path, or for another reason no panel will be exact."""


class SmoothSolver:
    """Makes panels as wide as `rtol` allows. At its first rate the loss would reach 0 in about `time_scale`."""

    def __init__(self, field: FlowField, start: Panel, duration: float, rtol: float) -> None:
        self._field, self._start, self._duration, self._rtol = field, start, duration, rtol
        self._epsilon = min(field.training.epsilon, torch.finfo(torch.float32).eps)
        loss, velocity = field.descent(start.weights)
        self._first_speed = float(velocity.norm())
        self.time_scale = min(abs(loss) / self._first_speed**2 if self._first_speed and loss else math.inf, duration)
        self._width, self._narrow_errors, self._rounding = self.time_scale, 0, 0.0
        self._chebyshev, self._try_stiff_after = Chebyshev(field.velocity, 0.1 * rtol, self._epsilon), 0.0
        nodes, weights = np.polynomial.legendre.leggauss(3 if rtol > 1e-7 else 4)
        self._fractions, self._node_weights = (nodes + 1) / 2, weights / 2

    def advance(self, last: Panel, stop: float) -> Panel:
        """The next panel, which ends at `stop` or before. Raises KinkFound or NotFinite."""
        velocity, elapsed = self._field.velocity(last.weights), last.time + self.time_scale
        while velocity.isfinite().all() and self._width > 1e-12 * elapsed:
            if (panel := self._try_panel(last, stop, velocity)) is not None:
                return panel
            if self._narrow_errors > _MOST_NARROW_ERRORS:
                raise KinkFound
            if self._width < _NARROW * elapsed:
                if self._jumps(last.weights, _NARROW * elapsed * velocity):
                    raise KinkFound
                self._rounding = self._measured_rounding(last)
        raise KinkFound if velocity.isfinite().all() and self._narrow_errors else NotFinite

    def _jumps(self, weights: Tensor, step: Tensor) -> bool:
        """Whether the velocity jumps on a short straight line.

        High differences of a smooth velocity vanish, however stiff the flow, once the line is short beside its bends.
        So the line is narrowed to its roughest part a few times: only a jump looks the same at every scale.
        """
        rounding = 1000 * self._epsilon * self._first_speed
        for zoom in range(_ZOOMS + 1):
            velocities = torch.stack([self._field.velocity(weights + step * k / 8) for k in range(9)])
            changes = velocities.diff(1, 0)
            first, sixth = float(changes.norm(dim=1).max()), float(changes.diff(5, 0).norm(dim=1).max())
            if not sixth > 0.1 * first + (0 if zoom else rounding):
                return False
            roughest = int((changes - changes.median(0).values).norm(dim=1).argmax())
            weights, step = weights + step * (roughest - 0.5) / 8, step / 4
        return True

    def _measured_rounding(self, last: Panel) -> float:
        """The error that rounding alone can give a panel. With large activations it is many times the loss's own.

        Over a change of the weights' last digits the losses are linear, so their second differences are rounding.
        """
        epsilon = self._field.training.epsilon
        losses = torch.stack([self._field.losses_at(last.weights * (1 + 8 * k * epsilon)) for k in range(6)])
        noise = float(losses.diff(2, 0).norm(dim=1).max().nan_to_num(0.0))
        return min(2 * noise, 1000 * epsilon * float(last.losses.norm() + self._start.losses.norm()))

    def _try_panel(self, last: Panel, stop: float, first_velocity: Tensor) -> Panel | None:
        """A panel of the present width, or None if its error is too large. Either way, the width is adjusted."""
        field, panels = self._field, math.ceil((stop - last.time) / self._width)
        width = (stop - last.time) / panels
        path = self._solve(last, width, first_velocity)
        if path is None:
            self._width = width / 2
            return None
        nodes, predicted = [], torch.zeros_like(last.losses)
        for weights, weight in zip(path[1:-1], (width * self._node_weights).tolist(), strict=True):
            velocity, probes = field.velocity(weights), field.probes_at(weights)
            direction, speed = field.unflatten(velocity), float(velocity.norm())
            predicted += weight * torch.cat([found.dot(direction, field.max_elements) for found in probes.gradients()])
            nodes.append(Node(weight, speed, speed**2, probes, field.batch_at(probes)))
        losses = field.losses_at(path[-1])
        error = losses - last.losses - predicted
        excess = float(error.norm().nan_to_num(math.inf)) / self._allowance(last, losses, error, width)
        growth = min(4.0, max(0.25, 0.8 * max(excess, 1e-9) ** (-1 / (2 * len(nodes)))))
        if not excess <= 1:
            self._width = width * growth
            self._narrow_errors += width < _NARROW**2 * (last.time + self.time_scale) and math.isfinite(excess)
            return None
        if self._hides_an_error(last, losses, error) and width > 0.1 * _NARROW * (last.time + self.time_scale):
            self._width = 0.8 * width
        else:  # An error that is only rounding does not shrink with the panel, so a good one is followed by a wider.
            self._width = max(width * max(growth, 1.1), self._width if panels == 1 else 0)
        return Panel(nodes, stop if panels == 1 else last.time + width, path[-1], losses, last.drift + error)

    def _hides_an_error(self, last: Panel, losses: Tensor, error: Tensor) -> bool:
        """Whether true errors pass for rounding: roundings cancel over panels, so the drift cannot outgrow them."""
        whole = self._rtol * float((losses - self._start.losses).norm())
        outgrown = last.drift.norm() > max(0.3 * whole, 2 * self._rounding)
        return bool(self._rounding and outgrown and error @ last.drift > 0 and error.norm() < self._rounding)

    def _allowance(self, last: Panel, losses: Tensor, error: Tensor, width: float) -> float:
        """The error that a panel may have. While the drift is small, it is as if the errors had random signs."""
        initial, part = self._start.losses, width / self._duration
        whole = self._rtol * float((losses - initial).norm())
        share = 0.2 * math.sqrt(part) if (last.drift + error).norm() < 0.3 * whole else 0.1 * part
        own = 0.1 * self._rtol * float((losses - last.losses).norm())
        rounding = max(self._rounding, self._epsilon * float(losses.norm() + initial.norm()))
        return max(1e-300, share * whole, own, rounding)

    def _solve(self, last: Panel, width: float, velocity: Tensor) -> Tensor | None:
        """The weights at the panel's start, nodes and end; None if the solver gives up."""
        weights, times = last.weights, last.weights.new_tensor([0.0, *self._fractions, 1.0]) * width
        if last.time > self._try_stiff_after:
            curvature = self._chebyshev.curvature(weights, velocity)
            path = self._chebyshev.solve(weights, velocity, times, curvature) if width * curvature > _STIFF else None
            if path is not None:
                return path
            self._try_stiff_after = _LATER * last.time
        reach = float((weights - self._start.weights).norm() + width * velocity.norm())
        tolerance = min(1e-4, max(0.01 * self._rtol, 0.1 * self._epsilon)) * reach + 1e-300
        return by_dopri(self._field.velocity, weights, times, tolerance)
