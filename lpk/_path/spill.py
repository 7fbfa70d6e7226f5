"""A list of records that lies in memory up to a number of bytes, and in a temporary file beyond it."""

import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from lpk._errors import DiskFull
from lpk._storage.plain import TENSOR, from_plain, raw_bytes, to_plain
from lpk._torch.devices import moved

_T = TypeVar("_T")
_ALIGNMENT = 64


def size_of(value: Any) -> int:
    """The bytes of all tensors in a value that can be stored."""
    if (size := getattr(value, "nbytes", None)) is not None:
        return size
    sizes: list[int] = []
    to_plain(value, lambda tensor: sizes.append(tensor.nbytes))
    return sum(sizes)


@dataclass(frozen=True)
class _OnDisk:
    """An item that lies in the file from `start` to `end`. In `plain`, each tensor is replaced by its place there."""

    plain: Any
    start: int
    end: int


class _File:
    """A temporary file, made when first needed. It has no name, so even a killed process leaves nothing behind."""

    def __init__(self, folder: Path | None, device: torch.device) -> None:
        self._folder, self._device = folder, device
        self._file: IO[bytes] | None = None

    def write(self, item: Any, start: int) -> _OnDisk:
        end = start

        def write_tensor(tensor: Tensor) -> dict[str, Any]:
            nonlocal end
            self._write(raw_bytes(tensor).data, end)
            place, end = end - start, end + -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
            return {TENSOR: (place, place + tensor.nbytes, tensor.dtype, tensor.shape)}

        try:
            plain = to_plain(item, write_tensor)
            self._write(memoryview(bytes(_ALIGNMENT)), end)  # so that all of the item's span can be mapped
        except OSError as error:
            raise DiskFull(
                f"The disk failed ({error.strerror}) on a temporary file in {self._folder or tempfile.gettempdir()}. "
                "Pass a spill_dir with more space, or raise memory_budget."
            ) from error
        return _OnDisk(plain, start, end + _ALIGNMENT)

    def _write(self, content: memoryview, start: int) -> None:
        if self._file is None:  # unbuffered, or a failed write would fail again in every later read
            self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        self._file.seek(start)
        while len(content):
            content = content[self._file.write(content) :]

    def shorten(self, length: int) -> None:
        if self._file is not None and length:
            self._file.truncate(length)
        elif self._file is not None:
            file, self._file = self._file, None
            file.close()

    def read(self, item: _OnDisk, copy: bool) -> Any:
        assert self._file is not None
        mapped = np.asarray(np.memmap(self._file, np.uint8, "c", item.start, (item.end - item.start,)))

        def read_tensor(entry: dict[str, Any]) -> Tensor:
            start, stop, dtype, shape = entry[TENSOR]
            return moved(torch.from_numpy(mapped[start:stop]).view(dtype).view(shape), self._device, copy)

        return from_plain(item.plain, read_tensor)


@dataclass(frozen=True)
class SpillList(Sequence[_T]):
    """A list that spills to disk and never changes: `plus` gives a longer list, and this one stays valid.

    Lists that come from one another share a file, so of those that branch from one list only the last may be used.
    """

    _memory_bytes: int
    _file: _File
    _items: tuple[Any, ...] = ()
    bytes_in_memory: int = 0
    _end: int = 0
    _copies: bool = True

    @staticmethod
    def empty(memory_bytes: int, folder: Path | None, device: torch.device) -> "SpillList[Any]":
        return SpillList(memory_bytes, _File(folder, device))

    @property
    def nbytes(self) -> int:
        """The size in memory and on disk together."""
        return self.bytes_in_memory + self._end

    def emptied(self) -> "SpillList[_T]":
        """An empty list that writes over this one's file, which is much faster than growing a new file."""
        return SpillList(self._memory_bytes, self._file)

    def trim(self) -> None:
        """Give back the disk that this list does not use. Longer lists that share its file become invalid."""
        self._file.shorten(self._end)

    def plus(self, item: _T, in_memory: bool = False) -> "SpillList[_T]":
        used = self.bytes_in_memory + size_of(item)
        if in_memory or used <= self._memory_bytes:
            return SpillList(self._memory_bytes, self._file, (*self._items, item), used, self._end, self._copies)
        written = self._file.write(item, self._end)
        return replace(self, _items=(*self._items, written), _end=written.end)

    def without_last(self) -> "SpillList[_T]":
        return replace(self, _items=self._items[:-1])

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        item = self._items[index]
        return self._file.read(item, self._copies) if isinstance(item, _OnDisk) else item

    def view(self, start: int = 0, stop: int | None = None) -> "SpillList[_T]":
        """A slice for reading at once: its items are not copied out of the file, where they may be overwritten."""
        return replace(self, _items=self._items[start:stop], _copies=False)
