"""Telling the loop of the four moments of an optimizer's step, however the optimizer is stepped."""

import weakref
from types import FrameType
from typing import Any, Protocol

from torch.optim import Optimizer

from lpk import _torch


class Owner(Protocol):
    """What the hooks call, in this order."""

    def step_begins(self, optimizer: Optimizer) -> None:
        """`step()` is called. This does not come again when a subclass calls `super().step()`."""

    def before_update(self, optimizer: Optimizer, frame: FrameType) -> None:
        """The gradient is final, after the user's own hooks. It may come again for an inner step."""

    def after_update(self) -> None:
        """Settings and state are as the update left them, before the user's own hooks. It too may come again."""

    def after_step(self, optimizer: Optimizer) -> None:
        """The weights are final, after those hooks and whatever a subclass does to them."""


class StepHooks:
    """Hooks on one optimizer. The optimizer holds them, so they hold their owner weakly.

    With a closure the gradient exists only after the closure has run. If it runs several times, as under LBFGS, the
    first run counts: that is the one at the step's starting point.
    """

    def __init__(self, optimizer: Optimizer, owner: Owner) -> None:
        self._optimizer, self._owner = weakref.ref(optimizer), weakref.ref(owner)
        self._before = optimizer.register_step_pre_hook(self._begin)
        self._first_after = optimizer.register_step_post_hook(self._updated)
        self._last_after = optimizer.register_step_post_hook(self._end)
        _torch.move_hook(self._first_after, last=False)

    def _can_change(self) -> bool:
        """Whether hooks can be moved or removed now, which they cannot while torch may be going through them."""
        return (optimizer := self._optimizer()) is not None and not _torch.running_steps(optimizer)

    def stay_last(self) -> None:
        """Move these hooks behind any that the user has added since."""
        if self._can_change():
            _torch.move_hook(self._before, last=True)
            _torch.move_hook(self._last_after, last=True)

    def remove(self) -> None:
        """Remove the hooks. If a step is under way they stay, and do nothing for an owner that is closed or gone."""
        if self._can_change():
            for handle in (self._before, self._first_after, self._last_after):
                handle.remove()

    def _begin(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (owner := self._owner()) is None:
            return None
        frames = _torch.running_steps(optimizer) or [_torch.caller_frame()]
        if len(frames) == 1:
            owner.step_begins(optimizer)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return owner.before_update(optimizer, frames[-1])
        outermost = [frames[-1]]

        def observed() -> Any:
            loss = closure()
            if outermost:
                owner.before_update(optimizer, outermost.pop())
            return loss

        return ((args[0], observed, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": observed})

    def _updated(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if (owner := self._owner()) is not None:
            owner.after_update()

    def _end(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if (owner := self._owner()) is not None and len(_torch.running_steps(optimizer)) <= 1:
            owner.after_step(optimizer)
