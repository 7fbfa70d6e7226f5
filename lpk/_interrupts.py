"""Holding Ctrl-C back while lpk changes state, and letting it through during long work.

    with uninterrupted():        # a SIGINT waits for the end of this block,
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
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


class _HandlerRaised(BaseException):
    """Carries an Exception from the user's own SIGINT handler past the `except Exception` that catch lpk's faults."""


class _Gate:
    """The SIGINT handler during an `uninterrupted` block. It passes signals to the user's handler while it is open."""

    def __init__(self, users_handler: Callable[[int, FrameType | None], object]) -> None:
        self._users_handler, self.is_open = users_handler, False
        self._waiting: list[FrameType | None] = []

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not self.is_open:
            self._waiting = [frame]
            return
        is_installed = self is _thread.gate
        self.is_open = not is_installed  # if the handler raises, a second Ctrl-C must not cut the clean-up short
        try:
            self._users_handler(number, frame)
        except Exception as error:
            if is_installed:
                raise _HandlerRaised(error) from None
            raise
        self.open()

    def open(self) -> None:
        self.is_open = True
        if self._waiting:
            self(signal.SIGINT, self._waiting.pop())


class _Thread(threading.local):
    gate: _Gate | None = None


_thread = _Thread()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Keep a SIGINT that arrives during the block, and hand it to the user's handler afterwards. Also a decorator."""
    if (outer := _thread.gate) is not None:
        was_open, outer.is_open = outer.is_open, False
        try:
            yield
        finally:
            if was_open:
                outer.open()
    elif threading.current_thread() is threading.main_thread() and callable(handler := signal.getsignal(signal.SIGINT)):
        gate = _Gate(handler)
        signal.signal(signal.SIGINT, gate)
        _thread.gate = gate
        try:
            yield
        except _HandlerRaised as carrier:
            raise carrier.args[0] from None
        finally:
            _thread.gate = None
            if (latest := signal.signal(signal.SIGINT, handler)) is not gate:  # the user has set another meanwhile
                signal.signal(signal.SIGINT, latest)
            gate.open()
    else:
        yield


class interruptible:
    """Let SIGINT through again inside an `uninterrupted` block, for work that may be abandoned at any point.

    It is a class since a generator that an interrupt left suspended would close the gate whenever it was collected.
    """

    def __enter__(self) -> None:
        if (gate := _thread.gate) is not None:
            self._was_open = gate.is_open
            gate.open()

    def __exit__(self, *exception: object) -> None:
        if (gate := _thread.gate) is not None:
            gate.is_open = self._was_open
