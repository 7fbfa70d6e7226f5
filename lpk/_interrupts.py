"""Holding Ctrl-C and other signals back while lpk changes state, and letting them through during long work.

    with uninterrupted():        # a signal waits for the end of this block,
        change_something()
        with interruptible():    # or for the start of this one, where it comes at once
            work_for_long()
        change_it_back()

An ordinary `with` block does not clean up if the interrupt lands on the way into or out of it. So each of lpk's blocks
that changes state for a while is `uninterrupted`, and `interruptible` comes last in a `with` statement, never inside a
context manager. Python handles signals on the main thread alone, so on any other both do nothing.

These blocks, and others that a step enters many times, are classes. A generator costs three times as much, and one that
an interrupt left suspended would run its clean-up whenever it was collected.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at ten times the cost
import functools
import signal
import threading
from collections.abc import Callable
from itertools import compress
from types import FrameType
from typing import Any, TypeVar, cast

_F = TypeVar("_F", bound=Callable[..., Any])
# Those by which a user or a scheduler asks a program to stop or to save. Windows lacks some.
_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM"
_SIGNALS = [int(number) for number in signal.Signals if number.name in _NAMES]


class _HandlerRaised(BaseException):
    """Carries an Exception from the user's own signal handler past the `except Exception` that catch lpk's faults."""


class _Gate:
    """Stands in for the user's `handlers` during an `uninterrupted` block, and calls them only while it is open."""

    def __init__(self) -> None:
        found = list(map(_signal.getsignal, _SIGNALS))
        self.handlers: dict[int, Any] = dict(compress(zip(_SIGNALS, found, strict=True), map(callable, found)))
        self.is_open, self._waiting = False, dict[int, FrameType | None]()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not self.is_open:
            self._waiting[number] = frame
        elif self is _thread.gate:
            self.is_open = False  # if the handler raises, a second Ctrl-C must not cut the clean-up short
            try:
                self.handlers[number](number, frame)
            except Exception as error:
                raise _HandlerRaised(error) from None
            self.open()
        else:
            try:
                self.handlers[number](number, frame)
            finally:
                self.open()

    def open(self) -> None:
        self.is_open = True
        if self._waiting:
            self(*self._waiting.popitem())


class _Thread(threading.local):
    gate: _Gate | None = None


_thread = _Thread()


class uninterrupted:
    """Keep a signal that arrives during the block, and hand it to the user's handler afterwards. Also a decorator."""

    _installed: _Gate | None = None  # by this block, if it is the outermost
    _reopened: _Gate | None = None  # by this block's end

    def __enter__(self) -> None:
        if (outer := _thread.gate) is not None:
            was_open, outer.is_open = outer.is_open, False
            self._reopened = outer if was_open else None
            return
        self._installed = gate = _Gate()
        try:
            _thread.gate = gate
            for number in gate.handlers:
                _signal.signal(number, gate)
        except BaseException:  # from a handler that was yet to be replaced, or since this is not the main thread
            if threading.current_thread() is threading.main_thread():
                uninterrupted.__exit__(self, None, None, None)
                raise
            gate.handlers = {}

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> Any:
        if self._reopened is not None:
            self._reopened.open()
        elif (gate := self._installed) is not None:
            try:
                for number in gate.handlers:
                    if (latest := _signal.signal(number, gate.handlers[number])) is not gate:  # the user's new one
                        _signal.signal(number, latest)
            finally:
                _thread.gate = None
                gate.open()
            if type(error) is _HandlerRaised:
                raise error.args[0] from None

    def __call__(self, function: _F) -> _F:
        @functools.wraps(function)
        def held_back(*args: Any, **kwargs: Any) -> Any:
            if (gate := _thread.gate) is not None and not gate.is_open:
                return function(*args, **kwargs)
            with uninterrupted():
                return function(*args, **kwargs)

        return cast(_F, held_back)


class interruptible:
    """Let signals through again inside an `uninterrupted` block, for work that may be abandoned at any point."""

    def __enter__(self) -> None:
        if (gate := _thread.gate) is not None:
            self._was_open = gate.is_open
            gate.open()

    def __exit__(self, *exception: object) -> None:
        if (gate := _thread.gate) is not None:
            gate.is_open = self._was_open
