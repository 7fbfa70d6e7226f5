"""The setting of all of lpk's own work: hidden from every tracker, without gradients and at full precision."""

import itertools
import threading
from collections.abc import Callable, Sequence
from functools import partial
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


_is_lpks: Callable[[Any], bool] = ListeningMode.__instancecheck__


def set_modes(modes: Sequence[Any]) -> list[Any]:
    """Replace the stack of function modes, and return the old one.

    Any mode of lpk's that was detached while torch had it off the stack is left out.
    """
    kept, present = [*modes], _torch.function_modes()
    for mode in filter(_is_lpks, modes):
        if not mode.attached:
            kept.remove(mode)
    if kept != present:
        _torch.replace_function_modes(present, kept)
    return present


class with_modes(uninterrupted):
    """Make `modes` the stack of function modes for the block."""

    def __init__(self, modes: list[Any]) -> None:
        self._modes = modes

    def __enter__(self) -> None:
        super().__enter__()
        self._before = set_modes(self._modes)

    def __exit__(self, *exception: Any) -> None:
        set_modes(self._before)
        super().__exit__(*exception)


def autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    """A block with autocast to `dtype`, or with none. It has no cache, since lpk's tensors change in place."""
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


class uncached_autocast:
    """A block in which no autocast keeps its casts of the weights, which would outlast the pass's values."""

    def __enter__(self) -> None:
        self._was_cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)

    def __exit__(self, *exception: object) -> None:
        torch.set_autocast_cache_enabled(self._was_cached)


def present_autocast(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


class own_work(uninterrupted):
    """The block in which lpk computes anything. Ctrl-C waits for its end, except where it is `interruptible`."""

    _modes: Sequence[Any] = ()
    _undo: Sequence[Callable[[], object]] = ()  # for the settings that seldom need a change

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __enter__(self) -> None:
        super().__enter__()
        self._had_gradients, self._was_inside = torch.is_grad_enabled(), _thread.in_own_work
        try:
            if modes := _torch.function_modes():
                self._modes = modes
                _torch.replace_function_modes(modes, [*itertools.filterfalse(_is_lpks, modes)])
            if (precision := Precision.of(self._device)).begin(self, full=True):
                self._undo = [partial(precision.end, self)]
            if torch.is_inference_mode_enabled():  # tensors made there could not be changed or differentiated later
                self._enter_too(torch.inference_mode(False))
            if torch.is_autocast_enabled(self._device.type):
                self._enter_too(autocast(self._device, None))
            _torch.set_grad_enabled(False)
            _thread.in_own_work = True
        except BaseException:
            own_work.__exit__(self, None, None, None)
            raise

    def _enter_too(self, block: Any) -> None:
        block.__enter__()
        self._undo = [partial(block.__exit__, None, None, None), *self._undo]

    def __exit__(self, *exception: Any) -> Any:
        try:
            _thread.in_own_work, undoing, self._undo = self._was_inside, self._undo, ()
            for undo in undoing:
                undo()
            _torch.set_grad_enabled(self._had_gradients)
            set_modes(self._modes)
        finally:
            super().__exit__(*exception)


def in_own_work() -> bool:
    return _thread.in_own_work
