"""What an index keeps, in a folder or in memory: its description, its shards, and the form of its inverse."""

import os
import shutil
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from lpk._errors import LPKError
from lpk._storage import files
from lpk._storage.plain import stored_as

DESCRIPTION = "lpk-index.safetensors"
# A description has a digest of so many samples, so that ranks with different data are refused before they build.
FIRST_SAMPLES = 16


@stored_as("IndexDescription")
@dataclass(frozen=True)
class Description:
    """What an index was made from. docs/formats.md has the meaning of each field."""

    token: str
    samples: int
    shard_size: int
    batch_size: int | None
    width: int
    seed: int
    widened: bool
    parameters: dict[str, list[int]]
    checkpoints: list[str]
    found_in: str | None
    digests: list[str]
    frozen: dict[str, str]
    first_digest: str

    @property
    def names_in_folder(self) -> list[str]:
        """The checkpoints' paths from the folder that they were found in; none if the user listed them."""
        return [] if self.found_in is None else [os.path.relpath(path, self.found_in) for path in self.checkpoints]

    def bytes_for(self, samples: int) -> int:
        """What the shards of so many `samples` take."""
        return samples * (2 * self.width + 16 * len(self.checkpoints))

    @property
    def spans(self) -> list[range]:
        """The ids of the samples in each shard."""
        starts = range(0, self.samples, self.shard_size)
        return [range(start, min(start + self.shard_size, self.samples)) for start in starts]


@stored_as("Shard")
@dataclass(frozen=True)
class Shard:
    """The `Features` of a span of samples, with the `vectors` in float16, and the `digest` of their data."""

    digest: str
    vectors: Tensor
    losses: Tensor
    norms: Tensor


def stored_description(folder: Path) -> Description | None:
    return files.read(folder / DESCRIPTION, "index") if (folder / DESCRIPTION).exists() else None


class Store:
    """The parts of the index with this `description`, by kind and number: in `folder`, or for None in memory."""

    def __init__(self, description: Description, folder: Path | None) -> None:
        self.description, self.folder, self._in_memory = description, folder, dict[tuple[str, int], Any]()

    @staticmethod
    def temporary(description: Description) -> "Store":
        """A store in a folder that is removed with it."""
        store = Store(description, folder := Path(tempfile.mkdtemp(prefix="lpk-index-")))
        weakref.finalize(store, _remove, folder, os.getpid())
        return store

    def _path(self, kind: str, number: int) -> Path | None:
        return None if self.folder is None else self.folder / f"lpk-{kind}-{number:06}.safetensors"

    def has(self, kind: str, number: int = 0) -> bool:
        return (kind, number) in self._in_memory if (path := self._path(kind, number)) is None else path.exists()

    def write(self, kind: str, number: int, value: Any) -> None:
        if (path := self._path(kind, number)) is None:
            self._in_memory[kind, number] = value
        else:
            files.write(path, kind, {"token": self.description.token, "number": number, "value": value})

    def read(self, kind: str, number: int = 0) -> Any:
        """Refuses a file that is gone, damaged, or of another index or place."""
        if (path := self._path(kind, number)) is None:
            return self._in_memory[kind, number]
        found = files.read(path, kind)
        if (found["token"], found["number"]) != (self.description.token, number):
            raise LPKError(f"{path} is of another index, or of another place in this one.")
        return found["value"]

    def discard(self, kind: str, number: int) -> None:
        if (path := self._path(kind, number)) is not None:
            path.unlink(missing_ok=True)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a loader's worker
        shutil.rmtree(folder, ignore_errors=True)
