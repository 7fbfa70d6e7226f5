"""Turning a recording into a Python function with a line for each operation that its result needs."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from lpk._data.batches import tensors
from lpk._tapes.recorder import Operation, Recording, Untapeable, View
from lpk._torch import operators

# Takes the inputs. It returns None if an operation that Python went by has another outcome than it had when recorded.
Tape = Callable[..., Any]


def tape_of(recording: Recording, result: Any, view_of: Callable[[Tensor], View]) -> Tape:
    """The function that makes `result` again: tensors and plain values in tuples, lists, dicts and dataclasses."""
    views = {id(tensor): view_of(tensor) for tensor in tensors(result)}
    returned = {view.buffer for view in views.values()}
    operations = _needed(recording.operations, returned)
    writer = _Writer(recording)
    operations = writer.without_idle_copies(operations, returned)
    last_use = {buffer: n for n, operation in enumerate(operations) for buffer in writer.buffers_of(operation)}
    for number, operation in enumerate(operations):
        writer.call(operation)
        for buffer in dict.fromkeys(writer.buffers_of(operation)):
            if last_use[buffer] == number and buffer not in returned:
                writer.free(buffer)
    return writer.function(writer.expression(result, views))


def _needed(operations: list[Operation], returned: set[int]) -> list[Operation]:
    """Those of the `operations` that lead to the `returned` buffers, or that Python may have gone by."""
    wanted, needed = set(returned), []
    for operation in reversed(operations):
        if operation.decides or not wanted.isdisjoint([*operation.written, *(made for made, _ in operation.made)]):
            if operation.is_random:
                raise Untapeable(f"{operation.operator} draws random numbers")
            wanted.update(operation.read)
            needed.append(operation)
    return needed[::-1]


class _Writer:
    """Writes the source of a tape. Any value but a whole number is passed to it by name, so no text becomes code."""

    def __init__(self, recording: Recording) -> None:
        self._recording, self._lines = recording, list[str]()
        self._values: dict[str, Any] = {f"b{buffer}": tensor for buffer, tensor in recording.constants.items()}
        self._names: dict[int, dict[View, str]] = {}  # by buffer, the views that have a variable
        self._originals: dict[int, View] = {}  # for each buffer that is a copy and is never made

    def without_idle_copies(self, operations: list[Operation], returned: set[int]) -> list[Operation]:
        """`operations` less the copies that guarded against writes which did not come. Originals stand in for them."""
        written, kept = {buffer for operation in operations for buffer in operation.written}, []
        for operation in operations:
            if operation.only_copies:
                original, [(copy, _)] = self._resolved(operation.args[0]), operation.made
                if copy not in returned and written.isdisjoint((copy, original.buffer)):
                    self._originals[copy] = original
                    continue
            kept.append(operation)
        return kept

    def _resolved(self, view: View) -> View:
        original = self._originals.get(view.buffer)
        return view if original is None else View(original.buffer, *view[1:3], original.offset + view.offset)

    def buffers_of(self, operation: Operation) -> list[int]:
        read = [self._resolved(self._recording.buffers[buffer]).buffer for buffer in operation.read]
        return read + [made for made, _ in operation.made]

    def _value(self, value: Any) -> str:
        self._values[name := f"c{len(self._values)}"] = value
        return name

    def _tensor(self, view: View) -> str:
        view = self._resolved(view)
        whole = f"b{view.buffer}"
        if view == self._recording.buffers[view.buffer]:
            return whole
        if view not in (names := self._names.setdefault(view.buffer, {})):
            names[view] = f"{whole}_{len(names)}"
            offset = f", {whole}.storage_offset() + {view.offset}" if view.offset else ""
            self._lines.append(f"{names[view]} = {whole}.as_strided({view.shape}, {view.strides}{offset})")
        return names[view]

    def _argument(self, value: Any) -> str:
        if isinstance(value, View):
            return self._tensor(value)
        if isinstance(value, list) and any(isinstance(item, View) for item in value):
            return f"[{', '.join(map(self._argument, value))}]"
        return self._value(value)

    def call(self, operation: Operation) -> None:
        arguments = [*map(self._argument, operation.args)]
        arguments += [f"**{{{self._value(name)}: {self._argument(value)}}}" for name, value in operation.kwargs.items()]
        self._lines.append(f"r = {self._value(operators.kernel_of(operation.operator))}({', '.join(arguments)})")
        if operation.answer is not None:
            self._lines.append(f"if r != {self._value(operation.answer)}: return")
        for buffer, path in operation.made:
            self._lines.append(f"b{buffer} = r{''.join(f'[{index}]' for index in path)}")
            if operation.decides:
                self._lines.append(f"if b{buffer}.shape != {self._recording.buffers[buffer].shape}: return")

    def free(self, buffer: int) -> None:
        if buffer >= self._recording.inputs and buffer not in self._recording.constants:
            self._lines.append(f"del {', '.join([f'b{buffer}', *self._names.get(buffer, {}).values()])}")

    def expression(self, result: Any, views: dict[int, View]) -> str:
        """The source that builds `result`. `views` has the view of each of its tensors, by `id`."""
        if isinstance(result, Tensor):
            return self._tensor(views[id(result)])
        if type(result) in (list, tuple):
            items = "".join(f"{self.expression(item, views)}, " for item in result)
            return f"[{items}]" if type(result) is list else f"({items})"
        if type(result) is dict:
            return f"{{{', '.join(f'{self._value(k)}: {self.expression(v, views)}' for k, v in result.items())}}}"
        if dataclasses.is_dataclass(result):
            fields = [self.expression(getattr(result, field.name), views) for field in dataclasses.fields(result)]
            return f"{self._value(type(result))}({', '.join(fields)})"
        if result is None or isinstance(result, bool | int | float | str):
            return self._value(result)
        raise Untapeable(f"the result has a {type(result).__name__}")

    def function(self, result: str) -> Tape:
        inputs = ", ".join(f"b{buffer}" for buffer in range(self._recording.inputs))
        source = "\n    ".join([f"def tape({inputs}):", *self._lines, f"return {result}"])
        exec(compile(source, "<lpk tape>", "exec"), self._values)
        return self._values.pop("tape")
