"""The spectra of a random two-layer ReLU network's kernels, their concentration, and random-feature regression."""

import argparse
import math
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch.nn import functional as F

from lpk import ntk

KERNELS = {"nngp": "conjugate kernel", "ntk": "NTK"}


def plot_spectra(panels, x, width):
    points = torch.linspace(-5, 5, 500, dtype=torch.float64)
    laws = {
        "deformed semicircle": ntk.deformed_semicircle(points, x),
        "semicircle": (4 - points**2).clamp(min=0).sqrt() / (2 * math.pi),
    }
    kernels, limit = ntk.two_layer_kernels(x, width=width), ntk.two_layer_kernels(x, width=None)
    for axes, (kind, name) in zip(panels, KERNELS.items(), strict=True):
        spectrum = ntk.scaled_spectrum(getattr(kernels, kind), getattr(limit, kind), width=width)
        axes.hist(spectrum, bins=40, range=(-5, 5), density=True, color="lightgray")
        observed = torch.searchsorted(spectrum, points[1:]) / len(x)
        for law, density in laws.items():
            distance = (torch.cumulative_trapezoid(density, points) - observed).abs().max()
            print(f"{name}: Kolmogorov distance to the {law} {distance:.3f}")
            axes.plot(points, density, label=law)
        smallest, bound = torch.linalg.eigvalsh(getattr(kernels, kind))[0], getattr(ntk.eigenvalue_bounds(), kind)
        print(f"{name}: smallest eigenvalue {smallest:.3f}, bound {bound:.3f}")
        axes.set(title=name, xlabel="eigenvalue of √(width/n) (K − EK)", ylabel="density")
        axes.legend(fontsize="small", loc="upper left")


def plot_concentration(axes, x, widths):
    limit, draws = ntk.two_layer_kernels(x, width=None), [ntk.two_layer_kernels(x, width=width) for width in widths]
    for kind, name in KERNELS.items():
        norms = [float(torch.linalg.matrix_norm(getattr(draw, kind) - getattr(limit, kind), 2)) for draw in draws]
        print(f"{name}: norm of K - EK falls as width^{np.polyfit(np.log(widths), np.log(norms), 1)[0]:.2f}")
        axes.loglog(widths, norms, "o-", label=name)
    axes.loglog(widths, np.sqrt(len(x) / np.array(widths)), "k:", label="√(n/width)")
    axes.set(title="concentration", xlabel="width", ylabel="‖K − EK‖")
    axes.legend()


def plot_regression(axes, samples, widths):
    x = F.normalize(torch.randn(2 * samples, 20, dtype=torch.float64))
    y = x @ torch.randn(20, dtype=torch.float64) + 0.2 * torch.randn(2 * samples)

    def test_error(width):
        predicted = ntk.random_feature_regression(x[:samples], y[:samples], x[samples:], width=width, ridge=1e-4)
        return float((predicted - y[samples:]).square().mean())

    errors, limit = [test_error(width) for width in widths], test_error(None)
    print(f"random features: test error {errors[0]:.4f} to {errors[-1]:.4f}; kernel regression {limit:.4f}")
    axes.semilogx(widths, errors, "o-", label="random features")
    axes.axhline(limit, color="black", linestyle=":", label="kernel regression")
    axes.set(title="ridge regression", xlabel="width", ylabel="mean squared test error")
    axes.legend()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="fewer samples and narrower networks")
    parser.add_argument("--out", type=Path, help="directory for the figure; without it, none is written")
    args = parser.parse_args()
    samples, widths = (100, [400, 1600, 6400]) if args.small else (400, [625, 2500, 10_000, 40_000])

    torch.manual_seed(0)
    x = F.normalize(torch.randn(samples, samples, dtype=torch.float64))
    figure, panels = plt.subplots(2, 2, figsize=(11, 7), layout="constrained")
    plot_spectra(panels[0], x, widths[-1])
    plot_concentration(panels[1, 0], x, widths)
    plot_regression(panels[1, 1], samples, widths)
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        figure.savefig(args.out / "wide_spectra.png")


if __name__ == "__main__":
    main()
