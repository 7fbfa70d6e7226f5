"""Safetensors files with a JSON description, a format name, a version and a checksum."""

import json
import os
import sys
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from lpk._errors import DiskFull, LPKError
from lpk._storage.formats import VERSION, migrated, require_readable
from lpk._storage.packing import packed, unpacked
from lpk._storage.plain import TENSOR, checksum, cpu_copy, from_plain, to_plain
from lpk._torch.devices import moved

PathLike = str | os.PathLike[str]
# So much of a name goes into that of its temporary file, which must be no longer than a name can be.
_NAME_LENGTH = 50
# The kinds of file whose tensors are few, and so can each have a key.
_LISTED = ("run", "scores", "effects", "shard", "inverse")


def write_atomically(path: Path, *content: bytes | memoryview) -> None:
    """Write `content` so that, whatever stops the process or the machine, `path` holds its old content or the new."""
    partial = path.with_name(f".{path.name[:_NAME_LENGTH]}.{uuid.uuid4().hex}.partial")
    try:
        remove_abandoned(path.parent)
        with ExitStack() as held:
            with partial.open("xb") as file:
                if sys.platform != "win32":  # there, a file that is open cannot be removed anyway
                    _lock(held.enter_context(partial.open("rb")), wait=True)
                file.writelines(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    except OSError as error:
        raise DiskFull(f"Could not write {path}: {error.strerror}. Any earlier file there is unchanged.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def _lock(file: IO[bytes], wait: bool) -> bool:
    """Lock `file` until it is closed or its process ends. False if another holds it, or there are no locks here."""
    import fcntl

    with suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def remove_abandoned(folder: Path) -> None:
    """Remove the temporary files that killed saves have left. A live save locks its own before it writes to it."""
    for partial in folder.glob(f".*.{'[0-9a-f]' * 32}.partial"):
        with suppress(OSError):
            with partial.open("rb") as file:
                is_begun = (found := partial.stat()).st_size > 0 or time.time() - found.st_mtime > 60
                is_abandoned = is_begun and (sys.platform == "win32" or _lock(file, wait=False))
            if is_abandoned:
                partial.unlink()


def write(path: PathLike, kind: str, value: Any) -> None:
    """Store `value`, which must be something that `to_plain` takes, as a file of this `kind`."""
    import safetensors.torch

    plain = to_plain(value, Tensor.detach)
    metadata = {"format": f"lpk {kind}", "version": str(VERSION), "checksum": checksum(plain)}
    if kind in _LISTED:
        tensors, metadata["content"] = _listed(plain)
        write_atomically(Path(path), safetensors.torch.save(tensors, metadata))
    else:
        write_atomically(Path(path), *_packed(plain, metadata))


def _listed(plain: Any) -> tuple[dict[str, Tensor], str]:
    """The tensors of `plain`, each under a key that any reader of safetensors can open; and the description."""
    tensors: dict[str, Tensor] = {}

    def set_aside(tensor: Tensor) -> dict[str, str]:
        key = str(len(tensors))
        tensors[key] = cpu_copy(tensor)
        return {TENSOR: key}

    return tensors, json.dumps(to_plain(plain, set_aside))


def _packed(plain: Any, metadata: dict[str, str]) -> list[bytes | memoryview]:
    """The pieces of a file with `plain` as two tensors of bytes: a safetensors header may not pass 100 MB.

    The library's own writer would need the tensors joined, which takes two more copies of them.
    """
    description, pieces = packed(plain)
    middle = len(description)
    spans = {"content": [0, middle], "data": [middle, middle + sum(map(len, pieces))]}
    tensors = {key: {"dtype": "U8", "shape": [b - a], "data_offsets": [a, b]} for key, (a, b) in spans.items()}
    header = json.dumps({"__metadata__": metadata, **tensors}).encode()
    return [len(header).to_bytes(8, "little"), header, description, *(piece.data for piece in pieces)]


def kind_of(path: PathLike) -> str | None:
    """The kind that `write` was given for the file at `path`; None if it is no such file."""
    import safetensors

    with suppress(safetensors.SafetensorError, OSError):
        if Path(path).is_file():
            with safetensors.safe_open(os.fspath(path), "pt") as file:
                name, _, kind = (file.metadata() or {}).get("format", "").partition(" ")
            return kind if name == "lpk" else None
    return None


def read(path: PathLike, kind: str, device: torch.device | str = "cpu", *, as_plain: bool = False) -> Any:
    """Read what `write` was given, at any version. With `as_plain`, records stay dicts."""
    import safetensors

    if not Path(path).is_file():
        fault = "is not a file" if Path(path).exists() else "does not exist"
        raise LPKError(f"{path} {fault}; expected an lpk {kind}.")
    try:
        with safetensors.safe_open(os.fspath(path), "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"lpk {kind}":
                raise LPKError(f"{path} is a safetensors file, but not an lpk {kind}.")
            require_readable(path, version := int(metadata["version"]))
            plain = _content(file, metadata)
        if (version > 1 or "checksum" in metadata) and metadata["checksum"] != checksum(plain):
            raise LPKError(f"{path} is damaged: its content does not match its checksum.")
        plain = migrated(kind, version, plain)
        return plain if as_plain else from_plain(plain, lambda tensor: moved(tensor, device))
    except (safetensors.SafetensorError, OSError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise LPKError(f"{path} is truncated, damaged or not an lpk {kind} ({error}).") from error


def _content(file: Any, metadata: dict[str, str]) -> Any:
    """The plain value in an open safetensors file, as `_listed` or `_packed` laid it out."""
    if "content" not in metadata:
        return unpacked(file.get_tensor("content").numpy().tobytes(), file.get_tensor("data"))

    def with_tensor(entry: dict[str, Any]) -> Any:
        return file.get_tensor(entry[TENSOR]).clone() if TENSOR in entry else entry

    return json.loads(metadata["content"], object_hook=with_tensor)
