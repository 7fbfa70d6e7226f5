"""Finding the Python values that some code could read, so that a tape of it can be dropped when one of them changes.

The search goes by the names in the code. From a function it follows the globals that are named there and its closure;
from any other object, the attributes that a function found so far names. It may find too much, which only costs tapes.
"""

import functools
import itertools
import operator
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from lpk._data.batches import PLAIN_TYPES
from lpk._isolation.contents import Contents
from lpk._isolation.twin import MOST_ITEMS, SMALL_TENSOR_BYTES

_MOST_DEPTH = 10
# Their functions read nothing of a user's but what they are given.
_LIBRARIES = frozenset({"torch", "numpy", "lpk", *sys.stdlib_module_names}) - {"__main__", "test"}


class Reach:
    """The values that are within reach of the `roots` now, if their methods of these `names` are called."""

    def __init__(self, roots: Iterable[Any], names: Iterable[str], ignored: Iterable[str]) -> None:
        self._names, self._ignored = set(names), set(ignored)
        self._seen: dict[int, Any] = {}  # held, so that no id comes up again
        self._attributes: dict[tuple[int, str], tuple[Mapping[str, Any], str]] = {}
        self._containers, self._cells, self._arrays = list[Any](), list[types.CellType](), list[np.ndarray]()
        self._tables: list[tuple[Mapping[str, Any], int]] = []
        waiting = deque((root, 0) for root in roots)
        while waiting:
            while waiting:
                value, depth = waiting.popleft()
                if type(value) not in PLAIN_TYPES and id(value) not in self._seen and depth < _MOST_DEPTH:
                    self._seen[id(value)] = value
                    waiting += [(part, depth + 1) for part in self._parts(value, depth)]
            for table, depth in self._tables:  # later functions may have named more of their attributes
                waiting += [(part, depth + 1) for part in self._named(table, self._names)]
        self._contents, self._values = Contents(self._containers), self._present_values()
        self._bytes = [*map(np.ndarray.tobytes, self._arrays)]

    def _parts(self, value: Any, depth: int) -> Iterator[Any]:
        """Begin to watch what `value` holds, and yield that."""
        if isinstance(value, types.FunctionType):
            if (value.__globals__.get("__name__") or "").partition(".")[0] not in _LIBRARIES:
                self._names |= (names := set(_names_in(value.__code__)))
                yield from self._named(value.__globals__, names)
            self._cells += (cells := [cell for cell in value.__closure__ or () if cell != types.CellType()])
            yield from (cell.cell_contents for cell in cells)
            yield from value.__defaults__ or ()
        elif isinstance(value, types.MethodType | staticmethod | classmethod):
            yield from (value.__func__, getattr(value, "__self__", None))
        elif isinstance(value, functools.partial):
            yield from (value.func, *value.args, *value.keywords.values())
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, np.ndarray):
            self._arrays += [value] if value.nbytes <= SMALL_TENSOR_BYTES else []
        elif isinstance(value, dict | list | tuple | set | deque):
            if len(value) <= MOST_ITEMS:
                self._containers.append(value)
                yield from value.values() if isinstance(value, dict) else value
        elif not isinstance(value, Tensor) and _home_of(value) not in _LIBRARIES - {"argparse", "types", "torch"}:
            self._tables += [(vars(value), depth)] if hasattr(value, "__dict__") else []
            yield from value.__mro__[1:] if isinstance(value, type) else [type(value)]

    def _named(self, table: Mapping[str, Any], names: set[str]) -> list[Any]:
        """Begin to watch those entries of `table` that have one of these `names`, and return the new ones."""
        new = [name for name in (names & table.keys()) - self._ignored if (id(table), name) not in self._attributes]
        self._attributes |= {(id(table), name): (table, name) for name in new}
        return [table[name] for name in new]

    def _present_values(self) -> list[Any]:
        named = itertools.starmap(operator.getitem, self._attributes.values())
        return [*named, *map(operator.attrgetter("cell_contents"), self._cells)]

    def is_unchanged(self) -> bool:
        try:
            is_same = all(map(operator.is_, self._present_values(), self._values))
        except (KeyError, ValueError):  # one has been deleted
            return False
        return is_same and not self._contents.differences() and [*map(np.ndarray.tobytes, self._arrays)] == self._bytes


def _home_of(value: Any) -> str:
    """The package of a module or a class, or else that of the value's class."""
    kind = value if isinstance(value, type) else type(value)
    return str(value.__name__ if isinstance(value, types.ModuleType) else kind.__module__).partition(".")[0]


def _names_in(code: types.CodeType) -> Iterator[str]:
    """The globals and attributes that `code` names, and its strings, which it may pass to `getattr`."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant
