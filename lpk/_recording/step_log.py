"""A recording's steps, and what stands between them, as one chain of entries in a few large files."""

import bisect
import os
from array import array
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from lpk._errors import LPKError
from lpk._recording.folder import START, log_name, log_numbers
from lpk._storage import entries

# The next step begins a new file once one has grown to this size.
_FILE_BYTES = 2**30
_STEP_KINDS = ("step", "batch step")


class StepLog:
    """The entries of the recording `token` in `folder`, after the `earlier` steps that have files of their own.

    A step is numbered from 1, and any other entry by the step before it. `steps` counts the earlier ones too. The last
    entry has the checksum `link`, and ends after `size` bytes of the file `path`, which is None before any. The last
    step's content has the checksum `of_last_step`.
    """

    def __init__(self, folder: Path, token: str, earlier: int = 0) -> None:
        self.folder, self.token, self.earlier = folder, token, earlier
        self.steps, self.link, self.size = earlier, 0, 0
        self.of_last_step: int | None = None
        self._first_steps: list[int] = []  # of each file
        self._offsets, self._links = array("Q"), array("L")  # of each step
        self._between: dict[tuple[str, int], tuple[Path, int, int]] = {}

    @property
    def path(self) -> Path | None:
        return self.folder / log_name(self._first_steps[-1]) if self._first_steps else None

    def _note(self, header: entries.Header, path: Path) -> None:
        """Take the entry with this `header` as the last. It begins at `size`, unless `path` is a new file."""
        if path != self.path:
            self._first_steps.append(self.steps + 1)
            self.size = 0
        if header.kind in _STEP_KINDS:
            self._offsets.append(self.size)
            self._links.append(header.link)
            self.of_last_step = header.checksum
        else:
            self._between[header.kind, header.number] = path, self.size, header.link
        self.steps, self.link, self.size = header.number, header.link, self.size + header.entry_bytes

    # Reading.

    def scan(self, most_steps: float = float("inf")) -> None:
        """Find the whole entries in the folder, by their headers alone. Refuses a file that does not follow on."""
        for first in log_numbers(self.folder):
            if first > most_steps:
                return
            path = self.folder / log_name(first)
            if first > self.steps + 1:
                raise self.missing(first - 1)
            if first <= self.steps:
                raise LPKError(f"{path} does not belong here: step {first} is in an earlier file. Move it away.")
            try:
                self._scan_file(path, most_steps)
            except OSError as error:
                raise LPKError(f"{path} cannot be read: {error.strerror}.") from error

    def _scan_file(self, path: Path, most_steps: float) -> None:
        with path.open("rb") as file:
            offset, size = 0, path.stat().st_size
            while header := entries.header_at(file, offset):
                if header.number + (header.kind == "addition") > most_steps:  # it belongs to the step after it
                    return
                if header.owner != self.token:
                    raise LPKError(f"{path} is of another recording than {START} beside it.")
                if header.number != self.steps + (header.kind in _STEP_KINDS):
                    raise LPKError(f"{path} has step {header.number} where step {self.steps + 1} belongs.")
                if header.previous != self.link:
                    raise LPKError(f"{path} does not follow {self.path or START}: one of them is of another course.")
                if (offset := offset + header.entry_bytes) > size:
                    return
                self._note(header, path)

    def missing(self, last: int) -> LPKError:
        """The error for steps, up to step `last`, that should follow those that were found."""
        following, steps = self.folder / log_name(self.steps + 1), f"steps {self.steps + 1} to {last}"
        if self.path is not None and self.path.stat().st_size > self.size or following.exists():
            path = following if following.exists() else self.path
            return LPKError(f"{path} is truncated or damaged, so the recording lacks {steps}.")
        return LPKError(f"{following} is missing, so the recording lacks {steps}.")

    def intact_steps(self) -> int:
        """The number of steps, less any at the end whose data a power cut has kept from the disk."""
        for number in range(self.steps, self.earlier, -1):
            with suppress(LPKError):
                self.step(number, "cpu")
                return number
        return self.earlier

    def step(self, number: int, device: torch.device | str) -> Any:
        first, place = self._first_steps[bisect.bisect(self._first_steps, number) - 1], number - self.earlier - 1
        return entries.read(self.folder / log_name(first), self._offsets[place], self._links[place], device)

    def numbers_of(self, kind: str) -> list[int]:
        """The steps after which there is an entry of this `kind`."""
        return [number for own, number in self._between if own == kind]

    def after_step(self, kind: str, number: int, device: torch.device | str) -> Any:
        return entries.read(*self._between[kind, number], device)

    def has(self, kind: str, number: int) -> bool:
        return (kind, number) in self._between

    # Writing.

    def append(self, kind: str, value: Any, staged: Path | None = None) -> None:
        """Add an entry. The first ones may be `staged` in another file, which the caller then renames to `path`."""
        is_step, path = kind in _STEP_KINDS, self.path
        if path is None or is_step and self.size >= _FILE_BYTES:
            path = self.folder / log_name(self.steps + 1)
        place = entries.Place(self.token, kind, self.steps + is_step, self.link)
        offset = self.size if path == self.path else 0
        self._note(entries.append(staged or path, offset, place, value, synced=kind != "batch step"), path)

    def cut(self) -> None:
        """Remove from the folder all that follows the last entry that was found."""
        for first in reversed(log_numbers(self.folder)):
            if first not in self._first_steps:
                (self.folder / log_name(first)).unlink()
        if self.path is not None:
            os.truncate(self.path, self.size)
