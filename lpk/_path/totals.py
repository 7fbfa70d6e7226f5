"""The figures of a run that need no probes, summed over its steps."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lpk._path.step import Summary
from lpk._plain import stored


def grown(table: Tensor, rows: int) -> Tensor:
    """`table` with at least `rows` rows; doubling keeps the cost linear when ids arrive one batch at a time."""
    if rows <= len(table):
        return table
    larger = table.new_zeros(max(rows, 2 * len(table)), *table.shape[1:])
    larger[: len(table)] = table
    return larger


@stored
@dataclass
class Totals:
    """`per_sample` has the columns self-influence, output influence and times seen, and at least `samples` rows.

    `rows` has what each step adds to the time, the path length and B squared.
    """

    samples: int = 0
    steps: int = 0
    per_sample: Tensor = field(default_factory=lambda: torch.zeros(0, 3, dtype=torch.float64, device="cpu"))
    rows: Tensor = field(default_factory=lambda: torch.zeros(0, 3, dtype=torch.float64, device="cpu"))
    outputs_seen: bool = True
    loss_range: list[float] = field(default_factory=lambda: [math.inf, -math.inf])
    notes: dict[str, int] = field(default_factory=lambda: {"steps": 1})
    stopped: str | None = None

    def reserve(self, samples: int) -> None:
        self.samples = max(self.samples, samples)
        self.per_sample = grown(self.per_sample, self.samples)

    def add(self, summary: Summary, notes: list[str]) -> None:
        ids, influence = summary.ids.cpu(), summary.self_influence.cpu()
        self.reserve(int(ids.max()) + 1)
        self.outputs_seen &= summary.output_influence is not None
        outputs = torch.zeros_like(influence) if summary.output_influence is None else summary.output_influence.cpu()
        self.per_sample.index_add_(0, ids, torch.stack([influence, outputs, torch.ones_like(influence)], 1))
        self.rows = grown(self.rows, self.steps + 1)
        self.rows.numpy()[self.steps] = summary.time, summary.length, summary.energy
        self.steps += 1
        self.loss_range = [
            min(self.loss_range[0], summary.loss_range[0]),
            max(self.loss_range[1], summary.loss_range[1]),
        ]
        for note in (*summary.notes, *notes):
            self.notes.setdefault(note, self.steps)
