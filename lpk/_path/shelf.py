"""Keeping records for later: in memory up to a budget, and on disk beyond it."""

import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from lpk._errors import LPKError
from lpk._files import PathLike
from lpk._memory import format_bytes
from lpk._plain import from_plain, to_plain

_T = TypeVar("_T")
_ALIGNMENT = 64


def size_of(value: Any) -> int:
    if hasattr(value, "nbytes"):
        return value.nbytes
    sizes: list[int] = []
    to_plain(value, lambda tensor: sizes.append(tensor.nbytes))
    return sum(sizes)


def require_disk(size: float, directory: PathLike | None, what: str, remedy: str) -> None:
    directory = directory or tempfile.gettempdir()
    if size > (free := shutil.disk_usage(directory).free):
        raise LPKError(
            f"{what} needs about {format_bytes(size)} of disk, and {directory} has {format_bytes(free)}. {remedy}"
        )


class Shelf(Generic[_T]):
    """A list whose items may lie in a file. The file has no name, so even a killed process leaves nothing behind."""

    def __init__(self, budget: int, directory: PathLike | None, device: torch.device) -> None:
        self._budget, self._directory, self._device = budget, directory, device
        self._file: IO[bytes] | None = None
        self.clear()

    def clear(self) -> None:
        """The file stays, to be written over: that is much faster than growing a new one."""
        self._items: list[tuple[bool, Any]] = []
        self._room_left, self._end = self._budget, 0

    def __len__(self) -> int:
        return len(self._items)

    def append(self, item: _T) -> None:
        size = size_of(item)
        if size <= self._room_left:
            self._room_left -= size
            self._items.append((False, item))
        else:
            self._items.append((True, to_plain(item, self._write)))

    def pop(self) -> _T:
        item = self._get(-1, copy=True)
        self._items.pop()
        return item

    def _write(self, tensor: Tensor) -> dict[str, Any]:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115  (it lives as long as the shelf)
        start = -(-self._end // _ALIGNMENT) * _ALIGNMENT
        self._file.seek(start)
        self._file.write(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        self._file.flush()
        self._end = start + tensor.nbytes
        return {"@tensor": (start, self._end, tensor.dtype, tensor.shape)}

    def __getitem__(self, index: int) -> _T:
        """What comes from the file is mapped, and valid only until the shelf is cleared. Iterating gives copies."""
        return self._get(index, copy=False)

    def _get(self, index: int, copy: bool) -> _T:
        on_disk, item = self._items[index]
        if not on_disk:
            return item
        assert self._file is not None
        mapped = np.memmap(self._file, np.uint8, "c", shape=(self._end,))

        def read(entry: dict[str, Any]) -> Tensor:
            start, stop, dtype, shape = entry["@tensor"]
            return torch.from_numpy(mapped[start:stop]).view(dtype).view(shape).to(self._device, copy=copy)

        return from_plain(item, read)

    def __iter__(self) -> Iterator[_T]:
        return (self._get(index, copy=True) for index in range(len(self)))

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()
