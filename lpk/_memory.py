"""How much memory work may take, and the refusal of results that cannot fit."""

import os

from lpk._errors import LPKError, require_positive

DEFAULT_BUDGET = 2**30


def resolve_budget(memory_budget: float | None) -> int:
    """The bytes that working tensors may take."""
    if memory_budget is None:
        return DEFAULT_BUDGET
    require_positive("memory_budget", memory_budget)
    return int(memory_budget)


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def require_room(size: float, what: str, remedy: str) -> None:
    """Refuse a result of `size` bytes that is larger than the machine's memory."""
    if not hasattr(os, "sysconf"):  # Windows
        return
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if size > installed:
        needed, available = format_bytes(size), format_bytes(installed)
        raise LPKError(f"{what} would take {needed}, and this machine has {available} of memory. {remedy}")
