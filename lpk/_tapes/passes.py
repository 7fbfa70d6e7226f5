"""Tapes of passes that come again and again, such as the probes', as functions of the weights and the data."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from torch import Tensor

from lpk import _torch
from lpk._interrupts import interruptible
from lpk._isolation.reusing import RUNNING_HOOK, ModelState
from lpk._isolation.sandbox import Sandbox
from lpk._isolation.values import ModelValues
from lpk._tapes.cache import Tapes
from lpk._tapes.reach import Reach

_T = TypeVar("_T")
_LONGEST_PAUSE = 256


class TapedPasses:
    """Tapes of the passes in a `sandbox`. They are dropped when the model's state changes, or a value within reach.

    A tape freezes all other Python state, such as what a function reads from a file. So whoever uses its results
    compares them with an untaped pass now and then, and calls `stop` if they differ.
    """

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._tapes = sandbox, Tapes(sandbox.model.device)
        self._watched: tuple[ModelState, Reach] | None = None
        self._replays_when_watched = 0
        # Where a value changes in every step, searching for it again and again would cost more than tapes can save.
        self._pause, self._untaped_runs = 0, 0.0

    @property
    def replays(self) -> int:
        """How many results have come from a tape."""
        return self._tapes.replays

    def stop(self) -> None:
        """Use no tape from now on."""
        self._untaped_runs = math.inf
        self.release()

    def release(self) -> None:
        """Let go of the tapes, and of the model's tensors."""
        self._watched = None
        self._tapes.clear()
        self._sandbox.release()

    def run(self, key: Hashable, passes: Callable[[], _T], at: ModelValues, data: Sequence[Tensor] = ()) -> _T:
        """Return `passes()`, which runs the model at the values `at`, and depends on `key` and on `data` besides.

        The modules' modes must not matter, or be in the key. Call it inside `own_work`.
        """
        if self._watched and not (self._watched[0].is_present(in_any_mode=True) and self._watched[1].is_unchanged()):
            self._pause = 0 if self.replays > self._replays_when_watched else min(2 * self._pause + 1, _LONGEST_PAUSE)
            self._watched, self._untaped_runs = None, self._pause
            self._tapes.clear()
        if self._watched is None and not self._untaped_runs:
            self._watch()
        if self._watched is None:
            self._untaped_runs -= 1
            return passes()
        inputs = [*self._watched[0].tensors, *at.weights.values(), *at.buffers.values(), *data]
        with interruptible():
            return self._tapes.run((key, *at.weights, None, *at.buffers), passes, inputs)

    def _watch(self) -> None:
        roots = self._sandbox.loss_fn, *self._sandbox.model.tree().modules.values()
        try:
            reach = Reach(
                roots, names=["forward", "__call__", *_torch.FORWARD_HOOKS], ignored=["training", RUNNING_HOOK]
            )
        except Exception:  # an object of the user's may refuse to be looked at
            self.stop()
        else:
            self._watched, self._replays_when_watched = (self._sandbox.state(), reach), self.replays
