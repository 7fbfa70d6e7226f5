"""Writing step records to a folder as training goes on."""

import gc
import uuid
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lpk._data.batches import Batch
from lpk._errors import LPKError, require_choice
from lpk._isolation.sandbox import Sandbox
from lpk._isolation.values import ModelValues
from lpk._memory import ResourceUse, require_disk
from lpk._path.result import RunOrigin
from lpk._path.spill import size_of
from lpk._path.step_record import ModelSnapshot, StepRecord
from lpk._ranks import Ranks
from lpk._recording.additions import Addition
from lpk._recording.batch_step import BatchStep, Checkpoint
from lpk._recording.claim import Claim, staged
from lpk._recording.folder import END, START, STOP, UNFINISHED, log_name, own_files, single_name, single_numbers
from lpk._recording.module_floats import floats_of
from lpk._recording.reader import single_steps
from lpk._recording.reference_call import take_reference_call
from lpk._recording.step_log import StepLog
from lpk._storage import files

# Between two checkpoints of a recording of batches.
_FEWEST_STEPS, _MOST_STEPS = 16, 512
_STEPS_IF_UNKNOWN = 100
# The writers of this process, by folder.
_WRITERS: "weakref.WeakValueDictionary[Path, RecordingWriter]" = weakref.WeakValueDictionary()


class RecordingWriter:
    """Writes the files of one recording; rank 0 does so for all. `token` tells it from any other in the same place.

    `taken_over` says that a newer tracker has been given the folder to overwrite or resume.
    """

    def __init__(
        self,
        folder: Path,
        record_as: str,
        if_recorded: str,
        sandbox: Sandbox,
        origin: RunOrigin,
        tokens: bool,
        ranks: Ranks,
    ) -> None:
        require_choice("if_recorded", if_recorded, ("refuse", "overwrite", "resume"))
        self._folder, self._record_as, self._if_recorded = folder.resolve(), record_as, if_recorded
        self._sandbox, self._origin, self._tokens, self._ranks = sandbox, origin, tokens, ranks
        self._claim: Claim | None = None
        self.steps, self._begun, self.taken_over, self.steps_expected = 0, False, False, 1
        self.steps_in_run = 0  # if a trainer knows; it may still stop early, so the disk is not required for them all
        self._step_bytes = self._checkpoint_bytes_per_step = 0
        self._of_last_step: int | None = None
        self._require_replayable()
        refusal, self.token = ranks.first((self._claim_folder() if ranks.rank == 0 else None, uuid.uuid4().hex))
        if refusal is not None:
            raise LPKError(refusal)

    def _require_replayable(self) -> None:
        inside, tracked = set(map(id, self._sandbox.model.module.parameters())), self._sandbox.model.parameters
        if outside := [name for name, parameter in tracked.items() if id(parameter) not in inside]:
            raise LPKError(
                f"The optimizer's {outside[0]} is not a parameter of the model, so a recording could not be replayed. "
                "Make it an attribute of the model."
            )

    def _claim_folder(self) -> str | None:
        """Take the right to write in the folder, or return why that cannot be done."""
        folder = self._folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if self._if_recorded == "refuse" and own_files(folder):
                return f'{folder} holds a recording. Record elsewhere, or pass if_recorded="overwrite" or "resume".'
            if folder in _WRITERS:
                gc.collect()  # its tracker may be garbage
            if (earlier := _WRITERS.get(folder)) is not None and earlier.steps:  # it was left open, as in a notebook
                earlier.taken_over = True
                earlier.close()
            self._claim = Claim(folder)
            files.remove_abandoned(folder)
        except TimeoutError:
            return f"Another tracker is recording in {folder}. Close it first, or record elsewhere."
        except OSError as error:
            return f"record must be a folder that can be written, and {folder} is not: {error.strerror}."
        weakref.finalize(self, self._claim.release)
        _WRITERS[folder] = self
        return None

    def bookmark(self) -> tuple[str, int | None]:
        """What a tracker's state keeps to `resume` with: the token and the last step's checksum. All ranks must ask."""
        return self.token, self._ranks.first(self._of_last_step)

    def resume(self, bookmark: Sequence[Any] | None, steps: int) -> set[str]:
        """Go on after `steps`, and drop any later ones. Returns the names of the parameters that are recorded."""
        folder, (token, of_last_step) = self._folder, bookmark or (None, None)
        start = files.read(folder / START, "recording") if (folder / START).exists() else {}
        if token is None or start.get("token") != token:
            raise LPKError(f"{folder} does not hold the recording that this state was saved with.")
        if start["record_as"] != self._record_as:
            raise LPKError(f'{folder} was recorded with record_as="{start["record_as"]}"; go on with the same.')
        log = StepLog(folder, token, min(single_steps(folder, start), steps))
        log.scan(steps)
        if log.intact_steps() < steps:
            raise LPKError(f"{folder} lacks some of the {steps} steps of this state, so it cannot be continued.")
        if of_last_step not in (None, log.of_last_step):
            raise LPKError(
                f"Step {steps} in {folder} is not this state's: training was resumed from an earlier state since, and "
                "took another course. Resume from a state of that course, or record elsewhere."
            )
        self.token, self.steps, self._begun, self._of_last_step = token, steps, True, log.of_last_step
        if self._claim is not None:
            (folder / UNFINISHED).write_bytes(b"")
            for name in (END, STOP):
                (folder / name).unlink(missing_ok=True)
            log.cut()
            for kind in ("checkpoint", "step"):
                for number in reversed(single_numbers(folder, kind)):
                    if number > log.earlier:
                        (folder / single_name(kind, number)).unlink()
            self._claim.log = log
        added = (log.after_step("addition", number, "cpu").weights for number in log.numbers_of("addition"))
        return set().union(start["tracked"], start["untracked"], *added)

    def require_resumed(self) -> None:
        if self._claim and not self._begun and self._if_recorded == "resume" and (self._folder / START).exists():
            raise LPKError(
                f'if_recorded="resume" needs load_state_dict() before training, to go on with {self._folder}.'
            )

    def begin(self, batch: Batch, start: ModelSnapshot, extra: dict[str, Any]) -> None:
        """Write the first file, unless that is done. An old recording stays until the new one has a step."""
        if self._begun or self._claim is None:
            return
        values = ModelValues(start.weights, start.buffers)
        content = {
            "method": self._origin.method,
            "weights": self._origin.fingerprint,
            "epsilon": self._origin.epsilon,
            "token": self.token,
            "file_per_step": False,
            "tokens": self._tokens,
            "record_as": self._record_as,
            "tracked": start.weights,
            "untracked": {n: p for n, p in self._sandbox.model.module.named_parameters() if n not in start.weights},
            "buffers": start.buffers,
            "floats": floats_of(self._sandbox.model.module) if self._record_as == "batches" else [],
            "witness": self._sandbox.run(lambda model: take_reference_call(model, batch), values),
        }
        files.write(staged(self._folder / START), "recording", content | extra)
        if not own_files(self._folder):
            self._publish(StepLog(self._folder, self.token))
        self._begun = True

    def _publish(self, log: StepLog) -> None:
        """Put the new start, and the `log` so far, in the place of any old recording."""
        assert self._claim is not None
        (self._folder / UNFINISHED).write_bytes(b"")
        for path in own_files(self._folder):
            if path.name != UNFINISHED:
                path.unlink()
        for path in filter(None, (self._folder / START, log.path)):
            staged(path).replace(path)
        self._claim.log = log

    def whole(self, step: StepRecord) -> StepRecord:
        """`step` with the samples of all ranks, each of which must call this."""
        if self._ranks.size == 1:
            return step
        summaries, shares, samples = zip(*self._ranks.gather((step.summary, step.shares, step.samples)), strict=True)
        outputs = [summary.output_influence for summary in summaries if summary.output_influence is not None]
        audits = [summary.audit for summary in summaries if summary.audit is not None]
        summary = replace(
            summaries[0],
            ids=torch.cat([summary.ids for summary in summaries]),
            self_influence=torch.cat([summary.self_influence for summary in summaries]),
            output_influence=torch.cat(outputs) if len(outputs) == len(summaries) else None,
            losses=torch.cat([summary.losses for summary in summaries if summary.losses is not None]),
            loss_range=[min(s.loss_range[0] for s in summaries), max(s.loss_range[1] for s in summaries)],
            notes=sorted({note for summary in summaries for note in summary.notes}),
            audit=[name for failed in audits for name in failed] if audits else None,
        )
        return replace(step, summary=summary, shares=[b for batches in shares for b in batches], samples=max(samples))

    def write(self, number: int, step: StepRecord | BatchStep, addition: Addition | None) -> None:
        """Write step `number`, which must have the samples of all ranks, after what the model has gained for it."""
        if self.taken_over:
            raise LPKError(f"A newer tracker has taken over {self._folder}.")
        if self._claim is None:
            return
        kind = "step" if isinstance(step, StepRecord) else "batch step"
        if isinstance(step, BatchStep) or step.changes.joined:
            self._require_replayable()
        self._step_bytes = self._step_bytes or size_of(step)
        if number == 1:
            what = f"Recording the first {self.steps_expected} steps"
            require_disk(self._step_bytes * self.steps_expected, self._folder, what, "Record elsewhere.")
        log = self._claim.log or StepLog(self._folder, self.token)
        stage = None if self._claim.log else staged(self._folder / log_name(1))
        if addition is not None:
            log.append("addition", addition, stage)
        log.append(kind, step, stage)
        if stage is not None:
            self._publish(log)
        self.steps, self._of_last_step = number, log.of_last_step

    def is_checkpoint_due(self, size: int) -> bool:
        """Whether to write one of about `size` bytes now. Within limits, they take no more space than the steps."""
        interval = min(max(size // max(1, self._step_bytes), _FEWEST_STEPS), _MOST_STEPS)
        self._checkpoint_bytes_per_step = size // interval
        return self._claim is not None and self.steps % interval == 0

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Write training's state as the last step written left it, unless that is done."""
        if self._claim and (log := self._claim.log) and self.steps and not log.has("checkpoint", self.steps):
            log.append("checkpoint", checkpoint)

    @property
    def bytes_per_step(self) -> int:
        """The disk that a step takes with its part of a checkpoint, estimated from the first."""
        return self._step_bytes + self._checkpoint_bytes_per_step

    def use(self) -> ResourceUse:
        steps = self.steps_in_run or (self.steps_expected if self.steps_expected > 1 else _STEPS_IF_UNKNOWN)
        what = f"{'the' if self.steps_in_run else 'every'} {steps} steps of the recording"
        remedy = 'pass record_as="batches"' if self._record_as == "shares" else "record a shorter run"
        return ResourceUse(what, remedy, disk=self.bytes_per_step * steps)

    def close(self, stopped: str | None = None, cut_short: str | None = None) -> None:
        """Let go of the folder. `stopped` says why tracking ended early, and `cut_short` why recording did."""
        if self._claim is not None:
            self._claim.release(stopped, cut_short)
            self._claim = None
