"""Finding the two moments of an optimizer step: when its gradient is final, and when its update is done."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer


class StepHooks:
    """Calls `ready()` and `done()` once each for every step, however the optimizer is stepped.

    With a closure the gradient exists only after the closure has run. If it runs several times, as under LBFGS, the
    first run counts: that is the one at the step's starting point.
    """

    def __init__(self, optimizer: Optimizer, ready: Callable[[], None], done: Callable[[], None]) -> None:
        self._ready, self._done = ready, done
        self._is_ready = self._in_step = False
        self._handles = [optimizer.register_step_pre_hook(self._before), optimizer.register_step_post_hook(self._after)]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A subclass that calls super().step() comes here twice, perhaps having run the closure in between.
        self._in_step, self._is_ready = True, False
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._ready()
            self._is_ready = True
            return None

        def observed() -> Any:
            loss = closure()
            if not self._is_ready:
                self._ready()
                self._is_ready = True
            return loss

        return ((args[0], observed, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": observed})

    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._in_step:
            self._in_step = False
            self._done()
