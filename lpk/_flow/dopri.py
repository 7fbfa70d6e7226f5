"""The weights at given times along the flow, from torchdiffeq's dopri5, if a few steps reach them."""

import bisect
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

_MOST_STEPS = 4  # between two times


class _GaveUp(Exception):
    """The solver needs too many steps, or has met weights that are not finite."""


class _Equation:
    """The right-hand side for torchdiffeq, with limits: its own are `assert`s, which `python -O` removes."""

    def __init__(self, velocity: Callable[[Tensor], Tensor], times: Tensor) -> None:
        self._velocity, self._times, self._steps = velocity, times.tolist(), Counter[int]()

    def __call__(self, time: Tensor, weights: Tensor) -> Tensor:
        return self._velocity(weights)

    def callback_step(self, time: Tensor, weights: Tensor, width: Tensor) -> None:
        next_time = bisect.bisect_right(self._times, float(time))
        self._steps[next_time] += 1
        if self._steps[next_time] > _MOST_STEPS or not time + width > time or not weights.isfinite().all():
            raise _GaveUp


def by_dopri(velocity: Callable[[Tensor], Tensor], weights: Tensor, times: Tensor, tolerance: float) -> Tensor | None:
    """The path at `times` from 0, shape (times, weights), or None on giving up. `tolerance` is for a step's error."""
    with torch.device("cpu"):  # it makes its tables on the default device
        from torchdiffeq import odeint

    options = {"first_step": float(times[-1]), "step_t": times[-1:], "norm": torch.norm}
    try:
        return odeint(_Equation(velocity, times), weights, times, rtol=0, atol=tolerance, options=options)
    except _GaveUp:
        return None
