"""The files of a recording: one for the start, one for each step, any checkpoints, and those that say how it ended."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from lpk._errors import LPKError
from lpk._storage import files

START, STOP, LOCK = "start.safetensors", "stop.safetensors", ".recording.lock"
# It is there until the recording is closed, since on a full disk no file could be written later. It may hold a reason.
UNFINISHED = "unfinished"
_OWN_FILE = re.compile(r"\.?(start|stop|(step|checkpoint)-\d+)\.safetensors(\.\w+\.partial)?|" + UNFINISHED)


def step_name(number: int) -> str:
    return f"step-{number:08d}.safetensors"


def checkpoint_name(number: int) -> str:
    return f"checkpoint-{number:08d}.safetensors"


def own_files(folder: Path) -> list[Path]:
    """The files of a recording in `folder`, latest first: removing them in order leaves one of fewer steps."""
    return sorted((path for path in folder.iterdir() if _OWN_FILE.fullmatch(path.name)), reverse=True)


def step_numbers(folder: Path, of: str = "step") -> list[int]:
    matches = (re.fullmatch(of + r"-(\d+)\.safetensors", path.name) for path in folder.iterdir())
    return sorted(int(match[1]) for match in matches if match)


class RecordingReader:
    """Reads a recording. `start` is the content of its first file, and iterating gives its steps."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        if not (folder / START).is_file():
            raise LPKError(f"{folder} holds no recording; pass the folder that was given to Tracker as record.")
        self.folder, self._device = folder, device
        self.start = files.read(folder / START, "recording", device)
        numbers = step_numbers(folder)
        if missing := next((expected for expected, number in enumerate(numbers, 1) if number != expected), None):
            raise LPKError(f"{folder / step_name(missing)} is missing, and later steps cannot be replayed without it.")
        self._length = len(numbers)

    def tracking_stopped(self) -> str | None:
        return files.read(self.folder / STOP, "stop") if (self.folder / STOP).exists() else None

    def cut_short(self) -> str | None:
        if not (self.folder / UNFINISHED).exists() or (self.folder / STOP).exists():
            return None
        if reason := (self.folder / UNFINISHED).read_text("utf-8", "replace"):
            return f"The recording is cut short. {reason}"
        return (
            f"The recording is cut short after {self._length} steps: the disk failed or ran out of space, the process "
            "was killed, or the tracker is not closed yet."
        )

    def __len__(self) -> int:
        return self._length

    def step(self, number: int) -> Any:
        """A `StepRecord`, or in a recording of batches a `BatchStep`."""
        if self.start["record_as"] == "batches":  # much of it is wanted on the CPU
            return files.read(self.folder / step_name(number), "batch step")
        return files.read(self.folder / step_name(number), "step", self._device)

    def __iter__(self) -> Iterator[Any]:
        return map(self.step, range(1, self._length + 1))

    def checkpoint_numbers(self) -> list[int]:
        return [number for number in step_numbers(self.folder, "checkpoint") if number <= self._length]

    def checkpoint(self, number: int) -> Any:
        return files.read(self.folder / checkpoint_name(number), "checkpoint", self._device)
