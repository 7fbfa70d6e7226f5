"""Holding Ctrl-C and other signals back while lpk changes state, and letting them through during long work.

    with uninterrupted():        # a signal waits for the end of this block,
        change_something()
        with interruptible():    # or for the start of this one, where it comes at once
            work_for_long()
        change_it_back()

An ordinary `with` block does not clean up if the interrupt lands on the way into or out of it. So each of lpk's blocks
that changes state for a while is `uninterrupted`, and `interruptible` comes last in a `with` statement, never inside a
context manager. Python handles signals on the main thread alone, so on any other both do nothing.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

# Those by which a user or a scheduler asks a program to stop or to save. Windows lacks some.
_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM")]


class _HandlerRaised(BaseException):
    """Carries an Exception from the user's own signal handler past the `except Exception` that catch lpk's faults."""


class _Gate:
    """Stands in for the user's `handlers` during an `uninterrupted` block, and calls them only while it is open."""

    def __init__(self) -> None:
        self.handlers: dict[int, Any] = {n: found for n in _SIGNALS if callable(found := signal.getsignal(n))}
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


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Keep a signal that arrives during the block, and hand it to the user's handler afterwards. Also a decorator."""
    if (outer := _thread.gate) is not None:
        was_open, outer.is_open = outer.is_open, False
        try:
            yield
        finally:
            if was_open:
                outer.open()
    elif threading.current_thread() is threading.main_thread():
        gate = _Gate()
        try:
            _thread.gate = gate
            for number in gate.handlers:
                signal.signal(number, gate)
            yield
        except _HandlerRaised as carrier:
            raise carrier.args[0] from None
        finally:
            try:
                for number, handler in gate.handlers.items():
                    if (latest := signal.signal(number, handler)) is not gate:  # the user has set another meanwhile
                        signal.signal(number, latest)
            finally:
                _thread.gate = None
                gate.open()
    else:
        yield


class interruptible:
    """Let signals through again inside an `uninterrupted` block, for work that may be abandoned at any point.

    It is a class since a generator that an interrupt left suspended would close the gate whenever it was collected.
    """

    def __enter__(self) -> None:
        if (gate := _thread.gate) is not None:
            self._was_open = gate.is_open
            gate.open()

    def __exit__(self, *exception: object) -> None:
        if (gate := _thread.gate) is not None:
            gate.is_open = self._was_open
