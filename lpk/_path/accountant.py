"""Takes step records, live or replayed, and keeps the accounts from which the Run is made."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from torch import Tensor

from lpk._data.batches import Batch
from lpk._data.sequences import sequence_marks
from lpk._errors import LPKError
from lpk._gradients.engine import Engine
from lpk._interrupts import interruptible
from lpk._isolation.model import TrackedModel
from lpk._isolation.values import ModelValues
from lpk._memory import ResourceUse, require_memory
from lpk._path.given_probes import GivenProbes
from lpk._path.ledger.credits import Credits
from lpk._path.ledger.ledger import Ledger
from lpk._path.ledger.totals import COLUMNS, Totals
from lpk._path.momentum.momenta import Momenta, moves_by_other_causes
from lpk._path.options import LedgerOptions
from lpk._path.probe_accounts import ProbeAccounts
from lpk._path.result import ProbeFigures, RunOrigin, build_run
from lpk._path.step_record import ModelSnapshot, StepRecord
from lpk._ranks import Ranks
from lpk._run.bound import confidence_term
from lpk._run.early_credit import YOUNG_STEPS, EarlyCredit
from lpk._run.run import Run
from lpk._storage.plain import from_plain
from lpk._torch.devices import moved
from lpk._weights import Weights

# Before a step and after it, its gradient, and its move.
_COPIES_OF_WEIGHTS = 4
# The weights at a point within the step, and a learning rate for each or its move by cause.
_COPIES_FOR_PROBES = 2


@dataclass(frozen=True)
class Accounts:
    """All that has been booked. Nothing in it changes: booking a step makes new accounts."""

    origin: RunOrigin
    snapshot: ModelSnapshot
    totals: Totals
    momenta: Momenta
    probes: ProbeAccounts | None

    def disowned(self) -> "Accounts":
        """The accounts with no sample to be credited for the present momentum, as when no step waits for it."""
        return self if self.probes is None else replace(self, momenta=self.momenta.disowned())

    @property
    def is_early(self) -> bool:
        """Whether all credit so far is `EarlyCredit`, which is yet to be kept apart."""
        return (
            "young_moments" in self.totals.notes and self.probes is not None and self.probes.ledger.early_credit is None
        )

    def confirmed(self, may_have_changed: bool) -> "Accounts":
        """The accounts after `ProbeAccounts.confirmed`."""
        probes = self.probes and self.probes.confirmed(may_have_changed)
        return replace(
            self, probes=probes, totals=self.totals.noting("stale") if probes and probes.was_stale else self.totals
        )


class Accountant:
    """Books steps. Each method replaces the accounts in one assignment, so a fault or an interrupt leaves them whole.

    `untracked` has values for other parameters, where the model's own are not the ones to use. Without probes, steps
    are compared with the update rule only if `checks_updates`.
    """

    def __init__(
        self,
        engine: Engine,
        origin: RunOrigin,
        start: ModelSnapshot,
        options: LedgerOptions,
        ranks: Ranks,
        untracked: Weights | None = None,
        checks_updates: bool = False,
    ) -> None:
        self._engine, self._options, self._ranks = engine, options, ranks
        self._untracked, self._checks_updates = untracked or {}, checks_updates
        self._has_drifted = False
        self._swept: tuple[Ledger, int, Credits] | None = None
        self._accounts = Accounts(origin, start, Totals(), Momenta({}), None)

    @property
    def totals(self) -> Totals:
        return self._accounts.totals

    @property
    def snapshot(self) -> ModelSnapshot:
        return self._accounts.snapshot

    @property
    def has_probes(self) -> bool:
        return self._accounts.probes is not None

    def _change(self, **parts: Any) -> None:
        self._accounts = replace(self._accounts, **parts)

    def _values(self, snapshot: ModelSnapshot) -> ModelValues:
        return ModelValues(self._untracked | snapshot.weights, snapshot.buffers)

    def add_probes(self, data: Any, groups: Any) -> None:
        self._given, start = GivenProbes(self._engine, data, groups, self._ranks.size), self._values(self.snapshot)
        probes = ProbeAccounts.opened(self._given.for_new_run(start), start, self._options, self._ranks)
        if len(set(self._ranks.gather(probes.fingerprint))) > 1:
            raise LPKError(
                "The ranks were given different probes; give all of them the same, with no DistributedSampler."
            )
        self._change(probes=probes)

    def _arranged_as(self, state: dict[str, Any], probes: ProbeAccounts) -> ProbeAccounts:
        """`probes` in the precision that the run of a `state` began in, and in its blocks if those are smaller."""
        stops, present, start = state["probes"]["blocks"], probes.probes, self._values(self.snapshot)
        if state["widened"] == present.engine.sandbox.widens and stops == [block.stop for block in present.blocks]:
            return probes
        samples = self._given.sample_set(start, state["widened"], max(b - a for a, b in pairwise([0, *stops])))
        return ProbeAccounts.opened(samples, start, self._options, self._ranks)

    def reserve(self, samples: int, steps: int = 0) -> None:
        """Make space for so many samples in all and `steps` more steps, or refuse them."""
        remedy = "Sample ids must count from 0 without large gaps."
        require_memory(16 * COLUMNS * samples, f"A table of {samples} samples", remedy)
        probes = self._accounts.probes
        self._change(probes=probes and probes.reserving(samples, steps), totals=self.totals.reserving(samples))

    def expect_steps(self, steps: float) -> None:
        """Take it that the run has so many more `steps`, when its memory and disk are foretold."""
        self._options = replace(self._options, steps=steps)

    def require_room_for(self, batch: Batch) -> None:
        """Before the first step, refuse a training set of such samples if its tokens would not fit."""
        if (probes := self._accounts.probes) is not None and self._options.tokens and not self.totals.steps:
            probes.require_token_memory(self.totals.samples, sequence_marks(batch).shape[1])

    def join(self, parameters: Mapping[str, Tensor], weights: Weights) -> None:
        """Track these `parameters` too, from their `weights` before the next step."""
        self.settle()
        model, probes = self._engine.model, self._accounts.probes
        joined = TrackedModel(model.module, model.parameters | dict(parameters))
        self._change(snapshot=self.snapshot.joining(weights), probes=probes and probes.covering(joined))
        self._forget_rule_choices()
        model.parameters |= parameters

    def _forget_rule_choices(self) -> None:
        self._engine.forget_rule_choices()
        if (probes := self._accounts.probes) is not None:
            probes.probes.engine.forget_rule_choices()

    def book(self, step: StepRecord, delta: Weights | None = None, audited: bool = False) -> bool:
        """Book `step` whole or not at all, and on all ranks or on none. `delta` is the weights' move, if known.

        If the step is `audited`, so are the probes' tapes. Returns False, and changes nothing, if a signal handler of
        the user's has changed the accounts meanwhile.
        """
        before = self._accounts
        with interruptible():
            accounts = self._accounts_after(before, step, delta)
            accounts = accounts.confirmed(may_have_changed=False) if audited else accounts
            self._ranks.confirm()
        if is_current := self._accounts is before:
            self._accounts, self._swept = accounts, None
        return is_current

    def _accounts_after(self, before: Accounts, step: StepRecord, delta: Weights | None) -> Accounts:
        momenta, probes, notes = before.momenta, before.probes, list(step.summary.notes)
        if probes is not None or self._checks_updates:
            delta = delta or step.changes.since(before.snapshot.weights)
            momenta = momenta.drifted_to(step.momentum_found) if self._has_drifted else momenta
            momenta, replaced = momenta.matched_to(step.momentum_found, before.origin.epsilon)
            momenta, moves = momenta.advanced(step, before.snapshot.weights)
            moves, has_strayed = moves_by_other_causes(moves, delta, step.changes.weights)
            if has_strayed or step.changes.edited:
                notes.append("update")
            if replaced:
                notes.append("momentum")
            if probes is not None:
                if before.is_early and before.totals.steps >= YOUNG_STEPS + step.preconditioner.steps_of_gain():
                    probes = probes.with_early_credit(before.totals.samples)
                restarted = replace(step, preconditioner=step.preconditioner.restarted(replaced)) if replaced else step
                probes = probes.after(restarted, delta, moves, self._options.steps)
                sandbox = probes.probes.engine.sandbox
                notes += ["half_base"] * (
                    not before.totals.steps and not sandbox.widens and sandbox.bytes_to_widen() > 0
                )
                notes += ["mismatch"] * probes.mismatched + ["grew"] * (probes.jumped and not step.changes.edited)
                if step.preconditioner.carries and probes.window.is_due(momenta.by_cause.get("older_samples", ())):
                    probes, momenta = probes.with_window_turned(), momenta.aged()
        totals = before.totals.after(step.summary, notes)
        return Accounts(before.origin, before.snapshot.after(step.changes), totals, momenta, probes)

    def book_drift(self, real: ModelSnapshot) -> None:
        """Book the jump from a rerun's model to the `real` one. From now on, so is any jump in the momentum."""
        probes, self._has_drifted = self._accounts.probes, True
        self._change(snapshot=real, probes=probes and probes.after_drift(real))

    def stop(self, reason: str) -> None:
        self._change(totals=replace(self.totals, stopped=reason))

    def note(self, key: str) -> None:
        self._change(totals=self.totals.noting(key))

    def note_recording_stopped(self, reason: str) -> None:
        self._change(totals=replace(self.totals, recording_stopped=reason))

    def settle(self) -> None:
        """Finish the last term of the kernel, which is all that may still need the model."""
        if (probes := self._accounts.probes) is not None and probes.kernel is not None:
            self._change(probes=replace(probes, kernel=probes.kernel.settled()))

    def measure_final_loss(self) -> None:
        """Have the model itself give the probes' present losses, where a tape has. Call it before a result is made."""
        self._accounts = self._accounts.confirmed(may_have_changed=True)

    def drop_kernel(self) -> None:
        """Give up the kernel, for when `settle` has failed."""
        if (probes := self._accounts.probes) is not None:
            self._change(probes=replace(probes, kernel=None))

    def result(self, *notes: str) -> Run:
        """The Run so far, with `notes` for it alone. Call `settle` first, and call this on every rank."""
        accounts, options = self._accounts, self._options
        notes += ("changed_afterwards",) if accounts.probes and accounts.probes.outdated else ()
        totals, figures = accounts.totals.noting(*notes).joined(self._ranks), None
        if (probes := accounts.probes) is not None:
            credits, self._swept = self._credits_so_far(probes, totals.samples), None  # the Run takes them over
            early = credits.as_early(totals.steps) if accounts.is_early else probes.ledger.early_credit
            early = early and EarlyCredit.joined(self._ranks.gather(early))
            contributions, kernel = credits.summed(self._ranks), probes.kernel
            total, history = (None, None) if kernel is None else (kernel.total.clone(), kernel.history)
            figures = ProbeFigures(probes.fingerprint, probes.ledger, contributions, total, history, early)
        return build_run(accounts.origin, options.quadrature, options.rtol, totals, figures)

    def _credits_so_far(self, probes: ProbeAccounts, samples: int) -> Credits:
        """The credits after a sweep. They are kept, since trainers save twice at a step, or save and then end."""
        if self._swept is None or self._swept[0] is not probes.ledger or self._swept[1] != samples:
            self._swept = probes.ledger, samples, probes.credits_so_far(samples)
        return self._swept[2]

    def progress(self) -> dict[str, float]:
        """Figures for a logger, without the sweep that `result` may need."""
        totals, samples = self.totals, max(1, self.totals.samples)
        length = float(totals.rows[totals.steps - 1, 1]) if totals.steps else 0.0
        figures = {"bound": 2 * length / math.sqrt(samples) + confidence_term(0.01, samples)}
        if (probes := self._accounts.probes) is not None:
            ledger = probes.ledger
            residual, change = (float((ledger.current - x).norm()) for x in (ledger.predicted, ledger.initial))
            figures |= {"residual": residual, "relative_error": residual / (change or math.inf)}
        return figures

    def uses(self) -> list[ResourceUse]:
        """The memory and disk that the run will take, as the steps so far show it."""
        accounts = self._accounts
        count = _COPIES_OF_WEIGHTS + _COPIES_FOR_PROBES * self.has_probes
        copies = [accounts.snapshot.weights] * count + list(accounts.momenta.by_cause.values()) * 2
        size = sum(tensor.nbytes for weights in copies for tensor in weights.values())
        own = ResourceUse("copies of the trained weights", "train fewer of them, as with LoRA", size)
        return [own, *(accounts.probes.uses(accounts.totals.samples) if accounts.probes else [])]

    def trim(self) -> None:
        """Give back the disk that only further steps would use."""
        if (probes := self._accounts.probes) is not None:
            probes.trim()

    def waiting_bytes(self) -> int:
        """The size of the steps that wait for the sweep, which only an exact `state` holds."""
        return 0 if (probes := self._accounts.probes) is None else probes.window.nbytes

    def waiting_values(self) -> Iterator[Any]:
        """What a `state` that is not exact leaves out, for `ProbeAccounts.with_waiting_values`."""
        if (probes := self._accounts.probes) is not None:
            yield from probes.waiting_values()

    def state(self, exact: bool, is_completed_later: bool = False) -> dict[str, Any]:
        """The accounts for a tracker's state; unless `exact`, without the waiting steps. Call `settle` first.

        If it `is_completed_later` by the `waiting_values`, the momentum of those steps stays the samples' own.
        """
        accounts, probes = self._accounts, self._accounts.probes
        if not exact and probes is not None:
            probes = probes.without_window(self._credits_so_far(probes, accounts.totals.samples), self._options)
        return {
            "totals": accounts.totals,
            "fingerprint": accounts.origin.fingerprint,
            "snapshot": accounts.snapshot,
            "momenta": (accounts if exact or is_completed_later else accounts.disowned()).momenta.by_cause,
            "probes": probes and probes.state(),
            "widened": probes is not None and probes.probes.engine.sandbox.widens,
        }

    def accounts_in(self, state: dict[str, Any]) -> Accounts:
        """What the plain form of a `state()` holds, for `restore`. Refuses one that does not fit."""

        def build(plain: Any, device: Any = self._engine.model.device) -> Any:
            return from_plain(plain, lambda tensor: moved(tensor, device, copy=True))

        snapshot, totals, probes = build(state["snapshot"]), build(state["totals"], "cpu"), self._accounts.probes
        if probes is not None:
            probes = self._arranged_as(state, probes)
            probes = probes.restored(state["probes"], self._values(snapshot), self._options, build)
            probes = replace(probes, mismatched="mismatch" in totals.notes)
        origin = replace(self._accounts.origin, fingerprint=state["fingerprint"])
        return Accounts(origin, snapshot, totals, Momenta(build(state["momenta"])), probes)

    def restore(self, accounts: Accounts, parameters: Mapping[str, Tensor]) -> None:
        """Go on from `accounts`, which track these `parameters`."""
        self._forget_rule_choices()
        self._engine.model.parameters = dict(parameters)
        self._accounts = replace(accounts, totals=accounts.totals.reserving(self.totals.samples))
