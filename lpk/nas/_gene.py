"""Training one candidate for a short while, and scoring it."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler

from lpk._data.batches import LossFn
from lpk._errors import LPKError, NotFinite, require_choice, require_count
from lpk._isolation.model import TrackedModel
from lpk._isolation.sandbox import Sandbox
from lpk._run.figures import details_of
from lpk._tracking.tracker import Tracker
from lpk.bounds import chord
from lpk.bounds._training import measured_losses, require_seed, seeded
from lpk.nas._baseline import loss_and_blind_loss
from lpk.nas._ranking import Score

MakeOptimizer = Callable[[Iterable[nn.Parameter]], Optimizer]


class _QuietTracker(Tracker):
    def __enter__(self) -> Tracker:
        self._loop.warns_if_stopped = False  # the score says so
        return self


def gene(
    model: nn.Module,
    loss_fn: LossFn,
    loader: DataLoader[Any],
    *,
    optimizer: MakeOptimizer,
    epochs: int = 1,
    seed: int = 0,
    complexity: str = "path",
) -> Score:
    """Train `model` in place on the mean of `loss_fn`, and score it by its training loss + 2 x complexity.

    `optimizer(parameters)` makes the optimizer. `seed` fixes the order of the batches, augmentation and dropout.
    `complexity` is "path", that of `run.bound()`, or "chord", that of `bounds.chord`. Batches are moved to the model's
    device.
    """
    require_training_options(loader, optimizer, epochs, seed, complexity)
    sandbox = Sandbox(TrackedModel.of(model), loss_fn)
    parameters: list[Any] = list(sandbox.model.parameters.values())
    stepper, count = optimizer(parameters), sum(parameter.numel() for parameter in parameters)
    with repeatable(loader, seed, epochs):
        initial = float(measured_losses(model, loss_fn, loader, "loader").mean())

    def train(batches: Iterable[Any]) -> None:
        for epoch in range(epochs):
            with repeatable(loader, seed, epoch), torch.enable_grad():
                _train_epoch(model, loss_fn, map(sandbox.placed, batches), stepper, epoch)

    try:
        if complexity == "path":
            with _QuietTracker(model.train(), stepper, loss_fn) as tracker:
                train(tracker.watch(loader))
            if (stopped := details_of(run := tracker.result()).stopped) is not None:
                raise NotFinite(stopped)
            measured = run.bound().complexity
        else:
            start = copy.deepcopy(model.state_dict())
            train(loader)
            with repeatable(loader, seed, epochs):
                measured = chord(model, start, loss_fn, loader, progress=False).complexity
    except NotFinite as error:
        return Score(math.inf, math.inf, count, str(error))
    with repeatable(loader, seed, epochs):
        loss, blind = loss_and_blind_loss(model, loss_fn, loader)
    score = Score(loss, measured, count, None, initial if blind is None else blind)
    return score if math.isfinite(score.gene) else Score(math.inf, math.inf, count, f"the score was {score.gene}")


def _train_epoch(model: nn.Module, loss_fn: LossFn, batches: Iterable[Any], optimizer: Optimizer, epoch: int) -> None:
    model.train()
    for batch in batches:
        optimizer.zero_grad()
        loss = loss_fn(model, batch).mean()
        if not loss.isfinite():
            raise NotFinite(f"the loss became {loss.item()} in epoch {epoch + 1}")
        loss.backward()
        optimizer.step()


@contextmanager
def repeatable(loader: DataLoader[Any], seed: int, epoch: int) -> Iterator[None]:
    """Make a pass over `loader` depend on `seed` and `epoch` alone, also where it has generators of its own."""
    with seeded(seed, epoch), ExitStack() as restore:
        for owner in (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                restore.callback(generator.set_state, generator.get_state())
                generator.manual_seed(torch.initial_seed())
        yield


def require_training_options(loader: Any, optimizer: Any, epochs: int, seed: int, complexity: str) -> None:
    require_choice("complexity", complexity, ("path", "chord"))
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
