"""Stepping in for some calls of a copied model's modules, so that a pass can repeat or skip what an earlier one did."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from lpk._interrupts import uninterrupted
from lpk._torch.patches import replaced

# Takes the module's own `forward`, and the call's positional and keyword arguments.
Replacement = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


@contextmanager
def replaced_calls(model: nn.Module, replacements: Iterable[tuple[str, Replacement]]) -> Iterator[None]:
    """In the block, each named module's calls with gradients go to its `replacements` in turn, until none is left."""
    by_module: dict[str, deque[Replacement]] = {}
    for name, replacement in replacements:
        by_module.setdefault(name, deque()).append(replacement)
    with uninterrupted(), ExitStack() as stack:
        for name, waiting in by_module.items():
            module = model.get_submodule(name)
            stack.enter_context(replaced(module, "forward", functools.partial(_next_call, module.forward, waiting)))
        yield


def _next_call(forward: Any, waiting: deque[Replacement], /, *args: Any, **kwargs: Any) -> Any:
    return waiting.popleft()(forward, args, kwargs) if waiting and torch.is_grad_enabled() else forward(*args, **kwargs)
