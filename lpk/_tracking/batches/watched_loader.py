"""What `Tracker.watch` returns: the loader's own batches, each announced to the tracked loop as it is fetched."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from lpk._data.loaders import FetchedBatch, LoaderListener
from lpk._interrupts import interruptible, uninterrupted
from lpk._tracking.batches.announcer import Announcer

# Gives the batch that a listener's loader has just yielded its ids.
Identify = Callable[[LoaderListener, Any], FetchedBatch | None]


class WatchedLoader:
    """Stands in for a loader, whose other attributes it passes on."""

    def __init__(self, loader: Any, announcer: Announcer, identify: Identify) -> None:
        self.__wrapped__, self._announcer, self._identify = loader, announcer, identify

    def __iter__(self) -> "_WatchedPass":
        return _WatchedPass(self.__wrapped__, self._announcer, self._identify)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


class _WatchedPass:
    """One pass over a watched loader. A generator would end at a corrupt sample, where the loader itself goes on."""

    def __init__(self, loader: Any, announcer: Announcer, identify: Identify) -> None:
        self._announcer, self._identify, self._listener = announcer, identify, LoaderListener(loader)
        self._begun = self._open = False
        with self._listener.listening(), interruptible():
            self._iterator = iter(loader)  # now, since it draws random numbers

    def __iter__(self) -> "_WatchedPass":
        return self

    def __next__(self) -> Any:
        self._announcer.fetching(first=not self._begun)
        self._open = True
        try:
            # A subclass may begin its pass only when asked for a batch.
            with nullcontext() if self._begun else self._listener.listening(), interruptible():
                batch = next(self._iterator)
        except StopIteration:
            self._end(finished=True)
            raise
        except Exception:
            self._announcer.fetched(None)
            raise
        finally:
            self._begun = True
        with uninterrupted():
            self._announcer.fetched(self._identify(self._listener, batch))
        return batch

    def _end(self, finished: bool) -> None:
        if self._open:
            self._open = False
            self._announcer.iteration_ended(finished)

    def close(self) -> None:
        self._end(finished=False)

    def __del__(self) -> None:  # the loop was left by a `break`
        if vars(self).get("_open"):
            self.close()
