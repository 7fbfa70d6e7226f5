"""Scoring many candidates, over ranks and across interruptions."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from lpk._data.batches import LossFn, leaves
from lpk._errors import LPKError
from lpk._progress import progress_bar
from lpk._ranks import Ranks
from lpk._storage import files
from lpk._storage.fingerprint import fingerprint
from lpk.bounds._training import seeded
from lpk.nas._gene import MakeOptimizer, gene, repeatable, require_training_options
from lpk.nas._ranking import Ranking, Score, ranked


def search(
    candidates: Mapping[str, Callable[[], nn.Module]],
    loss_fn: LossFn,
    loader: DataLoader[Any],
    *,
    optimizer: MakeOptimizer,
    epochs: int = 1,
    seed: int = 0,
    complexity: str = "path",
    checkpoint: files.PathLike | None = None,
    progress: bool = True,
) -> Ranking:
    """Rank `candidates`, which maps names to functions that build a model, by `gene`; those that learned first.

    All are built from the same random state and see the same batches, so no score depends on the other candidates.
    The file `checkpoint` is rewritten after each one, and names that it already holds are not trained again.
    Under torch.distributed every rank must call this; the candidates are shared out, and all get the whole ranking.
    """
    training: dict[str, Any] = {"optimizer": optimizer, "epochs": epochs, "seed": seed, "complexity": complexity}
    require_training_options(loader, **training)
    _require_builders(candidates)
    ranks, settings, scores = Ranks.of(), {}, {}
    if ranks.needs_a_device:  # only a candidate shows which is this rank's, and a rank may get none to train
        with seeded(seed):
            ranks = Ranks.of(model=next(iter(candidates.values()))())
    if checkpoint is not None:
        settings = _settings(loader, optimizer, epochs, seed) | {"complexity": complexity}
        scores = _resume(Path(checkpoint), settings, ranks)
    waiting = [name for name in candidates if name not in scores]

    def score(index: int) -> Score:
        with seeded(seed):
            model = candidates[waiting[index]]()
            try:
                return gene(model, loss_fn, loader, **training)
            except LPKError as error:
                raise LPKError(f"Candidate {waiting[index]!r} cannot be scored. {error}") from error

    done = len(candidates) - len(waiting)
    with progress_bar(progress and ranks.rank == 0, "candidates", total=len(candidates), initial=done) as bar:
        for name, found in zip(waiting, ranks.map(score, len(waiting)), strict=True):
            scores[name] = found
            if checkpoint is not None and ranks.rank == 0:
                _save(checkpoint, settings, scores)
            bar.update()
    return ranked({name: scores[name] for name in candidates})


def _settings(loader: DataLoader[Any], optimizer: MakeOptimizer, epochs: int, seed: int) -> dict[str, Any]:
    """What scores must share to be comparable, as far as it can be told without training."""
    with repeatable(loader, seed, 0):
        first = fingerprint({str(path): [leaf] for path, leaf in leaves(next(iter(loader), None))})
    sample = optimizer([nn.Parameter(torch.zeros(1, 1, device="cpu"))])
    # Options that are off are left out: a new version of torch may add some.
    options = {key: repr(value) for key, value in sample.defaults.items() if value}
    return {"epochs": int(epochs), "seed": int(seed), "data": first, "optimizer": [type(sample).__name__, options]}


def _save(path: files.PathLike, settings: dict[str, Any], scores: dict[str, Score]) -> None:
    files.write(path, "search", {"settings": settings, "scores": list(scores.items())})


def _resume(path: Path, settings: dict[str, Any], ranks: Ranks) -> dict[str, Score]:
    """The scores that a checkpoint holds. Rank 0 alone touches the file, and its refusal is raised on every rank."""
    outcome: list[Any] | str = []
    if ranks.rank == 0:
        try:
            outcome = list(_stored_scores(path, settings).items())
        except LPKError as error:
            outcome = str(error)
    if isinstance(outcome := ranks.first(outcome), str):
        raise LPKError(outcome)
    return dict(outcome)


def _stored_scores(path: Path, settings: dict[str, Any]) -> dict[str, Score]:
    if not path.exists():
        _save(path, settings, {})  # a place that cannot be written is better found before any training
    content = files.read(path, "search")
    try:
        changed = [key for key in settings if content["settings"][key] != settings[key]]
        scores = dict(content["scores"])
    except (KeyError, TypeError, ValueError) as error:
        raise LPKError(f"{path} is damaged: it does not hold a search. Delete it to start again.") from error
    if changed:
        raise LPKError(
            f"{path} holds a search with other {' and '.join(changed)}, so its scores are not comparable. "
            "Restore the settings, or pass another checkpoint."
        )
    return scores


def _require_builders(candidates: Any) -> None:
    if not isinstance(candidates, Mapping) or not candidates:
        raise LPKError("candidates must be a non-empty dict from names to functions that build a model.")
    for name, build in candidates.items():
        if not isinstance(name, str):
            raise LPKError(f"The candidate name {name!r} is a {type(name).__name__}; names must be strings.")
        if isinstance(build, nn.Module) or not callable(build):
            raise LPKError(f"Candidate {name!r} is a {type(build).__name__}; pass a function that builds the model.")
