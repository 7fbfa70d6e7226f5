"""Every private name of torch's that lpk uses, and every global patch, each with its reason.

Check this file against torch's source when raising the pinned version. No other file may do either.
"""

import copy
import functools
import random
import sys
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.nn.modules import module as module_internals
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.data.dataloader import _BaseDataLoaderIter
from torch.utils.hooks import RemovableHandle

from lpk._restoring import Setting, with_settings

# Function modes. The public `with mode:` needs a block, and a tracker listens between blocks of the user's code.

function_modes: Callable[[], list[Any]] = _get_current_function_mode_stack
# Inside it, looking at a tensor is not itself a torch function for the modes further down.
NoFunctionModes = torch._C.DisableTorchFunction


def set_function_modes(modes: Sequence[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        _pop_mode()
    for mode in modes:
        _push_mode(mode)


@functools.cache
def without_dispatch(function: Any) -> Callable[..., Any]:
    """A copy of a Python function of torch's that a mode can see into. Otherwise it is one opaque call."""
    namespace = {**function.__globals__, "has_torch_function": lambda _: False}
    opened = types.FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)
    opened.__kwdefaults__ = function.__kwdefaults__
    return opened


autograd_backward = torch.autograd.backward


def dispatching_backward() -> list[Setting]:
    """Global patch for torch 2.6, where no mode sees `autograd.backward`. Reentrant checkpoints call it."""
    if "handle_torch_function" in autograd_backward.__code__.co_names:
        return []

    def dispatching(*args: Any, **kwargs: Any) -> Any:
        if not function_modes():
            return autograd_backward(*args, **kwargs)
        return torch.overrides.handle_torch_function(autograd_backward, (), *args, **kwargs)

    return [Setting(functools.partial(setattr, torch.autograd, "backward"), torch.autograd.backward, dispatching)]


# Tensors and the autograd graph.


def version(tensor: Tensor) -> int:
    """Counts changes in place, except those made through `.data` or by a fused optimizer."""
    return tensor._version


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def gradient_hooks(parameter: Tensor) -> dict[int, Any] | None:
    """The hooks from `register_hook`, which also fire in `autograd.grad`."""
    return parameter._backward_hooks


def alias_of(parameter: Tensor) -> Tensor:
    """A new leaf of the same class on the same memory, without hooks or gradient."""
    alias = Tensor._make_subclass(type(parameter), parameter.detach(), parameter.requires_grad)
    vars(alias).update(vars(parameter))
    return alias


def norms(tensors: list[Tensor], order: int = 2) -> list[Tensor]:
    """One kernel launch for all of them."""
    return list(torch._foreach_norm(tensors, order))


# Functions that torch's own modules and transformers call, and that have no public name for a mode to see.
GROUPED_PRODUCTS = [torch._grouped_mm] if hasattr(torch, "_grouped_mm") else []
weight_norm = torch._weight_norm


def edge_shape(edge: Sequence[Any]) -> Sequence[int]:
    """`edge` begins with a node and the number of one of its outputs."""
    return edge[0]._input_metadata[edge[1]].shape


def output_dtypes(node: Any) -> list[torch.dtype]:
    return [output.dtype for output in node._input_metadata]


def saved(node: Any, argument: str) -> Any:
    """An argument of the node's function, or None. Never ask for a tensor: that would run a checkpoint again."""
    return getattr(node, f"_saved_{argument}", None)


def saved_axes(node: Any, argument: str, axes: int) -> list[int]:
    """Counted from 0. torch hands back a negative number as an unsigned one."""
    value = saved(node, argument)
    numbers = [value] if isinstance(value, int) else value or ()
    return [(number - 2**64 if number >= 2**63 else number) % axes for number in numbers]


def edge_order(edge: GradientEdge) -> int:
    """Grows with the time at which the forward pass made the node."""
    return edge.node._sequence_nr()


# Modules.

BatchNorm = nn.modules.batchnorm._BatchNorm
LossModule = nn.modules.loss._Loss
# The attributes in which every module keeps its parameters, buffers, children and hooks.
REGISTRIES = frozenset(name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set))
CONTENTS = frozenset({"_parameters", "_buffers", "_modules"})


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, Tensor | None]:
    """Writing here replaces a buffer without the registration hooks of `setattr`."""
    return module._buffers


def is_compiled(module: nn.Module) -> bool:
    wrapped = "_orig_mod" in module._modules or module._compiled_call_impl is not None
    return wrapped or isinstance(module, torch.jit.ScriptModule)


def new_hook_key() -> int:
    return RemovableHandle(OrderedDict()).id


def set_module_hooks(key: int, hooks: tuple[Callable[..., Any], Callable[..., Any]] | None) -> None:
    """Global patch: call `hooks` before and after every module, also one that raises; None removes them.

    Hooks on the user's own modules would be copied and pickled with them. torch's public functions for global ones
    cannot be repeated after an interrupt, and their `remove` leaves an entry behind.
    """
    tables: tuple[Any, ...] = (
        module_internals._global_forward_pre_hooks,
        module_internals._global_forward_hooks_with_kwargs,
        module_internals._global_forward_hooks_always_called,
        module_internals._global_forward_hooks,
    )
    if hooks is None:
        for table in reversed(tables):
            table.pop(key, None)
    else:
        for table, value in zip(tables, (hooks[0], True, True, hooks[1]), strict=True):
            table[key] = value


# Optimizers and loaders.

_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__


def running_steps(optimizer: Optimizer) -> list[types.FrameType]:
    """The calls of `optimizer.step` under way, innermost first: two if a subclass calls `super().step()`.

    Counting hooks cannot tell, since torch calls none when a step raises.
    """
    frames, frame = [], caller_frame()
    while frame is not None:
        if frame.f_code is _STEP_WRAPPER and frame.f_locals["args"][0] is optimizer:
            frames.append(frame)
        frame = frame.f_back  # type: ignore[assignment]
    return frames


def move_hook(handle: RemovableHandle, last: bool) -> None:
    """Make a step hook the last or the first. torch calls them in the order of registration."""
    hooks = handle.hooks_dict_ref()
    if hooks and handle.id in hooks:
        hooks.move_to_end(handle.id, last)


def muon_rate(group: dict[str, Any], shape: torch.Size) -> float:
    """The learning rate as Muon adjusts it to a parameter's shape."""
    return sys.modules["torch.optim._muon"]._adjust_lr(float(group["lr"]), group["adjust_lr_fn"], shape)


def orthogonalized(direction: Tensor, group: dict[str, Any]) -> Tensor:
    """By Muon's own iteration, whose rounding in bfloat16 nothing else would repeat. It may write to `direction`."""
    iterate = sys.modules["torch.optim._muon"]._zeropower_via_newtonschulz
    return iterate(direction, group["ns_coefficients"], group["ns_steps"], group["eps"])


# The first thing that torch's functions for clipping do with their limit. No mode sees those functions themselves.
CLAMPS = frozenset({torch.clamp, Tensor.clamp_, torch._foreach_clamp_min_})


def running_clip() -> dict[str, Any] | None:
    """The variables of a call of `clip_grads_with_norm_` or `clip_grad_value_` that the caller is in.

    `clip_grad_norm_` calls the first, and so does accelerate.
    """
    frame: types.FrameType | None = caller_frame()
    for _ in range(12):
        if frame is None:
            break
        if frame.f_code.co_name in ("_clip_grads_with_norm_", "clip_grad_value_") and frame.f_globals is vars(
            clip_grad
        ):
            return frame.f_locals
        frame = frame.f_back
    return None


class IteratorListener(NamedTuple):
    """`begin()` is called as a pass begins. Its result gets each index with what `collate_fn` made of it, and two
    Nones at the end. The loop gets `unwrap` of that.
    """

    collate_fn: Any
    begin: Callable[[], Callable[[Any, Any], None]]
    unwrap: Callable[[Any], Any]


def listen_to_iterators(loader: Any, listener: IteratorListener | None) -> None:
    """Patch of one loader and its iterators, since nothing public says which index a batch was made from.

    Samplers stay as they are: a stateful loader saves and restores them by their types.
    """
    vars(loader).pop("_get_iterator", None)
    if listener is not None:
        vars(loader)["_get_iterator"] = functools.partial(_new_iterator, loader, listener)
    kept = loader._iterator  # by persistent workers, or a stateful loader
    if kept is not None and (listener is None or loader.persistent_workers or not kept._num_yielded):
        _attach(kept, listener)


def _attach(iterator: Any, listener: IteratorListener | None) -> None:
    if listener is not None and not isinstance(iterator, _Reporting):
        iterator.__class__, iterator.lpk_unwrap = _reporting(iterator.__class__), listener.unwrap
    if isinstance(iterator, _Reporting):
        iterator.lpk_begin = listener and listener.begin
        if listener is not None and not iterator._num_yielded:
            iterator.lpk_report = listener.begin()


def _new_iterator(loader: Any, listener: IteratorListener) -> Any:
    """Workers are sent their first indices while it is being made, so the class is patched for that long."""
    base: Any = _BaseDataLoaderIter
    settings = [
        Setting(functools.partial(setattr, base, "_next_index"), base._next_index, _noting_next_index),
        Setting(functools.partial(vars(loader).__setitem__, "collate_fn"), loader.collate_fn, listener.collate_fn),
    ]
    iterator = with_settings(settings, lambda: type(loader)._get_iterator(loader))
    _attach(iterator, listener)
    iterator.lpk_report = listener.begin()  # a resumed one has yielded before
    return iterator


def _noting_next_index(iterator: Any) -> Any:
    index = next(iterator._sampler_iter)
    asked = vars(iterator).setdefault("lpk_asked", deque())
    asked.append(index.clone() if isinstance(index, Tensor) else copy.copy(index))  # a sampler may reuse its list
    return index


class _Reporting:
    """Mixed into the class of a DataLoader's iterator."""

    lpk_begin: Any = None
    lpk_report: Any = None
    _num_yielded: int
    _next_index = _noting_next_index

    def _reset(self: Any, *args: Any, **kwargs: Any) -> None:
        self.lpk_report = self.lpk_begin and self.lpk_begin()
        super()._reset(*args, **kwargs)  # type: ignore[misc]

    def _next_data(self: Any) -> Any:
        report = self.lpk_report or (lambda index, result: None)
        try:
            result = super()._next_data()  # type: ignore[misc]
        except StopIteration:
            report(None, None)
            raise
        asked, later = vars(self).get("lpk_asked", deque()), self._send_idx - self._rcvd_idx if self._num_workers else 0
        while len(asked) > later + 1:  # those were skipped on resuming, or raised
            asked.popleft()
        report(asked.popleft() if len(asked) > later else None, result)
        return self.lpk_unwrap(result)


@functools.cache
def _reporting(iterator_class: type) -> type:
    return type(iterator_class.__name__, (_Reporting, iterator_class), {})


def caller_frame() -> types.FrameType:
    """The frame that called the function which asks."""
    return sys._getframe(2)


def is_running(frame: types.FrameType) -> bool:
    """Whether this thread is inside `frame`. After Ctrl-C, torch calls no hook to say that a module has ended."""
    current: types.FrameType | None = sys._getframe(1)
    while current is not None and current is not frame:
        current = current.f_back
    return current is frame


# Global patches for the length of one of lpk's own passes. Other threads see `uncompiled`, the precision
# and cuDNN's switch too, and otherwise go on as before.


def direct_checkpoints() -> Setting:
    """`autograd.grad` cannot see through a reentrant checkpoint, so its function is called directly."""
    checkpoint: Any = CheckpointFunction
    thread, usual = threading.get_ident(), checkpoint.apply

    def apply(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        return function(*args) if threading.get_ident() == thread else usual(function, preserve_rng_state, *args)

    def write(value: Any) -> None:
        if value is not None:
            checkpoint.apply = value
        elif "apply" in vars(checkpoint):
            del checkpoint.apply

    return Setting(write, vars(checkpoint).get("apply"), staticmethod(apply))


def uncompiled() -> list[Setting]:
    """A compiled helper inside the model allows only one backward pass. None exists unless dynamo is loaded."""
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    return [] if dynamo is None else [Setting(dynamo._set_stance, dynamo._stance, dynamo.DynamoStance("force_eager"))]


class PrecisionSwitch(NamedTuple):
    """Says how float32 is multiplied: in `full` or, as by TensorFloat-32, with fewer bits.

    `operation` is "matmul", "conv" or "rnn", or None for a switch that those follow until they are set themselves.
    """

    read: Callable[[], Any]
    write: Callable[[Any], object]
    full: Any
    operation: str | None


@functools.cache
def precision_switches(device_type: str) -> list[PrecisionSwitch]:
    """The older switches come first, and then the more general.

    torch's older getters raise once a newer switch disagrees with them, so those are set only if the user has set one.
    """

    def unless_mixed(read: Callable[[], Any], write: Callable[[Any], object], full: Any) -> PrecisionSwitch:
        def value() -> Any:
            try:
                return read()
            except RuntimeError:
                return full

        return PrecisionSwitch(value, write, full, None)

    matmul = unless_mixed(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest")
    cudnn = unless_mixed(torch._C._get_cudnn_allow_tf32, torch._C._set_cudnn_allow_tf32, False)
    older = {"cuda": [(matmul, "matmul"), (cudnn, "conv"), (cudnn, "rnn")], "cpu": [(matmul, "matmul")]}
    if device_type not in older or not hasattr(torch._C, "_get_fp32_precision_getter"):  # before torch 2.9
        return [switch._replace(operation=operation) for switch, operation in older.get(device_type, ())]

    def newer(backend: str, operation: str) -> PrecisionSwitch:
        read, write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
        own = functools.partial(read, backend, operation), functools.partial(write, backend, operation)
        return PrecisionSwitch(*own, "ieee", None if operation == "all" else operation)

    backend = "cuda" if device_type == "cuda" else "mkldnn"
    switches = [newer("generic", "all"), *(newer(backend, name) for name in ("all", "matmul", "conv", "rnn"))]
    return [switch for switch, _ in older[device_type]] + switches


def without_cudnn() -> Setting:
    """cuDNN refuses the backward pass of a recurrent layer in eval mode."""
    return Setting(torch._C._set_cudnn_enabled, torch.backends.cudnn.enabled, False)


def unfused_recurrence(model: nn.Module) -> list[Setting]:
    """The fused kernels of recurrent layers have no second derivative."""
    if not any(isinstance(module, nn.RNNBase) for module in model.modules()):
        return []
    return [without_cudnn(), Setting(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled(), False)]


@functools.cache
def _drawing_functions(module: types.ModuleType, generator: type) -> list[str]:
    return [name for name in module.__all__ if name.islower() and callable(getattr(generator, name, None))]


def diverted_random_numbers() -> list[Setting]:
    """Serve this thread's calls of `random.x()` and `numpy.random.x()` from copies of their generators."""
    thread = threading.get_ident()

    def divert(module: types.ModuleType, generator: type, get_state: str, set_state: str) -> Setting:
        usual = {name: vars(module)[name] for name in _drawing_functions(module, generator)}
        copies: list[Any] = []

        def draw(name: str, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return usual[name](*args, **kwargs)
            if not copies:
                copies.append(generator(0))
                getattr(copies[0], set_state)(usual[get_state]())
            return getattr(copies[0], name)(*args, **kwargs)

        return Setting(vars(module).update, usual, {name: functools.partial(draw, name) for name in usual})

    return [
        divert(random, random.Random, "getstate", "setstate"),
        divert(np.random, np.random.RandomState, "get_state", "set_state"),
    ]
