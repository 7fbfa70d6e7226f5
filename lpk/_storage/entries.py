"""Files that grow by whole entries. Each entry has a header that says whose it is and where it belongs."""

import functools
import os
import struct
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from lpk._errors import DiskFull, LPKError
from lpk._storage.formats import VERSION, migrated, require_readable
from lpk._storage.packing import packed, unpacked
from lpk._storage.plain import from_plain
from lpk._torch.devices import moved

_MAGIC, _LAYOUT, _CHECKSUM = b"lpk\n", struct.Struct("<4sI32s12sQIQQI"), struct.Struct("<I")
HEADER_BYTES = _LAYOUT.size + _CHECKSUM.size
# Reads one entry's value onto a device.
Reader = Callable[[torch.device | str], Any]


class Place(NamedTuple):
    """Where an entry belongs. `previous` is the `link` of the entry before it."""

    owner: str
    kind: str
    number: int
    previous: int


class Header(NamedTuple):
    """An entry's `Place`, and the sizes of the description and the data that follow, whose CRC-32 is `checksum`."""

    version: int
    owner: str
    kind: str
    number: int
    previous: int
    description_bytes: int
    data_bytes: int
    checksum: int

    def _fields_as_bytes(self) -> bytes:
        return _LAYOUT.pack(_MAGIC, self.version, self.owner.encode(), self.kind.encode(), *self[3:])

    @property
    def link(self) -> int:
        """The header's own CRC-32, which stands for this entry and all before it."""
        return zlib.crc32(self._fields_as_bytes())

    @property
    def entry_bytes(self) -> int:
        return HEADER_BYTES + self.description_bytes + self.data_bytes

    def __bytes__(self) -> bytes:
        return self._fields_as_bytes() + _CHECKSUM.pack(self.link)


def header_at(file: IO[bytes], offset: int) -> Header | None:
    """The header that begins at `offset`, or None if there is no intact one."""
    file.seek(offset)
    fields, link = file.read(_LAYOUT.size), file.read(_CHECKSUM.size)
    if not fields.startswith(_MAGIC) or link != _CHECKSUM.pack(zlib.crc32(fields)):
        return None
    _, version, owner, kind, *numbers = _LAYOUT.unpack(fields)
    require_readable(file.name, version)
    return Header(version, *(text.rstrip(b"\0").decode(errors="replace") for text in (owner, kind)), *numbers)


def append(path: Path, offset: int, place: Place, value: Any, synced: bool) -> Header:
    """Write `value` at `offset`, the end of the file, whole or not at all.

    If it is `synced`, it outlasts a power cut, and else only the process.
    """
    description, pieces = packed(value)
    checksum = zlib.crc32(description)
    for piece in pieces:
        checksum = zlib.crc32(piece.data, checksum)
    header = Header(VERSION, *place, len(description), sum(map(len, pieces)), checksum)
    try:
        with path.open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.writelines([bytes(header), description, *(piece.data for piece in pieces)])
            file.flush()
            if synced:
                os.fsync(file.fileno())
    except OSError as error:
        with suppress(OSError):
            os.truncate(path, offset) if offset else path.unlink()
        raise DiskFull(f"Could not write {path}: {error.strerror}. What it held is unchanged.") from error
    return header


def read(path: Path, offset: int, link: int, device: torch.device | str) -> Any:
    """The value of the entry at `offset`, at any version. Refuses an entry that is damaged, or has another `link`."""
    try:
        with path.open("rb") as file:
            if (header := header_at(file, offset)) is None or header.link != link:
                raise LPKError(f"{path} has been changed since it was opened.")
            description, data = file.read(header.description_bytes), bytearray(header.data_bytes)
            file.readinto(data)
        if zlib.crc32(data, zlib.crc32(description)) != header.checksum:
            raise LPKError(f"{path} is damaged: its {header.kind} {header.number} does not match its checksum.")
        plain = migrated(header.kind, header.version, unpacked(description, torch.frombuffer(data, dtype=torch.uint8)))
        return from_plain(plain, lambda tensor: moved(tensor, device))
    except (OSError, LookupError, TypeError, ValueError) as error:
        raise LPKError(f"{path} cannot be read ({error}).") from error


def write_all(path: Path, owner: str, kind: str, values: Iterable[Any]) -> int:
    """Make a file with an entry for each of the `values`, one at a time. Returns the last entry's `link`."""
    offset = link = 0
    for number, value in enumerate(values):
        header = append(path, offset, Place(owner, kind, number, link), value, synced=False)
        offset, link = offset + header.entry_bytes, header.link
        _start_writing_back(path)
    with path.open("r+b") as file:
        os.fsync(file.fileno())
    return link


def _start_writing_back(path: Path) -> None:
    """Have the disk take what is written so far while the next entry is made, and free the cache of what it has."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def readers_of_all(path: Path, last_link: int) -> list[Reader]:
    """A reader for each entry of a file from `write_all`. Refuses one whose entries do not lead to `last_link`."""
    readers, offset, link = list[Reader](), 0, 0
    try:
        with path.open("rb") as file:
            while (header := header_at(file, offset)) is not None and header.previous == link:
                readers.append(functools.partial(read, path, offset, header.link))
                offset, link = offset + header.entry_bytes, header.link
    except OSError as error:
        raise LPKError(f"{path} cannot be read ({error.strerror}).") from error
    if link != last_link:
        raise LPKError(f"{path} is truncated or damaged.")
    return readers
