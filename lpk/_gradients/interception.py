"""Seeing the torch functions, module calls and backward passes of code that is left as it is.

Nothing is attached to the user's modules, so copying or pickling them is safe at any time.
"""

import functools
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils.hooks import RemovableHandle


@functools.cache
def _opened(function: Any) -> Callable[..., Any]:
    """A Python function of torch's without its own dispatch, so that the calls inside it are seen instead."""
    namespace = {**function.__globals__, "has_torch_function": lambda _: False}
    opened = types.FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)
    opened.__kwdefaults__ = function.__kwdefaults__
    return opened


def _replace_modes(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        _pop_mode()
    for mode in modes:
        _push_mode(mode)


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide lpk's own work from every interceptor."""
    modes = _get_current_function_mode_stack()
    _replace_modes([mode for mode in modes if not isinstance(mode, Interceptor)])
    try:
        yield
    finally:
        _replace_modes(modes)


class Interceptor(TorchFunctionMode):
    """Calls the methods that a subclass overrides, from `attach` to `detach`."""

    def __init__(self) -> None:
        super().__init__()
        self._handles: list[RemovableHandle] = []
        self._inference: nn.Module | None = None

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def enter_module(self, module: nn.Module) -> None:
        """A module is about to run, with gradients on."""

    def leave_module(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        """A module has returned, or raised; then `output` is None."""

    @contextmanager
    def backward(self, retain_graph: bool, inputs: Any) -> Iterator[None]:
        yield

    def attach(self) -> None:
        if not self._handles:
            self._handles = [
                module_hooks.register_module_forward_pre_hook(self._before_module),
                module_hooks.register_module_forward_hook(self._after_module, with_kwargs=True, always_call=True),
            ]
        self._inference = None
        if self not in _get_current_function_mode_stack():
            _push_mode(self)

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()
            module_hooks._global_forward_hooks_with_kwargs.pop(handle.id, None)  # `remove` leaves this entry behind
        self._handles = []
        self._step_aside()

    def _step_aside(self) -> None:
        _replace_modes([mode for mode in _get_current_function_mode_stack() if mode is not self])

    def _before_module(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or self not in _get_current_function_mode_stack():
            return
        if torch.is_grad_enabled():
            self.enter_module(module)
        else:  # Any mode turns off the fused inference paths of attention, which would change validation results.
            self._inference = module
            self._step_aside()

    def _after_module(self, module: nn.Module, args: Any, *kwargs_and_output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if module is self._inference:
            self._inference = None
            _push_mode(self)
        elif self in _get_current_function_mode_stack():
            # After an exception torch calls the hook without the keyword arguments.
            kwargs, output = kwargs_and_output if len(kwargs_and_output) == 2 else ({}, None)
            self.leave_module(module, args, kwargs, output)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        if function is F.multi_head_attention_forward:
            with self:
                return _opened(function)(*args, **kwargs)
        if function is Tensor.backward or function is torch.autograd.backward:
            return self._run_backward(args, kwargs)
        return self.call(function, args, kwargs)

    def _run_backward(self, args: Any, kwargs: dict[str, Any]) -> None:
        kwargs = {"grad_tensors" if name == "gradient" else name: value for name, value in kwargs.items()}
        retain_graph = kwargs.get("retain_graph")
        retain_graph = bool(kwargs.get("create_graph") if retain_graph is None else retain_graph)
        with ExitStack() as stack:
            for mode in (*_get_current_function_mode_stack(), self):
                if isinstance(mode, Interceptor):
                    stack.enter_context(mode.backward(retain_graph, kwargs.get("inputs")))
            with self:  # activation checkpointing runs forward passes in here
                _opened(torch.autograd.backward)(*args, **kwargs)
