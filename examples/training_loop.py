"""Wrap an ordinary training loop, check that its ledger adds up, and ask why one prediction is wrong."""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lpk


def loss_fn(model, batch):
    x, y = batch
    return F.cross_entropy(model(x), y, reduction="none")


def digits():
    """A training set, and 64 held-out samples as probes."""
    data = load_digits()
    x, y = torch.tensor(data.data / 16, dtype=torch.float32), torch.tensor(data.target)
    return TensorDataset(x[:-64], y[:-64]), (x[-64:], y[-64:])


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def epochs(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--small", action="store_true", help="train for one epoch")
    return 1 if parser.parse_args().small else 10


def main():
    (train, probes), model = digits(), network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    loader = DataLoader(train, batch_size=64, shuffle=True)
    with lpk.Tracker(model, optimizer, loss_fn, probes) as tracker:
        for _ in range(epochs(__doc__)):
            for x, y in tracker.watch(loader):
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
    run = tracker.result()
    print(run.verify(), run.bound(), sep="\n")
    worst = int(run.final_loss.argmax())
    print(f"Probe {worst}, a {probes[1][worst]}, has the highest loss. These samples raised it most:")
    for amount, sample in zip(*run.contributions[worst].topk(3), strict=True):
        print(f"  sample {sample}, a {train[sample][1]}: {amount:+.3f}")


if __name__ == "__main__":
    main()
