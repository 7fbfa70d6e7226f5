"""Running the passes of samples that come again and again, such as probes, as one function of the weights."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from torch import Tensor

from lpk._gradients.engine import Engine
from lpk._interrupts import interruptible
from lpk._isolation.own_work import own_work
from lpk._isolation.reusing import ModelState
from lpk._isolation.values import ModelValues
from lpk._tapes.cache import Tapes

_T = TypeVar("_T")


class TapedPasses:
    """Tapes of an `engine`'s passes. They are dropped when an attribute of the model changes.

    A tape freezes all other Python state, such as a global that `loss_fn` reads. So whoever uses its results compares
    them with an untaped pass now and then, and calls `stop` if they differ.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._tapes = engine, Tapes(engine.model.device)
        self._state: ModelState | None = None
        self._is_stopped = False

    @property
    def replays(self) -> int:
        """How many results have come from a tape."""
        return self._tapes.replays

    def has_model_changed(self) -> bool:
        """Whether an attribute of the model has changed since the last pass."""
        return self._state is not None and not self._state.is_present(in_any_mode=True)

    def stop(self) -> None:
        self._is_stopped = True
        self.release()

    def release(self) -> None:
        """Let go of the tapes, and of the model's tensors."""
        self._state = None
        self._tapes.clear()
        self._engine.sandbox.release()

    def run(self, key: Hashable, passes: Callable[[], _T], at: ModelValues, data: Sequence[Tensor] = ()) -> _T:
        """Return `passes()`, which runs the model at the values `at`, and depends on `key` and on `data` besides."""
        if self._is_stopped:
            return passes()
        with own_work(self._engine.model.device):
            if (state := self._engine.sandbox.state()) is not self._state:
                self._tapes.clear()
                self._state = state
            inputs = [*state.tensors, *at.weights.values(), *at.buffers.values(), *data]
            with interruptible():
                return self._tapes.run((key, self._engine.self_checks, *at.weights, None, *at.buffers), passes, inputs)
