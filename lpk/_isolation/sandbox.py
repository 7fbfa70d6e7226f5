"""Running `loss_fn` for lpk's own purposes, at given weights, without leaving a trace on training.

A pass runs on a twin of the model. If `loss_fn` or a hook turns out to reach the user's own model, by a closure say,
that model is borrowed from then on, and put back after each pass.
"""

from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

import torch
from torch import nn

from lpk import _torch
from lpk._data.batches import Batch, LossFn, map_tensors
from lpk._errors import LPKError
from lpk._interrupts import interruptible
from lpk._isolation.borrowing import borrowed
from lpk._isolation.model import IsolatedModel, TrackedModel
from lpk._isolation.own_work import own_work, uncached_autocast
from lpk._isolation.placement import Placement
from lpk._isolation.randomness import without_drawing
from lpk._isolation.reusing import ModelState, ReusedTwin
from lpk._isolation.tripwire import TouchedOriginalModel, tripwire
from lpk._isolation.twin import SMALL_TENSOR_BYTES, Twin, drop_autocast_wrapper
from lpk._isolation.values import PRESENT, TRAINING_TENSOR_BYTES, ModelValues, ValueSetter, is_half, widened_bytes
from lpk._torch import patches
from lpk._torch.lookups import unscaled_lookups
from lpk._weights import Weights

_T = TypeVar("_T")
_LARGEST_COPY = {False: SMALL_TENSOR_BYTES, True: TRAINING_TENSOR_BYTES}  # by whether the pass is in training mode
_NOTHING = nullcontext()


class Sandbox:
    """Runs passes on an isolated copy of `model`. One copy serves until the model or a pass changes its state.

    If the sandbox `widens`, each pass gets float32 copies of the weights and buffers that are in half precision.
    """

    def __init__(self, model: TrackedModel, loss_fn: LossFn, widens: bool = False) -> None:
        if not callable(loss_fn):
            raise LPKError(f"loss_fn is a {type(loss_fn).__name__}; it must be a function of (model, batch).")
        self.model, self.loss_fn, self.widens = model, loss_fn, widens
        self._twins: dict[bool, ReusedTwin] = {}  # those not in use, for eval and for training mode
        self._state: ModelState | None = None
        self._must_borrow, self._has_placed, self._placement = False, False, Placement()
        # For eval and for training mode, the functions that the model held when a twin was last shown to serve.
        self._proven: dict[bool, list[int]] = {}

    def with_parameters(self, others: Weights) -> "Sandbox":
        """Return a sandbox that also takes gradients of the parameters in `others`."""
        return Sandbox(TrackedModel(self.model.module, self.model.parameters | others), self.loss_fn)

    def widened(self) -> "Sandbox":
        return Sandbox(self.model, self.loss_fn, widens=True)

    def bytes_to_widen(self) -> int:
        """The size of the float32 copies that a `widened` sandbox makes, or 0 if it would be of no use.

        That is so if trained weights are in half precision too: each update is then rounded anyway.
        """
        return 0 if any(map(is_half, self.model.parameters.values())) else widened_bytes(self.model.module)

    def state(self) -> ModelState:
        """The model's Python state. It is the same object for as long as that stays the same."""
        if self._state is None or not self._state.is_present():
            self.release()
            self._state = ModelState(self.model)
        return self._state

    def release(self) -> None:
        """Let go of the twins, which hold the model's tensors."""
        self._twins, self._state = {}, None

    def placed(self, data: Any) -> Any:
        """`data` on the model's device, but for what `loss_fn` needs on the CPU. The first call finds that out."""
        data = Batch(data, 0).to(self.model.device).data
        if not self._has_placed and self.model.device.type != "cpu":
            self._has_placed = True
            with suppress(Exception):  # it comes up again where the batch is used
                self.run(lambda model: model.loss_fn(model.module, map_tensors(torch.clone, data)))
        return self._placement.applied(data)

    def run(
        self,
        work: Callable[[IsolatedModel], _T],
        at: ModelValues = PRESENT,
        training: Collection[nn.Module] = (),
        true_derivatives: bool = True,
    ) -> _T:
        """Call `work` on an isolated copy of the model, in eval mode except for the modules in `training`.

        The copy has the values `at`. Gradients are on, autocast is off, and Ctrl-C comes through. If a twin turns out
        not to serve, `work` is called a second time, so it must change nothing but the copy.
        Without `true_derivatives`, embeddings scale their gradients as they do in training.
        """

        def attempt(data: Any) -> None:
            self._run(lambda model: model.loss_fn(model.module, data), at, training, true_derivatives)

        try:
            return self._run(work, at, training, true_derivatives)
        except Exception as error:
            if not self._placement.learns_from(error, attempt):
                raise
        return self.run(work, at, training, true_derivatives)

    def _run(
        self, work: Callable[[IsolatedModel], _T], at: ModelValues, training: Collection[nn.Module], unscaled: bool
    ) -> _T:
        model, in_training = self.model, bool(training)
        with own_work(model.device):
            is_cuda = model.device.type == "cuda"
            uses_cudnn = is_cuda and any(isinstance(module, nn.RNNBase) for module in model.tree().modules.values())
            with (
                uncached_autocast(),
                patches.direct_checkpoints,
                patches.uncompiled(),
                patches.unfused_recurrence if uses_cudnn else _NOTHING,
                unscaled_lookups if unscaled else _NOTHING,
            ):
                _torch.set_grad_enabled(True)  # until the end of `own_work`
                if not self._must_borrow:
                    with suppress(TouchedOriginalModel):
                        return self._run_on_twin(work, at, training)
                with borrowed(model, _LARGEST_COPY[in_training]):
                    for module in model.module.modules():
                        drop_autocast_wrapper(vars(module))
                    isolated = IsolatedModel(model.module, model.parameters, self._placement.around(self.loss_fn))
                    ValueSetter(isolated, lambda part: part, training, self.widens).set(at)
                    with interruptible():
                        result = work(isolated)
                self._must_borrow = True
                return result

    def _run_on_twin(self, work: Callable[[IsolatedModel], _T], at: ModelValues, training: Collection[nn.Module]) -> _T:
        """Raises TouchedOriginalModel. That is looked for in the first pass, and when the model holds new functions."""
        state, in_training = self.state(), bool(training)
        if (reused := self._twins.pop(in_training, None)) is None:  # while it is out, a pass inside gets another
            twin = Twin(self.model.module, _LARGEST_COPY[in_training]).retire_when_dropped()
            reused = ReusedTwin(self.model, twin, self.loss_fn, self._placement, self.widens)
        isolated = reused.prepare(at, training)
        functions = [*map(id, reused.twin.functions)]
        is_proven = self._proven.get(in_training) == functions
        watching = _NOTHING if is_proven else tripwire(self.model, reused.twin, self.loss_fn)
        with without_drawing(self.model.device), watching, interruptible():
            result = work(isolated)
        self._proven[in_training] = functions
        if reused.finish() and state is self._state:
            self._twins[in_training] = reused
        return result
