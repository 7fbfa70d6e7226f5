"""Safetensors files with a JSON description, a format name and a version."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lpk._errors import LPKError
from lpk._plain import from_plain, to_plain

PathLike = str | os.PathLike[str]
VERSION = 1


def write_atomically(path: Path, content: bytes) -> None:
    """Whatever stops the process, `path` holds either its old content or all of the new."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise LPKError(f"Could not write {path}: {error.strerror}. Any earlier file there is unchanged.") from error
    finally:
        partial.unlink(missing_ok=True)


def write(path: PathLike, kind: str, value: Any) -> None:
    import safetensors.torch

    tensors: dict[str, Tensor] = {}

    def set_aside(tensor: Tensor) -> dict[str, str]:
        key = str(len(tensors))
        tensors[key] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return {"@tensor": key}

    metadata = {"format": f"lpk {kind}", "version": str(VERSION), "content": json.dumps(to_plain(value, set_aside))}
    write_atomically(Path(path), safetensors.torch.save(tensors, metadata))


def read(path: PathLike, kind: str, device: torch.device | str = "cpu") -> Any:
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
            if int(metadata["version"]) > VERSION:
                raise LPKError(
                    f"{path} has format version {metadata['version']}, and this lpk reads up to {VERSION}. Upgrade lpk."
                )
            content = json.loads(metadata["content"])
            return from_plain(content, lambda entry: file.get_tensor(entry["@tensor"]).to(device, copy=True))
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise LPKError(f"{path} is truncated, damaged or not an lpk {kind} ({error}).") from error
