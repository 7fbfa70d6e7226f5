"""Opening any result that was saved as one file."""

from pathlib import Path
from typing import Any

from lpk._errors import FROM_CHECKPOINTS, LPKError
from lpk._index.scores import read_scores
from lpk._index.store import DESCRIPTION
from lpk._run.run import read_run
from lpk._storage import files
from lpk.removal._effects import read_effects

_CHECKPOINT_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin", ".safetensors")


def load(path: files.PathLike) -> Any:
    """Read what `save` wrote of a `Run`, of `Scores` or of `Effects`. Nothing in the file is unpickled or run."""
    kind, place = files.kind_of(path), Path(path)
    if kind in ("index", "shard", "inverse") or (place / DESCRIPTION).exists():
        raise LPKError(f"{path} belongs to an index. To open that, repeat the call of lpk.build_index that made it.")
    if kind in ("scores", "effects"):
        return read_scores(path) if kind == "scores" else read_effects(path)
    try:
        return read_run(path)
    except LPKError as error:
        if place.is_dir() or kind is None and place.is_file() and place.suffix in _CHECKPOINT_SUFFIXES:
            raise LPKError(f"{error} {FROM_CHECKPOINTS}") from error
        raise
