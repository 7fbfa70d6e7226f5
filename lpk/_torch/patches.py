"""What lpk changes for a while in the whole process, each with its reason. docs/architecture.md lists them all.

Threads do not enter and leave a block in nested order, so a patch is made by the first to enter and undone by the last
to leave. Enter each one inside `uninterrupted`.
"""

import functools
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointFunction

from lpk import _torch


class SharedPatch:
    """Decorates a generator that makes a patch, yields, and undoes it. Any number of threads may be inside at once."""

    def __init__(self, patch: Callable[[], Iterator[None]]) -> None:
        self._patch, self._lock, self._threads = patch, threading.Lock(), list[int]()

    def __enter__(self) -> None:
        with self._lock:
            if not self._threads:
                next(made := self._patch())
                self._made = made
            self._threads += [threading.get_ident()]

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._threads.remove(threading.get_ident())
            if not self._threads:
                next(self._made, None)

    def is_for_this_thread(self) -> bool:
        return threading.get_ident() in self._threads


class replaced:
    """Give an object, class or module another attribute for the block."""

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self._owner, self._name, self._value = owner, name, value

    def __enter__(self) -> None:
        self._own = self._owner.__dict__.get(self._name)
        setattr(self._owner, self._name, self._value)

    def __exit__(self, *exception: object) -> None:
        if self._own is None:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._own)


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Make `dtype` torch's default for the block, as Lightning does around a training step in a "true" precision."""
    usual = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(usual)


def set_module_hooks(owner: object, hooks: tuple[Callable[..., Any], Callable[..., Any]] | None) -> None:
    """Call the two `hooks` before and after every module, also one that raises. None removes those of `owner`.

    Hooks on the user's own modules would be copied and pickled with them. Removing a global hook by torch's public
    handle leaves an entry behind.
    """
    internals, key = nn.modules.module, id(owner)
    tables: tuple[Any, ...] = (
        internals._global_forward_pre_hooks,
        internals._global_forward_hooks_with_kwargs,
        internals._global_forward_hooks_always_called,
        internals._global_forward_hooks,
    )
    if hooks is None:
        for table in reversed(tables):
            table.pop(key, None)
    else:
        for table, value in zip(tables, (hooks[0], True, True, hooks[1]), strict=True):
            table[key] = value


autograd_backward = torch.autograd.backward


@SharedPatch
def _dispatching_backward() -> Iterator[None]:
    def dispatching(*args: Any, **kwargs: Any) -> Any:
        if not _torch.function_modes():
            return autograd_backward(*args, **kwargs)
        return torch.overrides.handle_torch_function(autograd_backward, (), *args, **kwargs)

    with replaced(torch.autograd, "backward", dispatching):
        yield


# Only for torch 2.6, where no function mode sees `autograd.backward`. Reentrant checkpoints call it.
backward_seen_by_modes: AbstractContextManager[None] = (
    nullcontext() if "handle_torch_function" in autograd_backward.__code__.co_names else _dispatching_backward
)


@SharedPatch
def direct_checkpoints() -> Iterator[None]:
    """`autograd.grad` cannot see through a reentrant checkpoint, so the threads inside call its function directly."""
    usual = CheckpointFunction.apply

    def apply(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        is_direct = direct_checkpoints.is_for_this_thread()
        return function(*args) if is_direct else usual(function, preserve_rng_state, *args)

    with replaced(CheckpointFunction, "apply", staticmethod(apply)):
        yield


@SharedPatch
def _eager_stance() -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"):
        yield


def uncompiled() -> AbstractContextManager[None]:
    """Turns `torch.compile` off, since a compiled helper allows only one backward pass. None exists without dynamo."""
    return _eager_stance if "torch._dynamo" in sys.modules else nullcontext()


@SharedPatch
def unfused_recurrence() -> Iterator[None]:
    """The fused kernels of recurrent layers have no second derivative, and cuDNN's no backward pass in eval mode."""
    cudnn, mkldnn = torch.backends.cudnn.enabled, torch._C._get_mkldnn_enabled()
    torch._C._set_cudnn_enabled(False)  # torch's public `flags` blocks would reset a backend's other switches too
    torch._C._set_mkldnn_enabled(False)
    yield
    torch._C._set_cudnn_enabled(cudnn)
    torch._C._set_mkldnn_enabled(mkldnn)


@SharedPatch
def unfused_attention() -> Iterator[None]:
    """The fused kernels of attention have no second derivative."""
    with sdpa_kernel(SDPBackend.MATH):
        yield


@SharedPatch
def quiet_vmap() -> Iterator[None]:
    """`vmap` warns of each batching rule that torch lacks, which is nothing that the user could mend."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        yield


class _Thread(threading.local):
    # Inside `diverted_random_numbers`: by class, the copies of the global generators that this thread has drawn from.
    generators: dict[type, Any] | None = None


_thread = _Thread()
_GENERATORS = {
    random.Random: (random, "getstate", "setstate"),
    np.random.RandomState: (np.random, "get_state", "set_state"),
}


@SharedPatch
def _drawing_by_thread() -> Iterator[None]:
    usual = {
        kind: {name: vars(module)[name] for name in module.__all__ if name.islower() and hasattr(kind, name)}
        for kind, (module, _, _) in _GENERATORS.items()
    }

    def draw(kind: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        if (generators := _thread.generators) is None:
            return usual[kind][name](*args, **kwargs)
        if kind not in generators:
            _, get_state, set_state = _GENERATORS[kind]
            generators[kind] = kind(0)
            getattr(generators[kind], set_state)(usual[kind][get_state]())
        return getattr(generators[kind], name)(*args, **kwargs)

    for kind, (module, _, _) in _GENERATORS.items():
        vars(module).update({name: functools.partial(draw, kind, name) for name in usual[kind]})
    yield
    for kind, (module, _, _) in _GENERATORS.items():
        vars(module).update(usual[kind])


@contextmanager
def diverted_random_numbers() -> Iterator[None]:
    """Serve this thread's calls of `random.x()` and `numpy.random.x()` from copies of their generators."""
    with _drawing_by_thread, replaced(_thread, "generators", {}):
        yield
