"""Choosing the checkpoints in a trainer's folder."""

import warnings
from pathlib import Path

from lpk._checkpoints.files import (
    converted_path,
    distributed_part,
    library_file,
    may_hold_weights,
    refuse_distributed,
    weights_within,
)
from lpk._checkpoints.steps import in_lightnings_order, in_order_of_names, names_a_step
from lpk._errors import LPKError, some_of

MOST_CHECKPOINTS = 8


def checkpoints_in(folder: Path, adapter: str | None = None) -> list[Path]:
    """The checkpoints in `folder`, from the first to the last. Warns of any that are left out.

    A subfolder with the name of the model's PEFT `adapter` is part of the checkpoint around it.
    """
    try:
        found = _candidates(folder)
    except OSError as error:
        raise LPKError(f"Could not read {error.filename}: {error.strerror}.") from error
    if library_file(folder) is not None or adapter in [path.name for path in found]:
        # It is a saved model itself, as the Trainer leaves its final one beside the checkpoints.
        found = [path for path in found if names_a_step(path) or path.is_dir() and path.name != adapter]
        if not any(map(names_a_step, found)):
            _warn_of(found, folder, "its own saved model")
            return [folder]
    if not found:
        raise LPKError(
            f"{folder} holds no checkpoint: no .safetensors, .pt, .pth, .ckpt or .bin file of weights, and no folder "
            "with one. Pass the folder that they are in, such as Lightning's lightning_logs/version_0."
        )
    if len(found) == 1:
        is_one = found[0].is_file() or names_a_step(found[0])
        return found if is_one else checkpoints_in(found[0], adapter)
    if (ordered := in_lightnings_order(found)) is None:
        ordered = in_order_of_names(found)
        _warn_of([path for path in found if path not in ordered], folder, f"a series like {ordered[0].name}")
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
    """The files of weights in `folder`, and its subfolders that have some. A converted file stands for its folder."""
    found = []
    for path in sorted(folder.iterdir()):
        if path.is_dir() and (part := distributed_part(path)) is not None:
            if not converted_path(path).is_file():
                raise refuse_distributed(path, part)
        elif may_hold_weights(path) or path.is_dir() and not path.name.startswith(".") and weights_within(path):
            found.append(path)
    return found


def _warn_of(left_out: list[Path], folder: Path, taken: str) -> None:
    if left_out:
        names = some_of([path.name for path in left_out])
        warnings.warn(f"Left out {names}: what lpk takes of {folder} is {taken}. Pass a list to choose.", stacklevel=5)
