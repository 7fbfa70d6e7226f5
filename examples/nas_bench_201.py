"""Rank NAS-Bench-201 cells by Gene after a short training, and compare with their accuracies after 200 epochs."""

import argparse
import csv
import random
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy.stats import kendalltau
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lpk import nas


def convolution(inputs, outputs, size, stride=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(nn.ReLU(), layer, nn.BatchNorm2d(outputs))


class Zero(nn.Module):
    def forward(self, x):
        return x * 0


OPERATIONS = {
    "none": lambda channels: Zero(),
    "skip_connect": lambda channels: nn.Identity(),
    "nor_conv_1x1": lambda channels: convolution(channels, channels, 1),
    "nor_conv_3x3": lambda channels: convolution(channels, channels, 3),
    "avg_pool_3x3": lambda channels: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
}


class Cell(nn.Module):
    """In "|a~0|+|b~0|c~1|+...", node 1 is a(node 0), node 2 is b(node 0) + c(node 1), and so on."""

    def __init__(self, architecture, channels):
        super().__init__()
        nodes = [[edge.split("~") for edge in node.strip("|").split("|")] for node in architecture.split("+")]
        self.sources = [[int(source) for _, source in node] for node in nodes]
        self.edges = nn.ModuleList(nn.ModuleList(OPERATIONS[name](channels) for name, _ in node) for node in nodes)

    def forward(self, x):
        nodes = [x]
        for edges, sources in zip(self.edges, self.sources, strict=True):
            nodes.append(sum(edge(nodes[source]) for edge, source in zip(edges, sources, strict=True)))
        return nodes[-1]


class Reduction(nn.Module):
    """A residual block that halves the image and doubles the channels."""

    def __init__(self, channels):
        super().__init__()
        self.body = nn.Sequential(convolution(channels, 2 * channels, 3, 2), convolution(2 * channels, 2 * channels, 3))
        self.shortcut = nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(channels, 2 * channels, 1, bias=False))

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


def network(architecture, colours, channels, depth):
    """Three stages of `depth` cells. The benchmark's own skeleton has 16 channels and depth 5."""
    layers = [nn.Conv2d(colours, channels, 3, padding=1, bias=False), nn.BatchNorm2d(channels)]
    for stage in range(3):
        if stage:
            layers.append(Reduction(channels))
            channels *= 2
        layers += [Cell(architecture, channels) for _ in range(depth)]
    head = [nn.BatchNorm2d(channels), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10)]
    return nn.Sequential(*layers, *head)


def random_cell(generator):
    nodes = ("|".join(f"{generator.choice(list(OPERATIONS))}~{i}" for i in range(node)) for node in (1, 2, 3))
    return "+".join(f"|{node}|" for node in nodes)


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def images(path, count):
    if path is None:
        digits = load_digits()
        x, y = digits.images[..., None], digits.target
    else:
        with np.load(path) as file:
            x, y = file["x"], file["y"]
    x = torch.tensor(x[:count], dtype=torch.float32).permute(0, 3, 1, 2).contiguous()
    return (x - x.mean((0, 2, 3), keepdim=True)) / x.std((0, 2, 3), keepdim=True), torch.tensor(y[:count]).long()


def compare(ranking, table):
    """Prints how well each criterion orders the cells, and returns the figure."""
    scores = {name: score for name, score in ranking.scores.items() if score.diverged is None}
    criteria = {
        "rank by Gene": (-1, list(range(1, len(scores) + 1))),
        "training loss": (-1, [score.loss for score in scores.values()]),
        "parameter count": (1, [score.parameters for score in scores.values()]),
    }
    figure, grid = plt.subplots(2, 3, figsize=(10, 6), sharey="row", layout="constrained")
    resamples = np.random.default_rng(0).integers(len(scores), size=(500, len(scores)))
    for column, row in zip(("cifar10", "cifar100"), grid, strict=True):
        accuracy = np.array([float(table[name][column]) for name in scores])
        best = max(float(table[name][column]) for name in ranking.scores)
        print(f"\n{column}: the pool's best has {best:.2f}%, and its median {np.median(accuracy):.2f}%")
        for (name, (sign, values)), axes in zip(criteria.items(), row, strict=True):
            merit = sign * np.array(values)
            tau, picked = kendalltau(merit, accuracy).statistic, merit == merit.max()
            low, high = np.nanpercentile([kendalltau(merit[i], accuracy[i]).statistic for i in resamples], [2.5, 97.5])
            pick = accuracy[picked].mean()  # parameter counts tie
            print(f"  {name:16} tau {tau:5.2f} ({low:.2f} to {high:.2f})  pick {pick:.2f}%  regret {best - pick:.2f}")
            axes.scatter(values, accuracy, c=np.where(picked, "C3", "C0"), s=18)
            axes.set(xlabel=name, title=f"Kendall's τ = {tau:.2f}")
        row[0].set_ylabel(f"{column} test accuracy (%)")
    figure.suptitle("NAS-Bench-201 cells and their accuracies after 200 epochs; each criterion's pick is red")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="npz with images x (N, 32, 32, 3) and labels y; by default digits")
    parser.add_argument("--table", type=Path, help="csv with columns arch, cifar10 and cifar100, to compare with")
    parser.add_argument("--cells", type=int, default=30)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--channels", type=int, default=8, help="of the first stage")
    parser.add_argument("--depth", type=int, default=1, help="cells in each stage")
    parser.add_argument("--complexity", choices=("path", "chord"), default="path")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small", action="store_true", help="three cells on a few images")
    parser.add_argument("--out", type=Path, help="directory for the figure and for a checkpoint to resume from")
    args = parser.parse_args()
    count, generator, table = 3 if args.small else args.cells, random.Random(args.seed), None
    if args.table:
        with args.table.open() as file:
            table = {row["arch"]: row for row in csv.DictReader(file)}
    cells = generator.sample(list(table), count) if table else [random_cell(generator) for _ in range(count)]
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)

    x, y = images(args.data, 128 if args.small else None)
    ranking = nas.search(
        {cell: partial(network, cell, x.shape[1], args.channels, args.depth) for cell in cells},
        loss_fn,
        DataLoader(TensorDataset(x, y), batch_size=64, shuffle=True, drop_last=True),
        optimizer=partial(torch.optim.SGD, lr=0.1),
        epochs=args.epochs,
        seed=args.seed,
        complexity=args.complexity,
        checkpoint=args.out and args.out / f"search_{args.channels}x{args.depth}_{args.complexity}.safetensors",
    )
    print(ranking)
    if table:
        figure = compare(ranking, table)
        if args.out:
            figure.savefig(args.out / f"nas_bench_201_{args.complexity}.png")


if __name__ == "__main__":
    main()
