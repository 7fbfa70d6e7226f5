"""Float32 that is multiplied with fewer bits, as by TensorFloat-32. Training may be; lpk's own work is not.

A probe's loss would otherwise be too noisy to tell the error of a step's quadrature.
"""

import functools
import threading
from collections.abc import Callable
from typing import TypeVar

import torch

from lpk import _torch
from lpk._restoring import Setting, with_settings

_T = TypeVar("_T")
# For each value of a switch that stands for fewer bits, its rounding.
_ROUNDINGS = {"tf32": 2.0**-10, "high": 2.0**-10, True: 2.0**-10, "bf16": 2.0**-7, "medium": 2.0**-7}


class _Thread(threading.local):
    """While at full precision: the switches that were set for it, and the roundings that training has."""

    changed: tuple[Setting, ...] = ()
    roundings: dict[str, float] | None = None


_thread = _Thread()


def _roundings(device: torch.device) -> dict[str, float]:
    """Of the operations that use fewer bits now."""
    switches = _torch.precision_switches(device.type)
    return {s.operation: _ROUNDINGS[value] for s in switches if s.operation and (value := s.read()) in _ROUNDINGS}


def at_full_precision(work: Callable[[], _T], device: torch.device) -> _T:
    """The most general switch goes first. One that does not follow it was set by the user, and can be put back."""
    if not (roundings := _roundings(device)):
        return work()
    switch = next(switch for switch in _torch.precision_switches(device.type) if switch.read() != switch.full)
    setting = Setting(switch.write, switch.read(), switch.full)
    remembered = [
        Setting(functools.partial(setattr, _thread, "changed"), _thread.changed, (*_thread.changed, setting)),
        Setting(functools.partial(setattr, _thread, "roundings"), _thread.roundings, _thread.roundings or roundings),
    ]
    return with_settings([setting, *remembered], lambda: at_full_precision(work, device))


def as_in_training() -> list[Setting]:
    """For a pass that has to repeat the user's own."""
    return [Setting(write, full, users) for write, users, full in reversed(_thread.changed)]


def rounding_in_training(dtype: torch.dtype, operation: str) -> float:
    """For a call of this kind in a model that also multiplies matrices. Ask from within lpk's own work."""
    roundings = (_thread.roundings or {}) if dtype == torch.float32 else {}
    return max(torch.finfo(dtype).eps, roundings.get("matmul", 0.0), roundings.get(operation, 0.0))
