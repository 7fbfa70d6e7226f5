"""Seeing the torch functions, module calls and backward passes of code that is left as it is.

Nothing is attached to the user's modules, so copying or pickling them is safe at any time.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lpk import _torch
from lpk._interrupts import interruptible, uninterrupted
from lpk._isolation.own_work import ListeningMode, in_own_work, set_modes, with_modes
from lpk._torch import patches

# Calls that only look at a tensor, or mark a place for the profiler. They are most of all calls, and nothing to a listener.
_PROPERTIES = "shape", "dtype", "device", "ndim", "layout", "requires_grad", "grad", "is_cuda", "is_nested", "is_sparse"
_LOOKS = {getattr(Tensor, name).__get__ for name in _PROPERTIES} | {Tensor.grad.__set__}  # type: ignore[union-attr]
_LOOKS |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_contiguous, Tensor.is_floating_point}
_LOOKS |= _torch.PROFILER_MARKS


class CallListener:
    """What an `Interceptor` tells of the code that it sees. By default it changes nothing."""

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a torch function, and return its result."""
        return function(*args, **kwargs)

    def enter_module(self, module: nn.Module, frame: FrameType) -> None:
        """A module is about to run in `frame`, with gradients on."""

    def skip_module(self, module: nn.Module) -> None:
        """A module is about to run without gradients, and nothing inside it will be seen."""

    def wakes_for(self, module: nn.Module, args: Any) -> bool:
        """Whether the thread that calls `module` is the one to listen to, after `Interceptor.wait`."""
        return False

    def leave_module(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        """A module has returned, or raised; then `output` is None. It is not called after Ctrl-C."""

    def backward_pass(self, roots: Any, retain_graph: bool, inputs: Any) -> AbstractContextManager[None]:
        """The block in which a `backward()` with these arguments is to run."""
        return nullcontext()


@contextmanager
def listening(listener: CallListener) -> Iterator[None]:
    """A block whose torch functions and module calls go to `listener`."""
    with uninterrupted():
        (interceptor := Interceptor(listener)).attach()
        try:
            yield
        finally:
            interceptor.detach()


class Interceptor(ListeningMode):
    """Passes on what this thread does to a listener, from `attach` to `detach`, except while it is paused.

    torch holds an attached interceptor for good, so the interceptor holds its listener weakly.
    """

    def __init__(self, listener: CallListener) -> None:
        super().__init__()
        self._listener, self._waiting, self._thread = weakref.ref(listener), False, 0
        self._paused_in: FrameType | None = None
        self._forward_modes: list[Any] = []  # those above this one in the last forward pass

    @uninterrupted()
    def attach(self) -> None:
        """Listen to this thread, from beneath the user's own modes: leaving a `with mode:` takes off the top one."""
        self.attached, self._waiting, self._paused_in, self._thread = True, False, None, threading.get_ident()
        patches.set_module_hooks(self, (self._before_module, self._after_module))
        modes = [mode for mode in _torch.function_modes() if mode is not self]
        modes.insert(1 if modes and modes[0] is _torch.default_device_mode() else 0, self)
        set_modes(modes)

    @uninterrupted()
    def detach(self) -> None:
        self.attached, self._waiting, self._paused_in = False, False, None
        patches.set_module_hooks(self, None)
        set_modes(_torch.function_modes())

    def wait(self) -> None:
        """From another thread: have the listener asked, at each module's call, whether to attach there."""
        self._waiting = True
        patches.set_module_hooks(self, (self._before_module, self._after_module))

    @uninterrupted()
    def pause(self, frame: FrameType) -> None:
        """See nothing until `attach`, or until a module is called after `frame` has ended."""
        if self.attached:
            self._paused_in = frame
            set_modes([mode for mode in _torch.function_modes() if mode is not self])

    def _before_module(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or (listener := self._listener()) is None:
            return
        may_train = torch.is_grad_enabled() and not _torch.is_jit_tracing()
        if self._waiting and may_train and not in_own_work() and listener.wakes_for(module, args):
            self.attach()
        if self._paused_in is not None:
            if in_own_work() or threading.get_ident() != self._thread or _torch.is_running(self._paused_in):
                return
            self.attach()
        if self not in (modes := _torch.function_modes()):
            return
        if may_train:
            self._forward_modes = [] if modes[-1] is self else modes[modes.index(self) + 1 :]
            listener.enter_module(module, _torch.caller_frame())
        else:  # Any mode turns off the fused inference paths of attention, and gets into what `jit.trace` records.
            self.pause(_torch.caller_frame())
            if not _torch.is_jit_tracing():
                listener.skip_module(module)

    def _after_module(self, module: nn.Module, args: Any, *kwargs_and_output: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or (listener := self._listener()) is None:
            return
        if self._paused_in is None:
            if self in _torch.function_modes():
                has_raised = not kwargs_and_output[1:]  # torch then calls the hook without the keywords
                listener.leave_module(module, args, *(({}, None) if has_raised else kwargs_and_output))
        elif self._paused_in is _torch.caller_frame():
            self.attach()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or function in _LOOKS:
            return function(*args, **kwargs)
        if _torch.is_jit_tracing() or not self.attached or (listener := self._listener()) is None:
            return function(*args, **kwargs)
        if function is F.multi_head_attention_forward:
            return self._looking_into(function, args, kwargs, _torch.function_modes())
        if function is Tensor.backward or function is patches.autograd_backward:
            return self._backward(args, kwargs)
        return listener.call(function, args, kwargs)

    def _looking_into(self, function: Any, args: Any, kwargs: dict[str, Any], below: list[Any]) -> Any:
        """Run `function` and see the calls inside it. While a mode handles one, torch leaves only the modes `below`."""
        with with_modes([*below, self]), interruptible():
            return _torch.without_dispatch(function)(*args, **kwargs)

    def _backward(self, args: Any, kwargs: dict[str, Any]) -> None:
        """Run a backward pass for every tracker's listener. They go on seeing: checkpoints run forward in here."""
        kwargs = {"grad_tensors" if name == "gradient" else name: kwargs[name] for name in kwargs}
        retain_graph = kwargs.get("retain_graph")
        retain_graph = bool(kwargs.get("create_graph") if retain_graph is None else retain_graph)
        # The listeners may repeat the forward pass, and need the user's modes for that.
        below, above = _torch.function_modes(), [m for m in self._forward_modes if not isinstance(m, ListeningMode)]
        with with_modes([*below, *above]), ExitStack() as stack:
            for mode in (*below, self):
                if isinstance(mode, Interceptor) and mode.attached and (listener := mode._listener()) is not None:
                    stack.enter_context(listener.backward_pass(args[0], retain_graph, kwargs.get("inputs")))
            with patches.backward_seen_by_modes:
                self._looking_into(patches.autograd_backward, args, kwargs, below)
