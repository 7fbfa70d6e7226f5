"""The figures of a run that need no probes, summed over its steps."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from lpk._path.ledger.table import SampleTable, appended, zeros
from lpk._path.step_record import StepSummary
from lpk._ranks import Ranks
from lpk._run.figures import Audits
from lpk._run.loss_means import LOSS_SUMS, loss_terms
from lpk._run.notes import KEPT_AT_LAST_STEP
from lpk._storage.plain import stored_as

COLUMNS = 3 + LOSS_SUMS


@stored_as("Totals")
@dataclass(frozen=True)
class Totals:
    """The sums of the steps' summaries, with the run's notes. A step makes new totals."""

    samples: int = 0
    steps: int = 0
    # Its columns are self-influence, output influence, times seen, and the sums for the `LossMeans`.
    per_sample: SampleTable = field(default_factory=lambda: SampleTable(zeros(0, COLUMNS)))
    rows: Tensor = field(default_factory=lambda: zeros(0, 3))  # after each step: time, path length, B squared
    outputs_seen: bool = True
    loss_range: list[float] = field(default_factory=lambda: [math.inf, -math.inf])
    notes: dict[str, int] = field(default_factory=lambda: {"steps": 1})  # keys of `lpk._run.notes`, to their first step
    stopped: str | None = None
    recording_stopped: str | None = None
    audits: Audits = field(default_factory=Audits)
    losses_seen: bool = True

    def reserving(self, samples: int) -> "Totals":
        if samples <= self.samples:
            return self
        return replace(self, samples=samples, per_sample=self.per_sample.grown(samples))

    def noting(self, *keys: str) -> "Totals":
        return replace(self, notes=self._notes_with(keys, self.steps))

    def _notes_with(self, keys: Iterable[str], step: int) -> dict[str, int]:
        return self.notes | {key: step for key in keys if key not in self.notes or key in KEPT_AT_LAST_STEP}

    def after(self, summary: StepSummary, notes: Iterable[str] = ()) -> "Totals":
        """The totals with one more step, which has shown these `notes`."""
        amounts = np.zeros((len(summary.ids), COLUMNS))
        amounts[:, 0], amounts[:, 2] = summary.self_influence.numpy(force=True), 1
        if summary.output_influence is not None:
            amounts[:, 1] = summary.output_influence.numpy(force=True)
        if summary.losses is not None:
            amounts[:, 3:] = loss_terms(summary.losses.numpy(force=True), self.steps + 1)
        per_sample = self.per_sample.draft(summary.ids)
        per_sample.add(summary.ids, slice(None), torch.from_numpy(amounts))
        so_far = self.rows.numpy()[self.steps - 1] if self.steps else 0.0
        (low, high), (step_low, step_high) = self.loss_range, summary.loss_range
        return Totals(
            samples=self.samples,
            steps=self.steps + 1,
            per_sample=per_sample,
            rows=appended(self.rows, self.steps, so_far + np.array([summary.time, summary.length, summary.energy])),
            outputs_seen=self.outputs_seen and summary.output_influence is not None,
            loss_range=[min(low, step_low), max(high, step_high)],
            notes=self._notes_with(notes, self.steps + 1),
            stopped=self.stopped,
            recording_stopped=self.recording_stopped,
            audits=self.audits.after(self.steps + 1, summary.audit),
            losses_seen=self.losses_seen and summary.losses is not None,
        )

    def joined(self, ranks: Ranks) -> "Totals":
        """The totals with the samples of all ranks."""
        if ranks.size == 1:
            return self
        everyone = ranks.gather(replace(self, per_sample=SampleTable(zeros(0, COLUMNS)), rows=zeros(0, 3)))
        samples = max(totals.samples for totals in everyone)
        notes = [note for totals in everyone for note in totals.notes.items()]
        return replace(
            self,
            samples=samples,
            per_sample=SampleTable(ranks.sum(self.per_sample.grown(samples).values[:samples])),
            outputs_seen=all(totals.outputs_seen for totals in everyone),
            loss_range=[min(t.loss_range[0] for t in everyone), max(t.loss_range[1] for t in everyone)],
            notes=dict(sorted(notes, key=lambda note: -note[1])),  # the earliest step comes last, and stays
            stopped=" ".join(dict.fromkeys(totals.stopped for totals in everyone if totals.stopped)) or None,
            recording_stopped=everyone[0].recording_stopped,
            audits=Audits.joined([totals.audits for totals in everyone]),
        )
