"""Changing shared state for a while, so that it is put back wherever Ctrl-C lands.

A `with` block cannot promise that: an interrupt on the way into `__exit__` skips it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

_T = TypeVar("_T")


def restoring(restore: Callable[[], object], work: Callable[[], _T]) -> _T:
    """Run `work`, then `restore`. That is run again if it is interrupted, so repeating it must do no harm."""
    try:
        result = work()
        restore()
        return result
    except BaseException:
        restore()
        raise


class Setting(NamedTuple):
    """A piece of shared state: how it is written, its present value, and the one that it is to have for a while."""

    write: Callable[[Any], object]
    present: Any
    temporary: Any


def with_settings(settings: Sequence[Setting], work: Callable[[], _T]) -> _T:
    def changed() -> _T:
        for write, _, temporary in settings:
            write(temporary)
        return work()

    def restore() -> None:
        for write, present, _ in reversed(settings):
            write(present)

    return restoring(restore, changed)
