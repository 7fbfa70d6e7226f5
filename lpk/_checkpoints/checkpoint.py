"""The `checkpoints` argument of `build_index`, as a list of checkpoints that can be read again and again."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lpk._checkpoints.files import read_saved, tensors_in
from lpk._checkpoints.folders import checkpoints_in
from lpk._errors import LPKError
from lpk._storage.plain import cpu_copy
from lpk._weights import Weights


@dataclass(frozen=True)
class Checkpoint:
    """Where one set of weights comes from, and what messages call it. It may have been `found_in` a folder."""

    name: str
    source: Path | Mapping[Any, Any] | Callable[[], Any]
    found_in: str | None = None

    @property
    def path(self) -> Path | None:
        return self.source if isinstance(self.source, Path) else None

    def tensors(self) -> Weights:
        """Every tensor that it holds, by the keys that lead to it, joined with dots."""
        if isinstance(self.source, Path):
            return tensors_in(read_saved(self.source), self.name)
        return tensors_in(self.source if isinstance(self.source, Mapping) else self.source(), self.name)


def present_weights(model: nn.Module, indexed: Collection[str]) -> Checkpoint:
    """A copy of all that training could still change in `model`, and of its `indexed` parameters."""
    frozen = {id(p) for name, p in model.named_parameters() if not p.requires_grad and name not in indexed}
    state = {key: t for key, t in model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}
    copies = {key: cpu_copy(tensor) for key, tensor in {id(t): t for t in state.values()}.items() if key not in frozen}
    return Checkpoint("the model's own weights", {key: copies[id(t)] for key, t in state.items() if id(t) in copies})


def listed_checkpoints(given: Any, found_earlier: Sequence[str], adapter: str | None) -> list[Checkpoint]:
    """The checkpoints that the user's argument stands for. In a folder, any paths `found_earlier` are taken again.

    PEFT saves an `adapter` of another name than "default" in a subfolder of that name.
    """
    if isinstance(given, str | os.PathLike) and (folder := _absolute(given)).is_dir():
        paths = [folder / name for name in found_earlier] or checkpoints_in(folder, adapter)
        return [_at(path, adapter, str(folder)) for path in paths]
    is_one = isinstance(given, str | Mapping | Set | Tensor | nn.Module) or not isinstance(given, Iterable)
    if not (items := [given] if is_one else list(given)):
        raise LPKError("checkpoints is empty; pass at least one, or None for the model's present weights.")
    names = ["checkpoints"] if is_one else [f"checkpoints[{place}]" for place in range(len(items))]
    return [_checkpoint(item, name, adapter) for item, name in zip(items, names, strict=True)]


def _at(path: Path, adapter: str | None, found_in: str | None = None) -> Checkpoint:
    if adapter and (path / adapter / "adapter_config.json").is_file():
        return Checkpoint(str(path), path / adapter, found_in)
    return Checkpoint(str(path), path, found_in)


def _checkpoint(item: Any, name: str, adapter: str | None) -> Checkpoint:
    if isinstance(item, str | os.PathLike):
        return _at(_absolute(item), adapter)
    if isinstance(item, Mapping) or callable(item) and not isinstance(item, nn.Module):
        return Checkpoint(name, item)
    raise LPKError(
        f"{name} is a {type(item).__name__}. Pass a folder, or a list of state dicts, paths, or functions that return "
        "a state dict."
    )


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser().absolute()
