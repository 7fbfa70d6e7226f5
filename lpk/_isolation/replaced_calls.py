"""Stepping in for some calls of a copied model's modules, so that a pass can repeat or skip what an earlier one did."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from lpk._interrupts import uninterrupted

# Takes the module's own `forward`, and the call's positional and keyword arguments.
Replacement = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class replaced_calls(uninterrupted):
    """In the block, each named module's calls with gradients go to its `replacements` in turn, until none is left."""

    def __init__(self, model: nn.Module, replacements: Iterable[tuple[str, Replacement]]) -> None:
        by_module = defaultdict[str, deque[Replacement]](deque)
        for name, replacement in replacements:
            by_module[name] += [replacement]
        self._forwards = []  # each module's attributes, any `forward` among them, and the one for the block
        for name, waiting in by_module.items():
            attributes = vars(module := model.get_submodule(name))
            self._forwards += [(attributes, attributes.get("forward"), partial(_next_call, module.forward, waiting))]

    def __enter__(self) -> None:
        super().__enter__()
        for attributes, _, replacement in self._forwards:
            attributes["forward"] = replacement

    def __exit__(self, *exception: Any) -> None:
        for attributes, own, _ in self._forwards:
            attributes["forward"] = own
            if own is None:
                del attributes["forward"]
        super().__exit__(*exception)


def _next_call(forward: Any, waiting: deque[Replacement], /, *args: Any, **kwargs: Any) -> Any:
    return waiting.popleft()(forward, args, kwargs) if waiting and torch.is_grad_enabled() else forward(*args, **kwargs)
