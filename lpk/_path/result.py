"""The one place where a Run is put together, for tracked steps, a replay and a flow alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lpk._path.ledger.credits import Contributions
from lpk._path.ledger.ledger import Ledger
from lpk._path.ledger.table import zeros
from lpk._path.ledger.totals import Totals
from lpk._run.early_credit import EarlyCredit
from lpk._run.figures import Details, History
from lpk._run.run import Run


@dataclass(frozen=True)
class RunOrigin:
    """What a run started from, which no step changes."""

    method: str  # the optimizer's name, or the kind of flow
    fingerprint: str  # of the initial weights
    epsilon: float  # their rounding


@dataclass(frozen=True)
class ProbeFigures:
    """All of a Run that needs probes, from tracked steps or from a flow. The Run takes over its tensors."""

    fingerprint: str
    ledger: Ledger
    contributions: Contributions
    kernel: Tensor | None
    kernels: Sequence[Tensor] | None  # the kernel at each row of the history
    early_credit: EarlyCredit | None = None


def build_run(origin: RunOrigin, quadrature: str, rtol: float, totals: Totals, probes: ProbeFigures | None) -> Run:
    """The Run with these figures. Without `probes`, its figures for probes are empty."""
    if probes is None:
        ledger = replace(Ledger.opened(zeros(0), 0), rows=zeros(totals.steps, 2, 0))
        probes = ProbeFigures("", ledger, Contributions(zeros(0, totals.samples), {}, {}), None, None)
    ledger, kernels = probes.ledger, None
    if probes.kernel is not None and probes.kernels is not None:
        kernels = torch.stack(list(probes.kernels)) if probes.kernels else probes.kernel[None][:0]
    per_sample = totals.per_sample.values[: totals.samples]
    self_influence, output_influence, times_seen = _columns(per_sample[:, :3])
    time, length, energy = _columns(totals.rows[: totals.steps])
    loss, predicted_loss = _columns(ledger.rows[: totals.steps])
    other = {name: term.clone() for name, term in ledger.terms.items()}
    unattributed, quadrature_error = other.pop("unattributed"), other.pop("quadrature")
    complexity = length / math.sqrt(max(1, totals.samples))
    return Run(
        initial_loss=ledger.initial.clone(),
        final_loss=ledger.current.clone(),
        contributions=probes.contributions.total,
        other=other,
        unattributed=unattributed,
        kernel=probes.kernel,
        self_influence=self_influence,
        times_seen=times_seen,
        history=History(time, loss, predicted_loss, complexity, energy.sqrt(), kernels),
        fingerprints={"weights": origin.fingerprint, "probes": probes.fingerprint},
        _details=Details(
            method=origin.method,
            quadrature=quadrature,
            rtol=float(rtol),
            epsilon=origin.epsilon,
            notes=dict(totals.notes),
            stopped=totals.stopped,
            loss_range=list(totals.loss_range),
            quadrature_error=quadrature_error,
            output_influence=output_influence if totals.outputs_seen else None,
            recording_stopped=totals.recording_stopped,
            audits=totals.audits,
            parts=probes.contributions.parts,
            part_of=probes.contributions.part_of,
            tokens=probes.contributions.tokens,
            loss_sums=per_sample[:, 3:].clone() if totals.losses_seen else None,
            early_credit=probes.early_credit,
        ),
    )


def _columns(table: Tensor) -> list[Tensor]:
    return [column.clone(memory_format=torch.contiguous_format) for column in table.unbind(1)]
