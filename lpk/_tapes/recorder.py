"""Watching a function run, and writing down the operations that it makes on tensors.

Tensors are known by their memory. Each piece of memory is a *buffer*, and any tensor is a `View` of one. So operations
that only make views are not written down, and a write through one view is seen by all the others.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from lpk import _torch
from lpk._data.batches import tensors
from lpk._isolation.randomness import random_state
from lpk._torch import operators

# Through these, a tensor's values reach other code without any operation that could be written down.
_ESCAPES = {"tolist", "numpy", "data_ptr", "untyped_storage", "storage", "apply_", "map_", "__array__", "__dlpack__"}
_ESCAPES |= {"__deepcopy__", "__reduce_ex__", *operators.READ_VALUES_UNSEEN}
# These read the tensors in a list in that way.
_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor", "new", "__getitem__", "__setitem__"}
# These usually show as an operation.
_AS_NUMBERS = {"item", "__index__", "__int__", "__float__", "__bool__"}


class Untapeable(Exception):
    """A function's operations do not say all that it does."""


class View(NamedTuple):
    """A tensor on buffer number `buffer`. Its `offset` counts from the first element of that buffer's own tensor."""

    buffer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class Operation:
    """One call of an operator, with a `View` in place of each tensor.

    `made` has the new buffers, each with the indices that lead to it in the result. `answer` is the result if that is
    no tensor. `decides` says that Python may have gone by the answer, or by the shapes of what was made.
    `only_copies` says that the result is like the first argument in all but its memory.
    """

    operator: Any
    args: list[Any]
    kwargs: dict[str, Any]
    read: list[int]
    written: list[int]
    made: list[tuple[int, tuple[int, ...]]]
    answer: bool | int | float | None
    decides: bool
    is_random: bool
    only_copies: bool


@dataclass
class Recording:
    """A function's `operations`. `buffers` has the whole view of each buffer: first the inputs, in their order.

    `constants` are the buffers that the function had from elsewhere. They are held, and are read anew at each replay.
    """

    inputs: int
    buffers: list[View] = field(default_factory=list)
    constants: dict[int, Tensor] = field(default_factory=dict)
    operations: list[Operation] = field(default_factory=list)


class _Place(NamedTuple):
    """The elements of a storage, from `start` to before `end`, that a buffer of this `dtype` lies in."""

    buffer: int
    dtype: torch.dtype
    start: int
    end: int


class Recorder(operators.DispatchMode):
    """A block whose operations go into `recording`. It runs them all the same; `refusal` says if they are no use."""

    def __init__(self, inputs: Sequence[Tensor], device: torch.device) -> None:
        super().__init__()
        self.recording, self._device = Recording(len(inputs)), device
        self.refusal: str | None = None
        self._places: dict[StorageWeakRef, list[_Place]] = {}
        self._is_made: set[int] = set()
        for tensor in inputs:
            self._add_buffer(tensor)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.refusal is not None or operator.namespace == "profiler":
            return operator(*args, **kwargs)
        with _torch.NoFunctionModes():
            try:
                finish = self._begin(operator, args, kwargs)
            except Untapeable as error:
                self.refusal = str(error)
                return operator(*args, **kwargs)
            try:
                finish(result := operator(*args, **kwargs))
            except Untapeable as error:
                self.refusal = str(error)
            except Exception:
                self.refusal = f"{operator} raised"  # and the function may catch that
                raise
        return result

    def _begin(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[Any], None]:
        """Look at a call's arguments before it changes them. Returns what is to be called with its result."""
        if operator is operators.MADE_FROM_PYTHON:  # the function may write to it, so each replay starts from a copy
            return lambda result: self._begin(operators.CLONE, (result.clone(),), {})(result)
        if "resize" in operator.__name__ or operator.__name__.startswith("set_."):
            raise Untapeable(f"{operator} changes a tensor's memory")
        may_copy = bool(args) and isinstance(args[0], Tensor) and args[0].is_inference()  # `reshape` then comes whole
        if operator.is_view and not may_copy or torch.Tag.inplace_view in operator.tags:
            return lambda result: None
        read: list[int] = []
        own_args, own_kwargs = self._viewed(args, read), {name: self._viewed(v, read) for name, v in kwargs.items()}
        changed, written = operators.written_by(operator, args, kwargs), list[int]()
        before = self._viewed(changed, written)
        if not self._is_made.issuperset(written):
            raise Untapeable(f"{operator} writes to a tensor that outlasts the function")
        state = random_state(self._device) if torch.Tag.nondeterministic_seeded in operator.tags else []

        def finish(result: Any) -> None:
            if self._viewed(changed, []) != before:
                raise Untapeable(f"{operator} resizes its output")
            has_drawn = bool(state) and not all(map(torch.equal, state, random_state(self._device)))
            is_random = has_drawn or any(isinstance(v, torch.Generator) for v in (*args, *kwargs.values()))
            answer, made = result if isinstance(result, bool | int | float) else None, self._made(result, ())
            decides = bool(read) and (answer is not None or result is None and not written)
            decides |= operator.namespace != "aten"
            decides |= torch.Tag.dynamic_output_shape in operator.tags
            copies = operator in operators.COPIES and _form(result) == _form(args[0])
            self.recording.operations.append(
                Operation(operator, own_args, own_kwargs, read, written, made, answer, decides, is_random, copies)
            )

        return finish

    def _made(self, result: Any, path: tuple[int, ...]) -> list[tuple[int, tuple[int, ...]]]:
        """Add the new buffers in an operator's `result`, and return each with the indices that lead to it."""
        if isinstance(result, list | tuple):
            return [made for number, part in enumerate(result) for made in self._made(part, (*path, number))]
        if not isinstance(result, Tensor) or _storage_of(result) in self._places:
            return []
        self._is_made.add(buffer := self._add_buffer(result))
        return [(buffer, path)]

    def _viewed(self, value: Any, buffers: list[int]) -> Any:
        """`value` with a `View` for each tensor. Their numbers are added to `buffers`."""
        if isinstance(value, list | tuple):
            return [self._viewed(item, buffers) for item in value]
        if isinstance(value, Tensor):
            buffers.append((value := self.view_of(value)).buffer)
        return value

    def view_of(self, tensor: Tensor) -> View:
        places = self._places.get(_storage_of(tensor), [])
        start, end = _span(tensor)
        if not (len(places) == 1 and places[0].buffer in self._is_made):
            places = [place for place in places if place.start <= start <= end <= place.end]
        if not places:
            self.recording.constants[buffer := self._add_buffer(tensor)] = tensor.detach()
            return self.recording.buffers[buffer]
        if places[0].dtype != tensor.dtype or len(places) > 1 and places[0].buffer < self.recording.inputs:
            raise Untapeable("a tensor is a view of several inputs, or in another dtype")
        return View(places[0].buffer, tuple(tensor.shape), tensor.stride(), start - places[0].start)

    def _add_buffer(self, tensor: Tensor) -> int:
        buffer = len(self.recording.buffers)
        self._places.setdefault(_storage_of(tensor), []).append(_Place(buffer, tensor.dtype, *_span(tensor)))
        self.recording.buffers.append(View(buffer, tuple(tensor.shape), tensor.stride(), 0))
        return buffer


class EscapeWatch(TorchFunctionMode):
    """A block that tells `recorder` if a tensor's values leave torch, as for NumPy."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, operations = getattr(function, "__name__", ""), kwargs or {}, self._recorder.recording.operations
        before, result = len(operations), function(*args, **kwargs)
        is_unseen = name in _AS_NUMBERS and len(operations) == before  # as inside `torch.LongTensor([t])`
        if name in _ESCAPES or is_unseen or name in _FROM_LISTS and _has_listed_tensor([*args, *kwargs.values()], name):
            self._recorder.refusal = f"{name} reads a tensor's values"
        return result


def _has_listed_tensor(arguments: list[Any], function: str) -> bool:
    """Whether `function` is to make a tensor of a list of tensors. An index that is a tuple has one for each axis."""
    if function.endswith("item__") and isinstance(arguments[1], tuple):
        arguments = [*arguments[1], *arguments[2:]]
    return any(tensors(argument) for argument in arguments if isinstance(argument, list | tuple))


def _storage_of(tensor: Tensor) -> StorageWeakRef:
    """A key for the tensor's memory. It does not keep that alive, yet no later storage gets the same one."""
    if not operators.is_ordinary(tensor):
        raise Untapeable("a tensor is sparse, complex, or of a class of its own")
    return StorageWeakRef(tensor.untyped_storage())


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.stride(), tensor.dtype, tensor.device


def _span(tensor: Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset())
    reach = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (reach + 1 if tensor.numel() else 0)
