"""Running one training loop three ways: untracked, beside the reference, and tracked."""

import contextlib
import copy
import random
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

import lpk
from tests import reference
from tests.models import CASES


class Numbered(Dataset):
    """Each sample carries its own index, as its last column or under "id", which only the reference looks at."""

    def __init__(self, data):
        self.data = data
        self.size = len(data["labels"] if isinstance(data, dict) else data[1])

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        sample = reference.take(self.data, index)
        return {**sample, "id": index} if isinstance(sample, dict) else (*sample, index)


class Stream(IterableDataset):
    """Samples that can only be iterated over."""

    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def ids_of(batch):
    return batch["id"] if isinstance(batch, dict) else batch[-1]


def without_ids(loss_fn):
    return lambda model, batch: loss_fn(model, batch if isinstance(batch, dict) else batch[:2])


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def momentum(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.01)


@dataclass
class Loop:
    """What a loop under test works with."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    loader: object
    loss_fn: object
    tracker: object = None
    account: object = None

    def weighted(self, batch, weights=None, losses=None):
        """The loss to train on; by default the mean."""
        losses = self.loss_fn(self.model, batch) if losses is None else losses
        weights = 1 / len(losses) if weights is None else weights
        if self.account is not None:
            self.account.share(ids_of(batch), losses, weights)
        return (losses * weights).sum()

    def step(self, batch, **options):
        self.optimizer.zero_grad()
        self.weighted(batch, **options).backward()
        self.optimizer.step()


def plain_loop(loop, epochs=2):
    for _ in range(epochs):
        for batch in loop.loader:
            loop.step(batch)


def everything(model):
    """All that tracking must leave bit-identical."""
    grads = [p.grad.to_dense() for p in model.parameters() if p.grad is not None]
    draws = torch.tensor([random.random(), np.random.rand()])
    return [*model.state_dict().values(), *grads, torch.get_rng_state(), draws]


def has_global_hooks():
    tables = vars(nn.modules.module)
    return any(tables[name] for name in tables if name.startswith("_global_forward"))


class Experiment:
    def __init__(
        self, case="mlp", loop=plain_loop, optimizer=sgd, samples=10, model=None, data=None, probes=None, **loader
    ):
        case = CASES[case]
        self.model, self.loop, self.optimizer = model or case.model(), loop, optimizer
        self.dataset, self.probes = Numbered(data or case.data(samples)), probes or case.data(3)
        self.loss_fn = without_ids(case.loss_fn)
        self.loader_options = {"batch_size": 4, "shuffle": "sampler" not in loader, **loader}

    def start(self):
        model = copy.deepcopy(self.model)
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        return Loop(
            model, self.optimizer(model.parameters()), DataLoader(self.dataset, **self.loader_options), self.loss_fn
        )

    def untracked(self):
        loop = self.start()
        self.loop(loop)
        return everything(loop.model)

    def reference(self, nodes=reference.TRAPEZOID, **options):
        loop = self.start()
        state = torch.get_rng_state()
        loop.account = reference.Account(
            loop.model, loop.optimizer, self.loss_fn, self.probes, len(self.dataset), nodes, **options
        )
        torch.set_rng_state(state)
        self.loop(loop)
        return loop.account

    def tracked(self, **options):
        """Also asserts that training came out exactly as it does untracked."""
        loop = self.last = self.start()
        options = {"probes": self.probes, **options}
        with lpk.Tracker(loop.model, loop.optimizer, self.loss_fn, **options) as loop.tracker:
            loop.loader = loop.tracker.watch(loop.loader)
            self.loop(loop)
        run, state = loop.tracker.result(), everything(loop.model)
        for found, expected in zip(state, self.untracked(), strict=True):
            torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        return run

    def check(self, clipped=False, **options):
        """The run verifies, and on the reference's nodes all its entries are the reference's."""
        verification = self.tracked(**options).verify()
        assert verification.passed, verification
        run, account = self.tracked(quadrature="trapezoid", **options), self.reference(clipped=clipped)
        assert_matches(run, account)
        return run


def assert_matches(run, account, tolerance=1e-9):
    for name in ("contributions", "kernel", "self_influence"):
        assert reference.worst_entry(getattr(run, name), getattr(account, name)) < tolerance, name
    assert abs(run.bound().complexity / account.complexity - 1) < tolerance
    assert not run.unattributed.any()


def check_collated(model, samples, probes, loss_fn, collate=default_collate, size=4, tolerance=1e-9, change=None):
    """For batches of any form: every entry is the reference's, and training is unchanged. Returns the tracker.

    `change(batch)` is what the loop does to a batch before it trains on it.
    """
    trained, probes = [], collate(probes)
    for tracked in (False, True):
        trained.append(own := copy.deepcopy(model))
        optimizer, loader = sgd(own.parameters()), DataLoader(samples, size, collate_fn=collate)
        if tracked:
            tracker = lpk.Tracker(own, optimizer, loss_fn, probes, quadrature="trapezoid")
        else:
            nodes, jacobian = reference.TRAPEZOID, reference.jacobian_in_place
            account = reference.Account(own, optimizer, loss_fn, probes, len(samples), nodes, jacobian=jacobian)
        torch.manual_seed(1)
        with tracker if tracked else contextlib.nullcontext():
            for batch, ids in zip(tracker.watch(loader) if tracked else loader, loader.batch_sampler, strict=True):
                losses = loss_fn(own, change(batch) if change else batch)
                if not tracked:
                    account.share(ids, losses, 1 / len(ids))
                optimizer.zero_grad()
                losses.mean().backward()
                optimizer.step()
    assert torch.equal(*(reference.flat(own.parameters()) for own in trained))
    assert_matches(run := tracker.result(), account, tolerance)
    assert not run.notes and not run.stopped
    return tracker


def digits_cnn(optimizer, steps, dtype=torch.float32):
    """A small ReLU network on real images, at 10 steps an epoch."""
    digits = load_digits()
    x, y = torch.tensor(digits.images / 16, dtype=dtype)[:, None], torch.tensor(digits.target)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 10)).to(dtype)
    data = {"data": (x[:80], y[:80]), "probes": (x[-4:], y[-4:]), "batch_size": 8}
    return Experiment(loop=lambda loop: plain_loop(loop, steps // 10), optimizer=optimizer, model=model, **data)
