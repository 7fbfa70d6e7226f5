"""The order of training among several checkpoints: from the steps that Lightning's files state, or from their names."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from lpk._checkpoints.files import read_saved, tensors_in
from lpk._errors import LPKError, some_of
from lpk._storage.plain import checksum

# A number in a name, after any word that says what it counts.
_NUMBER = re.compile(r"([a-z]*)[-_= ]?(\d+(?:\.\d+)?(?:e-\d+)?)")
_EPOCHS, _STEPS = {"e", "ep", "epoch", "epochs"}, {"step", "steps", "it", "iter", "iteration", "checkpoint", "ckpt"}
_NO_STEPS = {"seed", "fold", "run", "trial", "rank", "version", "v"}
_AS_LIST = "Pass the folder of one run's checkpoints, or a list of paths from the first to the last."


def names_a_step(path: Path) -> bool:
    """Whether the name of `path` is a bare number, or says that it has an epoch or a step."""
    return path.stem.isdigit() or any(word in _EPOCHS | _STEPS for word, _ in _NUMBER.findall(path.name.lower()))


def in_lightnings_order(paths: list[Path]) -> list[Path] | None:
    """Lightning's files by their steps, whatever their names, and copies once. None if some are other files."""
    by_step: dict[int, Path] = {}
    for path in paths:
        saved = read_saved(path) if path.suffix == ".ckpt" else None
        if not isinstance(saved, Mapping) or not isinstance(step := saved.get("global_step"), int):
            return None
        if (other := by_step.setdefault(step, path)) != path and _digest(other) != _digest(path):
            raise LPKError(f"{other} and {path.name} have other weights for step {step}, as two runs do. {_AS_LIST}")
    return [by_step[step] for step in sorted(by_step)]


def _digest(path: Path) -> str:
    return checksum(tensors_in(read_saved(path), str(path)))


def in_order_of_names(paths: list[Path]) -> list[Path]:
    """The one series among `paths`, whose names differ only in their numbers, by its steps. Refuses any doubt."""
    by_pattern = defaultdict(list)
    for path in paths:
        by_pattern[_NUMBER.sub(r"\1#", path.name.lower())].append(path)
    series = [members for members in by_pattern.values() if len(members) > 1]
    if len(series) == 1 and (steps := _steps(series[0])) is not None:
        return sorted(steps, key=steps.__getitem__)
    names = [members[0].name for members in series] if len(series) > 1 else [path.name for path in paths]
    raise LPKError(f"The names in {paths[0].parent} do not give one order of steps: {some_of(names)}. {_AS_LIST}")


def _steps(series: list[Path]) -> dict[Path, tuple[int, ...]] | None:
    """The one whole number in which the names differ, or their epoch and step. A fraction is taken for a score."""
    columns = zip(*(_NUMBER.findall(path.name.lower()) for path in series), strict=True)
    varying = [own for own in columns if len(set(own)) > 1 and all(number.isdigit() for _, number in own)]
    varying.sort(key=lambda column: column[0][0] not in _EPOCHS)
    words = [column[0][0] for column in varying]
    is_clear = (
        words[0] not in _NO_STEPS if len(words) == 1 else len(words) == 2 and words[0] in _EPOCHS and words[1] in _STEPS
    )
    steps = {path: tuple(int(column[place][1]) for column in varying) for place, path in enumerate(series)}
    return steps if is_clear and len(set(steps.values())) == len(series) else None
