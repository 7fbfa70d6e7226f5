"""Reading one checkpoint from a file, or from the folder that a trainer made for it. Nothing is unpickled."""

import json
import pickle
import re
import shlex
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lpk._class_names import class_names
from lpk._errors import LPKError, is_out_of_memory, some_of
from lpk._weights import Weights

_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar")
# What transformers, PEFT and accelerate call a model's weights, in the order in which they look for them.
_LIBRARY_NAMES = (
    "adapter_model.safetensors",
    "adapter_model.bin",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_NO_WEIGHTS = re.compile(r"\.|lpk-|(optim|optimizer|scheduler|scaler|rng|training_args)(?![a-z])")
_AS_FUNCTION = "If you trust the file, pass a function that loads it: lambda: torch.load({!r}, weights_only=False)"


def may_hold_weights(path: Path) -> bool:
    """Whether `path` is named like a file of weights, and not like the other things that trainers save."""
    return path.name.lower().endswith(_SUFFIXES) and not _NO_WEIGHTS.match(path.name) and path.is_file()


def weights_within(folder: Path) -> list[Path]:
    """The files of weights in `folder` and in its own subfolders."""
    return sorted(filter(may_hold_weights, (*folder.glob("*"), *folder.glob("[!.]*/*"))))


def library_file(folder: Path) -> Path | None:
    """The file that a library's own loader would start from in `folder`, if there is one."""
    return next((folder / name for name in _LIBRARY_NAMES if (folder / name).is_file()), None)


def distributed_part(folder: Path) -> Path | None:
    """Where torch.distributed.checkpoint wrote the weights of the checkpoint in `folder`, if no other file has them."""
    found = (*folder.glob(".metadata"), *folder.glob("pytorch_model_fsdp*/.metadata"))  # the second is the Trainer's
    return found[0].parent if found and library_file(folder) is None else None


def converted_path(folder: Path) -> Path:
    """Where the user is advised to put one ordinary file for the distributed checkpoint in `folder`."""
    return folder.with_name(f"{folder.name}.pt")


def refuse_distributed(folder: Path, part: Path) -> LPKError:
    command = "python -m torch.distributed.checkpoint.format_utils dcp_to_torch"
    return LPKError(
        f"{part} was written by torch.distributed.checkpoint. Its .metadata is a pickle, and lpk unpickles nothing. "
        f"If you trust it, convert each such folder, and pass the files: {command} "
        f"{shlex.join([str(part), str(converted_path(folder))])}"
    )


def _file_in(folder: Path) -> Path:
    """The file that stands for the one checkpoint in `folder`."""
    if (part := distributed_part(folder)) is not None:
        raise refuse_distributed(folder, part)
    if (known := library_file(folder)) is not None:
        return known
    if len(found := weights_within(folder)) != 1:
        names = some_of([path.relative_to(folder) for path in found]) or "no file of weights"
        raise LPKError(
            f"{folder} does not hold exactly one checkpoint: it has {names}. Pass a list of the files to use."
        )
    return found[0]


def read_saved(path: Path) -> Any:
    """What was saved at `path`, on the CPU. Where the format allows, a tensor is read only once it is used."""
    if not path.exists():
        raise LPKError(
            f"The checkpoint {path} does not exist. If it once did, a trainer's save_total_limit may have removed it."
        )
    file = path
    try:
        if (file := _file_in(path) if path.is_dir() else path).suffix == ".distcp":
            raise refuse_distributed(file.parent, file.parent)
        if file.name.endswith(".index.json"):
            shards = sorted(set(json.loads(file.read_bytes())["weight_map"].values()))
            return {key: tensor for shard in shards for key, tensor in _read_file(file.parent / shard).items()}
        return _read_file(file)
    except Exception as error:  # a damaged file fails in many ways
        if isinstance(error, LPKError) or is_out_of_memory(error):
            raise
        raise LPKError(f"{file} cannot be read as a checkpoint ({type(error).__name__}: {error}).") from error


def _read_file(path: Path) -> Any:
    import safetensors.torch

    if path.suffix.lower() == ".safetensors":
        return safetensors.torch.load_file(path)
    try:
        with path.open("rb") as file:  # torch would take the name alone for a format, and map only its newer one
            return torch.load(path if (maps := zipfile.is_zipfile(path)) else file, "cpu", weights_only=True, mmap=maps)
    except pickle.UnpicklingError as error:
        if (needed := re.search(r"GLOBAL ([\w.]+)", str(error))) is None:
            raise LPKError(
                f"{path} is damaged, or is not what torch.load reads with weights_only=True. "
                f"{_AS_FUNCTION.format(str(path))}"
            ) from error
        raise LPKError(
            f"{path} holds a {needed[1]}, which torch.load does not read with weights_only=True, and lpk unpickles "
            f"nothing. {_AS_FUNCTION.format(str(path))}"
        ) from error


def tensors_in(saved: Any, name: str) -> Weights:
    """The tensors of a state dict, or of a dict around one, by their keys joined with dots. `name` is for messages."""
    if isinstance(saved, torch.nn.Module):
        saved = saved.state_dict()
    if not isinstance(saved, Mapping):
        raise LPKError(f"{name} gave a {type(saved).__name__}; a checkpoint is a state dict, or a dict that holds one.")
    if "pytorch-lightning_version" in saved:  # its callbacks may keep copies of the model
        saved = {key: saved[key] for key in ("state_dict", "current_model_state") if key in saved}
    found = dict(_flattened(saved, ""))
    for key, tensor in found.items():
        if tensor.is_meta or class_names(tensor) & {"DTensor", "ShardedTensor"}:
            raise LPKError(f"{name} has no values for {key}, or only one rank's part of them. Save the whole weights.")
    return found


def _flattened(saved: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Tensor]]:
    for key, value in saved.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value.detach()
        elif isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
