"""Finding the checkpoints in a trainer's folder, and putting them in the order of their steps."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path

from lpk._checkpoints.files import (
    converted_path,
    is_distributed,
    library_file,
    may_hold_weights,
    read_saved,
    tensors_in,
    weights_file,
)
from lpk._errors import LPKError, some_of
from lpk._storage.plain import checksum

MOST_CHECKPOINTS = 8
_NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e-\d+)?")
_COUNTERS = [
    re.compile(rf"(?<![a-z])(?:{words})[-_= ]?(\d+)", re.IGNORECASE)
    for words in ("epochs?|ep", "steps?|iter|iteration|checkpoint|ckpt")
]
_AS_LIST = "Pass checkpoints as a list of paths, from the first to the last."
Step = tuple[float, ...]


def checkpoints_in(folder: Path) -> list[Path]:
    """The checkpoints in `folder`, from the first to the last. Warns of any that are left out."""
    try:
        found = _candidates(folder)
    except OSError as error:
        raise LPKError(f"Could not read {error.filename}: {error.strerror}.") from error
    if len(found) == 1:
        return found
    for path in found:
        if path.is_dir() and is_distributed(library_file(path) or path):
            read_saved(path)  # which refuses it, before a mix of converted files and such folders can mislead
    if (steps := _lightning_steps(found)) is None:
        steps = _steps_in_names(folder, found)
        if others := [path.name for path in found if path not in steps]:
            warnings.warn(f"Left out {some_of(others)} in {folder}, for lack of a step in the name.", stacklevel=4)
    ordered = sorted(steps, key=steps.__getitem__)
    if len(ordered) <= MOST_CHECKPOINTS:
        return ordered
    chosen = [ordered[number * len(ordered) // MOST_CHECKPOINTS - 1] for number in range(1, MOST_CHECKPOINTS + 1)]
    warnings.warn(
        f"Of the {len(ordered)} checkpoints in {folder}, lpk takes {', '.join(path.name for path in chosen)}. Pass a "
        "list to choose others.",
        stacklevel=4,
    )
    return chosen


def _candidates(folder: Path) -> list[Path]:
    """The files and subfolders that hold one checkpoint each, or else `folder` itself if it is one."""
    inside = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    files = list(filter(may_hold_weights, inside))
    folders = [path for path in inside if path.is_dir() and weights_file(path) is not None]
    folders = [path for path in folders if not _was_converted(path)]
    if library_file(folder) is not None:  # the Trainer saves its final model beside the checkpoints
        own = ("model-0", "pytorch_model-0")  # its shards
        numbered = [path for path in (*folders, *files) if _NUMBER.search(path.name) and not path.name.startswith(own)]
        return numbered or [folder]
    if not files and not folders and (folder / "checkpoints").is_dir():  # as in Lightning's version_0
        return _candidates(folder / "checkpoints")
    if not files and not folders:
        raise LPKError(
            f"{folder} holds no checkpoint: no .safetensors, .pt, .pth, .ckpt or .bin file of weights, and no folder "
            "with one. Pass the folder that they are in."
        )
    return [*folders, *files]


def _was_converted(folder: Path) -> bool:
    """Whether `folder` is one of torch.distributed.checkpoint's, and has a file beside it as its refusal advises."""
    return is_distributed(library_file(folder) or folder) and converted_path(folder).is_file()


def _lightning_steps(paths: list[Path]) -> dict[Path, Step] | None:
    """The steps that Lightning's files state, whatever their names; None for other files. Copies count once."""
    by_step: dict[int, Path] = {}
    for path in paths:
        saved = read_saved(path) if path.suffix == ".ckpt" else None
        if not isinstance(saved, Mapping) or not isinstance(step := saved.get("global_step"), int):
            return None
        if (other := by_step.setdefault(step, path)) != path and _digest(other) != _digest(path):
            raise LPKError(f"{other} and {path.name} have other weights for step {step}, as two runs do. {_AS_LIST}")
    return {path: (step,) for step, path in by_step.items()}


def _digest(path: Path) -> str:
    return checksum(tensors_in(read_saved(path), str(path)))


def _steps_in_names(folder: Path, paths: list[Path]) -> dict[Path, Step]:
    """The steps of those `paths` whose names have one. They must be one series, with no step twice."""
    counted = [path for path in paths if any(counter.search(path.name) for counter in _COUNTERS)]
    if counted:
        steps = {p: tuple(float(m[1]) for c in _COUNTERS if (m := c.search(p.name))) for p in counted}
    else:
        numbers = {path: list(map(float, found)) for path in paths if (found := _NUMBER.findall(path.name))}
        varying = [column for column in zip(*numbers.values(), strict=False) if len(set(column)) > 1]
        is_clear = len(varying) == 1 and all(number.is_integer() for number in varying[0])
        steps = {path: (step,) for path, step in zip(numbers, varying[0], strict=True)} if is_clear else {}
    series = {_NUMBER.sub("#", path.name): path.name for path in steps}
    if len(series) != 1 or len(set(steps.values())) < len(steps):
        names = list(series.values()) if len(series) > 1 else [path.name for path in paths]
        raise LPKError(f"The names in {folder} do not give one order of steps: {some_of(names)}. {_AS_LIST}")
    return steps
