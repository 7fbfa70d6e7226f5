"""Seeing the torch functions, module calls and backward passes of code that is left as it is.

Nothing is attached to the user's modules, so copying or pickling them is safe at any time.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lpk import _torch
from lpk._isolation.precision import at_full_precision
from lpk._restoring import Setting, restoring, with_settings

_T = TypeVar("_T")


class _Thread(threading.local):
    unobserved = False


_thread = _Thread()


class CallListener:
    """What an `Interceptor` calls. By default it changes nothing."""

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def enter_module(self, module: nn.Module, frame: FrameType) -> None:
        """A module is about to run in `frame`, with gradients on."""

    def wakes_for(self, module: nn.Module, args: Any) -> bool:
        """Whether the thread that calls `module` is the one to listen to, after `Interceptor.wait`."""
        return False

    def leave_module(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        """A module has returned, or raised; then `output` is None. It is not called after Ctrl-C."""

    def backward(self, run: Callable[[], None], roots: Any, retain_graph: bool, inputs: Any) -> None:
        run()


class Interceptor(TorchFunctionMode):
    """Passes on what this thread does to a listener, from `attach` to `detach`, except while it is paused.

    torch holds an attached interceptor for good, so the interceptor holds its listener weakly.
    """

    def __init__(self, listener: CallListener) -> None:
        super().__init__()
        self.attached = self._waiting = False
        self._listener, self._hook_key = weakref.ref(listener), _torch.new_hook_key()
        self._paused_in: FrameType | None = None
        self._thread = 0

    def attach(self) -> None:
        self.attached, self._waiting, self._thread = True, False, threading.get_ident()
        _torch.set_module_hooks(self._hook_key, (self._before_module, self._after_module))
        self._resume()

    def detach(self) -> None:
        self.attached, self._waiting, self._paused_in = False, False, None
        _torch.set_module_hooks(self._hook_key, None)
        _set_modes(_torch.function_modes())

    def wait(self) -> None:
        """From another thread: have the listener asked, at each module's call, whether to attach there."""
        self._waiting = True
        _torch.set_module_hooks(self._hook_key, (self._before_module, self._after_module))

    def during(self, work: Callable[[], _T]) -> _T:
        def attached() -> _T:
            self.attach()
            return work()

        return restoring(self.detach, attached)

    def pause(self, frame: FrameType) -> None:
        """See nothing until `attach`, or until a module is called after `frame` has ended."""
        if self.attached:
            self._paused_in = frame
            _set_modes([mode for mode in _torch.function_modes() if mode is not self])

    def _resume(self) -> None:
        _set_modes([*(mode for mode in _torch.function_modes() if mode is not self), self])
        self._paused_in = None

    def _before_module(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or (listener := self._listener()) is None:
            return
        if self._waiting and not _thread.unobserved and torch.is_grad_enabled() and listener.wakes_for(module, args):
            self.attach()
        if self._paused_in is not None:
            if _thread.unobserved or threading.get_ident() != self._thread or _torch.is_running(self._paused_in):
                return
            self._resume()
        if self not in _torch.function_modes():
            return
        if torch.is_grad_enabled():
            listener.enter_module(module, _torch.caller_frame())
        else:  # Any mode turns off the fused inference paths of attention, which would change validation results.
            self.pause(_torch.caller_frame())

    def _after_module(self, module: nn.Module, args: Any, *kwargs_and_output: Any) -> None:
        if torch.compiler.is_compiling() or (listener := self._listener()) is None:
            return
        returned = len(kwargs_and_output) == 2  # after an exception, torch calls the hook without the keywords
        if self._paused_in is None:
            if self in _torch.function_modes():
                listener.leave_module(module, args, *(kwargs_and_output if returned else ({}, None)))
        elif self._paused_in is _torch.caller_frame():
            self._resume()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not self.attached or (listener := self._listener()) is None:
            return function(*args, **kwargs)
        if function is F.multi_head_attention_forward:
            return self._looking_into(function, args, kwargs)
        if function is Tensor.backward or function is _torch.autograd_backward:
            return self._backward(args, kwargs)
        return listener.call(function, args, kwargs)

    def _looking_into(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """torch takes a mode off the stack while the mode handles a function."""
        modes = _torch.function_modes()
        opened = functools.partial(_torch.without_dispatch(function), *args, **kwargs)
        return with_settings([Setting(_torch.set_function_modes, modes, [*modes, self])], opened)

    def _backward(self, args: Any, kwargs: dict[str, Any]) -> None:
        """Activation checkpointing runs forward passes in here, so every interceptor goes on seeing."""
        kwargs = {"grad_tensors" if name == "gradient" else name: value for name, value in kwargs.items()}
        retain_graph = kwargs.get("retain_graph")
        retain_graph = bool(kwargs.get("create_graph") if retain_graph is None else retain_graph)
        opened = functools.partial(self._looking_into, _torch.autograd_backward, args, kwargs)
        run = functools.partial(with_settings, _torch.dispatching_backward(), opened)
        for mode in (self, *reversed(_torch.function_modes())):
            if isinstance(mode, Interceptor):
                run = mode.around_backward(run, args[0], retain_graph, kwargs.get("inputs"))
        run()

    def around_backward(self, run: Any, roots: Any, retain_graph: bool, inputs: Any) -> Any:
        listener = self._listener()
        if listener is None or not self.attached:
            return run
        return functools.partial(listener.backward, run, roots, retain_graph, inputs)


def _set_modes(modes: list[Any]) -> None:
    """An interceptor that was detached while it was off the stack has been put back by torch; it goes now."""
    _torch.set_function_modes([mode for mode in modes if not isinstance(mode, Interceptor) or mode.attached])


def autocast_settings(device: torch.device, dtype: torch.dtype | None) -> list[Setting]:
    """Autocast to `dtype`, or off for None. Its cache is off too: lpk's tensors change their values in place."""
    kind, enabled = device.type, torch.is_autocast_enabled(device.type)
    settings = [
        Setting(functools.partial(torch.set_autocast_enabled, kind), enabled, dtype is not None),
        Setting(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled(), False),
    ]
    if dtype is not None:
        settings.append(
            Setting(functools.partial(torch.set_autocast_dtype, kind), torch.get_autocast_dtype(kind), dtype)
        )
    return settings


def unobserved(work: Callable[[], _T], device: torch.device) -> _T:
    """The setting of all of lpk's own work: hidden from every interceptor, without gradients or reduced precision."""
    modes = _torch.function_modes()
    settings = [
        Setting(_set_modes, modes, [mode for mode in modes if not isinstance(mode, Interceptor)]),
        Setting(functools.partial(setattr, _thread, "unobserved"), _thread.unobserved, True),
        Setting(torch.set_grad_enabled, torch.is_grad_enabled(), False),
    ]
    if torch.is_autocast_enabled(device.type):
        settings += autocast_settings(device, None)
    if torch.is_inference_mode_enabled():  # tensors made in it could not be changed or differentiated later
        return with_settings(settings[:1], lambda: torch.inference_mode(False)(unobserved)(work, device))
    return with_settings(settings, lambda: at_full_precision(work, device))
