"""Every private name of torch's that lpk uses, with its reason. No file outside this package may use one.

Check this package against torch's source when raising the pinned version. `patches.py` and `lookups.py` have the
global patches.
"""

import functools
import operator
import sys
import traceback
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lpk._errors import LPKError


def private(path: str, needed_for: str) -> Any:
    """The object at `torch.<path>`. If this torch has none, a function that refuses whatever calls it."""

    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise LPKError(
            f"This torch ({torch.__version__}) has no torch.{path}, which lpk needs {needed_for}. Upgrade lpk, or "
            "install an earlier torch."
        )

    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return refuse


# Function modes. The public `with mode:` needs a block, and a tracker listens between blocks of the user's code.

_TO_FOLLOW = "to follow a model's passes"
mode_count: Callable[[], int] = private("_C._len_torch_function_stack", _TO_FOLLOW)
_mode_at = private("_C._get_function_stack_at", _TO_FOLLOW)
_pop_mode = private("_C._pop_torch_function_stack", _TO_FOLLOW)
_push_mode = private("_C._push_on_torch_function_stack", _TO_FOLLOW)
# Inside it, looking at a tensor is not itself a torch function for the modes further down.
NoFunctionModes = private("_C.DisableTorchFunction", _TO_FOLLOW)
# These run for every torch function or block of lpk's, and their public wrappers cost several times as much.
is_jit_tracing: Callable[[], bool] = private("_C._is_tracing", _TO_FOLLOW)
set_grad_enabled: Callable[[bool], None] = private("_C._set_grad_enabled", _TO_FOLLOW)


def function_modes() -> list[Any]:
    """This thread's stack of function modes. The first is at the bottom, and is the last to see a call."""
    return [*map(_mode_at, range(mode_count()))]


def replace_function_modes(present: Sequence[Any], modes: Sequence[Any]) -> None:
    """Put `modes` in place of this thread's stack of function modes, which is now `present`."""
    for _ in present:
        _pop_mode()
    for mode in modes:
        _push_mode(mode)


def default_device_mode() -> Any:
    """The mode of `torch.set_default_device`, or None. torch insists on finding it at the bottom of the stack."""
    return getattr(getattr(torch, "_GLOBAL_DEVICE_CONTEXT", None), "device_context", None)


@functools.cache
def without_dispatch(function: Any) -> Callable[..., Any]:
    """A copy of a Python function of torch's that a mode can see into. Otherwise it is one opaque call."""
    namespace = {**function.__globals__, "has_torch_function": lambda _: False}
    opened = types.FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)
    opened.__kwdefaults__ = function.__kwdefaults__
    return opened


# Tensors and the autograd graph.

# Functions that torch's own modules and transformers call, and that have no public name for a mode to see.
GROUPED_PRODUCTS = [private("_grouped_mm", "for grouped products")]
weight_norm = private("_weight_norm", "for weight norm")
_run_backward = private("autograd.graph._engine_run_backward", "to take gradients")
_foreach_norm = private("_foreach_norm", "to compare weights and gradients between steps")


# The number of a tensor's changes in place, without those made through `.data` or by a fused optimizer.
version: Callable[[Tensor], int] = operator.attrgetter("_version")
# The tensor of which one is a view, if it is one.
view_base: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
# What an optimizer's `step` and `zero_grad` call to mark themselves for the profiler.
PROFILER_MARKS = {
    torch.ops.profiler._record_function_enter_new,
    torch.ops.profiler._record_function_exit._RecordFunction,
}


def gradient_hooks(parameter: Tensor) -> dict[int, Any] | None:
    """The hooks from `register_hook`, which also fire in `autograd.grad`."""
    return parameter._backward_hooks


def have_hooks(parameters: Sequence[Tensor]) -> bool:
    return any(map(operator.attrgetter("_backward_hooks"), parameters))


def alias_of(parameter: Tensor) -> Tensor:
    """A new leaf of the same class on the same memory, without hooks or gradient."""
    alias = Tensor._make_subclass(type(parameter), parameter.detach(), parameter.requires_grad)
    vars(alias).update(vars(parameter))
    return alias


def norms(tensors: list[Tensor], order: int = 2) -> list[Tensor]:
    """The norm of each tensor, from one kernel launch."""
    return list(_foreach_norm(tensors, order))


def edge_shape(edge: Sequence[Any]) -> Sequence[int]:
    """The shape of the gradient at `edge`, which begins with a node and the number of one of its outputs."""
    return edge[0]._input_metadata[edge[1]].shape


def output_dtypes(node: Any) -> list[torch.dtype]:
    return [output.dtype for output in node._input_metadata]


# For a node, what it knows of each of its outputs: their `shape` and `dtype`.
outputs_of: Callable[[Any], Sequence[Any]] = operator.attrgetter("_input_metadata")


def saved(node: Any, argument: str) -> Any:
    """An argument of the node's function, or None. To ask for a tensor would run a checkpoint again."""
    return getattr(node, f"_saved_{argument}", None)


def saved_arguments(node_type: type, arguments: Sequence[str]) -> tuple[list[str], Callable[[Any], Any]]:
    """Those of these `arguments` that such nodes keep of their function, and what reads them all at once.

    That gives a tuple which begins with the node's class twice, since `attrgetter` makes no tuple of one.
    """
    kept = [argument for argument in arguments if hasattr(node_type, f"_saved_{argument}")]
    return kept, operator.attrgetter("__class__", "__class__", *(f"_saved_{argument}" for argument in kept))


def axes_named(value: int | Sequence[int] | None, axes: int) -> list[int]:
    """The axes that a saved argument names, counted from 0. torch hands back a negative number as an unsigned one."""
    numbers = [value] if isinstance(value, int) else value or ()
    return [(number - 2**64 if number >= 2**63 else number) % axes for number in numbers]


def gradients_at(edges: Sequence[GradientEdge], output: Tensor, weights: Tensor) -> Sequence[Tensor | None]:
    """`autograd.grad` of one `output`, keeping the graph. That function takes longer to check its arguments."""
    return _run_backward((output,), (weights,), True, False, tuple(edges), True, accumulate_grad=False)


def edge_order(edge: GradientEdge) -> int:
    """A number that grows with the time at which the forward pass made the edge's node."""
    return edge.node._sequence_nr()


# Modules.

BatchNorm: Any = nn.BatchNorm1d.__base__
LossModule: Any = nn.MSELoss.__base__
# The attributes in which every module keeps its parameters, buffers, children and hooks.
REGISTRIES = frozenset(name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set))
STATE_DICT_HOOKS = frozenset(name for name in REGISTRIES if "state_dict" in name)
FORWARD_HOOKS = "_forward_pre_hooks", "_forward_hooks"


def synchronizes(module: nn.Module) -> bool:
    """Whether `module` exchanges its statistics with other ranks while it is in training mode."""
    if not (isinstance(module, nn.SyncBatchNorm) and dist.is_available() and dist.is_initialized()):
        return False
    return dist.get_world_size(module.process_group) > 1


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def child_slots(module: nn.Module) -> dict[str, Any]:
    return module._modules


def buffer_slots(module: nn.Module) -> dict[str, Any]:
    """The dict of a module's own buffers. Writing there replaces one without the registration hooks of `setattr`."""
    return module._buffers


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def inside_compiled(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` wrapped in `module`, if it is such a wrapper."""
    return module._modules.get("_orig_mod")


# Optimizers.

_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__
# The first thing that torch's functions for clipping do with their limit. No mode sees those functions themselves.
CLAMPS = frozenset({torch.clamp, Tensor.clamp_, private("_foreach_clamp_min_", "to see clipping")})


def running_steps(optimizer: Optimizer) -> list[types.FrameType]:
    """The calls of `optimizer.step` under way, innermost first: two if a subclass calls `super().step()`.

    Counting hooks cannot tell, since torch calls none when a step raises.
    """
    frame: Any = caller_frame()
    steps = []
    while frame is not None:
        if frame.f_code is _STEP_WRAPPER and frame.f_locals["args"][0] is optimizer:
            steps += [frame]
        frame = frame.f_back
    return steps


def step_hooks(optimizer: Optimizer) -> dict[int, Any] | None:
    """The table of the hooks that run before a step. None if `Optimizer.__init__` was never called."""
    return vars(optimizer).get("_optimizer_step_pre_hooks")


def calls_step_hooks(optimizer: Optimizer) -> bool:
    """Whether `Optimizer.__init__` has wrapped the `step` of this class, so that it calls the hooks."""
    return getattr(type(optimizer).step, "hooked", False)


def move_hook(handle: RemovableHandle, last: bool) -> None:
    """Make a step hook the last or the first. torch calls them in the order of registration."""
    hooks = handle.hooks_dict_ref()
    if hooks and handle.id in hooks:
        hooks.move_to_end(handle.id, last)


def muon_rate(group: dict[str, Any], shape: torch.Size) -> float:
    """The learning rate as Muon adjusts it to a parameter's shape."""
    return sys.modules["torch.optim._muon"]._adjust_lr(float(group["lr"]), group["adjust_lr_fn"], shape)


def orthogonalized(direction: Tensor, group: dict[str, Any]) -> Tensor:
    """`direction` after Muon's own iteration, whose rounding in bfloat16 nothing else repeats. It may be written to."""
    iterate = sys.modules["torch.optim._muon"]._zeropower_via_newtonschulz
    return iterate(direction, group["ns_coefficients"], group["ns_steps"], group["eps"])


def running_clip() -> dict[str, Any] | None:
    """The variables of a call of `clip_grads_with_norm_` or `clip_grad_value_` that the caller is in.

    `clip_grad_norm_` calls the first, and so does accelerate.
    """
    for frame, _ in traceback.walk_stack(caller_frame()):
        is_clip = frame.f_code.co_name in ("_clip_grads_with_norm_", "clip_grad_value_")
        if is_clip and frame.f_globals is vars(nn.utils.clip_grad):
            return frame.f_locals
    return None


# The call stack. After an exception that is no Exception, torch calls no hook to say that a module or a step has ended.


# The frame that called the function which asks.
caller_frame: Callable[[], types.FrameType] = functools.partial(sys._getframe, 1)


def is_running(frame: types.FrameType) -> bool:
    """Whether this thread is inside `frame`."""
    current: types.FrameType | None = caller_frame()
    while current is not None and current is not frame:
        current = current.f_back
    return current is frame
