"""The integrals along a flow's path, and the Run that they make."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lpk._flow.field import FlowField, Node, Panel
from lpk._memory import require_memory
from lpk._path.ledger.credits import Contributions
from lpk._path.ledger.ledger import Ledger
from lpk._path.ledger.split import PartSplit
from lpk._path.ledger.table import SampleTable
from lpk._path.ledger.totals import Totals
from lpk._path.result import ProbeFigures, RunOrigin, build_run
from lpk._run.loss_means import LOSS_SUMS, loss_terms
from lpk._run.run import Run


class FlowIntegrals:
    """Sums contributions, the kernel and the history over a flow's panels. `last` is the latest panel booked."""

    def __init__(self, field: FlowField, split: PartSplit, kernel: str, times: int) -> None:
        self._field, self._split = field, split
        self._metrics = list(split.metrics(dict.fromkeys(split.part_of, 1.0)).values())
        m, n = field.probes.size, field.training.size
        kernels = {"none": 0, "final": 3, "history": 3 + 2 * times}[kernel]
        what = f"A run of {m} probes and {n} samples with kernel={kernel!r}"
        require_memory(8 * m * (2 * n * len(self._metrics) + kernels * m), what, 'Pass fewer probes, or kernel="none".')
        self.last = field.start()
        self._initial = self._predicted = self.last.losses
        zeros = self._initial.new_zeros
        self._contributions, self._self_influence, self._seen = zeros(m, n), zeros(n), zeros(n)
        self._parts = {part: zeros(m, n) for part in split.parts}
        self._kernel = None if kernel == "none" else zeros(m, m)
        self._kernels: list[Tensor] | None = [] if kernel == "history" else None
        self._loss_sums = zeros(n, LOSS_SUMS)
        self._time = self._length = self._energy = 0.0
        self._loss_range = [math.inf, -math.inf]
        self._note_losses(field.training.losses())
        self._rows: list[tuple[float, float, float]] = []
        self._losses: list[Tensor] = []
        self.close_row()

    def follow(self, ids: np.ndarray) -> None:
        self._field.follow(ids)
        self._ids = torch.from_numpy(ids)
        self._seen[self._ids] += 1

    def book(self, panel: Panel) -> None:
        for node in panel.nodes:
            self._book_node(node)
        self.last = replace(panel, nodes=[])  # their gradients are freed

    def _book_node(self, node: Node) -> None:
        share, (*parts, products) = node.weight / len(self._ids), node.probes.grams(node.batch, self._metrics)
        for table, part in zip(self._parts.values(), parts, strict=True):
            self._credit(table, part, share)
            products.add_(part)  # it began as the rest
        self._credit(self._contributions, products, share)
        self._predicted = self._predicted - share * products.sum(1)
        if self._kernel is not None:
            self._kernel.add_(products if node.batch is node.probes else node.probes.gram(), alpha=node.weight)
        squares = torch.cat([block.norms(self._field.max_elements) for block in node.batch.gradients()]).square()
        self._self_influence[self._ids] += share * squares
        self._length += node.weight * node.speed * math.sqrt(squares.mean())
        self._energy += node.weight * node.power
        self._note_losses(losses := node.batch.losses())
        middle, self._time = self._time + node.weight / 2, self._time + node.weight
        self._loss_sums[self._ids] += node.weight * torch.from_numpy(loss_terms(losses.numpy(), middle))

    def _credit(self, table: Tensor, products: Tensor, share: float) -> None:
        if len(self._ids) == len(self._seen):
            table.sub_(products, alpha=share)
        else:
            table.index_add_(1, self._ids, products, alpha=-share)

    def _note_losses(self, losses: Tensor) -> None:
        low, high = self._loss_range
        self._loss_range = [min(low, float(losses.min())), max(high, float(losses.max()))]

    def close_row(self) -> None:
        """Add a row to the history, unless it has one at this time."""
        if self._rows and self._rows[-1][0] == self.last.time:
            return
        self._rows.append((self.last.time, self._length, self._energy))
        self._losses.append(torch.stack([self.last.losses, self._predicted]))
        if self._kernels is not None and self._kernel is not None:
            self._kernels.append(self._kernel.clone())

    def result(self, method: str, rtol: float, notes: dict[str, int], stopped: str | None, weights: str) -> Run:
        """The Run of the panels booked so far. `weights` is the fingerprint of the initial weights."""
        probes, rows = self._field.probes, len(self._rows)
        per_sample = self._self_influence, torch.zeros_like(self._seen), self._seen, self._loss_sums
        totals = Totals(
            samples=len(self._seen),
            steps=rows,
            per_sample=SampleTable(torch.column_stack(per_sample)),
            rows=self._seen.new_tensor(self._rows),
            outputs_seen=False,
            loss_range=self._loss_range,
            notes=notes,
            stopped=stopped,
        )
        opened = Ledger.opened(self._initial, 0)
        terms = opened.terms | {"quadrature": self.last.drift}
        ledger = replace(opened, current=self.last.losses, terms=terms, rows=torch.stack(self._losses), steps=rows)
        contributions = Contributions(self._contributions, self._parts, self._split.part_of)
        figures = ProbeFigures(probes.fingerprint(), ledger, contributions, self._kernel, self._kernels)
        return build_run(RunOrigin(method, weights, probes.engine.model.epsilon()), "gauss", rtol, totals, figures)
