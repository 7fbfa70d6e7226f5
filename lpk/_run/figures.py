"""The data that a `Run` holds, apart from its methods, so that the code behind those need not import `Run`."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lpk._run.early_credit import EarlyCredit
from lpk._run.label_check import LabelCheck
from lpk._run.tokens import Tokens
from lpk._storage.plain import stored_as

OTHER_TERMS = ("weight_decay", "penalty", "buffers", "earlier_momentum")
OUTPUT, REST = "output", "rest"
KERNEL_MODES = ("none", "final", "history")
# A run has a warm-up if its first learning rate is at most this share of its largest.
_WARM_START = 1 / 20


@stored_as("History")
@dataclass(frozen=True, eq=False)
class History:
    """The course of a run, with one row after each step, or at each of a flow's `times`.

    `time` is the flow's, or the sum of the learning rates so far. `loss` and `predicted_loss` have shape
    (rows, probes). `complexity` is that of `bound(method="path")`, and `rkhs_norm` is B, the function's norm under the
    loss path kernel. `kernel` has shape (rows, probes, probes), and is None unless it was asked for.
    """

    time: Tensor
    loss: Tensor
    predicted_loss: Tensor
    complexity: Tensor
    rkhs_norm: Tensor
    kernel: Tensor | None


@stored_as("Audits")
@dataclass(frozen=True)
class Audits:
    """How many steps had their credit audited, and the first step and parameter that failed, if any did."""

    steps: int = 0
    failed_step: int | None = None
    failed_parameter: str | None = None

    def after(self, step: int, failed: list[str] | None) -> "Audits":
        """The count after `step`. `failed` names the parameters that failed its audit, and is None if it had none."""
        if failed and self.failed_step is None:
            return Audits(self.steps + 1, step, failed[0])
        return self if failed is None else replace(self, steps=self.steps + 1)

    @staticmethod
    def joined(ranks: list["Audits"]) -> "Audits":
        first = min(ranks, key=lambda audits: audits.failed_step or math.inf)
        return replace(first, steps=max(audits.steps for audits in ranks))


@stored_as("Source")
@dataclass(frozen=True)
class Source:
    """Where the samples of a run that `lpk verify` made came from: their `rows` among the `total` of the user's data.

    `probes` says which row each probe is. `names` and `labels` are the training samples', where the data had them.
    """

    rows: list[int]
    total: int
    probes: list[str]
    names: list[str] | None
    labels: list[str] | None
    label_check: LabelCheck | None = None

    def fits(self, probes: int, samples: int) -> bool:
        texts = [own for own in (self.names, self.labels) if own is not None]
        are_rows = all(type(row) is int and 0 <= row < self.total for row in self.rows)
        are_texts = all(isinstance(text, str) for own in (self.probes, *texts) for text in own)
        are_whole = len(self.rows) == samples and all(len(own) == samples for own in texts)
        check_fits = self.label_check is None or self.label_check.fits(self.total)
        return are_rows and are_texts and are_whole and check_fits and len(self.probes) == probes


@stored_as("Details")
@dataclass(frozen=True, eq=False)
class Details:
    """What verification, bounds and reports need besides the ledger.

    `method` is "flow", "stochastic flow" or the optimizer's name. `notes` maps keys of `lpk._run.notes` to the step
    that showed them. `quadrature_error`, shape (probes,), is the measured change less the integral along the
    path. `output_influence`, shape (samples,), sums each sample's squared gradient at the model's output.
    `stopped` says why tracking ended early, and `recording_stopped` why only the recording did.

    `parts` are those of the contributions but the rest, and `part_of` names each parameter's. `whole_change` is set
    for a stretch of a run: the norm of the whole run's change in loss. `loss_sums` give each sample's `LossMeans`, and
    are None if some of the steps were tracked before format version 5.
    """

    method: str
    quadrature: str
    rtol: float
    epsilon: float
    notes: dict[str, int]
    stopped: str | None
    loss_range: list[float]
    quadrature_error: Tensor
    output_influence: Tensor | None
    recording_stopped: str | None = None
    audits: Audits = Audits()
    parts: dict[str, Tensor] | None = None
    part_of: dict[str, str] | None = None
    tokens: Tokens | None = None
    whole_change: float | None = None
    source: Source | None = None
    loss_sums: Tensor | None = None
    early_credit: EarlyCredit | None = None


@dataclass(frozen=True, repr=False, eq=False)
class Figures:
    """The fields of a `Run`."""

    initial_loss: Tensor
    final_loss: Tensor
    contributions: Tensor
    other: dict[str, Tensor]
    unattributed: Tensor
    kernel: Tensor | None
    self_influence: Tensor
    times_seen: Tensor
    history: History
    fingerprints: dict[str, str]
    _details: Details


def details_of(run: Figures) -> Details:
    """A run's private details, for lpk's own use: users are promised nothing about them."""
    return run._details


def parts_of(run: Figures, probes: slice = slice(None)) -> dict[str, Tensor]:
    """The parts of these probes' contributions. The rest is not stored, since it is the total less the others."""
    details = details_of(run)
    parts = {name: part[probes] for name, part in (details.parts or {}).items()}
    if parts and details.part_of and REST not in details.part_of.values():
        return parts | {REST: torch.zeros_like(run.contributions[probes])}
    return parts | {REST: run.contributions[probes] - sum(parts.values())}


def noisy_steps(run: Figures) -> int:
    """The number of steps in the run's `EarlyCredit`: 0 if it has none, or if a warm-up made it harmless."""
    if (early := details_of(run).early_credit) is None:
        return 0
    rates = run.history.time.diff(prepend=run.history.time.new_zeros(1))
    return 0 if rates[0] <= _WARM_START * rates.max() else early.steps


def steps_left_out(run: Figures) -> int:
    """The number of steps whose `EarlyCredit` a ranking should leave out: 0 if there is none, or nothing else."""
    early = details_of(run).early_credit
    return early.steps if early is not None and early.steps < len(run.history.time) else 0


def ledger_terms(run: Figures) -> dict[str, Tensor]:
    """The terms of the change in loss, each of shape (probes,): "samples", and the others that are not all zero."""
    terms = {"samples": run.contributions.sum(1), **run.other, "unattributed": run.unattributed}
    terms["quadrature error"] = details_of(run).quadrature_error
    return {name: term for name, term in terms.items() if name == "samples" or term.any()}
