"""Getting ready for a batch that the loop may train on, when `watch` yields it or `observe` names it."""

import functools
import weakref

from torch import Tensor, nn

from lpk import _torch
from lpk._data.batches import Batch, map_tensors, possible_sizes
from lpk._data.loaders import FetchedBatch
from lpk._errors import LPKError, NotFinite, WrongCount, is_out_of_memory
from lpk._gradients.self_check import RuleChoices
from lpk._interrupts import uninterrupted
from lpk._isolation.randomness import random_state
from lpk._optimizers.registry import parameters_of
from lpk._tracking.batches.matcher import TrainingBatch
from lpk._tracking.faults import rows_do_not_fit
from lpk._tracking.loop import TrackedLoop
from lpk._tracking.model_changes import copies
from lpk._tracking.phases import Phase
from lpk._tracking.unwrapping import optimized_parameters


class Announcer:
    """Turns each batch and its ids into a `TrainingBatch`, and has the loop's capture listen for its pass."""

    def __init__(self, loop: TrackedLoop) -> None:
        self._loop, self._capture, self._matcher = loop, loop.capture, loop.capture.matcher
        self._engine, self._model, self._accountant = loop.engine, loop.engine.model, loop.accountant
        self._capture.before_forward = weakref.WeakMethod(self._before_forward)

    def fetching(self, first: bool) -> None:
        """A watched loader is about to load a batch, the `first` of a pass or not. Capture would only slow that."""
        if self._capture.is_on_this_thread:
            if first:
                self._matcher.iteration_began()
            self._capture.interceptor.detach()

    @uninterrupted()
    def fetched(self, fetched: FetchedBatch | None) -> None:
        """A watched loader has yielded a batch, perhaps in a thread that only loads data. None is an empty one."""
        if self._capture.is_on_this_thread:
            if fetched is not None:
                self._announce(fetched)
            self._loop.listen()
        elif self._loop.is_tracking and fetched is not None:
            self._matcher.arrivals.append(functools.partial(self._announce, fetched))
            if not self._capture.interceptor.attached:
                self._capture.interceptor.wait()

    def iteration_ended(self, finished: bool) -> None:
        """A watched loader is used up or, if not `finished`, was left by a `break`."""
        if self._capture.is_on_this_thread:
            self._matcher.iteration_ended(finished)
            self._loop.listen()

    @uninterrupted()
    def observe(self, fetched: FetchedBatch, lasting: bool = False) -> None:
        """Take `fetched` as the batch of the next pass. A `lasting` one may be stepped on until `iteration_ended`."""
        self._capture.move_to_this_thread()
        if (batch := self._prepared(fetched)) is not None:
            if batch.mistake is not None:
                raise batch.mistake
            self._matcher.observed(batch, fetched.data, lasting)
            self._take_precedence(batch)
        self._loop.listen()

    def _announce(self, fetched: FetchedBatch) -> None:
        if (batch := self._prepared(fetched)) is not None:
            self._matcher.fetched(batch, fetched.data)
            self._take_precedence(batch)

    def _before_forward(self, may_train: bool) -> None:
        """Tell the recorder, and check the batches that wait once more if the loop has gained parameters since."""
        if self._loop.recorder is not None:
            self._loop.recorder.before_forward()
        if may_train and self._loop.phase is Phase.GATHERING and self._has_new_parameters():
            with uninterrupted():
                for batch in self._matcher.waiting():
                    if (again := self._prepared(FetchedBatch(batch.batch.data, batch.ids))) is not None:
                        batch.choices = again.choices

    def _take_precedence(self, batch: TrainingBatch) -> None:
        """Keep a tracker that was left open from taking `batch` for its own, and lpk's step hooks behind new ones."""
        self._loop.has_successor = False
        for older in self._loop.superseded():
            if not older.capture.matcher.is_waiting_for(batch.ids):
                older.capture.matcher.observed(None)
                older.listen()
        for hooks in self._loop.hooks:
            hooks.stay_last()

    def _prepared(self, fetched: FetchedBatch) -> TrainingBatch | None:
        """Finish the last step, make room for the batch and check the rules on it. None if tracking has stopped."""
        self._loop.catch_up()
        if not self._loop.is_tracking:
            return None
        with self._loop.guarded():
            if (samples := int(fetched.ids.max()) + 1) > self._accountant.totals.samples:
                self._accountant.reserve(samples)
            self._follow_parameters()
            batch = self._checked(fetched)
            self._accountant.require_room_for(batch.batch)
            self._capture.expect(batch)
            if self._loop.recorder is not None and batch.mistake is None:
                self._loop.recorder.begin(batch.batch)
            return batch
        return None

    def _follow_parameters(self) -> None:
        """Track the parameters that have been unfrozen, or added to an optimizer, since the last batch."""
        tracked = self._model.parameters
        if (device := next(iter(tracked.values())).device) != self._model.device:
            raise LPKError(f"The model moved from {self._model.device} to {device}; move it before making the Tracker.")
        self._loop.watcher.resume()
        if self._has_new_parameters():
            known = set(map(id, tracked.values()))
            found = optimized_parameters(self._model.module, self._loop.reader.optimizers)
            joining = {name: parameter for name, parameter in found.items() if id(parameter) not in known}
            self._accountant.join(joining, copies(joining))
        self._capture.follow_parameters()

    def _has_new_parameters(self) -> bool:
        trained = [p for own in self._loop.reader.optimizers for p in parameters_of(own) if p.requires_grad]
        return not {*map(id, trained)} <= {*map(id, self._model.parameters.values())}

    def _checked(self, fetched: FetchedBatch) -> TrainingBatch:
        """Run the self-check if the batch calls for it. A mistake of the user's is kept in the result, not raised."""
        batch = Batch(map_tensors(Tensor.detach, fetched.data), len(fetched.ids))  # the user's tensors can be freed
        choices, mistake, state = RuleChoices(), None, random_state(self._model.device)
        try:
            choices = self._engine.rule_choices(batch, training=self._training_modules, unknown=self._capture.unknown)
            if not choices.hides_size and batch.size not in possible_sizes(batch.data):
                self._engine.losses(batch.to(self._model.device))  # to say so now, and not in the backward pass
                choices.hides_size = True
        except NotFinite:  # nothing can be checked on it; if it is trained on, its step ends tracking
            pass
        except WrongCount as error:
            mistake = LPKError(rows_do_not_fit(batch.size, error))
        except LPKError as error:
            mistake = error
        except Exception as error:
            if is_out_of_memory(error) or (mistake := self._failure_of_loss_fn(batch)) is None:
                raise
        return TrainingBatch(batch, fetched.ids, choices, fetched.mistake or mistake, state, fetched.notes)

    def _training_modules(self) -> list[nn.Module]:
        """The modules to check in training mode, so that the calls are those of training. BatchNorm would mix rows."""
        modules = self._capture.training_when_unknown if self._capture.unknown else self._model.training_modules()
        return [module for module in modules if not isinstance(module, _torch.BatchNorm)]

    def _failure_of_loss_fn(self, batch: Batch) -> LPKError | None:
        """The mistake to report if `loss_fn` fails on `batch` without any of lpk's work around it."""
        training = self._training_modules()
        try:
            self._engine.sandbox.run(lambda model: model.losses(batch.to(model.device)), training=training)
        except Exception as error:
            mistake = LPKError(
                f"loss_fn failed on a training batch with {type(error).__name__}: {error}. It must take batches as the "
                "loader yields them; if the loop reshapes them first, pass the result to tracker.observe(batch, ids)."
            )
            mistake.__cause__ = error
            return mistake
        return None
