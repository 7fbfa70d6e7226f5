"""A twin of a model: new modules, attributes and hook tables around the same large tensors.

Whatever a forward pass does to the twin stays there. Code that holds the model itself, as a closure may, cannot use it,
unless it is a module's own `forward`.
"""

import copy
import functools
import operator
import random
import types
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from lpk import _torch
from lpk._isolation.contents import CONTAINERS, DICTS

_IMMUTABLE = frozenset({bool, int, float, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# Parts of a model that change in place, so that no look at its containers would show it.
OPAQUE = (Tensor, np.ndarray, *GENERATORS)
# Objects that a model may point to, and that are no state of its own.
FOREIGN = (type, Enum, types.ModuleType, Optimizer, DataLoader, Dataset)
# A longer container, such as a vocabulary or a log, is copied without a look at its items.
MOST_ITEMS = 256
# Tensors up to this size are copied for each of lpk's passes, in case the pass writes to them.
SMALL_TENSOR_BYTES = 2**16
_REBINDING_DEPTH = 4
# Where accelerate keeps a `forward` that it has replaced.
_WITHOUT_AUTOCAST = "_original_forward"


class Twin:
    """A copy of a model, as `model`, that shares the large tensors and nothing else that a pass could change.

    Tensors of up to `largest` bytes are copied, and so are containers, generators, and plain objects one level deep.
    Parameters become new leaves on the same memory. Buffers are left for the caller to replace. `copies` maps the `id`
    of each part to its copy, `originals` lists the parts that were copied, and `functions` the hooks and other
    callables.
    """

    def __init__(self, model: nn.Module, largest: int) -> None:
        self._largest = largest
        self.copies: dict[int, Any] = {}
        self.originals: list[Any] = []
        self._by_copy: dict[int, Any] = {}
        self._forwards: dict[int, Any] = {}  # by the `id` of the original
        self._with_forward: list[nn.Module] = []
        self.functions: list[Any] = []
        modules = list(model.modules())
        for module in modules:
            self._note(module, object.__new__(type(module)))
            self.copies |= {id(buffer): buffer for buffer in _torch.buffer_slots(module).values()}
            for parameter in filter(_is_aliased, _torch.parameter_slots(module).values()):
                if id(parameter) not in self.copies:
                    self._note(parameter, _torch.alias_of(parameter))
        for module in modules:
            self._fill(module)
        for module in modules:  # once all that a closure may hold has been copied
            if (forward := vars(module).get(_WITHOUT_AUTOCAST, vars(module).get("forward"))) is not None:
                rebound = self._forwards[id(forward)] = self._rebound(forward, _REBINDING_DEPTH)
                self._with_forward.append(own := self.copies[id(module)])
                vars(own)["forward"] = rebound
        self.model: nn.Module = self.copies[id(model)]

    def _note(self, original: Any, copied: Any) -> Any:
        self.copies[id(original)], self._by_copy[id(copied)] = copied, original
        self.originals.append(original)
        return copied

    def original_of(self, part: Any) -> Any:
        return self._by_copy.get(id(part), part)

    def retire_when_dropped(self) -> "Twin":
        """Have each module's own `forward` go with this object: it would keep the twin's weights for the collector.

        No Python code runs then, since Ctrl-C would be lost there.
        """
        self._retiring = [weakref.ref(self, functools.partial(vars(m).pop, "forward")) for m in self._with_forward]
        return self

    def _fill(self, module: nn.Module) -> None:
        attributes = vars(self.copies[id(module)])
        attributes.update(vars(module))
        drop_autocast_wrapper(attributes)
        for name, value in attributes.items():
            if name in _torch.STATE_DICT_HOOKS:  # no pass calls them, so it does not matter what they refer to
                attributes[name] = value.copy()
            elif name in _torch.REGISTRIES:
                attributes[name] = self._filled(value.copy(), False) if value else type(value)()
            elif type(value) not in _IMMUTABLE:
                attributes[name] = self._copy(value, False)

    def _filled(self, container: Any, in_object: bool) -> Any:
        if type(container) is not set:
            for key, item in list(container.items() if type(container) in DICTS else enumerate(container)):
                if type(item) not in _IMMUTABLE:
                    container[key] = self._copy(item, in_object)
        return container

    def _copy(self, value: Any, in_object: bool) -> Any:
        kind: Any = type(value)
        if id(value) in self.copies:
            return self.copies[id(value)]
        if kind in CONTAINERS:
            copied = self._note(value, value.copy())
            return self._filled(copied, in_object) if len(value) <= MOST_ITEMS else copied
        if kind is tuple:
            return tuple(self._filled(list(value), in_object)) if len(value) <= MOST_ITEMS else value
        if isinstance(value, Tensor):
            return self._copy_tensor(value)
        if isinstance(value, GENERATORS) or kind is np.ndarray and value.nbytes <= self._largest:
            return self._note(value, copy.deepcopy(value))
        if isinstance(value, nn.Module) and not in_object:  # one that was kept out of the tree
            copied = self._note(value, object.__new__(kind))
            self._fill(value)
            return copied
        if not in_object and _is_plain_object(value):
            copied = self._note(value, kind.__new__(kind))
            vars(copied).update(self._filled(dict(vars(value)), True))
            return copied
        if not callable(value) or isinstance(value, nn.Module | type):
            return value
        if kind is types.MethodType and _is_plain_object(value.__self__):
            self._copy(value.__self__, in_object)
        self.functions.append(value)
        return self.redirected(value)

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad and tensor.is_leaf:
            return tensor
        if tensor.numel() * tensor.element_size() <= self._largest:
            return self._note(tensor, tensor.detach().clone())
        return self._note(tensor, tensor.detach()) if tensor.requires_grad else tensor

    def _rebound(self, function: Any, depth: int) -> Any:
        """A replacement of a module's `forward`, such as TRL's, with the twin's parts in its closure."""
        if not depth:
            return function
        if type(function) is types.MethodType:
            owner = self.copies.get(id(function.__self__), function.__self__)
            return types.MethodType(self._rebound(function.__func__, depth), owner)
        if type(function) is not types.FunctionType or not function.__closure__:
            return self.redirected(function)
        cells = list(function.__closure__)
        for place, cell in enumerate(cells):
            with suppress(ValueError):  # a variable that is not assigned yet
                if (value := self._rebound(cell.cell_contents, depth - 1)) is not cell.cell_contents:
                    cells[place] = types.CellType(value)
        if all(map(operator.is_, cells, function.__closure__)):
            return function
        rebound = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, (*cells,))
        rebound.__kwdefaults__ = function.__kwdefaults__
        return functools.update_wrapper(rebound, function)

    def redirected(self, function: Any) -> Any:
        """A bound method or a partial application, applied to the twin's parts in place of the model's."""

        def twin_of(value: Any) -> Any:
            return self.copies.get(id(value), value)

        if id(function) in self._forwards:
            return self._forwards[id(function)]
        if type(function) is types.MethodType:
            return types.MethodType(function.__func__, twin_of(function.__self__))
        if type(function) is functools.partial:
            keywords = {name: twin_of(value) for name, value in function.keywords.items()}
            return functools.partial(self.redirected(function.func), *map(twin_of, function.args), **keywords)
        return twin_of(function)


def containers_of(parts: Iterable[Any]) -> Iterator[Any]:
    """The dicts, lists and sets among a twin's `parts` or their originals, with those that hold their attributes."""
    for part in parts:
        if type(part) in CONTAINERS:
            yield part
        elif not isinstance(part, OPAQUE):
            yield vars(part)
            yield from (vars(part)[name] for name in _torch.REGISTRIES & vars(part).keys())


def drop_autocast_wrapper(attributes: dict[str, Any]) -> None:
    """In a module's `attributes`, undo accelerate's replacement of `forward`, which always turns autocast on."""
    if _WITHOUT_AUTOCAST in attributes:
        attributes["forward"] = attributes.pop(_WITHOUT_AUTOCAST)


def _is_aliased(parameter: Any) -> bool:
    """Whether the twin gets a new leaf for this parameter. A quantized one is shared as it is."""
    return type(parameter) is nn.Parameter or parameter is not None and parameter.requires_grad


def _is_plain_object(value: Any) -> bool:
    """An object whose whole state is its attributes. One without any may be a sentinel, compared by identity."""
    kind = type(value)
    written_in_python = kind.__new__ is object.__new__ or kind is types.SimpleNamespace
    special = isinstance(value, (nn.Module, *FOREIGN)) or hasattr(kind, "__del__") or getattr(kind, "__slots__", None)
    return written_in_python and not special and bool(getattr(value, "__dict__", None))
