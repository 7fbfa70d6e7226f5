"""One call of a framework's `fit` or `train`, whose loop lpk cannot wrap: what all adapters share."""

import inspect
import math
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lpk._data.batches import LossFn, map_tensors
from lpk._data.loaders import FetchedBatch, LoaderListener
from lpk._errors import LPKError
from lpk._interrupts import interruptible, uninterrupted
from lpk._isolation.own_work import own_work
from lpk._run.figures import details_of
from lpk._run.run import Run
from lpk._torch.patches import default_dtype
from lpk._tracking.faults import reason_for
from lpk._tracking.tracker import Tracker
from lpk._tracking.waiting_files import WaitingFiles

# Makes a loader of probes that were given as samples, beside the listener to the training loader.
ProbeLoading = Callable[[LoaderListener, Any], Any]


class AdaptedTracker(Tracker):
    """A tracker whose loader a framework iterates over."""

    _notes: tuple[str, ...] = ()

    def start(self, steps: float, state: dict[str, Any] | None, files: WaitingFiles | None) -> None:
        """Get ready for so many more `steps`, which may be infinite, and resume from any `state` and its `files`."""
        self._files_to_resume_from = files
        if self._recording is not None and steps < math.inf:
            self._recording.steps_in_run = int(steps)
        self._accountant.expect_steps(steps)
        if state:
            self.load_state_dict(state)

    def state_for(self, exact: bool, files: WaitingFiles | None) -> dict[str, Any]:
        """The state for a checkpoint that is about to be stored. Waiting steps beyond the budget go to `files`."""
        return self._state(exact, files)

    def adopt(self, listener: LoaderListener, load_probes: ProbeLoading) -> None:
        """Take a loader's dataset as the training set. One that is made anew for each epoch is only noted."""
        if self._awaits_probes and self._probe_samples is not None:
            self._add_probes(load_probes(listener, self._probe_samples))
        if self._dataset is not None and listener.loader.dataset is not self._dataset:
            self._dataset = self._num_samples = None
            self._notes = ("new_dataset",)
        self._adopt(listener)

    def identify(self, listener: LoaderListener, batch: Any) -> FetchedBatch | None:
        return self._identify(listener, batch)

    def observe_fetched(self, fetched: FetchedBatch) -> None:
        """Name the batch of the next pass. It may be stepped on several times, until `batch_ended`."""
        self._announcer.observe(replace(fetched, notes=fetched.notes + self._notes), lasting=True)

    def batch_ended(self) -> None:
        self._announcer.iteration_ended(finished=True)

    def progress(self) -> dict[str, float]:
        with own_work(self._model.device):
            return self._accountant.progress()

    def with_later_changes(self, run: Run) -> Run:
        """`run`, with a note if other callbacks have changed the model since it was made. No other rank is needed."""
        if not self._loop.model_has_changed():
            return run
        notes = {"changed_afterwards": len(run.history.time)} | details_of(run).notes
        return replace(run, _details=replace(details_of(run), notes=notes))


class TrainerRun:
    """Tracks a framework's training: it listens to the loader in place, and names batches as they reach the model."""

    def __init__(self, loss_fn: LossFn, probes: Any, options: dict[str, Any], exact_checkpoints: bool) -> None:
        known = [p.name for p in inspect.signature(Tracker).parameters.values() if p.kind is p.KEYWORD_ONLY]
        if unknown := sorted(options.keys() - known):
            raise LPKError(f"{unknown[0]} is not an option of Tracker; the options are {', '.join(known)}.")
        self._loss_fn, self._probes, self._options = loss_fn, probes, options
        self._exact_checkpoints = exact_checkpoints
        self.tracker: AdaptedTracker | None = None
        self._listeners: list[LoaderListener] = []
        self._fetched: deque[FetchedBatch | None] = deque()
        self._run: Run | None = None
        self._adopted = self._open = False
        self.load_probes: ProbeLoading = LoaderListener.collating

    @property
    def is_streamed(self) -> bool:
        return any(listener.streamed for listener in self._listeners)

    def listen(self, loader: Any) -> None:
        """Listen to the training `loader`, before the framework iterates over it."""
        self._stop_listening()
        self._listeners, self._adopted = [], False
        self.listen_also(loader)

    def listen_also(self, loader: Any) -> None:
        """Listen also to another loader of the same dataset, such as one for the rest of an epoch."""
        self._listeners.append(listener := LoaderListener(loader))
        listener.listen()

    def _stop_listening(self) -> None:
        for listener in self._listeners:
            listener.stop_listening()

    def begin(
        self,
        model: nn.Module,
        optimizer: Optimizer | list[Optimizer],
        steps: float,
        state: dict[str, Any] | None = None,
        files: WaitingFiles | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Make the tracker for so many more `steps`, and resume from any `state` and the `files` beside it.

        `dtype` is the one that the framework converts batches to, if it does.
        """
        options: dict[str, Any] = self._options | ({"if_recorded": "resume"} if state else {})
        if self.tracker is not None:
            self.tracker.close()
            if self._open and not state:  # the framework starts over, as it does to find a batch size
                options["if_recorded"] = "overwrite"
        loss_fn = self._loss_fn if dtype is None else partial(_loss_in, dtype, self._loss_fn)
        self.tracker, self._run = AdaptedTracker(model, optimizer, loss_fn, self._probes, **options), None
        self._open = True
        self._fetched.clear()
        self.tracker.start(steps if steps > 0 else math.inf, state, files)
        self._adopted = False
        self._adopt()

    def _adopt(self) -> AdaptedTracker:
        if self.tracker is None or not self._listeners:
            raise LPKError("lpk did not see the training DataLoader being made; attach it before training starts.")
        if not self._adopted:
            self.tracker.adopt(self._listeners[0], self.load_probes)
            self._adopted = True
        return self.tracker

    def fetched(self, batches: list[Any]) -> None:
        """Give ids to `batches` that the framework has just fetched, before the user's code can use the loader."""
        tracker, listener = self._adopt(), max(self._listeners, key=lambda listener: listener.last_heard)
        self._fetched = deque(tracker.identify(listener, batch) for batch in batches)

    def observe(self, batch: Any) -> None:
        """Name the next of the fetched batches, as the model is about to get it."""
        if not self._fetched:
            raise LPKError("lpk did not see this batch come from the training DataLoader, so it has no ids for it.")
        if (fetched := self._fetched.popleft()) is not None:
            self._adopt().observe_fetched(replace(fetched, data=batch))

    def batch_ended(self) -> None:
        self._adopt().batch_ended()

    def figures(self) -> dict[str, float]:
        """The tracker's progress, for the framework's logger."""
        return {} if self.tracker is None else {f"lpk/{name}": value for name, value in self.tracker.progress().items()}

    def state(self, files: WaitingFiles | None) -> dict[str, Any]:
        """The tracker's state, or with a warning nothing: a checkpoint is better saved without it than not at all."""
        try:
            return {} if self.tracker is None else self.tracker.state_for(self._exact_checkpoints, files)
        except Exception as error:
            warn_not_saved(error)
            return {}

    def end(self, completed: bool) -> None:
        """Close the tracker. If training `completed`, all ranks are here, so the result is made now for each."""
        self._stop_listening()
        if self.tracker is not None and self._open:
            self._open = False
            self.tracker.close()
            if completed:
                with suppress(Exception):  # it must not cost the user the end of training; `result` will raise it
                    self._run = self.tracker.result()

    def result(self) -> Run:
        if self.tracker is None:
            raise LPKError("Training has not started in this process, so there is no result yet.")
        return self.tracker.result() if self._run is None else self.tracker.with_later_changes(self._run)


def _loss_in(dtype: torch.dtype, loss_fn: LossFn, model: nn.Module, batch: Any) -> Tensor:
    """`loss_fn` as Lightning would run it in a "true" precision, where `dtype` is the batch's and the default one."""
    batch = map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, batch)
    with uninterrupted(), default_dtype(dtype), interruptible():
        return loss_fn(model, batch)


def warn_not_saved(error: Exception) -> None:
    warnings.warn(f"lpk's state is missing from this checkpoint: {reason_for(error)}", stacklevel=2)
