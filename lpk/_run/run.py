"""The account of one training run."""

import contextlib
import html
import textwrap
from dataclasses import dataclass

import torch
from torch import Tensor

from lpk._errors import LPKError, checked_place
from lpk._run.bound import Bound, one_run_bound
from lpk._run.early_credit import YOUNG_STEPS
from lpk._run.figures import Details, Figures, History, details_of, ledger_terms, noisy_steps, parts_of
from lpk._run.loss_means import LOSS_SUMS
from lpk._run.notes import NOTICES, early_noise, failed_audit, unplaced_shares
from lpk._run.stretch import since
from lpk._run.verification import Verification, reason_for_verdict, verify
from lpk._storage import files
from lpk._storage.plain import stored_as

__all__ = ["Details", "History", "Run", "read_run"]  # a pickled run names its parts by this module


@stored_as("Run")
@dataclass(frozen=True, repr=False, eq=False)
class Run(Figures):
    """The account of one training run, for m probes and n training samples, in float64 on the CPU.

    For each probe, final_loss - initial_loss = contributions.sum(1) + sum(other.values()) + unattributed
    + quadrature error. `contributions`, shape (m, n), is in loss units: negative means that the sample lowered the
    probe's loss. `kernel`, shape (m, m), is K_T among the probes; with finite steps it satisfies the identity only
    as the step size goes to 0. `self_influence` and `times_seen` have shape (n,).
    """

    @property
    def stopped(self) -> str | None:
        """Why tracking or the recording ended early, or None."""
        return " ".join(filter(None, (self._details.stopped, self._details.recording_stopped))) or None

    @property
    def notes(self) -> list[str]:
        """What was noticed on the way, as sentences."""
        noticed = sorted(self._details.notes.items(), key=lambda note: note[1])
        allowed = self._details.rtol * (self.final_loss - self.initial_loss).norm()
        if self._details.quadrature_error.norm() < allowed / 2:  # then it did no harm, and may have been rounding
            noticed = [note for note in noticed if note[0] != "mismatch"]
        failed = [] if self._details.audits.failed_step is None else [failed_audit(self._details.audits)]
        tokens = self._details.tokens
        unplaced = [unplaced_shares(tokens.parameters)] if tokens is not None and tokens.parameters else []
        steps = noisy_steps(self)
        early = [early_noise(steps)] if steps and len(self.history.time) > YOUNG_STEPS else []
        return failed + [NOTICES[key].format(step=step) for key, step in noticed if key in NOTICES] + unplaced + early

    @property
    def parts(self) -> dict[str, Tensor]:
        """`contributions` split by parameter: by default into "output", the output layer's, and "rest"."""
        return parts_of(self)

    def tokens(self, sample: int) -> Tensor:
        """A training sample's contributions by position, shape (m, positions). It needs `tokens=True`."""
        if self._details.tokens is None:
            raise LPKError("This run is not split by token. Track it with probes and tokens=True.")
        return self._details.tokens.sample(checked_place("sample", sample, len(self.times_seen))).by_position()

    def since(self, earlier: "Run") -> "Run":
        """The run of the steps after an `earlier` result of the same tracker."""
        return since(self, earlier)

    def verify(self, rtol: float | None = None) -> Verification:
        """Check the ledger against the measured change in loss, by default at the `rtol` the run was made for."""
        return verify(self, rtol)

    def bound(self, delta: float = 0.01, method: str = "path") -> Bound:
        """Estimate a bound on the generalization gap from this run alone. `method` is "path" or "rkhs"."""
        return one_run_bound(self, delta, method)

    def save(self, path: files.PathLike) -> None:
        """Write one safetensors file, atomically."""
        files.write(path, "run", self)

    def __repr__(self) -> str:
        (probes, samples), rows, method = self.contributions.shape, len(self.history.time), self._details.method
        course = f"{method} to time {self.history.time[-1]:g}" if "steps" not in self._details.notes and rows else None
        lines = [f"Run: {course or f'{rows} steps of {method}'}, {samples} training samples, {probes} probes"]
        if probes:
            check = self.verify()
            lines.append(f"  verify(): {'passed' if check else 'FAILED'}, {reason_for_verdict(check)}")
            lines.append(f"  mean probe loss: {self.initial_loss.mean():.4g} -> {self.final_loss.mean():.4g}")
            lines += [f"    {term.mean():+11.4g}  {name}" for name, term in ledger_terms(self).items()]
        if rows:
            bound = self.bound()
            remarks = ["an estimate", f"assumptions not met: {len(bound.assumptions_not_met)}"]
            remarks += ["vacuous, so try lpk.bounds.chord"] if bound.vacuous else []
            lines.append(f"  bound(): {bound.value:.4g} ({'; '.join(remarks)})")
        for sentence in filter(None, (self.stopped, *self.notes)):
            lines.append(textwrap.fill(sentence, 100, initial_indent="  ", subsequent_indent="    "))
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def read_run(path: files.PathLike) -> Run:
    """Read what `Run.save` wrote. Nothing in the file is unpickled or run."""
    run = files.read(path, "run")
    with contextlib.suppress(AttributeError, TypeError, ValueError):  # from a part of the wrong type
        if _has_right_types_and_shapes(run):
            return run
    raise LPKError(f"{path} is damaged: its parts do not have the types and shapes of one run.")


def _has_right_types_and_shapes(run: Run) -> bool:
    (m, n), rows, history, details = run.contributions.shape, len(run.history.time), run.history, details_of(run)
    optional = [(run.kernel, (m, m)), (history.kernel, (rows, m, m))]
    optional += [(details.output_influence, (n,)), (details.loss_sums, (n, LOSS_SUMS))]
    shapes = [
        *((t, (m,)) for t in (run.initial_loss, run.final_loss, run.unattributed, *run.other.values())),
        *((t, (n,)) for t in (run.self_influence, run.times_seen)),
        *((t, (rows, m)) for t in (history.loss, history.predicted_loss)),
        *((t, (rows,)) for t in (history.time, history.complexity, history.rkhs_norm)),
        *((t, shape) for t, shape in optional if t is not None),
        (run.contributions, (m, n)),
        *((t, (m, n)) for t in (details.parts or {}).values()),
        (details.quadrature_error, (m,)),
    ]
    low, high = details.loss_range
    numbers = (details.rtol, details.epsilon, low, high, *details.notes.values(), details.audits.steps)
    numbers += (details.whole_change or 0,)
    texts = (details.method, details.quadrature, run.stopped or "", *run.fingerprints.values())
    return (
        all(tensor.shape == shape and tensor.dtype == torch.float64 for tensor, shape in shapes)
        and all(isinstance(number, int | float) for number in numbers)
        and all(isinstance(text, str) for text in (*texts, *(details.part_of or {}).values()))
        and all(own is None or own.fits(m, n) for own in (details.tokens, details.source, details.early_credit))
    )
