"""One call of a framework's `fit` or `train`, whose loop lpk cannot wrap: what all adapters share."""

import inspect
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lpk._errors import LPKError
from lpk._gradients.batches import LossFn
from lpk._run.run import Run
from lpk._tracking.loaders import IdQueue
from lpk._tracking.tracker import Tracker


class Fit:
    """The framework's loader is listened to in place, and its batches are named as they reach the model."""

    def __init__(self, loss_fn: LossFn, probes: Any, options: dict[str, Any]) -> None:
        known = [p.name for p in inspect.signature(Tracker).parameters.values() if p.kind is p.KEYWORD_ONLY]
        if unknown := sorted(options.keys() - known):
            raise LPKError(f"{unknown[0]} is not an option of Tracker; the options are {', '.join(known)}.")
        self._loss_fn, self._probes, self._options = loss_fn, probes, options
        self.tracker: Tracker | None = None
        self.queue: IdQueue | None = None
        self._run: Run | None = None
        self._listening, self._adopted = ExitStack(), False

    def listen(self, loader: Any) -> None:
        """Call it before the framework iterates over `loader`."""
        self._listening.close()
        self.queue, self._adopted = IdQueue(loader), False
        self._listening.enter_context(self.queue.listening())

    def begin(self, model: nn.Module, optimizer: Optimizer, state: dict[str, Any] | None) -> None:
        if self.tracker is not None:
            self.tracker.close()
        options: dict[str, Any] = self._options | ({"if_recorded": "resume"} if state else {})
        self.tracker, self._run = Tracker(model, optimizer, self._loss_fn, self._probes, **options), None
        if state:
            self.tracker.load_state_dict(state)
        self._adopted = False
        self._adopt()

    def _adopt(self) -> tuple[Tracker, IdQueue]:
        if self.tracker is None or self.queue is None:
            raise LPKError("lpk did not see the training DataLoader being made; attach it before training starts.")
        if not self._adopted:
            self.tracker._adopt(self.queue)
            self._adopted = True
        return self.tracker, self.queue

    def observe(self, batch: Any, skipped: int = 0) -> None:
        """`skipped` batches were drawn from the loader before this one, and not trained on."""
        tracker, queue = self._adopt()
        queue.skip(skipped)
        tracker.observe(batch, tracker._next_ids(queue, batch))

    def end(self, completed: bool) -> None:
        """All ranks are here if training `completed`, so the result is made now, and any one of them can ask for it."""
        self._listening.close()
        if self.tracker is not None and not self.tracker._closed:
            self.tracker.close()
            if completed:
                self._run = self.tracker.result()

    def result(self) -> Run:
        if self.tracker is None:
            raise LPKError("Training has not started in this process, so there is no result yet.")
        return self._run or self.tracker.result()
