"""Three classes of points, and a tracked full-batch training on them."""

import torch
import torch.nn.functional as F
from torch import nn

import lpk

RATE = 0.5


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def blobs(size, flipped=0):
    """Three classes of unequal sizes, well apart. The first `flipped` labels are wrong."""
    truth = torch.tensor([0, 0, 0, 1, 1, 2]).repeat(size // 6)
    x = 2 * F.one_hot(truth, 4) + 0.3 * torch.randn(size, 4, dtype=torch.float64)
    return x, (truth + (torch.arange(size) < flipped)) % 3


def train(data, probes, steps=10):
    """The run, and the squared gradient at the output summed over the steps, from its closed form."""
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).double()
    optimizer, squares = torch.optim.SGD(model.parameters(), RATE), 0
    with lpk.Tracker(model, optimizer, loss_fn, probes, num_samples=len(data[0])) as tracker:
        for _ in range(steps):
            tracker.observe(data, torch.arange(len(data[0])))
            optimizer.zero_grad()
            outputs = model(data[0])
            F.cross_entropy(outputs, data[1]).backward()
            optimizer.step()
            squares += (outputs.detach().softmax(1) - F.one_hot(data[1])).square().sum(1)
    return tracker.result(), squares
