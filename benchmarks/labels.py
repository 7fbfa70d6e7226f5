"""`label_errors` beside the final loss, for several kinds of loss, sampling and mistake.

A figure is the share of wrong labels among as many of the highest scores as there are wrong labels.
"""

import argparse
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler
from workloads import MISTAKEN_FOR

import lpk
from lpk.losses import cross_entropy

EPOCHS = (1, 3, 15)
DIGITS = [torch.tensor(own) for own in load_digits(return_X_y=True)]


def network(inputs, outputs, width=32):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))


def a_tenth(size):
    return torch.randperm(size) < size // 10


def random_classes():
    (x, y), wrong = (own[:600] for own in DIGITS), a_tenth(600)
    y = torch.where(wrong, (y + torch.randint(1, 10, y.shape)) % 10, y)
    return network(64, 10, 256), cross_entropy, x.float() / 16, y, wrong


def systematic():
    x, truth = DIGITS
    y = torch.where(torch.rand(len(x)) < 0.35, MISTAKEN_FOR[truth], truth)
    return network(64, 10), cross_entropy, x.float() / 16, y, y != truth


def balancing_sampler():
    common = (DIGITS[1] < 2) | (torch.rand(len(DIGITS[1])) < 0.1)
    (x, y), wrong = (own[common] for own in DIGITS), a_tenth(int(common.sum()))
    return network(64, 10), cross_entropy, x.float() / 16, torch.where(wrong, (y == 0).long(), y), wrong


def l1_regression():
    x, wrong = torch.randn(400, 8), a_tenth(400)
    y = x @ torch.randn(8) / 3 + 0.05 * torch.randn(400) + 3 * wrong * torch.randn(400).sign()
    return network(8, 1), lambda model, batch: (model(batch[0])[:, 0] - batch[1]).abs(), x, y, wrong


def token_tagging():
    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0]).mT, batch[1], reduction="none").sum(1) / (batch[1] >= 0).sum(1)

    x, wrong, places = torch.randint(100, (400, 24)), a_tenth(400), torch.arange(24)
    y = (x + wrong[:, None] * (places % 2 == 0) * torch.randint(1, 5, x.shape)) % 5
    y[places >= torch.randint(2, 25, (400, 1))] = -100
    return nn.Sequential(nn.Embedding(100, 16), nn.Linear(16, 5)), loss_fn, x, y, wrong


def multi_label():
    def loss_fn(model, batch):
        return F.binary_cross_entropy_with_logits(model(batch[0]), batch[1], reduction="none").mean(1)

    x, wrong = torch.randn(600, 16), a_tenth(600)
    y = (x @ torch.randn(16, 8) > 0) ^ (wrong[:, None] & (torch.rand(600, 8).argsort(1) < 2))
    return network(16, 8), loss_fn, x, y.float(), wrong


def precisions(problem, stops):
    """Yields those of `label_errors` and of the final loss after each number of epochs in `stops`."""
    model, loss_fn, x, y, wrong = problem()
    sampler = WeightedRandomSampler(1 / y.bincount()[y], len(y)) if problem is balancing_sampler else None
    loader = DataLoader(TensorDataset(x, y), 50, shuffle=sampler is None, sampler=sampler)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with lpk.Tracker(model, optimizer, loss_fn) as tracker:
        for epoch in range(1, stops[-1] + 1):
            for batch in tracker.watch(loader):
                optimizer.zero_grad()
                loss_fn(model, batch).mean().backward()
                optimizer.step()
            if epoch in stops:
                both = lpk.influence.label_errors(tracker.result()), loss_fn(model, (x, y))
                yield [float(wrong[scores.topk(int(wrong.sum())).indices].float().mean()) for scores in both]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = parser.parse_args().seeds
    warnings.filterwarnings("ignore", ".*seen")
    print(f"label_errors / the final loss after so many epochs, as means over {seeds} seeds")
    for problem in (random_classes, systematic, balancing_sampler, l1_regression, token_tagging, multi_label):
        stops, found = (*EPOCHS, 100) if problem is random_classes else EPOCHS, []
        for seed in range(seeds):
            torch.manual_seed(seed)
            found.append(list(precisions(problem, stops)))
        cells = [
            f"{stop}: {own:.2f} / {final:.2f}" for stop, (own, final) in zip(stops, np.mean(found, 0), strict=True)
        ]
        print(f"{problem.__name__:<20}{'    '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
