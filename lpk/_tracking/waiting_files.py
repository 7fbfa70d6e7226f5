"""The steps that wait for the momentum sweep, as files beside a trainer's checkpoint that could not hold them.

The checkpoint has the state without those steps, and for each rank a *mark* that names its file. So a checkpoint
whose files are lost still resumes, as an inexact one does.
"""

import shutil
import uuid
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lpk._errors import LPKError
from lpk._memory import require_disk
from lpk._path.accountant import Accounts
from lpk._ranks import Ranks
from lpk._storage import entries
from lpk._tracking.faults import reason_for

_KIND, _SUFFIX = "waiting", ".steps"
_INEXACT = 'What their momentum does after a resume is booked as other["earlier_momentum"], and not to the samples.'
_LACKING = "This checkpoint lacks the steps that wait for lpk's sweep: {} " + _INEXACT


class WaitingFiles:
    """The `folder` that belongs to one checkpoint, with a file for each rank.

    Every save makes new files, so that a checkpoint which is being replaced stays exact until it is gone. With
    `parents`, the folders above are made too; without, the trainer must have made them.
    """

    def __init__(self, folder: Path | str, parents: bool = False) -> None:
        self._folder, self._parents = folder, parents
        self._written, self._kept = list[Path](), list[Path]()

    def _path(self, rank: int, owner: str) -> Path:
        if "://" in str(self._folder):
            raise LPKError(f"The checkpoint is not on a local disk, so lpk has no folder {self._folder}.")
        return Path(self._folder, f"{rank}-{owner}{_SUFFIX}")

    def write(self, values: Iterable[Any], needed_bytes: int, ranks: Ranks) -> list[Any] | None:
        """Write this rank's `values` and return their mark. If any rank cannot, all warn and return None."""
        owner, mark, fault = uuid.uuid4().hex, None, None
        try:
            (path := self._path(ranks.rank, owner)).parent.mkdir(parents=self._parents, exist_ok=True)
            what = "Saving them, and leaving room for the trainer's own files,"
            require_disk(needed_bytes, path.parent, what, "Keep fewer checkpoints, or pass fewer probes.")
            self._written.append(path)
            mark = [owner, entries.write_all(path, owner, _KIND, values)]
        except Exception as error:
            fault = reason_for(error)
        if fault := next(filter(None, ranks.gather(fault)), None):
            self._remove(self._written)
            warnings.warn(_LACKING.format(fault), stacklevel=2)
        return None if fault else mark

    def read(self, mark: list[Any], rank: int) -> list[entries.Reader]:
        return entries.readers_of_all(self._path(rank, mark[0]), mark[1])

    def _of_rank(self, rank: int) -> list[Path]:
        """The rank's files, oldest first."""
        return sorted(Path(self._folder).glob(f"{rank}-*{_SUFFIX}"), key=lambda path: path.stat().st_mtime_ns)

    def take_over(self, other: "WaitingFiles", rank: int) -> None:
        """Keep or copy a rank's files of `other`, for a state that was loaded from there and is saved as it is."""
        try:
            for source in other._of_rank(rank):
                if not (path := Path(self._folder, source.name)).exists():
                    path.parent.mkdir(parents=self._parents, exist_ok=True)
                    self._written.append(path)
                    shutil.copyfile(source, path)
                self._kept.append(path)
        except OSError as error:
            self._remove(self._written)
            warnings.warn(_LACKING.format(reason_for(error)), stacklevel=2)

    @contextmanager
    def replacing(self, rank: int, lands_later: bool = False) -> Iterator[None]:
        """A block that saves the checkpoint. Afterwards the rank's earlier files go or, if it raised, the new one.

        If the checkpoint `lands_later`, from another thread, the last of the earlier files stays until the next save.
        """
        try:
            yield
        except BaseException:
            self._remove(self._written)
            raise
        with suppress(OSError):
            earlier = [path for path in self._of_rank(rank) if path not in (*self._written, *self._kept)]
            self._remove(earlier[:-1] if lands_later else earlier)

    def remove_all(self) -> None:
        self._remove(list(Path(self._folder).glob(f"*{_SUFFIX}")))

    def _remove(self, paths: Iterable[Path]) -> None:
        with suppress(OSError):
            for path in paths:
                path.unlink(missing_ok=True)
            Path(self._folder).rmdir()  # only if it is empty


def with_waiting_steps(accounts: Accounts, mark: list[Any], files: WaitingFiles | None, ranks: Ranks) -> Accounts:
    """`accounts` made exact by the file with this `mark`. If any rank cannot read its own, all warn and go without."""
    exact, fault = accounts, "only a trainer that resumes from the checkpoint's path looks for them."
    if files is not None and accounts.probes is not None:
        try:
            exact = replace(accounts, probes=accounts.probes.with_waiting_values(files.read(mark, ranks.rank)))
            fault = ""
        except LPKError as error:
            fault = reason_for(error)
    if not (fault := next(filter(None, ranks.gather(fault)), "")):
        return exact
    warnings.warn(
        f"lpk goes on without the steps that were saved beside the checkpoint: {fault} {_INEXACT}", stacklevel=2
    )
    return accounts.disowned()
