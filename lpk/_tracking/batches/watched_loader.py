"""What `Tracker.watch` returns: the loader's own batches, each announced to the tracked loop as it is fetched."""

from collections.abc import Callable
from typing import Any

from lpk._data.loaders import LoaderListener
from lpk._tracking.loop import TrackedLoop

# Takes the listener and the batch that its loader has just yielded.
Announce = Callable[[LoaderListener, Any], None]


class WatchedLoader:
    def __init__(self, loader: Any, loop: TrackedLoop, announce: Announce) -> None:
        self.__wrapped__, self._loop, self._announce = loader, loop, announce

    def __iter__(self) -> "_WatchedPass":
        return _WatchedPass(self.__wrapped__, self._loop, self._announce)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


class _WatchedPass:
    """Not a generator, which would end at the first corrupt sample where the loader's own iterator goes on."""

    def __init__(self, loader: Any, loop: TrackedLoop, announce: Announce) -> None:
        self._loop, self._announce, self._listener = loop, announce, LoaderListener(loader)
        self._begun = self._open = False
        self._iterator = self._listener.listening(lambda: iter(loader))  # now, since it draws random numbers

    def __iter__(self) -> "_WatchedPass":
        return self

    def __next__(self) -> Any:
        self._loop.fetching(first=not self._begun)
        self._open = True
        try:
            # A subclass may begin its pass only when asked for a batch.
            batch = next(self._iterator) if self._begun else self._listener.listening(lambda: next(self._iterator))
        except StopIteration:
            self._end(finished=True)
            raise
        except Exception:
            self._loop.listen()
            raise
        finally:
            self._begun = True
        self._announce(self._listener, batch)
        return batch

    def _end(self, finished: bool) -> None:
        if self._open:
            self._open = False
            self._loop.iteration_ended(finished)

    def close(self) -> None:
        self._end(finished=False)

    def __del__(self) -> None:  # the loop was left by a `break`
        if vars(self).get("_open"):
            self.close()
