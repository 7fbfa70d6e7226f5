"""Opening a recording, and making sure that its files are one whole."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from lpk._errors import FROM_CHECKPOINTS, LPKError
from lpk._recording.additions import Addition
from lpk._recording.folder import END, START, STOP, UNFINISHED, own_files, single_name, single_numbers
from lpk._recording.step_log import StepLog
from lpk._storage import files

_UNKNOWN_REASON = "the disk failed or ran out of space, the process was killed, or the tracker is not closed yet."


def single_steps(folder: Path, start: dict[str, Any]) -> int:
    """How many steps, from the first on, have a file of their own. Refuses such files beside a newer `start`."""
    numbers = single_numbers(folder, "step")
    if not start["file_per_step"]:
        older = (path for path in own_files(folder) if path.name.startswith(("step-", "checkpoint-", STOP)))
        if (foreign := next(older, None)) is not None:
            raise LPKError(f"{foreign} is of another recording than {START} beside it.")
    return next((place for place, number in enumerate(numbers) if number != place + 1), len(numbers))


class RecordingReader:
    """Reads a recording. `start` is the content of its first file, and iterating gives its steps.

    `tracking_stopped` says why tracking ended early, and `cut_short` why later steps are lacking; else they are None.
    `additions` are by the number of steps before each, and `start` has their first values too.
    """

    def __init__(self, folder: Path, device: torch.device) -> None:
        if not (folder / START).is_file():
            if folder.is_dir() and own_files(folder):
                raise LPKError(f"{folder / START} is missing, and the recording cannot be read without it.")
            raise LPKError(
                f"{folder} holds no recording; pass the folder that was given to Tracker as record. {FROM_CHECKPOINTS}"
            )
        self.folder, self._device = folder, device
        self.start = files.read(folder / START, "recording", device)
        self._log = StepLog(folder, self.start.get("token", ""), single_steps(folder, self.start))
        self._single_checkpoints = single_numbers(folder, "checkpoint")
        is_open = (folder / UNFINISHED).exists()
        if max([0, *single_numbers(folder, "step"), *([] if is_open else self._single_checkpoints)]) > len(self):
            raise LPKError(f"{folder / single_name('step', len(self) + 1)} is missing from the recording.")
        self._log.scan()
        self.tracking_stopped: str | None = None
        self.cut_short: str | None = None
        if (folder / END).exists():
            self._compare_with(files.read(folder / END, "end"))
        elif (folder / STOP).exists():
            self.tracking_stopped = files.read(folder / STOP, "stop")
        elif is_open:
            self._end_at_last_whole_step()
        elif self._log.path is not None or not self.start["file_per_step"]:
            raise LPKError(
                f"{folder / END} is missing, so the recording's length is not known. To use the {len(self)} steps that "
                f'are there, make an empty file "{UNFINISHED}" in its place.'
            )
        numbers = self._log.numbers_of("addition")
        self.additions: dict[int, Addition] = {n: self._log.after_step("addition", n, device) for n in numbers}
        for addition in self.additions.values():
            self.start["untracked"] |= addition.weights
            self.start["buffers"] |= addition.buffers

    def _compare_with(self, end: dict[str, Any]) -> None:
        """Refuse steps that are not those which the recording was closed with, unless the last file is cut short."""
        log, self.tracking_stopped = self._log, end["stopped"]
        if end["token"] != log.token:
            raise LPKError(f"{self.folder / END} is of another recording than {START} beside it.")
        if (log.steps, log.link) == (end["steps"], end["link"]):
            return
        last = log.path
        if last is not None and last.name == end["file"] and last.stat().st_size < end["size"]:
            steps = f"{len(self)} of {end['steps']} steps"
            self.cut_short = f"The recording is cut short after {steps}: {last} is truncated."
        elif log.steps < end["steps"]:
            raise log.missing(end["steps"])
        else:
            raise LPKError(f"{last or self.folder} is damaged, or is not what {END} beside it was written for.")

    def _end_at_last_whole_step(self) -> None:
        if (steps := self._log.intact_steps()) < len(self):
            self._log = StepLog(self.folder, self._log.token, self._log.earlier)
            self._log.scan(steps)
        written = (self.folder / UNFINISHED).read_text("utf-8", "replace")
        written = written.removeprefix(f"The recording ended after {steps} steps: ")  # as every version begins it
        self.cut_short = f"The recording is cut short after {steps} steps: {written or _UNKNOWN_REASON}"

    def __len__(self) -> int:
        return self._log.steps

    def step(self, number: int) -> Any:
        """A `StepRecord`, or in a recording of batches a `BatchStep`, much of which is wanted on the CPU."""
        kind, device = ("batch step", "cpu") if self.start["record_as"] == "batches" else ("step", self._device)
        if number <= self._log.earlier:
            return files.read(self.folder / single_name("step", number), kind, device)
        return self._log.step(number, device)

    def __iter__(self) -> Iterator[Any]:
        return map(self.step, range(1, len(self) + 1))

    def checkpoint_numbers(self) -> list[int]:
        singles = (number for number in self._single_checkpoints if number <= self._log.earlier)
        return sorted({*singles, *self._log.numbers_of("checkpoint")})

    def checkpoint(self, number: int) -> Any:
        if self._log.has("checkpoint", number):
            return self._log.after_step("checkpoint", number, self._device)
        return files.read(self.folder / single_name("checkpoint", number), "checkpoint", self._device)
