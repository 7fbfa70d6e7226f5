"""Retrain on a 30% core set, and without the 10% most harmful samples, each against a random choice of that size.

Harm is by contributions, and by the predicted effects of removal.
Every network trains for the same number of steps. The probes are held out from both the training and the test set.
"""

import argparse
import math
import tempfile

import numpy as np
import study_data
import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

import lpk
from lpk.losses import cross_entropy

BATCH = 64


def load(path, size):
    """The training set, the probes and the test set, drawn from the file's training set."""
    x, y = study_data.images(path)
    size = min(size, len(x) // 2)
    order = np.random.default_rng(0).permutation(len(x))[: 2 * size]
    x, y = torch.tensor(x[order] / x.max()).float().flatten(1), torch.tensor(y[order]).long()
    return [(x[rows], y[rows]) for rows in torch.arange(2 * size).tensor_split([size, size + size // 10])]


def network(x, y):
    model = nn.Sequential(nn.Linear(x.shape[1], 128), nn.ReLU(), nn.Linear(128, int(y.max()) + 1))
    return model, torch.optim.SGD(model.parameters(), 0.1)


def fit(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        cross_entropy(model, batch).mean().backward()
        optimizer.step()


def tracked_run(x, y, probes, epochs):
    """The run, and the effects of removals."""
    model, optimizer = network(x, y)
    loader = DataLoader(TensorDataset(x, y), BATCH, shuffle=True)
    mean = {
        "probe_groups": torch.zeros_like(probes[1])
    }  # only the probes' mean loss matters here, and one row is cheap
    with tempfile.TemporaryDirectory() as folder:
        options = mean | {"kernel": "none", "record": folder, "record_as": "batches"}
        with lpk.Tracker(model, optimizer, cross_entropy, probes, **options) as tracker:
            for _ in range(epochs):
                fit(model, optimizer, tracker.watch(loader))
        return tracker.result(), lpk.removal.effects(folder, model, cross_entropy, probes, **mean)


def all_but_the_most_harmful(figures, n):
    return torch.from_numpy(np.setdiff1d(np.arange(n), lpk.influence.harmful(figures, count=n // 10).keys))


def accuracy_after_retraining(x, y, ids, steps, test):
    model, optimizer = network(x, y)
    rows = ids[list(RandomSampler(ids, num_samples=steps * BATCH))].split(BATCH)
    fit(model, optimizer, ((x[batch], y[batch]) for batch in rows))
    return 100 * float((model(test[0]).argmax(1) == test[1]).float().mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="fewer samples, epochs and seeds")
    parser.add_argument("--data", help="an .npz file with x_train and y_train; by default scikit-learn's digits")
    parser.add_argument("--flip", type=float, default=0.0, help="the fraction of training labels to make wrong")
    args = parser.parse_args()
    size, epochs, seeds = (200, 2, 2) if args.small else (10_000, 10, 3)
    (x, truth), probes, test = load(args.data, size)
    n, classes, accuracies = len(x), int(truth.max()) + 1, {}
    steps = 3 * epochs * math.ceil(n / BATCH)

    for seed in range(seeds):
        torch.manual_seed(seed)
        y = torch.where(torch.randperm(n) < args.flip * n, (truth + torch.randint(1, classes, (n,))) % classes, truth)
        run, effects = tracked_run(x, y, probes, epochs)
        print(f"seed {seed}: {repr(run.verify()).splitlines()[0]}")
        core = lpk.influence.core_set(run, 0.3, labels=y, skip=args.flip)
        kept = all_but_the_most_harmful(run, n)
        choices = {
            "all samples": torch.arange(n),
            "30% core set": core,
            "30% at random": torch.randperm(n)[: len(core)],
            "most harmful dropped": kept,
            "the same, by effects": all_but_the_most_harmful(effects, n),
            "as many dropped at random": torch.randperm(n)[: len(kept)],
        }
        for name, ids in choices.items():
            torch.manual_seed(seeds + seed)  # weights unlike the tracked run's, and the same for every choice
            accuracies.setdefault(name, []).append((len(ids), accuracy_after_retraining(x, y, ids, steps, test)))

    print(f"Accuracy on {len(test[0])} test samples, in percent: mean and standard deviation over {seeds} seeds")
    for name, results in accuracies.items():
        sizes, found = np.array(results).T
        print(f"  {name:<28}{found.mean():6.2f} +- {found.std(ddof=1):.2f}  ({sizes.mean():.0f} samples)")


if __name__ == "__main__":
    main()
