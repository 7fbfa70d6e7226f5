"""One call of a framework's `fit` or `train`, whose loop lpk cannot wrap: what all adapters share."""

import inspect
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lpk._errors import LPKError
from lpk._gradients.batches import LossFn
from lpk._run.figures import details_of
from lpk._run.run import Run
from lpk._tracking.faults import reason_for
from lpk._tracking.loaders import IdQueue
from lpk._tracking.tracker import Tracker


class AdaptedTracker(Tracker):
    """A tracker whose loader a framework iterates over."""

    def adopt(self, queue: IdQueue) -> None:
        self._adopt(queue)

    def observe_next(self, queue: IdQueue, batch: Any) -> None:
        self._announce(batch, lambda: self._next_ids(queue, batch), observed=True)

    def progress(self) -> dict[str, float]:
        return self._unobserved(self._accountant.progress)

    def with_later_changes(self, run: Run) -> Run:
        """Other callbacks may change the model after `run` was made. No other rank is needed."""
        if not self._unobserved(self._loop.model_has_changed):
            return run
        details = details_of(run)
        return replace(
            run, _details=replace(details, notes={"changed_afterwards": len(run.history.time)} | details.notes)
        )


class TrainerRun:
    """The framework's loader is listened to in place, and its batches are named as they reach the model."""

    def __init__(self, loss_fn: LossFn, probes: Any, options: dict[str, Any]) -> None:
        known = [p.name for p in inspect.signature(Tracker).parameters.values() if p.kind is p.KEYWORD_ONLY]
        if unknown := sorted(options.keys() - known):
            raise LPKError(f"{unknown[0]} is not an option of Tracker; the options are {', '.join(known)}.")
        self._loss_fn, self._probes, self._options = loss_fn, probes, options
        self.tracker: AdaptedTracker | None = None
        self.queue: IdQueue | None = None
        self._run: Run | None = None
        self._adopted = self._open = False

    def listen(self, loader: Any) -> None:
        """Call it before the framework iterates over `loader`."""
        self._stop_listening()
        self.queue, self._adopted = IdQueue(loader), False
        self.queue.listen()

    def _stop_listening(self) -> None:
        if self.queue is not None:
            self.queue.stop_listening()

    def begin(self, model: nn.Module, optimizer: Optimizer, state: dict[str, Any] | None) -> None:
        if self.tracker is not None:
            self.tracker.close()
        options: dict[str, Any] = self._options | ({"if_recorded": "resume"} if state else {})
        self.tracker, self._run = AdaptedTracker(model, optimizer, self._loss_fn, self._probes, **options), None
        self._open = True
        if state:
            self.tracker.load_state_dict(state)
        self._adopted = False
        self._adopt()

    def _adopt(self) -> tuple[AdaptedTracker, IdQueue]:
        if self.tracker is None or self.queue is None:
            raise LPKError("lpk did not see the training DataLoader being made; attach it before training starts.")
        if not self._adopted:
            self.tracker.adopt(self.queue)
            self._adopted = True
        return self.tracker, self.queue

    def observe(self, batch: Any, skipped: int = 0) -> None:
        """`skipped` batches were drawn from the loader before this one, and not trained on."""
        tracker, queue = self._adopt()
        queue.skip(skipped)
        tracker.observe_next(queue, batch)

    def state(self) -> dict[str, Any]:
        """For the framework's checkpoint, which is better saved without it than not at all."""
        try:
            return {} if self.tracker is None else self.tracker.state_dict()
        except Exception as error:
            warn_not_saved(error)
            return {}

    def end(self, completed: bool) -> None:
        """All ranks are here if training `completed`, so the result is made now, and any one of them can ask for it."""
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


def warn_not_saved(error: Exception) -> None:
    warnings.warn(f"lpk's state is missing from this checkpoint: {reason_for(error)}", stacklevel=2)
