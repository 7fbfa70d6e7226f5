"""Six kernel machines, each beside networks of growing width trained on the same objective: digits 3 against 8."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits

from lpk import ntk

ARCHITECTURE = {"depth": 1, "activation": "relu", "w_std": 1.5, "b_std": 0.1}
# The loss, the machine's ridge and the network's. The hard margin is the hinge's limit as its ridge falls to 0.
PROBLEMS = {
    "ridge regression": ("square", 0.05, 0.05),
    "hard-margin SVM": ("hinge", 0.0, 0.01),
    "soft-margin SVM": ("hinge", 0.3, 0.3),
    "squared hinge": ("squared_hinge", 0.05, 0.05),
    "support vector regression": ("epsilon_insensitive", 0.1, 0.1),
    "logistic regression": ("logistic", 0.05, 0.05),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="narrower networks and fewer steps")
    parser.add_argument("--out", type=Path, help="directory for the figure; without it, none is written")
    args = parser.parse_args()
    widths, steps = ([16, 256], 60) if args.small else ([16, 256, 4096], 2000)

    torch.manual_seed(0)
    pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
    chosen = (digits == 3) | (digits == 8)
    x, y = pixels[chosen].float(), torch.where(digits[chosen] == 3, 1.0, -1.0)
    x = (x - x.mean(0)) / (x - x.mean(0)).std()
    train, y, test = x[:20], y[:20], x[20:120]
    gram, cross = ntk.mlp(train, **ARCHITECTURE).ntk, ntk.mlp(test, train, **ARCHITECTURE).ntk

    figure, panels = plt.subplots(2, 3, figsize=(11, 7), layout="constrained")
    print(f"{'relative distance at width':28}" + "".join(f"{width:8}" for width in widths))
    for axes, (name, (loss, machine_ridge, ridge)) in zip(panels.flat, PROBLEMS.items(), strict=True):
        expected = ntk.fit_machine(gram, y, loss=loss, ridge=machine_ridge).predict(cross)
        distances = []
        for width in widths:
            model = ntk.finite_mlp(64, width=width, **ARCHITECTURE)
            network = ntk.train_network(
                model, train, y, loss=loss, ridge=ridge, learning_rate=0.5, steps=steps, decay=True
            )
            outputs = network(test).detach()[:, 0]
            distances.append((outputs - expected).norm() / expected.norm())
            axes.scatter(expected, outputs, s=8, label=f"width {width}")
        print(f"{name:28}" + "".join(f"{distance:8.3f}" for distance in distances))
        axes.axline((0, 0), slope=1, color="black", linewidth=0.5)
        axes.set(title=name, xlabel="machine's test output", ylabel="network's test output")
    panels[0, 0].legend()
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        figure.savefig(args.out / "wide_machines.png")


if __name__ == "__main__":
    main()
