"""Try to break the bounds from one run: train in 40 settings, and set each bound beside the measured gap."""

import argparse
import copy
import tempfile
import zlib
from collections import namedtuple
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import study_data
import torch
import torch.nn.functional as F
from scipy.stats import kendalltau
from study_resnet import resnet
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lpk
from lpk import bounds
from lpk.losses import cross_entropy, miss_probability

# `noise` is the share of labels that are redrawn at random, among the held-out samples too.
Setting = namedtuple("Setting", "model optimizer n noise epochs")
SETTINGS = [
    Setting(model, *rest)
    for model, rows in {
        "mlp": [
            *(("sgd", 500, 0, 100), ("sgd", 2000, 0, 2), ("sgd", 2000, 0, 20), ("momentum", 2000, 0, 30)),
            *(("adam", 2000, 0, 30), ("momentum", 10000, 0, 10), ("adam", 10000, 0, 1), ("sgd", 55000, 0, 1)),
            *(("momentum", 55000, 0, 3), ("adam", 55000, 0, 1), ("momentum", 500, 0.3, 150), ("adam", 2000, 0.3, 2)),
            *(("adam", 2000, 0.3, 100), ("momentum", 10000, 0.3, 5), ("adam", 10000, 0.3, 60), ("adam", 55000, 0.3, 3)),
            *(("sgd", 1000, 1, 2), ("adam", 1000, 1, 200), ("momentum", 5000, 1, 100), ("sgd", 55000, 1, 1)),
        ],
        "cnn": [
            *(("adam", 500, 0, 20), ("sgd", 2000, 0, 5), ("momentum", 10000, 0, 2), ("adam", 55000, 0, 2)),
            *(("momentum", 2000, 0.3, 3), ("adam", 1000, 0.3, 50), ("adam", 500, 1, 100)),
        ],
        "resnet": [
            *(("adam", 500, 0, 30), ("momentum", 3000, 0, 6), ("sgd", 10000, 0, 2), ("momentum", 55000, 0, 1)),
            *(("momentum", 3000, 0.3, 6), ("adam", 3000, 0.3, 40), ("momentum", 1000, 1, 100)),
        ],
        "text": [
            *(("adam", 500, 0, 30), ("sgd", 6000, 0, 2), ("adam", 6000, 0, 1), ("adam", 6000, 0, 10)),
            *(("momentum", 2000, 0.3, 10), ("adam", 2000, 1, 30)),
        ],
    }.items()
    for rest in rows
]
SMALL = [Setting("mlp", "sgd", 100, 0, 1), Setting("mlp", "adam", 100, 1, 4), Setting("resnet", "momentum", 64, 0, 2)]
OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1),
    "momentum": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9, weight_decay=5e-4),
    "adam": lambda parameters: torch.optim.Adam(parameters, 2e-3),
}
WORDS, LENGTH, MOST_HELD_OUT = 8192, 24, 5000


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


def cnn():
    first, second = ([nn.Conv2d(*widths, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)] for widths in ((1, 32), (32, 64)))
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(), nn.Linear(128, 10))


class TextClassifier(nn.Module):
    """One transformer layer over hashed words. Word 0 is padding."""

    def __init__(self):
        super().__init__()
        self.words, self.out = nn.Embedding(WORDS, 32), nn.Linear(32, 2)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
        nn.init.normal_(self.words.weight, std=0.1)

    def forward(self, ids):
        states, counts = self.layer(self.words(ids), src_key_padding_mask=ids == 0), (ids != 0)[..., None]
        return self.out((states * counts).sum(1) / counts.sum(1))


MODELS = {"mlp": mlp, "cnn": cnn, "resnet": resnet, "text": TextClassifier}


def samples(setting, args):
    """The training set, and held-out samples."""
    if setting.model == "text":
        sentences, y = study_data.sentences(args.text)
        ids = [[1 + zlib.crc32(word.encode()) % (WORDS - 1) for word in text.split()] for text in sentences]
        x = torch.tensor([(own + [0] * LENGTH)[:LENGTH] for own in ids])
    else:
        x, y = study_data.images(args.data)
        x = F.adaptive_avg_pool2d(torch.tensor(x).float()[:, None] / x.max(), 14 if setting.model == "resnet" else 28)
    y, order = torch.tensor(y).long(), torch.randperm(len(x))
    y = torch.where(torch.rand(len(y)) < setting.noise, torch.randint_like(y, int(y.max()) + 1), y)
    return (TensorDataset(x[rows], y[rows]) for rows in (order[: setting.n], order[setting.n :][:MOST_HELD_OUT]))


def measure(setting, args, folder):
    torch.manual_seed(args.seed)
    (train, held_out), model = samples(setting, args), MODELS[setting.model]()
    start, loader = copy.deepcopy(model.state_dict()), DataLoader(train, 64, shuffle=True)
    optimizer = OPTIMIZERS[setting.optimizer](model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, setting.epochs * len(loader))
    with lpk.Tracker(model, optimizer, cross_entropy, record=folder, record_as="batches") as tracker:
        for _ in range(setting.epochs):
            for batch in tracker.watch(loader):
                optimizer.zero_grad()
                cross_entropy(model, batch).mean().backward()
                optimizer.step()
                schedule.step()
    chord, unbounded = (bounds.chord(model, start, loss, train) for loss in (miss_probability, cross_entropy))
    moves = [(parameter.detach() - start[name]).norm() for name, parameter in model.named_parameters()]
    gap = bounds.held_out_gap(model, miss_probability, train, held_out)
    folded = bounds.cross_validated_gap(folder, model, cross_entropy, train, measure=miss_probability)
    return {
        "loss": chord.training_loss,
        "gap": gap.value,
        "CV gap": folded.value,
        "CV margin": folded.high - folded.value,
        "overlap": folded.low <= gap.high and gap.low <= folded.high,
        "chord": chord.value,
        "chord 2R": 2 * chord.complexity,
        "error": chord.sampling_error,
        "CE gap": bounds.held_out_gap(model, cross_entropy, train, held_out).value,
        "CE chord": unbounded.value,
        "path": tracker.result().bound().value,
        "distance": float(torch.stack(moves).norm()),
    }


def compare(settings, columns):
    """Prints how each measure fares against the gap of the loss that it is for, and returns the figure."""
    pairs = [("chord", "gap"), ("chord 2R", "gap"), ("distance", "gap"), ("path", "gap")]
    pairs += [("CE chord", "CE gap"), ("path", "CE gap")]
    figure, grid = plt.subplots(2, 3, figsize=(12, 7), layout="constrained")
    for (name, against), axes in zip(pairs, grid.flat, strict=True):
        values, gaps = columns[name], columns[against]
        tau, ratio = kendalltau(values, gaps).statistic, np.median(values[gaps > 0] / gaps[gaps > 0])
        below = [setting for setting, value, gap in zip(settings, values, gaps, strict=True) if value < gap]
        print(f"{name} against {against}: tau {tau:.2f}, median ratio {ratio:.1f}, under 1 in {(values < 1).sum()}")
        print(*(f"  below the gap: {setting}" for setting in below) if below else ["  never below the gap"], sep="\n")
        for model in MODELS:
            own = np.array([setting.model == model for setting in settings])
            axes.loglog(gaps[own].clip(min=1e-3), values[own], "o", label=model)
        axes.loglog([1e-3, gaps.max()], [1e-3, gaps.max()], "k:", label="equal")
        axes.set(xlabel=f"measured {against}, or 0.001 if less", ylabel=name, title=f"Kendall's τ = {tau:.2f}")
    grid[0, 0].legend()
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="an .npz file with 60,000 images x_train and y_train, such as MNIST")
    parser.add_argument("--text", help='a file of at least 6,500 lines "sentence<tab>label", such as SST-2')
    parser.add_argument("--small", action="store_true", help="three settings on scikit-learn's digits")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="directory for the figure; without it, none is written")
    args = parser.parse_args()
    if not args.small and not args.data:
        parser.error("pass --data or --small")
    settings, rows = SMALL if args.small else [each for each in SETTINGS if args.text or each.model != "text"], []
    print("Columns marked CE, and path, are for cross-entropy; the others are for 1 - p(label).")
    for setting in settings:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(row := measure(setting, args, folder))
        if len(rows) == 1:
            print(*(f"{name:>9}" for name in (*Setting._fields, *row)))
        print(*(f"{value:>9}" for value in setting), *(f"{value:9.3f}" for value in row.values()), flush=True)
    print(f"The cross-validated gap's interval overlaps the held-out gap's in {sum(row['overlap'] for row in rows)}")
    figure = compare(settings, {name: np.array([row[name] for row in rows]) for name in rows[0]})
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        figure.savefig(args.out / "bound_study.png")


if __name__ == "__main__":
    main()
