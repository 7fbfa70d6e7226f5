"""The right to write in a recording's folder, and the closing of the recording when that right ends."""

from contextlib import suppress
from pathlib import Path

from lpk._errors import LPKError
from lpk._recording.folder import END, LOCK, UNFINISHED
from lpk._recording.step_log import StepLog
from lpk._storage import files


def staged(path: Path) -> Path:
    """Where a file waits while an old recording is still in its place."""
    return path.with_name(f".{path.name}.new")


class Claim:
    """Holds the lock of `folder`, or raises TimeoutError. `log` is None until the recording there is the holder's."""

    def __init__(self, folder: Path) -> None:
        from filelock import FileLock

        self._folder, self._lock = folder, FileLock(folder / LOCK, thread_local=False)
        self._lock.acquire(blocking=False)
        self.log: StepLog | None = None

    def release(self, stopped: str | None = None, cut_short: str | None = None) -> None:
        """Close the recording. `stopped` says why tracking ended early, and `cut_short` why recording did."""
        if not self._lock.is_locked:
            return
        if (log := self.log) is not None:
            with suppress(OSError, LPKError):  # it stays unfinished
                if cut_short is not None:
                    (self._folder / UNFINISHED).write_text(cut_short, "utf-8")
                else:
                    last = {"link": log.link, "file": log.path and log.path.name, "size": log.size}
                    end = {"token": log.token, "steps": log.steps, "stopped": stopped}
                    files.write(self._folder / END, "end", end | last)
                    (self._folder / UNFINISHED).unlink()
        for path in (*self._folder.glob(".start.*.new"), *self._folder.glob(".steps-*.new"), self._folder / LOCK):
            with suppress(OSError):
                path.unlink()
        self._lock.release()
