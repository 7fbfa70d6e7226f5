"""Following the user's loop from a backward pass to the ledger, and seeing each step booked whole or not at all.

The methods under "A step" are in the order in which one step calls them, and `phases.py` has the table of its phases.
`catch_up` calls some of them again, and outside its phase each does nothing. A mistake in use is raised. Any other
fault stops tracking, and training goes on.
"""

import sys
import warnings
import weakref
from contextlib import suppress
from functools import partial
from types import FrameType

from torch import nn
from torch.optim import Optimizer

from lpk import _torch
from lpk._errors import LPKError, NotFinite
from lpk._gradients.engine import Engine
from lpk._gradients.tracing.interception import Interceptor
from lpk._interrupts import interruptible, uninterrupted
from lpk._isolation.own_work import own_work
from lpk._memory import footprint_warning
from lpk._optimizers.reader import OptimizerReader, OptimizerUpdate, skips_the_step
from lpk._path.accountant import Accountant
from lpk._path.step_record import StepRecord
from lpk._ranks import AnotherRankFailed, Ranks
from lpk._run.early_credit import YOUNG_STEPS
from lpk._tracking import faults
from lpk._tracking.capture.accumulation import Accumulation
from lpk._tracking.capture.backward_pass import BackwardPass
from lpk._tracking.capture.capture import Capture
from lpk._tracking.capture.steady_loss import SteadyLoss
from lpk._tracking.checks.audit import is_audited
from lpk._tracking.model_changes import ModelWatcher, copies
from lpk._tracking.phases import TRANSITIONS, Event, Phase
from lpk._tracking.recording.recorder import Recorder
from lpk._tracking.step_builder import StepBuilder
from lpk._tracking.step_hooks import StepHooks
from lpk._weights import Weights

# For each model, the loops that follow it and are not closed.
_OPEN: "weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[TrackedLoop]]" = weakref.WeakKeyDictionary()


class TrackedLoop:
    """Takes each step through its phases. `Capture` tells it of backward passes, and `StepHooks` of the optimizers.

    torch holds a loop only weakly. `paths` says how each parameter's shares have been got. `has_successor` says that a
    newer loop has begun to follow the same model since this one's last batch.
    """

    # What the step under way has so far, beside its `_batches` and `_updates`. Each is set on the way into a phase.
    _backward: BackwardPass  # BACKWARD
    _update: OptimizerUpdate  # UPDATING
    _weights: Weights  # STEPPED: as the last optimizer left them
    _record: StepRecord  # BUILT

    def __init__(
        self,
        engine: Engine,
        wrapper: nn.Module,
        reader: OptimizerReader,
        watcher: ModelWatcher,
        accountant: Accountant,
        recorder: Recorder | None,
        batches: Accumulation,
        ranks: Ranks,
    ) -> None:
        self.engine, self._model, self.reader, self.watcher = engine, engine.model, reader, watcher
        self.accountant, self.recorder, self._ranks = accountant, recorder, ranks
        self._builder = StepBuilder(engine, reader, ranks)
        # A recording of batches has to see what `loss_fn` gives the model, which a tape does not show.
        self._steady_loss = SteadyLoss(engine.sandbox) if batches.passes is None else None
        self.capture = Capture(engine.sandbox, wrapper, weakref.proxy(self))
        self.phase, self._batches, self._updates = Phase.GATHERING, batches, list[OptimizerUpdate]()
        self.paths, self.warns_if_stopped = dict[str, str](), True
        self._why_no_shares: str | None = None
        self._saw_backward = self._saw_step = self._is_audited = False
        self.closed = self.has_successor = self._owes_ranks_a_report = self._knows_footprint = False
        self._on_same_model = _OPEN.setdefault(self._model.module, weakref.WeakSet())
        for older in self._on_same_model:
            older.has_successor = True
        self._on_same_model.add(self)
        self.hooks = [StepHooks(optimizer, self) for optimizer in reader.optimizers]
        weakref.finalize(self, _let_go, self.capture.interceptor, self.hooks)

    @property
    def is_tracking(self) -> bool:
        return not self.closed and self.accountant.totals.stopped is None

    def superseded(self) -> list["TrackedLoop"]:
        """The loops that were left open on this one's model, and that a newer one has followed."""
        return [loop for loop in self._on_same_model if loop.has_successor] if len(self._on_same_model) > 1 else []

    def listen(self) -> None:
        """Attach capture if a training pass could come, and else detach it. Other threads change nothing."""
        if not self.capture.is_on_this_thread:
            return
        if self.is_tracking and (self.capture.matcher.expects_a_pass or self._batches.batches):
            self.capture.interceptor.attach()
        else:
            self.capture.interceptor.detach()

    def _advance(self, event: Event) -> None:
        self.phase = TRANSITIONS[self.phase, event]

    # A step.

    @uninterrupted()
    def before_backward(self, backward: BackwardPass) -> bool:
        """Return whether the shares of this pass are wanted. Those of a closure's later runs inside a step are not."""
        self.catch_up()
        if not self.is_tracking or self.phase is not Phase.GATHERING:
            return False
        if self._batches.batches:
            with self.guarded():
                if self._batches.was_cleared(self._model):
                    self._batches = self._batches.thrown_away()
            if not self.is_tracking:
                return False
        backward.audited = self._is_audited = is_audited(self.accountant.totals.steps + 1)
        backward.by_token, backward.steady_loss = self._batches.by_token is not None, self._steady_loss
        self.capture.clips = None if self._batches.passes is None else []
        self._backward, self._saw_backward = backward, True
        self._advance(Event.BACKWARD_BEGAN)
        return True

    def after_backward(self) -> None:
        """Add the shares of the backward pass that has ended to those that wait for an optimizer."""
        if self.phase is not Phase.BACKWARD or self.capture.running is not None:
            return
        try:
            with self.guarded():
                self._collect(self._backward)
                self._end_backward()
        except LPKError as mistake:
            self._end_backward()
            self._refuse(mistake)

    def _end_backward(self) -> None:
        if self.phase is Phase.BACKWARD:  # unless the user's signal handler has done so meanwhile
            del self._backward
            self._advance(Event.SHARES_COLLECTED)

    def _collect(self, backward: BackwardPass) -> None:
        if backward.mistake is not None:
            raise backward.mistake
        self._why_no_shares = backward.why_no_shares(self.capture.matcher.current)
        self._batches = self._batches.plus(backward, self.engine, keep_unclipped=self.reader.penalty is not None)
        for found in backward.batches.values():
            if not found.paths.items() <= self.paths.items():
                self.paths |= {name: path for name, path in found.paths.items() if self.paths.get(name) != "general"}

    def step_begins(self, optimizer: Optimizer) -> None:
        """Finish the last step, unless this optimizer is yet to have its turn in it."""
        self._saw_step = True
        if self.phase is not Phase.GATHERING:
            with uninterrupted():
                self._finish_interrupted_update()
                if self.phase is not Phase.STEPPED or any(update.optimizer is optimizer for update in self._updates):
                    self._finish_step()

    @uninterrupted()
    def before_update(self, optimizer: Optimizer, frame: FrameType) -> None:
        """Copy the gradient that `optimizer` is about to use, in the call of its `step` that has this `frame`."""
        self.after_backward()
        if not self.is_tracking or self.phase is Phase.UPDATED:
            return
        if self.capture.unwrapped or self.phase is Phase.BACKWARD:
            self._refuse(LPKError(faults.UNWRAPPED if self.capture.unwrapped else faults.STEP_IN_BACKWARD))
            return
        self.capture.interceptor.pause(frame)
        with self.guarded():
            update = self.reader.before_update(optimizer, self._updates)
            if self._batches.batches or not update.gradient:
                if self.recorder is not None:
                    self.recorder.before_update(optimizer)
                earlier = [own.moved_before for own in self._updates]
                update.moved_before = earlier[0] if earlier else self.watcher.moved_by_wrapper(self.accountant.snapshot)
                self._update = update
                self._advance(Event.GRADIENT_COPIED)
                return
            if not all(grad.isfinite().all() for grad in update.gradient.values()):
                raise NotFinite
        if self.is_tracking:
            self._refuse(self._step_without_shares())

    def _step_without_shares(self) -> LPKError:
        reason = self._why_no_shares or (faults.NO_BACKWARD if self.capture.matcher.expects_a_pass else faults.NO_BATCH)
        is_one = len(self.reader.optimizers) == 1
        return LPKError(reason if is_one else f"{faults.SEVERAL_OPTIMIZERS} If that was so: {reason}")

    @uninterrupted()
    def after_update(self, was_interrupted: bool = False) -> None:
        """Read the optimizer's update as a linear map of the gradient. If it `was_interrupted`, there may be none."""
        if self.phase is not Phase.UPDATING or not self._update.gradient:
            return
        try:
            with self.guarded():
                if self.reader.read(self._update, self.accountant.snapshot.weights, was_interrupted):
                    self._advance(Event.UPDATE_READ)
        except LPKError as mistake:
            self.fail(mistake)  # the weights have moved, and the step cannot be booked
            raise

    @uninterrupted()
    def after_step(self, optimizer: Optimizer) -> None:
        """Close this optimizer's turn, and book the step once all optimizers have had theirs."""
        self._end_turn()
        if self._owes_ranks_a_report and not skips_the_step(optimizer):
            self._owes_ranks_a_report = False
            self._ranks.report_failure()
        self.listen()

    def _end_turn(self) -> None:
        if self.phase in (Phase.UPDATING, Phase.UPDATED):
            with self.guarded():
                self._weights = copies(self._model.parameters)
                self._updates.append(self._update)
                self._advance(Event.OPTIMIZER_DONE)
        if self.phase is Phase.STEPPED and len(self._updates) == len(self.reader.optimizers):
            self._finish_step()

    def _finish_step(self) -> None:
        """Take a step whose optimizers are done to the ledger and the recording."""
        if self.phase is Phase.STEPPED:
            self._build_record()
        if self.phase in (Phase.BUILT, Phase.BOOKING):
            self._book()

    def _build_record(self) -> None:
        self.capture.matcher.stepped(self._batches.batches)
        if not (updates := [update for update in self._updates if update.gradient]):
            left = self._batches.thrown_away()
            self._end_step()
            self._batches = left
            return
        with self.guarded(raises_mistakes=False):
            snapshot, batches = self.accountant.snapshot, self._batches
            changes, edited = self.watcher.changes(snapshot, self._weights, updates[0].moved_before)
            batches = batches.noting(*["update"] * edited, *["after_mean"] * self.capture.scales_the_mean)
            batches = batches.noting(*self._notes_on_young_moments(updates, bool(changes.joined)))
            samples = self.accountant.totals.samples
            self._record, outcome = self._builder.build(batches, updates, changes, snapshot.weights, samples)
            if self.recorder is not None:
                self.recorder.prepare(self._record, self._builder.delta, batches, self.capture.clips, updates, outcome)
            self._advance(Event.RECORD_BUILT)

    def _notes_on_young_moments(self, updates: list[OptimizerUpdate], have_joined: bool) -> list[str]:
        """The note for a step that divided by a new second moment: the run's first, or one with new state."""
        if not self.accountant.totals.steps:
            return ["young_moments"] * any(self.reader.has_young_moments(own, YOUNG_STEPS) for own in updates)
        has_credit = self.accountant.has_probes or self.recorder is not None
        new = [own for own in updates if has_credit and (have_joined or own.momentum_found)]
        return ["young_again"] * any(self.reader.has_young_moments(own, 1) for own in new)

    def _book(self) -> None:
        before, is_booked = self.accountant.totals, False
        work = None if self._knows_footprint else self._batches.use()
        self._advance(Event.BOOKING_BEGAN)
        try:
            with self.guarded(raises_mistakes=False):
                is_booked = self.accountant.book(self._record, self._builder.delta, self._is_audited)
                self._end_step()
        finally:
            if self.phase is Phase.BOOKING:
                self._advance(Event.BOOKING_INTERRUPTED)
        if not is_booked:
            return
        if self.recorder is not None:
            with own_work(self._model.device):
                self.recorder.write()
        if "other_loss" in self.accountant.totals.notes.keys() - before.notes.keys():
            warnings.warn(faults.OTHER_LOSS, stacklevel=2)
        if work is not None and self.is_tracking:
            self._knows_footprint = True
            uses = [work, *self.accountant.uses()] + ([self.recorder.writer.use()] if self.recorder else [])
            if self._ranks.rank == 0 and (warning := footprint_warning(uses)):
                warnings.warn(warning, stacklevel=2)

    def _end_step(self) -> None:
        """Let go of all that the step under way holds."""
        self.capture.forget_derived()
        self._batches, self._updates, self._why_no_shares = self._batches.emptied(), [], None
        for name in vars(self).keys() & {"_backward", "_update", "_weights", "_record"}:
            delattr(self, name)
        self._advance(Event.STEP_ENDED)

    # Steps that were left unfinished, by Ctrl-C, by an exception, or by an optimizer that did not take its turn.

    @uninterrupted()
    def catch_up(self) -> None:
        """Bring the step under way back to GATHERING, unless the caller is inside its backward pass or its update."""
        if self.phase is Phase.GATHERING:
            return
        if self.phase not in (Phase.UPDATING, Phase.UPDATED) or not _torch.running_steps(self._update.optimizer):
            self._finish_interrupted_update()
            self._finish_step()
            self.after_backward()
        elif self.phase is Phase.UPDATED:  # asked from the user's own step hook
            self._end_turn()

    def _finish_interrupted_update(self) -> None:
        """The weights tell whether the update took place. If it did not, the batches go on waiting for one."""
        if self._ranks.size > 1 and self.phase in (Phase.UPDATING, Phase.UPDATED, Phase.BUILT, Phase.BOOKING):
            self.fail(LPKError("the step was interrupted, and the ranks could not finish it together."))
        self.after_update(was_interrupted=True)
        if self.phase is Phase.UPDATING:
            self._advance(Event.OPTIMIZER_DONE if self._updates else Event.NOTHING_MOVED)
        self._end_turn()

    # Faults.

    def guarded(self, raises_mistakes: bool = True) -> own_work:
        """A block of lpk's own work. A fault in it stops tracking, and the code after the block goes on."""
        return own_work(self._model.device, partial(self._stops_at, raises_mistakes))

    def _stops_at(self, raises_mistakes: bool, error: Exception) -> bool:
        if is_fault := not (raises_mistakes and faults.is_mistake(error)):
            self.fail(error)
        return is_fault

    def _refuse(self, mistake: LPKError) -> None:
        """Raise `mistake`. To a tracker that was left open, though, the work of a newer one only looks like one."""
        self._saw_backward = False  # the mistake says why no step follows
        if not self.has_successor:
            raise mistake
        self._end_step()
        self.accountant.note("superseded")
        self.close()
        warnings.warn("lpk closed a tracker that was left open, since a newer one follows its model.", stacklevel=2)

    @uninterrupted()
    def fail(self, error: Exception) -> None:
        """Stop tracking because of `error`, with one warning. The steps that are booked stay."""
        if (totals := self.accountant.totals).stopped is not None:
            return
        stopped = f"At step {totals.steps + 1}, {faults.reason_for(error)}"
        self.accountant.stop(stopped)
        self._owes_ranks_a_report = not isinstance(error, AnotherRankFailed)
        self.capture.interceptor.detach()
        self._release()
        if self.recorder is not None:
            self.recorder.close(stopped)
        if self.warns_if_stopped:
            warnings.warn(f"lpk stopped tracking. {stopped}", stacklevel=2)

    # Results and states.

    @uninterrupted()
    def settle(self) -> None:
        """Bring the accounts up to date, so that a result or a state can be made from them."""
        self.catch_up()
        with own_work(self._model.device):
            try:
                with interruptible():
                    self.accountant.settle()
                    if self.accountant.totals.stopped is None:
                        self.accountant.measure_final_loss()
            except Exception as error:
                self.accountant.drop_kernel()
                self.fail(error)
            if self.closed and self.recorder is not None:
                self.recorder.close()

    def model_has_changed(self) -> bool:
        """Whether the model differs from how the last step left it. False once tracking has stopped."""
        if not self.accountant.totals.steps or self.accountant.totals.stopped is not None:
            return False
        with own_work(self._model.device):
            return self.watcher.has_changed(self.accountant.snapshot)

    def restart(self) -> None:
        """Forget the step under way: the accounts are about to be replaced, and the model before or after that."""
        self._end_step()
        self.reader.forget_momenta()
        self.watcher.forget()

    @uninterrupted()
    def close(self) -> None:
        """Detach from the model and the optimizers, and book the last step if it is unfinished."""
        was_open, was_booking, self.closed = not self.closed, self.phase is Phase.BOOKING, True
        self._on_same_model.discard(self)
        _let_go(self.capture.interceptor, self.hooks)
        self.settle()
        if not was_booking:  # or this is the user's signal handler, and the work that it broke into still reads files
            self._release()
        if was_open and self.recorder is not None and self.recorder.keeps_final_model and self.model_has_changed():
            warnings.warn(faults.CHANGED_AFTER_RECORDING, stacklevel=2)
        is_explained = self.accountant.totals.stopped is not None or sys.exc_info()[0] is not None
        if was_open and self._saw_backward and not self._saw_step and not is_explained:
            warnings.warn(faults.no_step(self.reader.optimizers), stacklevel=2)

    def _release(self) -> None:
        """Give back the memory and disk that only further steps would need."""
        self._end_step()
        self._builder.delta = {}
        self.engine.sandbox.release()
        self.capture.tapes.clear()
        if self._steady_loss is not None:
            self._steady_loss.tapes.release()
        with suppress(OSError):
            self._batches.trim()
            self.accountant.trim()


def _let_go(interceptor: Interceptor, hooks: list[StepHooks]) -> None:
    interceptor.detach()
    for own in hooks:
        own.remove()
