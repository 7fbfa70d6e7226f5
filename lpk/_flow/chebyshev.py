"""The weights at given times along a stiff flow, by the second-order Runge-Kutta-Chebyshev method.

Late in training the weights move slowly, and yet a usual solver must keep its steps under about 3 / curvature, or the
sharpest direction oscillates. The Hessian's eigenvalues are real, and s stages that follow a Chebyshev polynomial are
stable on the real axis up to a step of about s^2 / (2 curvature). So the cost grows as the curvature's root.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_DAMPING = 2.0  # more than is usual, since the velocity at a node magnifies what is left of an oscillation
_MOST_STAGES = 40  # rounding errors grow with their square
_MOST_STEPS = 256  # across a panel
_MOST_ITERATIONS = 8
_SAFETY = 1.25  # the curvature is underestimated, and it changes along a panel


@dataclass(frozen=True)
class _Scheme:
    """On dw/dt = -k w, stage j multiplies w by a_j + b_j T_j(shift - slope k h), with T_j Chebyshev's polynomial."""

    shift: float
    slope: float
    a: list[float]
    b: list[float]
    stable_until: float  # the largest k h


@functools.cache
def _scheme(stages: int) -> _Scheme:
    shift = 1 + _DAMPING / stages**2
    value, first, second = [1.0, shift], [0.0, 1.0], [0.0, 0.0]  # T_j(shift) and its derivatives
    for _ in range(stages - 1):
        second.append(4 * first[-1] + 2 * shift * second[-1] - second[-2])
        first.append(2 * value[-1] + 2 * shift * first[-1] - first[-2])
        value.append(2 * shift * value[-1] - value[-2])
    b = [second[max(j, 2)] / first[max(j, 2)] ** 2 for j in range(stages + 1)]
    a, slope = [1 - b_j * t_j for b_j, t_j in zip(b, value, strict=True)], first[-1] / second[-1]
    return _Scheme(shift, slope, a, b, (1 + shift) / slope)


class Chebyshev:
    """The stiff solver. A step's error may be `rtol` of its length. `epsilon` is that of the model's dtype."""

    def __init__(self, velocity: Callable[[Tensor], Tensor], rtol: float, epsilon: float) -> None:
        self._velocity, self._rtol, self._epsilon = velocity, rtol, epsilon
        self._sharpest: Tensor | None = None
        self._step = math.inf

    def curvature(self, weights: Tensor, velocity: Tensor) -> float:
        """The Hessian's largest eigenvalue in size, by power iteration from the last direction found; 0 if unknown."""
        if (direction := self._sharpest) is None:
            noise = torch.randn(len(weights), generator=torch.Generator().manual_seed(0), device="cpu")
            direction = noise.to(weights)
        length, found = math.sqrt(self._epsilon) * float(weights.norm()), 0.0
        for _ in range(_MOST_ITERATIONS):
            direction = self._velocity(weights + length * direction / direction.norm()) - velocity
            last, found = found, float(direction.norm() / length)
            if not 0 < found < math.inf:
                return 0.0
            if abs(found - last) < 0.05 * found:
                break
        self._sharpest = direction
        return found

    def solve(self, weights: Tensor, velocity: Tensor, times: Tensor, curvature: float) -> Tensor | None:
        """The path, shape (times, weights); None once steps must be so short that a usual solver does as well."""
        path, shortest = [weights], max(1 / curvature, float(times[-1]) / _MOST_STEPS)
        self._step, curvature = max(self._step, shortest), _SAFETY * curvature
        longest = _scheme(_MOST_STAGES).stable_until / curvature
        rounding = 0.1 * self._epsilon * float(weights.norm()) + 1e-300
        for left in times.diff().tolist():
            while left > 0:
                steps = math.ceil(left / min(self._step, left, longest))
                step = left / steps
                move = self._move(weights, velocity, step, curvature)
                next_velocity = self._velocity(weights + move)
                error = float((0.8 * move - 0.4 * step * (velocity + next_velocity)).norm().nan_to_num(math.inf))
                excess = error / (self._rtol * step * float(velocity.norm()) + rounding)
                self._step = step * min(3.0, max(0.2, 0.8 / math.sqrt(excess + 1e-9)))
                if excess <= 1:
                    weights, velocity, left = weights + move, next_velocity, 0 if steps == 1 else left - step
                if self._step < min(shortest, step):
                    return None
            path.append(weights)
        return torch.stack(path)

    def _move(self, weights: Tensor, velocity: Tensor, step: float, curvature: float) -> Tensor:
        """One step's change in the weights. The stages follow the recurrence T_j(x) = 2 x T_j-1(x) - T_j-2(x)."""
        scheme = next(s for s in map(_scheme, itertools.count(2)) if s.stable_until >= step * curvature)
        a, b = scheme.a, scheme.b
        earlier, move = torch.zeros_like(weights), b[1] * scheme.slope * step * velocity
        for j in range(2, len(b)):
            push = scheme.slope * step * (self._velocity(weights + move) - a[j - 1] * velocity)
            earlier, move = move, b[j] * (2 * (scheme.shift * move + push) / b[j - 1] - earlier / b[j - 2])
        return move
