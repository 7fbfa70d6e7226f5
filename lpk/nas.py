"""Ranking architectures by the Gene score after a short training."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler

from lpk import _files
from lpk._errors import LPKError, require_count
from lpk._fingerprint import fingerprint
from lpk._gradients.batches import LossFn, leaves, map_tensors
from lpk._plain import stored_as
from lpk._progress import progress_bar
from lpk._ranks import Ranks
from lpk._run.figures import details_of
from lpk._tracking.tracker import Tracker
from lpk.bounds._training import measured_losses, require_seed, seeded

__all__ = ["Ranking", "Score", "gene", "search"]

_MakeOptimizer = Callable[[Iterable[nn.Parameter]], Optimizer]


@stored_as("Score")
@dataclass(frozen=True)
class Score:
    """`loss` is the mean training loss after training, in eval mode, and `complexity` that of `run.bound()`.

    If training diverged, `diverged` says how and both are infinite. `parameters` counts the trainable ones.
    """

    loss: float
    complexity: float
    parameters: int
    diverged: str | None

    @property
    def gene(self) -> float:
        """Lower is better. Where the complexity dwarfs the loss, it favours models that barely train."""
        return self.loss + 2 * self.complexity


@dataclass(frozen=True, repr=False)
class Ranking:
    """`scores` maps the candidates' names to their scores, best first."""

    scores: dict[str, Score]

    @property
    def best(self) -> str:
        name, score = next(iter(self.scores.items()))
        if score.diverged is not None:
            raise LPKError("Every candidate diverged, so none is best. Lower the learning rate.")
        return name

    def __repr__(self) -> str:
        lines = [f"{'gene':>9} {'loss':>9} {'complexity':>10} {'parameters':>11}  candidate"]
        for name, s in self.scores.items():
            note = "" if s.diverged is None else f"  (diverged: {s.diverged})"
            lines.append(f"{s.gene:9.4g} {s.loss:9.4g} {s.complexity:10.4g} {s.parameters:11,}  {name}{note}")
        return "\n".join(lines)


def gene(
    model: nn.Module,
    loss_fn: LossFn,
    loader: DataLoader[Any],
    *,
    optimizer: _MakeOptimizer,
    epochs: int = 1,
    seed: int = 0,
) -> Score:
    """Train `model` in place on the mean of `loss_fn`, and score it by its training loss + 2 x complexity.

    `optimizer(parameters)` makes the optimizer. `seed` fixes the order of the batches, augmentation and dropout.
    Batches are moved to the model's device.
    """
    _require_usable(loader, optimizer, epochs, seed)
    if not isinstance(model, nn.Module):
        raise LPKError(f"The model is a {type(model).__name__}; it must be a torch.nn.Module.")
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise LPKError("The model has no parameter that requires a gradient; unfreeze at least one.")
    stepper, count = optimizer(parameters), sum(parameter.numel() for parameter in parameters)
    model.train()
    with warnings.catch_warnings(), torch.enable_grad(), Tracker(model, stepper, loss_fn) as tracker:
        warnings.filterwarnings("ignore", "lpk stopped tracking")  # the score says so
        for epoch in range(epochs):
            with _repeatable(loader, seed, epoch):
                for batch in tracker.watch(loader):
                    stepper.zero_grad()
                    loss = loss_fn(model, map_tensors(lambda tensor: tensor.to(parameters[0].device), batch)).mean()
                    if not loss.isfinite():
                        return Score(math.inf, math.inf, count, f"the loss became {loss.item()} in epoch {epoch + 1}")
                    loss.backward()
                    stepper.step()
    run = tracker.result()
    if details_of(run).stopped is not None:
        return Score(math.inf, math.inf, count, details_of(run).stopped)
    with _repeatable(loader, seed, epochs):
        score = Score(
            float(measured_losses(model, loss_fn, loader, "loader").mean()), run.bound().complexity, count, None
        )
    return score if math.isfinite(score.gene) else Score(math.inf, math.inf, count, f"the score was {score.gene}")


def search(
    candidates: Mapping[str, Callable[[], nn.Module]],
    loss_fn: LossFn,
    loader: DataLoader[Any],
    *,
    optimizer: _MakeOptimizer,
    epochs: int = 1,
    seed: int = 0,
    checkpoint: _files.PathLike | None = None,
    progress: bool = True,
) -> Ranking:
    """Rank `candidates`, which maps names to functions that build a model, by `gene`.

    All are built from the same random state and see the same batches, so no score depends on the other candidates.
    The file `checkpoint` is rewritten after each one, and names that it already holds are not trained again.
    Under torch.distributed every rank must call this; the candidates are shared out, and all get the whole ranking.
    """
    _require_usable(loader, optimizer, epochs, seed)
    _require_builders(candidates)
    ranks, settings, scores = Ranks.of(), {}, {}
    if checkpoint is not None:
        settings = _settings(loader, optimizer, epochs, seed)
        scores = _resume(Path(checkpoint), settings, ranks)
    waiting = [name for name in candidates if name not in scores]

    def score(index: int) -> Score:
        with seeded(seed):
            return gene(candidates[waiting[index]](), loss_fn, loader, optimizer=optimizer, epochs=epochs, seed=seed)

    done = len(candidates) - len(waiting)
    with progress_bar(progress and ranks.rank == 0, "candidates", total=len(candidates), initial=done) as bar:
        for name, found in zip(waiting, ranks.map(score, len(waiting)), strict=True):
            scores[name] = found
            if checkpoint is not None and ranks.rank == 0:
                _save(checkpoint, settings, scores)
            bar.update()
    return Ranking({name: scores[name] for name in sorted(candidates, key=lambda name: scores[name].gene)})


@contextmanager
def _repeatable(loader: DataLoader[Any], seed: int, epoch: int) -> Iterator[None]:
    """A pass over `loader` that depends on `seed` and `epoch` alone, also where it has generators of its own."""
    owners = (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None))
    found = (getattr(owner, "generator", None) for owner in owners)
    states = [(generator, generator.get_state()) for generator in found if isinstance(generator, torch.Generator)]
    with seeded(seed, epoch):
        try:
            for generator, _ in states:
                generator.manual_seed(torch.initial_seed())
            yield
        finally:
            for generator, state in states:
                generator.set_state(state)


def _settings(loader: DataLoader[Any], optimizer: _MakeOptimizer, epochs: int, seed: int) -> dict[str, Any]:
    """What scores must share to be comparable, as far as it can be told without training."""
    with _repeatable(loader, seed, 0):
        first = fingerprint({str(path): [leaf] for path, leaf in leaves(next(iter(loader), None))})
    sample = optimizer([nn.Parameter(torch.zeros(1, 1, device="cpu"))])
    # Options that are off are left out: a new version of torch may add some.
    options = {key: repr(value) for key, value in sample.defaults.items() if value}
    return {"epochs": int(epochs), "seed": int(seed), "data": first, "optimizer": [type(sample).__name__, options]}


def _save(path: _files.PathLike, settings: dict[str, Any], scores: dict[str, Score]) -> None:
    _files.write(path, "search", {"settings": settings, "scores": list(scores.items())})


def _resume(path: Path, settings: dict[str, Any], ranks: Ranks) -> dict[str, Score]:
    """Rank 0 alone touches the file, and its refusal is raised on every rank."""
    outcome: list[Any] | str = []
    if ranks.rank == 0:
        try:
            outcome = list(_open(path, settings).items())
        except LPKError as error:
            outcome = str(error)
    if isinstance(outcome := ranks.first(outcome), str):
        raise LPKError(outcome)
    return dict(outcome)


def _open(path: Path, settings: dict[str, Any]) -> dict[str, Score]:
    if not path.exists():
        _save(path, settings, {})  # a place that cannot be written is better found before any training
    content = _files.read(path, "search")
    try:
        changed, scores = (
            [key for key in settings if content["settings"][key] != settings[key]],
            dict(content["scores"]),
        )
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


def _require_usable(loader: Any, optimizer: Any, epochs: int, seed: int) -> None:
    require_count("epochs", epochs)
    require_seed(seed)
    if not isinstance(loader, DataLoader):
        raise LPKError(f"loader is a {type(loader).__name__}; it must be a DataLoader.")
    if isinstance(loader.sampler, DistributedSampler):
        raise LPKError("loader has a DistributedSampler, and each candidate needs all the data; use shuffle=True.")
    if not callable(optimizer):
        raise LPKError(
            f"optimizer is a {type(optimizer).__name__}; it must be a function that makes one from parameters, "
            "such as functools.partial(torch.optim.SGD, lr=0.05)."
        )
