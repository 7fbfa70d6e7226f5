"""Noticing that code which is given a twin reaches the user's own model all the same, as by a closure."""

import functools
import threading
import types
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor, nn

from lpk import _torch
from lpk._data.batches import tensor_arguments
from lpk._errors import LPKError, is_out_of_memory
from lpk._isolation.contents import CONTAINERS
from lpk._isolation.model import TrackedModel
from lpk._isolation.own_work import ListeningMode, with_modes
from lpk._isolation.twin import FOREIGN, MOST_ITEMS, Twin
from lpk._torch.patches import set_module_hooks

_SEARCH_DEPTH = 4


class TouchedOriginalModel(BaseException):
    """A pass on a twin was about to use the user's own model. It is no Exception, so it passes the user's own `try`."""


class _Tripwire(ListeningMode):
    def __init__(self, originals: set[int]) -> None:
        super().__init__()
        self.attached, self._originals, self._thread = True, originals, threading.get_ident()

    def before_module(self, module: nn.Module, args: Any) -> None:
        if id(module) in self._originals and threading.get_ident() == self._thread:
            raise TouchedOriginalModel

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.attached and not self._originals.isdisjoint(map(id, tensor_arguments(args, kwargs or {}))):
            raise TouchedOriginalModel
        return function(*args, **(kwargs or {}))


@contextmanager
def tripwire(model: TrackedModel, twin: Twin, loss_fn: Any) -> Iterator[None]:
    """A block that raises TouchedOriginalModel before it calls one of the model's own modules or uses its tensors."""
    if refers_to_original(twin, loss_fn):
        raise TouchedOriginalModel
    wire = _Tripwire({id(part) for part in (*twin.originals, *model.buffers().values())})
    with with_modes([*_torch.function_modes(), wire]):
        set_module_hooks(wire, (wire.before_module, lambda *_: None))
        try:
            yield
        except Exception as error:
            if isinstance(error, LPKError) or is_out_of_memory(error):
                raise
            raise TouchedOriginalModel from error  # the twin may lack something; a real fault will come up again
        finally:
            wire.attached = False
            set_module_hooks(wire, None)


def refers_to_original(twin: Twin, function: Any) -> bool:
    """Whether `function`, or a hook or other function that the model holds, refers to parts that `twin` has copied.

    Tensors do not count: an optimizer refers to them, and the tripwire sees their use as it happens.
    """
    if any(hasattr(type(part), "__del__") for part in twin.originals if isinstance(part, nn.Module)):
        return True  # its twin would free what the two share
    targets = {id(part) for part in twin.originals if not isinstance(part, Tensor)}
    found = [twin.redirected(each) for each in (function, *twin.functions)]
    seen = {id(copied) for copied in twin.copies.values()}
    for _ in range(_SEARCH_DEPTH):
        if not targets.isdisjoint(map(id, found)):
            return True
        fresh = {id(value): value for value in found if id(value) not in seen}
        seen.update(fresh)
        found = [referent for value in fresh.values() for referent in _referents(value)]
    return not targets.isdisjoint(map(id, found))


def _referents(value: Any) -> Iterable[Any]:
    if isinstance(value, types.FunctionType):
        named = [value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__]
        return [*named, *_cell_contents(value), *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, types.BuiltinMethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if type(value) in CONTAINERS or type(value) is tuple:
        return [*value, *(value.values() if isinstance(value, dict) else ())] if len(value) <= MOST_ITEMS else ()
    if isinstance(value, nn.Module):  # another model, such as a teacher, shares the tables of names of its class
        return [attribute for attribute in vars(value).values() if not _is_text(attribute)]
    return () if isinstance(value, (Tensor, *FOREIGN)) else list(getattr(value, "__dict__", {}).values())


def _is_text(value: Any, depth: int = _SEARCH_DEPTH) -> bool:
    """Whether `value` is a string, or containers of nothing but strings."""
    if depth and (type(value) in CONTAINERS or type(value) is tuple):
        return bool(value) and all(_is_text(item, depth - 1) for item in _referents(value))
    return isinstance(value, str)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _cell_contents(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that is not assigned yet
            yield cell.cell_contents
