"""Safetensors files with a JSON description, a format name, a version and a checksum."""

import json
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lpk._errors import DiskFull, LPKError
from lpk._formats import VERSION, migrated
from lpk._plain import TENSOR, checksum, cpu_copy, from_plain, raw_bytes, to_plain

PathLike = str | os.PathLike[str]


def write_atomically(path: Path, content: bytes, synced: bool = True) -> None:
    """Whatever stops the process, `path` holds either its old content or all of the new.

    If it is `synced`, that holds when the machine stops too.
    """
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            if synced:
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise DiskFull(f"Could not write {path}: {error.strerror}. Any earlier file there is unchanged.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write(path: PathLike, kind: str, value: Any) -> None:
    import safetensors.torch

    plain = to_plain(value, Tensor.detach)
    metadata = {"format": f"lpk {kind}", "version": str(VERSION), "checksum": checksum(plain)}
    if kind == "run":
        tensors, metadata["content"] = _listed(plain)
    else:
        tensors = _packed(plain)
    write_atomically(Path(path), safetensors.torch.save(tensors, metadata), synced=kind != "batch step")


def _listed(plain: Any) -> tuple[dict[str, Tensor], str]:
    """Each tensor under a key of its own, which any reader of safetensors can open; and the description."""
    tensors: dict[str, Tensor] = {}

    def set_aside(tensor: Tensor) -> dict[str, str]:
        key = str(len(tensors))
        tensors[key] = cpu_copy(tensor)
        return {TENSOR: key}

    return tensors, json.dumps(to_plain(plain, set_aside))


def _packed(plain: Any) -> dict[str, Tensor]:
    """Two tensors of bytes, however many there are in `plain`: a safetensors header may not pass 100 MB."""
    pieces, end = [np.zeros(1, np.uint8)], 1  # never empty

    def set_aside(tensor: Tensor) -> dict[str, Any]:
        nonlocal end
        pieces.append(raw_bytes(tensor))
        start, end = end, end + tensor.nbytes
        return {TENSOR: [start, end, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]}

    content = np.frombuffer(bytearray(json.dumps(to_plain(plain, set_aside)).encode()), np.uint8)
    return {"content": torch.from_numpy(content), "data": torch.from_numpy(np.concatenate(pieces))}


def read(path: PathLike, kind: str, device: torch.device | str = "cpu", *, as_plain: bool = False) -> Any:
    """What `write` was given, at any version. With `as_plain`, records stay dicts."""
    import safetensors

    if not Path(path).is_file():
        raise LPKError(
            f"{path} {'is not a file' if Path(path).exists() else 'does not exist'}; expected an lpk {kind}."
        )
    try:
        with safetensors.safe_open(os.fspath(path), "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"lpk {kind}":
                raise LPKError(f"{path} is a safetensors file, but not an lpk {kind}.")
            if (version := int(metadata["version"])) > VERSION:
                raise LPKError(f"{path} has format version {version}, and this lpk reads up to {VERSION}. Upgrade lpk.")
            plain = _content(file, metadata)
        if (version > 1 or "checksum" in metadata) and metadata["checksum"] != checksum(plain):
            raise LPKError(f"{path} is damaged: its content does not match its checksum.")
        plain = migrated(kind, version, plain)
        return plain if as_plain else from_plain(plain, lambda tensor: tensor.to(device))
    except (safetensors.SafetensorError, OSError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise LPKError(f"{path} is truncated, damaged or not an lpk {kind} ({error}).") from error


def _content(file: Any, metadata: dict[str, str]) -> Any:
    if "content" in metadata:
        return _loaded(metadata["content"], lambda key: file.get_tensor(key).clone())
    data = file.get_tensor("data")

    def unpack(entry: list[Any]) -> Tensor:
        start, end, dtype, shape = entry
        return data[start:end].clone().view(vars(torch)[dtype]).view(shape)

    return _loaded(file.get_tensor("content").numpy().tobytes(), unpack)


def _loaded(description: str | bytes, tensor: Callable[[Any], Tensor]) -> Any:
    return json.loads(description, object_hook=lambda entry: tensor(entry[TENSOR]) if TENSOR in entry else entry)
