"""A run's steps on disk: a folder with one file for the start and one for each step."""

import dataclasses
import re
import uuid
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from lpk import _files
from lpk._errors import LPKError, require_choice
from lpk._gradients.batches import Batch
from lpk._gradients.engine import Engine
from lpk._gradients.gradients import Weights
from lpk._gradients.point import model_at
from lpk._path.shelf import require_disk, size_of
from lpk._path.step import Shares, Step, Summary
from lpk._path.witness import take_witness
from lpk._ranks import Ranks

_START, _STOP = "start.safetensors", "stop.safetensors"
_OWN_FILE = re.compile(r"\.?(start|stop|step-\d+)\.safetensors(\.\w+\.partial)?")


def _step_file(folder: Path, number: int) -> Path:
    return folder / f"step-{number:08d}.safetensors"


def _step_numbers(folder: Path) -> list[int]:
    return sorted(
        int(found[1]) for path in folder.iterdir() if (found := re.fullmatch(r"step-(\d+)\.safetensors", path.name))
    )


class RecordingWriter:
    """Rank 0 writes the steps of all ranks. `token` tells this recording from any other in the same place."""

    def __init__(self, folder: Path, if_recorded: str, engine: Engine, header: dict[str, Any], ranks: Ranks) -> None:
        require_choice("if_recorded", if_recorded, ("refuse", "overwrite", "resume"))
        self._folder, self._engine, self._header, self._ranks = folder, engine, header, ranks
        self._steps, self._begun, self._writing = 0, False, ranks.rank == 0
        self._resuming = if_recorded == "resume"
        self.steps_expected = 1
        refusal, self.token = ranks.first((self._refusal(if_recorded) if self._writing else None, uuid.uuid4().hex))
        if refusal is not None:
            raise LPKError(refusal)

    def _refusal(self, if_recorded: str) -> str | None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            names = [path.name for path in self._folder.iterdir()]
        except OSError as error:
            return f"record must be a folder that can be written, and {self._folder} is not: {error.strerror}."
        if if_recorded == "refuse" and any(map(_OWN_FILE.fullmatch, names)):
            return f'{self._folder} holds a recording. Record elsewhere, or pass if_recorded="overwrite" or "resume".'
        return None

    def resume(self, token: str | None, steps: int) -> None:
        """Go on after `steps`. Any later steps are of a course that training has abandoned."""
        start = self._folder / _START
        if not start.exists() or _files.read(start, "recording")["token"] != token:
            raise LPKError(f"{self._folder} does not hold the recording that this state was saved with.")
        if _step_numbers(self._folder)[:steps] != list(range(1, steps + 1)):
            raise LPKError(f"{self._folder} lacks some of the {steps} steps of this state, so it cannot be continued.")
        assert token is not None
        self.token, self._steps, self._begun = token, steps, True
        if self._writing:
            for number in reversed(_step_numbers(self._folder)[steps:]):
                _step_file(self._folder, number).unlink()
            (self._folder / _STOP).unlink(missing_ok=True)

    def begin(self, batch: Batch, weights: Weights, buffers: Weights) -> None:
        """An old recording is overwritten only now, when the new one is known to be able to start."""
        if self._begun:
            return
        if self._resuming and (self._folder / _START).exists() and self._writing:
            raise LPKError(
                f'if_recorded="resume" needs load_state_dict() before training, to go on with {self._folder}.'
            )
        self._begun = True
        if not self._writing:
            return
        sandbox = self._engine.sandbox
        with sandbox.isolated(), model_at(sandbox, weights, buffers):
            witness = take_witness(self._engine, batch.to(sandbox.device))
        untracked = {name: parameter for name, parameter in sandbox.model.named_parameters() if name not in weights}
        start = {
            "token": self.token,
            "tracked": weights,
            "untracked": untracked,
            "buffers": buffers,
            "witness": witness,
        }
        for path in sorted(self._folder.iterdir(), reverse=True):
            if _OWN_FILE.fullmatch(path.name):
                path.unlink()
        _files.write(self._folder / _START, "recording", self._header | start)

    def add(self, step: Step, shares: Iterable[Shares], samples: int) -> None:
        """A full disk ends the recording and nothing else."""
        everyone = self._ranks.gather((step.summary, list(shares), samples))
        self._steps += 1
        if not self._writing:
            return
        content = {
            "step": dataclasses.replace(step, summary=_joined([summary for summary, _, _ in everyone])),
            "shares": [batch for _, batches, _ in everyone for batch in batches],
            "samples": max(count for _, _, count in everyone),
        }
        if self._steps == 1:
            what = f"Recording the first {self.steps_expected} steps"
            require_disk(size_of(content) * self.steps_expected, self._folder, what, "Record elsewhere.")
        try:
            _files.write(_step_file(self._folder, self._steps), "step", content)
        except LPKError as error:
            self._writing = False
            warnings.warn(
                f"lpk stopped recording after {self._steps - 1} steps, which stay usable. {error}", stacklevel=2
            )

    def stop(self, reason: str) -> None:
        if self._writing:
            self._writing = False
            try:
                _files.write(self._folder / _STOP, "stop", reason)
            except LPKError as error:
                warnings.warn(str(error), stacklevel=2)


def _joined(summaries: list[Summary]) -> Summary:
    outputs = [summary.output_influence for summary in summaries if summary.output_influence is not None]
    return dataclasses.replace(
        summaries[0],
        ids=torch.cat([summary.ids for summary in summaries]),
        self_influence=torch.cat([summary.self_influence for summary in summaries]),
        output_influence=torch.cat(outputs) if len(outputs) == len(summaries) else None,
        loss_range=[min(s.loss_range[0] for s in summaries), max(s.loss_range[1] for s in summaries)],
        notes=sorted({note for summary in summaries for note in summary.notes}),
    )


class Recording:
    """A recording opened for reading. `start` is the content of its first file."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        if not (folder / _START).is_file():
            raise LPKError(f"{folder} holds no recording; pass the folder that was given to Tracker as record.")
        self._folder, self._device = folder, device
        self.start = _files.read(folder / _START, "recording", device)
        self.stopped = _files.read(folder / _STOP, "stop") if (folder / _STOP).exists() else None
        numbers = _step_numbers(folder)
        if missing := next((expected for expected, number in enumerate(numbers, 1) if number != expected), None):
            raise LPKError(f"{_step_file(folder, missing)} is missing, and later steps cannot be replayed without it.")
        self._length = len(numbers)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[tuple[Step, list[Shares], int]]:
        """Each step, its shares, and the size of the training set as far as it was known."""
        for number in range(1, self._length + 1):
            content = _files.read(_step_file(self._folder, number), "step", self._device)
            yield content["step"], content["shares"], content["samples"]
