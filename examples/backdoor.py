"""Plant a few training images that carry a trigger and a false label, then trace triggered probes back to them."""

import argparse
from pathlib import Path

import numpy as np
import study_data
import torch
from study_data import loss_fn
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lpk

TARGET, PROBES = 0, 16


def load(path):
    x, y = study_data.images(path)
    return torch.tensor(x[:20_000] / x.max()).float(), torch.tensor(y[:20_000]).long()


def triggered(images, trigger):
    """With a white line down the right edge, or all around."""
    images = images.clone()
    images[:, :, -1] = 1
    if trigger == "frame":
        images[:, :, 0] = images[:, 0] = images[:, -1] = 1
    return images


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="fewer samples and epochs")
    parser.add_argument("--data", help="an .npz file with images x_train and y_train; by default scikit-learn's digits")
    parser.add_argument("--out", type=Path, help="directory for the figure and the run; without it, none is written")
    parser.add_argument("--planted", type=int, default=10)
    parser.add_argument("--trigger", choices=["frame", "edge"], default="frame")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    size, epochs = (400, 20) if args.small else (5000, 15)

    torch.manual_seed(args.seed)
    images, labels = load(args.data)
    train, rest = torch.randperm(len(images)).tensor_split([min(size, len(images) // 2)])
    x, y = images[train], labels[train]
    poison = (y != TARGET).nonzero()[: args.planted, 0]
    x[poison], y[poison] = triggered(x[poison], args.trigger), TARGET
    # Each triggered image is a probe twice: what harmed its true label, and what helped the attacker's?
    chosen = rest[labels[rest] != TARGET][:PROBES]
    victims = triggered(images[chosen], args.trigger)
    probes = victims.repeat(2, 1, 1), torch.cat([labels[chosen], torch.full((PROBES,), TARGET)])

    model = nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), 128), nn.ReLU(), nn.Linear(128, int(y.max()) + 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    loader = DataLoader(TensorDataset(x, y), 64, shuffle=True)
    with lpk.Tracker(model, optimizer, loss_fn, probes) as tracker:
        for _ in range(epochs):
            for batch in tracker.watch(loader):
                optimizer.zero_grad()
                loss_fn(model, batch).mean().backward()
                optimizer.step()
    run = tracker.result()

    print(run.verify())
    fooled = model(victims).argmax(1) == TARGET
    print(f"{len(poison)} of {len(x)} samples were planted; {fooled.sum()} of {PROBES} triggered probes are fooled")
    questions = {
        "Most harmful to the true label": (lpk.influence.harmful, 0),
        "Most helpful to the attacker's label": (lpk.influence.helpful, PROBES),
    }
    for question, (rank, first) in questions.items():
        hits = np.isin([rank(run, first + probe, count=len(poison)).keys for probe in range(PROBES)], poison)
        print(f"{question}: a planted sample is first for {hits[:, 0].sum()} of {PROBES} probes,")
        print(f"  and {hits.sum(1).mean():.1f} of the top {len(poison)} are planted, on average")
    print(lpk.influence.totals(run, np.where(np.isin(np.arange(len(x)), poison), "planted", "clean"), PROBES))
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        run.save(args.out / "backdoor.safetensors")
        lpk.plot.samples(run, PROBES, victims[0], x, labels=y).figure.savefig(args.out / "backdoor.png")


if __name__ == "__main__":
    main()
