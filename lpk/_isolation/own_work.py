"""The setting of all of lpk's own work: hidden from every tracker, without gradients and at full precision."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lpk import _torch
from lpk._interrupts import uninterrupted
from lpk._torch.precision import Precision


class _Thread(threading.local):
    in_own_work = False


_thread = _Thread()


class ListeningMode(TorchFunctionMode):
    """A function mode of lpk's. It does nothing unless it is `attached`, and does not see `own_work`."""

    attached = False


def set_modes(modes: list[Any]) -> None:
    """Replace the stack of function modes, without any of lpk's that was detached while torch had it off the stack."""
    _torch.set_function_modes([mode for mode in modes if not isinstance(mode, ListeningMode) or mode.attached])


@contextmanager
def with_modes(modes: list[Any]) -> Iterator[None]:
    """Make `modes` the stack of function modes for the block."""
    with uninterrupted():
        before = _torch.function_modes()
        set_modes(modes)
        try:
            yield
        finally:
            set_modes(before)


def autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    """A block with autocast to `dtype`, or with none. It has no cache, since lpk's tensors change in place."""
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def present_autocast(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


@contextmanager
def own_work(device: torch.device) -> Iterator[None]:
    """The block in which lpk computes anything. Ctrl-C waits for its end, except where it is `interruptible`."""
    with (
        with_modes([mode for mode in _torch.function_modes() if not isinstance(mode, ListeningMode)]),
        # Tensors made in inference mode could not be changed or differentiated later.
        torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(),
        torch.no_grad(),
        autocast(device, None) if torch.is_autocast_enabled(device.type) else nullcontext(),
        Precision.of(device).set(full=True),
    ):
        was_inside, _thread.in_own_work = _thread.in_own_work, True
        try:
            yield
        finally:
            _thread.in_own_work = was_inside


def in_own_work() -> bool:
    return _thread.in_own_work
