"""How well removals are predicted, what that costs, and what a recording of batches costs.

The score is the linear datamodeling score: each probe's rank correlation between predicted and retrained margins over
random subsets, averaged over the probes. Retraining is by the loop here, and not by lpk.
"""

import contextlib
import copy
import importlib.util
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from torch import nn
from torch.optim import SGD, Adam
from torch.utils.data import TensorDataset
from workloads import cosine_momentum, images, interleaved, run_parts, training, workload

import lpk
from lpk.losses import cross_entropy

SUBSETS, PROBES = 20, 16


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def deeper_mlp(dropout=0.0):
    layers = nn.Linear(784, 128), nn.ReLU(), nn.Dropout(dropout), nn.Linear(128, 64), nn.ReLU(), nn.Dropout(dropout)
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(64, 10))


def cnn(norm=nn.Identity):
    first, second = (
        [nn.Conv2d(*own, 3, padding=1), norm(own[1]), nn.ReLU(), nn.MaxPool2d(2)] for own in ((1, 8), (8, 16))
    )
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))


def margin(model, batch):
    """log p(label) - log(1 - p(label))"""
    logits, labels = model(batch[0]), batch[1][:, None]
    return logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -torch.inf).logsumexp(1)


@dataclass
class Setting:
    build: object
    optimizer: object
    samples: int = 2000
    epochs: int = 8

    def train(self, data, kept=None, seed=0, **options):
        """With a tracker, and then its run too, if there are `options`."""
        torch.manual_seed(seed)
        model, ids = self.build(), torch.arange(len(data[1]))
        optimizer = self.optimizer(model.parameters())
        with (
            lpk.Tracker(model, optimizer, cross_entropy, **options) if options else contextlib.nullcontext() as tracker
        ):
            for rows in (rows for _ in range(self.epochs) for rows in ids[torch.randperm(len(ids))].split(64)):
                batch = data[0][rows], data[1][rows]
                if tracker:
                    tracker.observe(batch, rows)
                optimizer.zero_grad()
                (cross_entropy(model, batch) * (1 if kept is None else kept[rows])).mean().backward()
                optimizer.step()
        return (model.eval(), tracker.result()) if tracker else model.eval()


DATTRI = Setting(partial(deeper_mlp, 0.1), partial(SGD, lr=0.01, momentum=0.9), 5000, 50)
STABLE = {
    "MLP, momentum": Setting(mlp, partial(SGD, lr=0.02, momentum=0.9)),
    "MLP, Adam": Setting(mlp, partial(Adam, lr=1e-3)),
    "CNN, Adam": Setting(cnn, partial(Adam, lr=1e-3)),
}
UNSTABLE = {
    "Deeper MLP, momentum": Setting(deeper_mlp, partial(SGD, lr=0.02, momentum=0.9)),
    "Deeper MLP, Adam": Setting(deeper_mlp, partial(Adam, lr=1e-3)),
    "MLP, SGD at 0.5": Setting(mlp, partial(SGD, lr=0.5)),
    "CNN with BatchNorm, momentum at 0.1": Setting(partial(cnn, nn.BatchNorm2d), partial(SGD, lr=0.1, momentum=0.9)),
}


def by_kronfluence(model, data, probes):
    """Its EK-FAC influence on the margin, with its own defaults."""
    from kronfluence.analyzer import Analyzer, prepare_model
    from kronfluence.task import Task

    class Margins(Task):
        def compute_train_loss(self, batch, model, sample=False):
            logits = model(batch[0])
            labels = torch.multinomial(logits.detach().softmax(1), 1)[:, 0] if sample else batch[1]
            return F.cross_entropy(logits, labels, reduction="sum")

        def compute_measurement(self, batch, model):
            return margin(model, batch).sum()

    with tempfile.TemporaryDirectory() as folder:
        model, train = prepare_model(copy.deepcopy(model), task := Margins()), TensorDataset(*data)
        analyzer = Analyzer("margins", model, task, cpu=True, disable_tqdm=True, output_dir=folder)
        analyzer.fit_all_factors("ekfac", train, 250)
        analyzer.compute_pairwise_scores("scores", "ekfac", TensorDataset(*probes), train, len(probes[1]), 250)
        return analyzer.load_pairwise_scores("scores")["all_modules"].double()


def predictions(setting, data, probes, folder):
    """Each method's predicted change of each margin without each sample, and lpk's own result."""
    options = {"probes": probes, "kernel": "none", "quadrature": "trapezoid", "record": folder, "record_as": "batches"}
    model, run = setting.train(data, **options)
    assert run.stopped is None, run.stopped
    effects = lpk.removal.effects(folder, model, cross_entropy, probes, measure=margin)
    found = {"effects": effects.if_removed, "contributions": run.contributions}
    if importlib.util.find_spec("kronfluence"):
        found["kronfluence"] = by_kronfluence(model, data, probes)
    return found, effects


def print_scores(label, found, removed, margins):
    def score(predicted):
        return np.nanmean(
            [spearmanr(*pair).statistic for pair in zip(predicted @ removed.double().T, margins.T, strict=True)]
        )

    print(f"  {label:<14}", *(f"{name} {score(predicted):5.2f}" for name, predicted in found.items()), flush=True)


def split(path, samples, probes=PROBES):
    x, y = images(path)
    samples = min(samples, len(x) - probes)
    return (x[:samples].clone(), y[:samples]), (x[-probes:].clone(), y[-probes:])


def subsets(samples, fraction, count):
    generator = torch.Generator().manual_seed(1)
    return torch.stack([torch.randperm(samples, generator=generator) < fraction * samples for _ in range(count)])


def same_seed(settings, path):
    for name, setting in settings.items():
        data, probes = split(path, setting.samples)
        with tempfile.TemporaryDirectory() as folder:
            found, effects = predictions(setting, data, probes, folder)
            print(name, effects.verify(), sep="\n")
        for fraction in (0.01, 0.1):
            removed = subsets(len(data[1]), fraction, SUBSETS)
            margins = torch.stack([margin(setting.train(data, ~own), probes).detach() for own in removed])
            print_scores(f"dropping {fraction:.0%}", found, removed, margins)


def stable(path):
    same_seed(STABLE, path)


def unstable(path):
    same_seed(UNSTABLE, path)


def new_seeds(path):
    """dattri's setting: each subset is half of the samples, and is trained on alone, from new weights."""
    setting = DATTRI
    data, probes = split(path, setting.samples, 32)
    with tempfile.TemporaryDirectory() as folder:
        found, _ = predictions(setting, data, probes, folder)
    removed = subsets(len(data[1]), 0.5, 50)
    models = (setting.train([part[~own] for part in data], seed=seed) for seed, own in enumerate(removed, 1))
    print_scores("half, new seeds", found, removed, torch.stack([margin(model, probes).detach() for model in models]))


def cost(path):
    for name, setting in STABLE.items():
        data, probes = split(path, setting.samples)
        with tempfile.TemporaryDirectory() as folder:
            model, _ = setting.train(data, record=folder, record_as="batches")
            effects = partial(lpk.removal.effects, folder, model, cross_entropy)
            works = [
                partial(setting.train, data),
                partial(lpk.removal.retrain, folder, model, cross_entropy, without=[0]),
                partial(effects, [own[:1] for own in probes]),
                partial(effects, probes),
            ]
            plain, again, one, many = np.median([list(map(seconds_of, works)) for _ in range(5)], axis=0)
        further = (many - one) / (PROBES - 1)
        of_effects = f"effects for 1 probe {one / plain:.1f}, each further one {further / plain:.2f}"
        print(f"{name}, in plain trainings: retrain {again / plain:.1f}, {of_effects}")


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def recording(path):
    work, steps = workload("resnet", path), 6 * 47
    with tempfile.TemporaryDirectory() as folder:
        settings = {"no probes": {}, "probes": {"probes": work.probes}}
        settings |= {
            f"{name}, recorded": own | {"record": Path(folder, name), "record_as": "batches"}
            for name, own in settings.items()
        }
        seconds, _ = interleaved(
            {name: training(work, steps, cosine_momentum(steps), own) for name, own in settings.items()}
        )
        size = sum(file.stat().st_size for file in Path(folder, "probes").iterdir())
    added = (f"{seconds[f'{name}, recorded'] / seconds[name] - 1:.0%} with {name}" for name in ("probes", "no probes"))
    print(f"resnet: a recording of batches takes {size / 1e6:.1f} MB, and adds", " and ".join(added))


if __name__ == "__main__":
    run_parts(__doc__, stable, unstable, new_seeds, cost, recording)
