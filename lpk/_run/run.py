"""The account of one training run."""

import html
from dataclasses import dataclass

import torch
from torch import Tensor

from lpk import _files
from lpk._errors import LPKError
from lpk._plain import stored
from lpk._run.bound import Bound, one_run_bound
from lpk._run.verification import Verification, verify

OTHER_TERMS = ("weight_decay", "penalty", "buffers", "earlier_momentum")
KERNEL_MODES = ("none", "final", "history")


@stored
@dataclass(frozen=True, eq=False)
class History:
    """One row after each step, or at each of a flow's `times`.

    `time` is the flow's, or the sum of the learning rates so far. `loss` and `predicted_loss` have shape
    (rows, probes). `complexity` is that of `bound(method="path")`, and `rkhs_norm` is B. `kernel` has shape
    (rows, probes, probes), and is None unless it was asked for.
    """

    time: Tensor
    loss: Tensor
    predicted_loss: Tensor
    complexity: Tensor
    rkhs_norm: Tensor
    kernel: Tensor | None


@stored
@dataclass(frozen=True, eq=False)
class Details:
    """What verification, bounds and reports need besides the ledger.

    `method` is "flow", "stochastic flow" or the optimizer's name. `notes` maps keys of `lpk._run.notes` to the step
    that first showed them. `quadrature_error`, shape (probes,), is the measured change less the integral along the
    path. `output_influence`, shape (samples,), sums each sample's squared gradient at the model's output.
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


@stored
@dataclass(frozen=True, repr=False, eq=False)
class Run:
    """For m probes and n training samples, in float64 on the CPU.

    For each probe, final_loss - initial_loss = contributions.sum(1) + sum(other.values()) + unattributed
    + quadrature error. `contributions`, shape (m, n), is in loss units: negative means that the sample lowered the
    probe's loss. `kernel`, shape (m, m), is K_T among the probes; with finite steps it satisfies the identity only
    as the step size goes to 0. `self_influence` and `times_seen` have shape (n,).
    """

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

    def verify(self, rtol: float | None = None) -> Verification:
        """Check the ledger against the measured change in loss, by default at the `rtol` the run was made for."""
        return verify(self, rtol)

    def bound(self, delta: float = 0.01, method: str = "path") -> Bound:
        """Estimate a bound on the generalization gap from this run alone. `method` is "path" or "rkhs"."""
        return one_run_bound(self, delta, method)

    def save(self, path: _files.PathLike) -> None:
        """Write one safetensors file, atomically."""
        _files.write(path, "run", self)

    def _ledger(self) -> dict[str, Tensor]:
        """The terms that are not zero throughout, each of shape (m,)."""
        terms = {"samples": self.contributions.sum(1), **self.other, "unattributed": self.unattributed}
        terms["quadrature error"] = self._details.quadrature_error
        return {name: term for name, term in terms.items() if name == "samples" or term.any()}

    def __repr__(self) -> str:
        (probes, samples), rows, method = self.contributions.shape, len(self.history.time), self._details.method
        course = f"{method} to time {self.history.time[-1]:g}" if "steps" not in self._details.notes and rows else None
        lines = [f"Run: {course or f'{rows} steps of {method}'}, {samples} training samples, {probes} probes"]
        if probes:
            check = self.verify()
            lines.append(f"  verify(): {'passed' if check else 'FAILED'}, relative error {check.relative_error:.2e}")
            lines.append(f"  mean probe loss: {self.initial_loss.mean():.4g} -> {self.final_loss.mean():.4g}")
            lines += [f"    {term.mean():+11.4g}  {name}" for name, term in self._ledger().items()]
        if rows:
            bound = self.bound()
            lines.append(f"  bound(): {bound.value:.4g} (an estimate{'; vacuous' if bound.vacuous else ''})")
        if self._details.stopped:
            lines.append(f"  {self._details.stopped}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def load(path: _files.PathLike) -> Run:
    """Read what `Run.save` wrote. Nothing in the file is unpickled or run."""
    run = _files.read(path, "run")
    try:
        whole = _is_whole(run)
    except (AttributeError, TypeError, ValueError):
        whole = False
    if not whole:
        raise LPKError(f"{path} is damaged: its parts do not have the types and shapes of one run.")
    return run


def _is_whole(run: Run) -> bool:
    (m, n), rows, history, details = run.contributions.shape, len(run.history.time), run.history, run._details
    optional = ((run.kernel, (m, m)), (history.kernel, (rows, m, m)), (details.output_influence, (n,)))
    shapes = [
        *((t, (m,)) for t in (run.initial_loss, run.final_loss, run.unattributed, *run.other.values())),
        *((t, (n,)) for t in (run.self_influence, run.times_seen)),
        *((t, (rows, m)) for t in (history.loss, history.predicted_loss)),
        *((t, (rows,)) for t in (history.time, history.complexity, history.rkhs_norm)),
        *((t, shape) for t, shape in optional if t is not None),
        (run.contributions, (m, n)),
        (details.quadrature_error, (m,)),
    ]
    low, high = details.loss_range
    numbers = (details.rtol, details.epsilon, low, high, *details.notes.values())
    texts = (details.method, details.quadrature, details.stopped or "", *run.fingerprints.values())
    return (
        all(tensor.shape == shape and tensor.dtype == torch.float64 for tensor, shape in shapes)
        and all(isinstance(number, int | float) for number in numbers)
        and all(isinstance(text, str) for text in texts)
    )
