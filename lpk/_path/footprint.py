"""The memory and disk that a run is expected to take, and the warning if they are large."""

from collections.abc import Sequence
from typing import NamedTuple

from lpk._memory import format_bytes

LARGE_MEMORY, LARGE_DISK = 2**29, 2**30
# A use is named if it makes up this share of the memory or of the disk.
_WORTH_NAMING = 0.2


class ResourceUse(NamedTuple):
    """The bytes of memory and disk that one thing takes, and how the user can make it smaller."""

    what: str
    remedy: str
    memory: float = 0.0
    disk: float = 0.0


def footprint_warning(uses: Sequence[ResourceUse]) -> str | None:
    memory, disk = sum(use.memory for use in uses), sum(use.disk for use in uses)
    if memory < LARGE_MEMORY and disk < LARGE_DISK:
        return None
    named = [use for use in uses if use.memory > _WORTH_NAMING * memory or use.disk > _WORTH_NAMING * disk]
    causes = [f"{format_bytes(use.memory + use.disk)} is for {use.what}: {use.remedy}." for use in named]
    on_disk = f"{format_bytes(disk)} of disk" if disk else "no disk"
    return " ".join([f"lpk expects to take up to {format_bytes(memory)} of memory and {on_disk}.", *causes])
