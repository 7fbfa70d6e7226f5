"""Dividing a build among the ranks of a job. They meet only in the index's folder, and send no message.

So a slow rank makes no other time out, and the shards of one that has died or never calls are built by the others.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lpk._ranks import Ranks

# How long a rank that has finished waits for another to begin, before it takes over that one's shards.
_SECONDS_TO_BEGIN = 10


def place_in_job() -> tuple[int, int]:
    """This process's rank and the number of ranks: of the process group, or else as torchrun has set them."""
    if (ranks := Ranks.of()).size > 1:
        return ranks.rank, ranks.size
    rank, size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    return (int(rank), int(size)) if rank.isdigit() and size.isdigit() and int(rank) < int(size) else (0, 1)


@contextmanager
def locked(folder: Path, name: str) -> Iterator[None]:
    """A block that waits for any other process's block of the same `name` in `folder`."""
    from filelock import FileLock

    with FileLock(_lock_path(folder, name)):
        yield


def _lock_path(folder: Path, name: str) -> Path:
    return folder / f".lpk-{name}.lock"


def build_with_others(
    folder: Path, count: int, exists: Callable[[int], bool], build: Callable[[list[int]], None]
) -> None:
    """Return once all `count` shards exist. `build(numbers)` makes this rank's, and those that no other rank makes."""
    (rank, size), deadline = place_in_job(), 0.0

    def missing(owner: int) -> list[int]:
        return [number for number in range(owner, count, size) if not exists(number)]

    for owner in [*range(rank, size), *range(rank)]:
        name = f"rank-{owner}"
        while missing(owner) and not _lock_path(folder, name).exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        if missing(owner):
            with locked(folder, name):
                build(missing(owner))
        deadline = deadline or time.monotonic() + _SECONDS_TO_BEGIN
    for path in folder.glob(_lock_path(folder, "*").name):
        with suppress(OSError):
            path.unlink()
