"""The README's figure: a mistake beside the training images behind it, and the loss that the kernel reproduces.

Two thirds of the 4s in the training set are labelled 9, so that the network misreads some 4s that it has not seen.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import study_data
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lpk
from lpk.losses import cross_entropy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="fewer samples and epochs")
    parser.add_argument("--data", help="an .npz file with x_train and y_train; by default scikit-learn's digits")
    parser.add_argument("--out", type=Path, help="the figure's file; without it, none is written")
    args = parser.parse_args()

    torch.manual_seed(0)
    images, truth = study_data.images(args.data)
    size, epochs = (300, 2) if args.small else (min(3000, len(images) - 300), 6)
    x, y = torch.tensor(images[: size + 300] / images.max()).float(), torch.tensor(truth[: size + 300]).long()
    labels = y[:size].masked_fill((y[:size] == 4) & (torch.rand(size) < 2 / 3), 9)
    probes = x[size:][y[size:] == 4][:8], torch.full((8,), 4)
    loader = DataLoader(TensorDataset(x[:size], labels), 64, shuffle=True)
    model = nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

    with lpk.Tracker(model, optimizer, cross_entropy, probes) as tracker:
        for _ in range(epochs):
            for batch in tracker.watch(loader):
                optimizer.zero_grad()
                cross_entropy(model, batch).mean().backward()
                optimizer.step()
    run = tracker.result()
    worst, cosines = run.final_loss.argmax(), lpk.influence.alignment(model, cross_entropy, probes, loader)
    print(run.verify(), lpk.influence.explain(run, worst, alignment=cosines, labels=labels), sep="\n\n")

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.3), width_ratios=(3, 2), layout="constrained")
    lpk.plot.samples(run, worst, probes[0][worst], x[:size], labels=labels, alignment=cosines, ax=left)
    read_as = int(model(probes[0]).argmax(1)[worst])
    left.set_title(f"A 4 that is read as {read_as}, and the training images behind that (#id: label)", size="medium")
    lpk.plot.equivalence(run, count=2, ax=right)
    right.set_title("The kernel reproduces two probes' losses", size="medium")
    if args.out:
        figure.savefig(args.out, dpi=110)
    plt.close(figure)


if __name__ == "__main__":
    main()
