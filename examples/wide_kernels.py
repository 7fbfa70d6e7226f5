"""The tangent kernels of finite networks approach the infinite-width ones at about 1/√width."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.datasets import load_digits

from lpk import ntk

SHARED = {"depth": 2, "w_std": 1.5, "b_std": 0.1}
CONVOLUTIONS = {
    "flatten": {"head": "flatten"},
    "pool": {"head": "pool"},
    "pool, frozen readout": {"head": "pool", "frozen_readout": True},
    "pool rows, convolve, flatten": {"head": "flatten", "pool_after": {1: [0]}},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="npz with MNIST as x_train, shrunk to 8x8; by default digits")
    parser.add_argument("--small", action="store_true", help="narrower networks and fewer draws")
    parser.add_argument("--out", type=Path, help="directory for the figure; without it, none is written")
    args = parser.parse_args()
    widths, draws = ([8, 16, 32], 3) if args.small else ([16, 32, 64, 128, 256], 48)

    torch.manual_seed(0)
    pixels = np.load(args.data)["x_train"][:4] / 255 if args.data else load_digits().images[:4] / 16
    images = torch.nn.functional.adaptive_avg_pool2d(torch.tensor(2 * pixels[:, None] - 1, dtype=torch.float32), 8)
    cases = {"mlp": (ntk.mlp, ntk.finite_mlp, images.flatten(1), 64, SHARED)}
    for name, options in CONVOLUTIONS.items():
        cases[name] = (ntk.conv, ntk.finite_conv, images, images.shape[1:], {"filter_size": 3, **SHARED, **options})

    figure, axes = plt.subplots(layout="constrained")
    for name, (infinite, finite, x, shape, options) in cases.items():
        limit, errors = infinite(x, **options).ntk, []
        for width in widths:
            models = (finite(shape, width=width, **options) for _ in range(draws))
            kernels = torch.stack([ntk.empirical(model, x, trace=True) for model in models])
            errors.append(float((kernels - limit).norm(dim=(1, 2)).mean() / limit.norm()))
        slope = np.polyfit(np.log(widths), np.log(errors), 1)[0]
        print(f"{name:30} error {errors[0]:.3f} to {errors[-1]:.3f}, as width^{slope:.2f}")
        axes.loglog(widths, errors, "o-", label=name)
    axes.loglog(widths, 3 / np.sqrt(widths), "k:", label="slope of 1/√width")
    axes.set(xlabel="width", ylabel="relative error of the NTK", title="Finite networks against their limit")
    axes.set_xticks(widths, map(str, widths))
    axes.set_xticks([], minor=True)
    axes.legend()
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        figure.savefig(args.out / "wide_kernels.png")


if __name__ == "__main__":
    main()
