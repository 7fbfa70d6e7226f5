"""Running `loss_fn` for lpk's own purposes, at given weights, without leaving a trace on training.

A pass runs on a twin of the model. If `loss_fn` or a hook turns out to reach the user's own model, by a closure say,
that model is borrowed from then on, and put back after each pass.
"""

import functools
import math
import threading
import types
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lpk import _torch
from lpk._data.batches import Batch, LossFn, require_losses, tensor_arguments
from lpk._errors import LPKError, is_out_of_memory
from lpk._isolation.interception import autocast_settings, unobserved
from lpk._isolation.model import SMALL_TENSOR_BYTES, TrackedModel
from lpk._isolation.randomness import without_drawing
from lpk._isolation.twin import TouchedOriginalModel, Twin, hollow_twin
from lpk._restoring import Setting, with_settings
from lpk._weights import Weights

_T = TypeVar("_T")

# In training mode a forward pass is likelier to write to a tensor, such as a codebook; and such passes are few.
_TRAINING_TENSOR_BYTES = 2**22


@dataclass(frozen=True)
class ModelValues:
    """For parameters and buffers, by name. Those left out are as the model has them now."""

    weights: Weights = field(default_factory=dict)
    buffers: Weights = field(default_factory=dict)


PRESENT = ModelValues()


class IsolatedModel(TrackedModel):
    """The model as a pass gets it, with the `loss_fn` to call on it."""

    def __init__(self, module: nn.Module, parameters: Weights, loss_fn: LossFn) -> None:
        super().__init__(module, parameters, is_stand_in=True)
        self.loss_fn = loss_fn

    def losses(self, batch: Batch) -> Tensor:
        """With their graph: under `no_grad`, attention takes a fused path that treats padding differently."""
        losses = self.loss_fn(self.module, batch.data)
        return require_losses(losses if batch.picked is None else losses[batch.picked], batch.size)


class _Tripwire(TorchFunctionMode):
    """Raises before this thread calls one of the user's own modules, or computes with one of their tensors."""

    def __init__(self, originals: set[int]) -> None:
        super().__init__()
        self._originals, self._thread = originals, threading.get_ident()

    def settings(self) -> list[Setting]:
        modes, set_hooks = _torch.function_modes(), functools.partial(_torch.set_module_hooks, _torch.new_hook_key())
        hooks = self._before_module, lambda *_: None
        return [Setting(_torch.set_function_modes, modes, [*modes, self]), Setting(set_hooks, None, hooks)]

    def _before_module(self, module: nn.Module, args: Any) -> None:
        if id(module) in self._originals and threading.get_ident() == self._thread:
            raise TouchedOriginalModel

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._originals.isdisjoint(map(id, tensor_arguments(args, kwargs or {}))):
            raise TouchedOriginalModel
        return function(*args, **(kwargs or {}))


class Sandbox:
    """With `fixed`, nothing else changes the model while the sandbox is in use, so one twin serves all passes."""

    def __init__(self, model: TrackedModel, loss_fn: LossFn, fixed: bool = False) -> None:
        if not callable(loss_fn):
            raise LPKError(f"loss_fn is a {type(loss_fn).__name__}; it must be a function of (model, batch).")
        self.model, self._loss_fn, self._fixed = model, loss_fn, fixed
        self._twin: Twin | None = None
        self._borrowing = False
        # Whether `loss_fn` may do no more with the model than call it. It is None until a twin has served.
        self._only_calls: bool | None = None
        # For eval and for training mode, the functions that the model held when a twin was last shown to serve.
        self._proven: dict[bool, list[int]] = {}

    def with_parameters(self, others: Weights) -> "Sandbox":
        """One in which these `others` have gradients too."""
        return Sandbox(TrackedModel(self.model.module, self.model.parameters | others), self._loss_fn)

    def run(
        self, work: Callable[[IsolatedModel], _T], at: ModelValues = PRESENT, training: Collection[nn.Module] = ()
    ) -> _T:
        """In eval mode but for the modules in `training`, with gradients and without autocast.

        `work` may be called a second time, so it must change nothing else.
        """
        return self._unobserved(lambda: self._run(work, at, training))

    def run_without_layers(self, work: Callable[[IsolatedModel], _T]) -> _T:
        """For `work` that replaces the model's `forward`. Only the model itself keeps its mode."""
        module = self.model.module
        if self._only_calls and not self._borrowing and (hollow := hollow_twin(module)) is not None:
            stand_in = IsolatedModel(hollow, self.model.parameters, self._loss_fn)
            try:
                return self._unobserved(lambda: without_drawing(lambda: work(stand_in), self.model.device))
            except TouchedOriginalModel:
                self._only_calls = False
        return self.run(work, training=[module] if module.training else [])

    def _unobserved(self, work: Callable[[], _T]) -> _T:
        device = self.model.device

        def with_gradients() -> _T:
            settings = [Setting(torch.set_grad_enabled, False, True), *autocast_settings(device, None)]
            settings += [_torch.direct_checkpoints(), *_torch.uncompiled()]
            if device.type == "cuda" and any(isinstance(m, nn.RNNBase) for m in self.model.module.modules()):
                settings.append(_torch.without_cudnn())
            return with_settings(settings, work)

        return unobserved(with_gradients, device)

    def _run(self, work: Callable[[IsolatedModel], _T], at: ModelValues, training: Collection[nn.Module]) -> _T:
        largest = _TRAINING_TENSOR_BYTES if training else SMALL_TENSOR_BYTES

        def on(stand_in: IsolatedModel, original_of: Callable[[Any], Any]) -> Callable[[], _T]:
            _prepare(stand_in, original_of, at, set(map(id, training)))
            return functools.partial(work, stand_in)

        if not self._borrowing:
            twin = self._twin or Twin(self.model.module, largest)
            self._twin = twin if self._fixed else None
            try:
                return self._on_twin(twin, lambda stand_in: on(stand_in, twin.original_of), bool(training))
            except TouchedOriginalModel:
                self._twin = None
        borrowed = IsolatedModel(self.model.module, self.model.parameters, self._loss_fn)
        result = self.model.undoing(lambda: on(borrowed, lambda part: part)(), largest)
        self._borrowing = True
        return result

    def _on_twin(self, twin: Twin, prepare: Callable[[IsolatedModel], Callable[[], _T]], training: bool) -> _T:
        if not all(id(parameter) in twin.copies for parameter in self.model.parameters.values()):
            raise TouchedOriginalModel  # `loss_fn` can reach a parameter outside the model only by a closure
        parameters = {name: twin.copies[id(parameter)] for name, parameter in self.model.parameters.items()}
        work = prepare(IsolatedModel(twin.model, parameters, twin.redirected(self._loss_fn)))
        functions = list(map(id, twin.functions))
        if self._proven.get(training) == functions:
            return without_drawing(work, self.model.device)
        if twin.is_bypassed(self._loss_fn):
            raise TouchedOriginalModel
        tripwire = _Tripwire({id(part) for part in (*twin.originals, *self.model.buffers().values())})
        try:
            result = without_drawing(lambda: with_settings(tripwire.settings(), work), self.model.device)
        except Exception as error:
            if isinstance(error, LPKError) or is_out_of_memory(error):
                raise
            raise TouchedOriginalModel from error  # perhaps it missed something; a real fault will come up again
        self._proven[training] = functions
        if self._only_calls is None:
            self._only_calls = type(self._loss_fn) is types.FunctionType
        return result


def _prepare(stand_in: IsolatedModel, original_of: Callable[[Any], Any], at: ModelValues, training: set[int]) -> None:
    """Give it its modes and values. `training` has the `id`s of the model's modules that are to be in that mode.

    A forward pass may write to a buffer, a small parameter or an embedding with `max_norm`, so those are copies.
    """
    named: dict[int, tuple[str, Tensor]] = {}
    largest: dict[int, float] = {}
    for prefix, module in stand_in.module.named_modules():
        original, path = original_of(module), f"{prefix}." if prefix else ""
        # The flag is set directly: `train()` can be overridden to do more, such as merging LoRA weights.
        vars(module)["training"] = is_training = id(original) in training
        renorms = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
        limit = math.inf if renorms else _TRAINING_TENSOR_BYTES if is_training else SMALL_TENSOR_BYTES
        for key, parameter in _torch.parameter_slots(module).items():
            if type(parameter) is nn.Parameter:  # not a quantized one
                named.setdefault(id(parameter), (path + key, parameter))
                largest[id(parameter)] = max(limit, largest.get(id(parameter), 0))
        slots, present = _torch.buffer_slots(module), _torch.buffer_slots(original)
        for key, buffer in slots.items():
            if (values := at.buffers.get(path + key, present.get(key, buffer))) is not None:
                slots[key] = values.detach().clone()
    named |= {id(parameter): (name, parameter) for name, parameter in stand_in.parameters.items()}
    for name, parameter in named.values():
        values = at.weights[name] if name in at.weights else original_of(parameter).detach()
        parameter.data = values.to(
            parameter.dtype, copy=values.nbytes <= largest.get(id(parameter), SMALL_TENSOR_BYTES)
        )
    for parameter in stand_in.parameters.values():  # one frozen in mid-run may still have steps in the momentum
        parameter.requires_grad_()
