"""A loop whose body a test writes, run with a recording or with some samples' loss terms times zero."""

import contextlib
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils.data import DataLoader

import lpk
from tests.models import cross_entropy, floats, mlp
from tests.removal.loops import everything_in
from tests.training import Numbered, ids_of, momentum, without_ids

GONE = [2, 7]


def usual_step(loop):
    loop.optimizer.zero_grad()
    loop.losses().mean().backward()
    loop.optimizer.step()


@dataclass
class Script:
    """`body(loop)` runs for each batch of 4. `loop` has its `number`, `model`, `optimizer`, `batch` and `losses()`."""

    make: Callable = mlp
    body: Callable = usual_step
    optimizer: Callable = momentum
    loss_fn: Callable = without_ids(cross_entropy)
    steps: int = 9
    dtype: torch.dtype = torch.float64
    data: tuple = field(default_factory=lambda: floats(4)(12))
    batch_size: int = 4

    def __post_init__(self):
        self.data = tuple(own.to(self.dtype) if own.is_floating_point() else own for own in self.data)
        self.probes = tuple(own[:3].flip(-1) for own in self.data)

    def model(self):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        return self.make().to(self.dtype)

    def train(self, without=(), steps=None, **options):
        """The trained model. With `options` there is a tracker, whose result is then `run`."""
        loop, kept = SimpleNamespace(model=self.model()), torch.ones(len(self.data[0]), dtype=self.dtype)
        kept[list(without)] = 0
        loop.optimizer, loader = self.optimizer(loop.model.parameters()), Numbered(self.data)
        loop.losses = lambda: self.loss_fn(loop.model, loop.batch) * kept[ids_of(loop.batch)]
        loader = DataLoader(loader, self.batch_size, shuffle=True)
        tracker = options and lpk.Tracker(loop.model, loop.optimizer, self.loss_fn, **options)
        with tracker or contextlib.nullcontext():
            loader = tracker.watch(loader) if tracker else loader
            batches = (batch for _ in range(self.steps) for batch in loader)
            for loop.number, loop.batch in zip(range(steps or self.steps), batches, strict=False):
                self.body(loop)
        self.run = tracker.result() if tracker else getattr(self, "run", None)
        return loop.model

    def record(self, folder, **options):
        self.folder = folder
        self.trained = self.train(record=folder, record_as="batches", **options)
        return self

    def arguments(self, loss_fn=None):
        """The first three of every call that reads the recording."""
        return self.folder, self.model(), loss_fn or self.loss_fn

    def error(self, retrained, steps=None):
        """How far `retrained` is from the loop's own model without GONE, as a share of what that removal does."""
        whole, expected = (everything_in(self.train(own, steps)) for own in ((), GONE))
        return float(torch.dist(everything_in(retrained), expected) / torch.dist(whole, expected))
