"""Memory and disk: how `memory_budget` is divided, the warning of a large run, and the refusal of one too large."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lpk._errors import FROM_CHECKPOINTS, DiskFull, LPKError, require_positive

DEFAULT_BUDGET = 2**30
LARGE_MEMORY, LARGE_DISK = 2**29, 2**30
# A use is named if it makes up this share of the memory or of the disk.
_WORTH_NAMING = 0.2


@dataclass(frozen=True)
class Budget:
    """A `memory_budget`, in bytes. A quarter is for the work of the moment, and the rest for what is kept.

    | Part | Most |
    | --- | --- |
    | `work`: one pass over a block of samples, or the temporaries of one product | 1/4 |
    | `shares`: those of the batches that accumulate towards a step | 1/16 |
    | `means`: the probes' mean gradients along a step | 1/16 |
    | `point`: the probes' gradients at one point of the path; a step holds up to four points | 4 x 1/8 |
    | `window`: the steps that wait for the sweep | What the others leave |
    """

    total: int = DEFAULT_BUDGET

    @staticmethod
    def of(memory_budget: float | None) -> "Budget":
        if memory_budget is None:
            return Budget()
        require_positive("memory_budget", memory_budget)
        return Budget(int(memory_budget))

    @property
    def work(self) -> int:
        return self.total // 4

    @property
    def max_elements(self) -> int:
        """The most elements that one temporary may have."""
        return max(1, self.work // 16)

    @property
    def shares(self) -> int:
        return self.total // 16

    @property
    def means(self) -> int:
        return self.total // 16

    def point(self, points: int = 4) -> int:
        return self.total // 2 // points

    def probes(self, probe_bytes: int) -> int:
        """The bytes that a step holds of the probes, whose gradients at one point take at most `probe_bytes`."""
        return min(probe_bytes, self.means) + 4 * min(probe_bytes, self.point())

    def window(self, probe_bytes: int) -> int:
        return self.total - self.work - self.shares - self.probes(probe_bytes)


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def require_memory(size: float, what: str, remedy: str) -> None:
    """Refuse a result of `size` bytes that is larger than the machine's memory."""
    if not hasattr(os, "sysconf"):  # Windows
        return
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if size > installed:
        needed, available = format_bytes(size), format_bytes(installed)
        raise LPKError(f"{what} would take {needed}, and this machine has {available} of memory. {remedy}")


def require_disk(size: float, folder: str | os.PathLike[str] | None, what: str, remedy: str) -> None:
    folder = folder or tempfile.gettempdir()
    if size > (free := shutil.disk_usage(folder).free):
        raise DiskFull(
            f"{what} needs about {format_bytes(size)} of disk, and {folder} has {format_bytes(free)}. {remedy}"
        )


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
    causes = [f"Of that sum, {format_bytes(use.memory + use.disk)} is for {use.what}: {use.remedy}." for use in named]
    on_disk = f"{format_bytes(disk)} of disk" if disk else "no disk"
    expected = f"lpk expects to take up to {format_bytes(memory)} of memory and {on_disk}, checkpoints aside."
    return " ".join([expected, *causes, FROM_CHECKPOINTS])
