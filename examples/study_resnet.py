"""What the studies of wrong labels and of a backdoor share: a small residual network, its training, and the peers."""

import argparse
import copy
import importlib.util
from pathlib import Path

import study_data
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lpk
from lpk.losses import cross_entropy

PROBES, TOP = 16, 10


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--small", action="store_true", help="fewer samples and epochs, and one seed")
    parser.add_argument("--data", help="an .npz file with images x_train and y_train; by default scikit-learn's digits")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, help="directory for figures; without it, none is written")
    args = parser.parse_args()
    args.size, args.epochs, args.seeds = (192, 2, args.seeds[:1]) if args.small else (3000, 6, args.seeds)
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
    return args


def images(path, size, seed):
    """A training set, and as many held-out images, at 14 x 14."""
    torch.manual_seed(seed)
    x, y = study_data.images(path)
    chosen = torch.randperm(len(x))[: 2 * size].numpy()
    x, y = F.adaptive_avg_pool2d(torch.tensor(x[chosen] / x.max()).float()[:, None], 14), torch.tensor(y[chosen]).long()
    half = len(x) // 2
    return (x[:half], y[:half]), (x[half:], y[half:])


def convolution(before, after, stride=1):
    return nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(*convolution(width, width), nn.ReLU(), *convolution(width, width))

    def forward(self, x):
        return (x + self.layers(x)).relu()


def resnet():
    first, second = ([*convolution(before, after, 2), nn.ReLU(), Block(after)] for before, after in ((1, 16), (16, 32)))
    return nn.Sequential(*first, *second, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


def train(data, epochs, seed, probes=None):
    """The model in eval mode, a checkpoint of each epoch, and with `probes` the run. Tracking changes nothing."""
    torch.manual_seed(seed)
    model, loader, checkpoints = resnet(), DataLoader(TensorDataset(*data), 64, shuffle=True), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
    tracker = probes and lpk.Tracker(model, optimizer, cross_entropy, probes, kernel="none")
    for _ in range(epochs):
        rate = schedule.get_last_lr()[0]
        for batch in tracker.watch(loader) if tracker else loader:
            optimizer.zero_grad()
            cross_entropy(model, batch).mean().backward()
            optimizer.step()
            schedule.step()
        checkpoints.append((copy.deepcopy(model.state_dict()), rate))
    if tracker:
        tracker.close()
    return model.eval(), checkpoints, tracker and tracker.result()


def predictions(model, x):
    with torch.no_grad():
        return model(x).argmax(1)


def other_rankings(model, checkpoints, data, probes, towards):
    """Scores of shape (probes, samples) from without lpk, higher for a sample that is more suspect."""
    shape = len(probes[1]), len(data[1])
    with torch.no_grad():
        scores = {"final loss": cross_entropy(model, data).expand(shape), "chance": torch.rand(shape)}
    if importlib.util.find_spec("captum"):
        from captum.influence import TracInCPFast

        def restore(network, checkpoint):
            network.load_state_dict(checkpoint[0])
            return checkpoint[1]

        model, loss = copy.deepcopy(model), nn.CrossEntropyLoss(reduction="sum")
        method = TracInCPFast(model, model[-1], TensorDataset(*data), checkpoints, restore, loss, batch_size=500)
        scores = {"Captum TracInCPFast": method.influence(probes) * (1 if towards else -1)} | scores
    return scores


def top(scores, count=TOP):
    return scores.topk(count).indices.numpy()
