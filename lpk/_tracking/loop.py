"""Following the user's loop from batch to step, and seeing each step booked whole or not at all.

| Moment | What is done | What then shows it |
| --- | --- | --- |
| A batch is announced | The self-check, if needed; capture listens | `capture.matcher` |
| `backward()` begins | Capture gathers shares | `_batches.backward` |
| `backward()` ends | The loss's weights are measured | `_batches.shares` |
| Before an optimizer's update | Its gradient is copied | `_update.before` |
| After that update | It is read | `_update.after` |
| After that optimizer's step | The update joins those of the other optimizers | `_step.updates` |
| After the last of them, or when the loop moves on | The record is made | `_step.made` |
| | It is booked, and then written to the recording | The accountant's count of steps |

Each line is one assignment, after work that changes nothing. Ctrl-C therefore leaves the loop between two lines, and
`catch_up` goes on from there. A mistake in use is raised. Any other fault stops tracking, and training goes on.
"""

import threading
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from lpk import _torch
from lpk._data.loaders import FetchedBatch
from lpk._errors import LPKError, NotFinite
from lpk._gradients.engine import Engine
from lpk._isolation.interception import Interceptor, unobserved
from lpk._optimizers.reader import AfterUpdate, BeforeUpdate, OptimizerReader, skips_the_step
from lpk._optimizers.registry import parameters_of
from lpk._path.accountant import Accountant
from lpk._path.footprint import footprint_warning
from lpk._path.step_record import StepRecord
from lpk._ranks import AnotherRankFailed, Ranks
from lpk._tracking.batches.checked_batch import checked_batch
from lpk._tracking.batches.matcher import TrainingBatch
from lpk._tracking.capture.accumulation import Accumulation
from lpk._tracking.capture.backward_pass import BackwardPass
from lpk._tracking.capture.capture import Capture
from lpk._tracking.checks.audit import is_audited
from lpk._tracking.faults import (
    NO_BACKWARD,
    NO_BATCH,
    OTHER_LOSS,
    SEVERAL_OPTIMIZERS,
    UNWRAPPED,
    is_mistake,
    reason_for,
)
from lpk._tracking.model_changes import ModelWatcher, Signatures, copies, edited_since
from lpk._tracking.recording.batch_recorder import SeenStep
from lpk._tracking.recording.recorder import Recorded, Recorder
from lpk._tracking.step_builder import StepBuilder
from lpk._tracking.step_hooks import StepHooks
from lpk._tracking.unwrapping import optimized_parameters
from lpk._weights import Weights

_T = TypeVar("_T")
_OPEN: "weakref.WeakSet[TrackedLoop]" = weakref.WeakSet()


@dataclass(frozen=True)
class _Made:
    """`recorded` has the samples of all ranks."""

    record: StepRecord
    recorded: Recorded
    delta: Weights
    signatures: Signatures
    edited: bool


@dataclass(frozen=True)
class _Update:
    """One optimizer's. `before` is None for one that changes nothing. `groups` are for a recording of batches."""

    optimizer: Optimizer
    before: BeforeUpdate | None
    groups: list[dict[str, Any]]
    after: AfterUpdate | None = None


@dataclass(frozen=True)
class _Step:
    """While some optimizers are yet to step, `weights` are as the others left them."""

    number: int
    updates: dict[Optimizer, _Update]
    weights: Weights | None = None
    made: _Made | None = None

    @property
    def befores(self) -> list[BeforeUpdate]:
        return [update.before for update in self.updates.values() if update.before is not None]


class TrackedLoop:
    """`paths` says how each parameter's shares have been got. torch holds a loop only weakly."""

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
        self._engine, self._model, self._reader, self._watcher = engine, engine.model, reader, watcher
        self._accountant, self._recorder, self._ranks = accountant, recorder, ranks
        self._of_batches = None if recorder is None else recorder.batches
        self._optimizers = reader.optimizers
        self._builder = StepBuilder(engine, all(isinstance(own, torch.optim.SGD) for own in self._optimizers), ranks)
        self._capture = Capture(engine.sandbox, wrapper, weakref.proxy(self))
        self.matcher = self._capture.matcher
        self._batches = batches
        self._update: _Update | None = None
        self._step: _Step | None = None
        self._delta: Weights = {}
        self._signatures: Signatures | None = watcher.signatures()
        self.paths: dict[str, str] = {}
        self._thread = threading.get_ident()
        self._why_no_shares: str | None = None
        self.closed = self._has_successor = self._owes_ranks_a_report = self._knows_footprint = False
        for older in self._others():
            older._has_successor = True
        _OPEN.add(self)
        self._hooks = [StepHooks(optimizer, self) for optimizer in self._optimizers]
        weakref.finalize(self, _let_go, self._capture.interceptor, self._hooks)

    @property
    def is_tracking(self) -> bool:
        return not self.closed and self._accountant.totals.stopped is None

    def _others(self) -> list["TrackedLoop"]:
        return [other for other in _OPEN if other is not self and other._model.module is self._model.module]

    # Batches.

    @property
    def is_on_this_thread(self) -> bool:
        """The training thread is the one that made the tracker, until another runs the model on a batch."""
        return threading.get_ident() == self._thread

    def fetching(self, first: bool) -> None:
        """Loading data is none of capture's business, and would be slowed."""
        if self.is_on_this_thread:
            if first:
                self.matcher.iteration_began()
            self.stop_listening()

    def iteration_ended(self, finished: bool) -> None:
        if self.is_on_this_thread:
            self.matcher.iteration_ended(finished)
            self.listen()

    def fetched(self, fetched: FetchedBatch | None) -> None:
        """A watched loader has yielded a batch, perhaps in a thread that only loads data. None is an empty one."""
        if self.is_on_this_thread:
            if fetched is not None:
                self._announce(fetched, partial(self.matcher.fetched, data=fetched.data))
            self.listen()
        elif self.is_tracking and fetched is not None:
            self.matcher.arrivals.append(fetched)
            if not self._capture.interceptor.attached:
                self._capture.interceptor.wait()

    def take_arrivals(self) -> None:
        self._thread = threading.get_ident()
        while self.matcher.arrivals:
            fetched = self.matcher.arrivals.popleft()
            self._announce(fetched, partial(self.matcher.fetched, data=fetched.data))

    def observe(self, fetched: FetchedBatch, lasting: bool = False) -> None:
        """It is the batch of the next pass."""

        def observed(batch: TrainingBatch) -> None:
            if batch.mistake is not None:
                raise batch.mistake
            self.matcher.observed(batch, fetched.data, lasting)

        self._thread = threading.get_ident()
        self._announce(fetched, observed)
        self.listen()

    def _announce(self, fetched: FetchedBatch, tell_matcher: Callable[[TrainingBatch], None]) -> None:
        self.catch_up()
        if not self.is_tracking or (batch := self._attempt(lambda: self._prepared(fetched))) is None:
            return
        tell_matcher(batch)
        self._has_successor = False
        for older in self._others():  # one that was left open must not take this batch for its own last one
            if older._has_successor and not older.matcher.is_waiting_for(fetched.ids):
                older.matcher.observed(None)
                older.listen()
        for hooks in self._hooks:
            hooks.stay_last()

    def _prepared(self, fetched: FetchedBatch) -> TrainingBatch:
        if (samples := int(fetched.ids.max()) + 1) > self._accountant.totals.samples:
            self._accountant.reserve(samples)
        self._follow_parameters()
        batch = checked_batch(self._engine, self._capture, fetched.data, fetched.ids)
        batch.mistake, batch.notes = fetched.mistake or batch.mistake, fetched.notes
        self._accountant.require_room_for(batch.batch)
        self._capture.expect(batch)
        if self._recorder is not None and batch.mistake is None:
            self._recorder.begin(batch.batch)
        return batch

    def _follow_parameters(self) -> None:
        """Parameters may be unfrozen, or added to the optimizer, in mid-run."""
        tracked = self._model.parameters
        if (device := next(iter(tracked.values())).device) != self._model.device:
            raise LPKError(f"The model moved from {self._model.device} to {device}; move it before making the Tracker.")
        if self._signatures is None:
            self._signatures = self._watcher.signatures()
        known = set(map(id, tracked.values()))
        if any(p.requires_grad and id(p) not in known for own in self._optimizers for p in parameters_of(own)):
            found = optimized_parameters(self._model.module, self._optimizers)
            joining = {name: parameter for name, parameter in found.items() if id(parameter) not in known}
            self._accountant.join(joining, copies(joining))
        self._capture.follow_parameters()

    def listen(self) -> None:
        """Capture is attached only while a training pass could come."""
        if not self.is_on_this_thread:
            return
        if self.is_tracking and (self.matcher.expects_a_pass or self._batches.batches):
            self._capture.interceptor.attach()
        else:
            self.stop_listening()

    def stop_listening(self) -> None:
        self._capture.interceptor.detach()

    # Backward passes.

    def before_backward(self, backward: BackwardPass) -> None:
        self.catch_up()
        if self.is_tracking and self._update is None:  # a closure's later runs are inside a step
            backward.is_wanted, backward.audited = True, is_audited(self._accountant.totals.steps + 1)
            self._capture.clips = None if self._of_batches is None else []
            backward.by_token = self._batches.by_token is not None
            cleared = self._attempt(lambda: self._batches.was_cleared(self._model))
            self._batches = replace(self._batches.emptied() if cleared else self._batches, backward=backward)

    def after_backward(self) -> None:
        if (backward := self._batches.backward) is None:
            return
        try:
            if backward.mistake is not None:
                raise backward.mistake
            self._attempt(lambda: self._collect(backward))
        except LPKError as mistake:
            self._batches = replace(self._batches, backward=None)
            self._refuse(mistake)

    def _collect(self, backward: BackwardPass) -> None:
        for found in backward.batches.values():
            self.paths |= {name: path for name, path in found.paths.items() if self.paths.get(name) != "general"}
        self._why_no_shares = backward.why_no_shares(self.matcher.current)
        self._batches = self._batches.collected(self._engine, keep_unclipped=self._reader.has_penalty)

    # Steps.

    def step_begins(self, optimizer: Optimizer) -> None:
        self._finish_interrupted_update()
        if self._step is not None and (optimizer in self._step.updates or self._step.made):
            self._finish_step()
        if self._capture.running is None:
            self.after_backward()

    def before_update(self, optimizer: Optimizer, frame: FrameType) -> None:
        if not self.is_tracking or self._update is not None and self._update.after is not None:
            return
        self._capture.interceptor.pause(frame)
        earlier = next(iter(self._step.befores), None) if self._step else None
        before = self._attempt(lambda: self._reader.before_update(optimizer, earlier))
        if self._capture.unwrapped:
            self._refuse(LPKError(UNWRAPPED))
        elif before is None or self._batches.batches:
            groups = (
                None if (recorder := self._of_batches) is None else self._attempt(lambda: recorder.groups(optimizer))
            )
            self._update = _Update(optimizer, before, groups or []) if self.is_tracking else None
        elif all(grad.isfinite().all() for grad in before.gradient.values()):
            reason = self._why_no_shares or (NO_BACKWARD if self.matcher.expects_a_pass else NO_BATCH)
            self._refuse(
                LPKError(f"{SEVERAL_OPTIMIZERS} If that was so: {reason}" if len(self._optimizers) > 1 else reason)
            )
        else:
            self.fail(NotFinite())

    def after_update(self, surely_whole: bool = True) -> None:
        if (update := self._update) is None or (before := update.before) is None or update.after is not None:
            return

        def read() -> None:
            moved = self._reader.moved(before, weights := self._accountant.snapshot.weights, surely_whole)
            if moved or surely_whole:
                self._update = replace(
                    update, after=self._reader.after_update(update.optimizer, before, weights, moved)
                )
            else:
                self._update = None

        try:
            self._attempt(read)
        except LPKError as mistake:
            self.fail(mistake)  # the weights have moved, and the step cannot be booked
            raise

    def after_step(self, optimizer: Optimizer) -> None:
        self._finish_update()
        if self._owes_ranks_a_report and not skips_the_step(optimizer):
            self._owes_ranks_a_report = False
            self._ranks.report_failure()
        self.listen()

    def _finish_update(self) -> None:
        """And the step, if every optimizer has had its turn."""
        if (update := self._update) is not None:
            step = self._step or _Step(self._accountant.totals.steps + 1, {})
            updates, weights = step.updates | {update.optimizer: update}, None
            if len(updates) < len(self._optimizers):
                weights = self._attempt(lambda: copies(self._model.parameters))
            has_failed = self._accountant.totals.stopped is not None  # a closed tracker still books its last step
            self._step = None if has_failed else _Step(step.number, updates, weights)
            self._update = None
        if self._is_step_complete:
            self._finish_step()

    @property
    def _is_step_complete(self) -> bool:
        return self._step is not None and len(self._step.updates) == len(self._optimizers)

    def _finish_step(self) -> None:
        if self._step is None:
            return
        warned = "other_loss" in self._accountant.totals.notes
        if self._step.befores:
            self._attempt(self._book, raise_mistakes=False)
        self.matcher.stepped(self._batches.batches)
        self._discard()
        if self._recorder is not None and (refusal := self._recorder.refusal) is not None:
            self._recorder.refusal = None
            raise refusal
        if not warned and "other_loss" in self._accountant.totals.notes:
            warnings.warn(OTHER_LOSS, stacklevel=2)
        if not self._knows_footprint and self.is_tracking and self._accountant.totals.steps:
            self._knows_footprint = True
            uses = self._accountant.uses() + ([self._recorder.writer.use()] if self._recorder else [])
            if self._ranks.rank == 0 and (warning := footprint_warning(uses)):
                warnings.warn(warning, stacklevel=2)

    def _book(self) -> None:
        assert self._step is not None
        number, made = self._step.number, self._step.made or self._made(self._step)
        self._step = replace(self._step, made=made)
        if self._accountant.totals.steps < number:
            self._accountant.book(made.record, made.delta)
        if made.edited:
            self._accountant.note("update")
        self._signatures = made.signatures
        if self._recorder is not None:
            self._recorder.write(number, made.recorded)

    def _made(self, step: _Step) -> _Made:
        before = reduce(BeforeUpdate.beside, step.befores)
        after = reduce(AfterUpdate.beside, [update.after for update in step.updates.values() if update.after])
        snapshot, signatures = self._accountant.snapshot, self._watcher.signatures()
        edited = edited_since(self._signatures or {}, signatures)
        changes = self._watcher.changes(snapshot, edited)
        changes = changes if step.weights is None else replace(changes, weights=step.weights)
        self._delta = delta = changes.since(snapshot.weights, self._delta)
        samples = self._accountant.totals.samples
        batches = self._batches.noting("after_mean") if self._capture.scales_the_mean else self._batches
        record, outcome = self._builder.build(batches, before, after, changes, delta, samples)
        recorded: Recorded = record
        if self._of_batches is not None:
            groups = {own: update.groups for own, update in step.updates.items() if update.before is not None}
            seen = SeenStep(batches.passes or (), batches.weights, self._capture.clips or [], groups, batches.epsilon)
            recorded = self._of_batches.step(seen, outcome, before.gradient, delta, samples)
        elif self._recorder is not None:
            recorded = self._recorder.writer.whole(record)
        return _Made(record, recorded, delta, signatures, bool(edited))

    def _discard(self) -> None:
        self._capture.forget_derived()
        self._why_no_shares = None
        self._batches = self._batches.emptied()
        self._update = self._step = None

    # Interrupts and faults.

    def catch_up(self) -> None:
        """Finish whatever an interrupt or an exception has left half done, and a step that some optimizers left out."""
        if (update := self._update) is None or not _torch.running_steps(update.optimizer):
            self._finish_interrupted_update()
            self._finish_step()
        elif update.after is not None:  # asked from the user's own step hook
            self._finish_update()
        if self._capture.running is None:
            self.after_backward()

    def _finish_interrupted_update(self) -> None:
        """The weights tell whether the update took place. If it did not, the batches go on waiting for one."""
        if self._ranks.size > 1 and (self._update is not None or self._is_step_complete):
            self.fail(LPKError("the step was interrupted, and the ranks could not finish it together."))
        self.after_update(surely_whole=False)
        self._finish_update()

    def _attempt(self, work: Callable[[], _T], raise_mistakes: bool = True) -> _T | None:
        try:
            return unobserved(work, self._model.device)
        except Exception as error:
            if raise_mistakes and is_mistake(error):
                raise
            self.fail(error)
            return None

    def _refuse(self, mistake: LPKError) -> None:
        """What looks like a mistake to a tracker that was left open is the work of a newer one."""
        if not self._has_successor:
            raise mistake
        self._discard()
        self._accountant.note("superseded")
        self.close()
        warnings.warn("lpk closed a tracker that was left open, since a newer one follows its model.", stacklevel=2)

    def fail(self, error: Exception) -> None:
        """Training goes on, untracked."""
        if (totals := self._accountant.totals).stopped is not None:
            return
        stopped = f"At step {totals.steps + 1}, {reason_for(error)}"
        self._accountant.stop(stopped)
        self._owes_ranks_a_report = not isinstance(error, AnotherRankFailed)
        self.stop_listening()
        self._release()
        if self._recorder is not None:
            self._recorder.close(stopped)
        warnings.warn(f"lpk stopped tracking. {stopped}", stacklevel=2)

    # Results and states.

    def settle(self) -> None:
        """Bring the accounts up to date."""
        self.catch_up()
        try:
            unobserved(self._accountant.settle, self._model.device)
        except Exception as error:
            self._accountant.drop_kernel()
            self.fail(error)
        if self.closed and self._recorder is not None:
            unobserved(self._recorder.close, self._model.device)

    def model_has_changed(self) -> bool:
        """Since the last step. It means nothing once tracking has stopped."""
        if not self._accountant.totals.steps or self._accountant.totals.stopped is not None:
            return False
        edited = edited_since(self._signatures or {}, self._watcher.signatures())
        return bool(edited) or self._watcher.has_changed(self._accountant.snapshot)

    def restart(self) -> None:
        """The accountant is about to be given other accounts. The model may be restored before or after."""
        self._discard()
        self._reader.forget_momenta()
        self._signatures = None

    def close(self) -> None:
        was_open, self.closed = not self.closed, True
        _OPEN.discard(self)
        _let_go(self._capture.interceptor, self._hooks)
        self.settle()
        self._release()
        if was_open and self._recorder is not None:
            self._recorder.warn_if_outdated(lambda: unobserved(self.model_has_changed, self._model.device))

    def _release(self) -> None:
        """What only further steps would need."""
        self._discard()
        self._delta = {}
        with suppress(OSError):
            self._batches.trim()
            self._accountant.trim()


def _let_go(interceptor: Interceptor, hooks: list[StepHooks]) -> None:
    interceptor.detach()
    for own in hooks:
        own.remove()
