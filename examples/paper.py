"""The experiments of Chen et al. 2023 on telling 1 from 7: equivalence, bound and gap, other bounds, label noise."""

import argparse
import copy
import math
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.datasets import load_digits
from torch.nn import functional as F

import lpk
from lpk import bounds, ntk

WIDTH, LEARNING_RATE = 100, 10


def softplus(x):
    return F.softplus(x, beta=10)


def loss_fn(model, batch):
    return F.binary_cross_entropy_with_logits(model(batch[0])[:, 0], batch[1], reduction="none")


def ones_and_sevens(path):
    """Shuffled pixels in [0, 1], with label 1 for a one."""
    if path is None:
        digits = load_digits()
        x, y = digits.data / 16, digits.target
    else:
        with np.load(path) as file:
            x, y = file["x_train"].reshape(-1, 784) / np.float32(255), file["y_train"]
    rows = np.flatnonzero((y == 1) | (y == 7))
    rows = rows[torch.randperm(len(rows)).numpy()]
    return torch.tensor(x[rows], dtype=torch.float32), torch.tensor(y[rows] == 1, dtype=torch.float32)


def split(x, y, n):
    """The training set, the pool that it is part of, and a held-out third."""
    cut = 2 * len(x) // 3
    return (x[:n], y[:n]), (x[:cut], y[:cut]), (x[cut:], y[cut:])


def flow(times, kernel, rtol=1e-4):
    def train(model, data, probes):
        probes = "train" if data is probes else probes
        return lpk.gradient_flow(model, loss_fn, data, probes, times=times, rtol=rtol, kernel=kernel, progress=False)

    return train


def descent_losses(model, samples, times):
    optimizer, losses = torch.optim.SGD(model.parameters(), LEARNING_RATE), []
    for _ in range(round(times[-1] / LEARNING_RATE) + 1):
        optimizer.zero_grad()
        losses.append(loss_fn(model, samples))
        losses[-1].mean().backward()
        optimizer.step()
    return torch.stack([losses[round(t / LEARNING_RATE)].detach() for t in times])


def equivalence(model, data, args):
    samples, _, _ = split(*data, args.samples)
    run = flow(args.times, "none")(copy.deepcopy(model), samples, samples)
    machine, descent = run.history.predicted_loss, descent_losses(copy.deepcopy(model), samples, args.times)
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    left.plot(args.times, machine[:, :5], "k-", linewidth=1, label=["kernel machine"] + [None] * 4)
    for name, losses, marker in (("gradient flow", run.history.loss, "C0o"), ("gradient descent", descent, "C1x")):
        distance = (losses - machine).abs()
        print(f"{name} from the kernel machine: mean {distance.mean(1).max():.1e}, worst sample {distance.max():.1e}")
        left.plot(args.times, losses[:, :5], marker, fillstyle="none", label=[name] + [None] * 4)
        right.semilogy(args.times[1:], distance.mean(1)[1:], f"{marker}-", fillstyle="none", label=name)
    left.set(xlabel="time", ylabel="loss", title="Five training samples")
    right.set(xlabel="time", ylabel="mean absolute difference in loss", title="Distance from the kernel machine")
    left.legend()
    right.legend()
    return figure


def bound(model, data, args):
    samples, pool, held_out = split(*data, args.samples)
    began = time.perf_counter()
    found = bounds.resample(model, flow(args.times, "history"), samples, pool, sets=args.sets, seed=args.seed)
    print(f"{found}\n{args.sets} sets took {time.perf_counter() - began:.0f} s")

    trained = copy.deepcopy(model)
    run = flow(args.times, "none")(trained, samples, samples)
    training_loss, history = run.history.loss.mean(1), found.history
    gap = flow(args.times, "none")(copy.deepcopy(model), samples, held_out).history.loss.mean(1) - training_loss
    print(f"\n{'time':>6} {'loss':>7} {'gap':>7} {'U1':>7} {'U2':>7}")
    for row in zip(args.times, training_loss, gap, history.u1, history.u2, strict=True):
        print("{:6.0f} {:7.3f} {:7.4f} {:7.3f} {:7.3f}".format(*row))
    measured = bounds.held_out_gap(trained, loss_fn, samples, held_out)
    print(f"\n{bounds.table(measured, found, run.bound(), run.bound(method='rkhs'), *others(trained, samples, run))}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    for name, curve in (("U1", history.u1), ("U2", history.u2), ("held-out gap", gap)):
        left.plot(args.times, curve, label=name)
    left.plot(args.times, history.complexity, "k:", label="complexity = min(U1, U2)")
    left.set(xlabel="time", title="Complexity and gap during training")
    left.legend()
    right.step(range(1, args.sets + 1), found.growth, where="post")
    right.set(xlabel="training sets", ylabel="complexity at the end", title="The estimate grows with the sets drawn")
    right.locator_params(axis="x", integer=True)
    return figure


def others(trained, samples, run):
    x, signs, (n, features) = samples[0].double(), 2 * samples[1] - 1, samples[0].shape
    sphere = F.normalize(x) * math.sqrt(features)
    matrices = [weight.detach() / math.sqrt(weight.shape[1]) for weight in trained.parameters()]
    limit = ntk.mlp(x, depth=1, activation=softplus, nodes=32).ntk
    return (
        bounds.infinite_width(limit, rkhs_norm=run.history.rkhs_norm[-1], time=run.history.time[-1]),
        bounds.arora(ntk.mlp(sphere, depth=1, frozen_readout=True).ntk, signs),
        bounds.cao_gu(ntk.mlp(sphere, depth=1, w_std=math.sqrt(2)).ntk / 2, signs, layers=2),
        bounds.spectral(matrices, samples=n),
        bounds.vc(layers=2, parameters=sum(matrix.numel() for matrix in matrices), samples=n),
    )


def noise(model, data, args):
    (x, y), models, rows = data, [], []
    chance, redrawn = torch.rand(len(y)), torch.randint(2, y.shape).float()

    def train(model, data, probes):
        if data is probes:
            models.append(model)
        return flow([0, 20 * args.times[-1]], "none", rtol=1e-2)(model, data, probes)

    print(f"{'share':>6} {'gap':>7} {'U2':>7}")
    for share in np.linspace(0, 1, 2 if args.small else 6):
        samples, pool, held_out = split(x, torch.where(chance < share, redrawn, y), args.samples)
        found = bounds.resample(model, train, samples, pool, sets=args.sets, seed=args.seed)
        gap = bounds.held_out_gap(models.pop(), loss_fn, samples, held_out)
        print(f"{share:6.1f} {gap.value:7.3f} {found.complexity:7.3f}", flush=True)
        rows.append((share, gap.value, gap.high - gap.value, found.complexity))
    shares, gaps, margins, complexities = zip(*rows, strict=True)
    figure, axes = plt.subplots(layout="constrained")
    axes.plot(shares, complexities, "o-", label="complexity (U2)")
    axes.errorbar(shares, gaps, margins, fmt="s-", capsize=3, label="held-out gap, 99% interval")
    axes.set(xlabel="share of labels redrawn at random", title="Label noise", ylim=(0, None))
    axes.legend()
    return figure


def main():
    experiments = {experiment.__name__: experiment for experiment in (equivalence, bound, noise)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="npz with MNIST as x_train and y_train; by default 8x8 digits")
    parser.add_argument("--only", choices=experiments, nargs="+", default=list(experiments))
    parser.add_argument("--sets", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small", action="store_true", help="fewer samples and sets, and a shorter time")
    parser.add_argument("--out", type=Path, help="directory for the figures; without it, none is written")
    args = parser.parse_args()
    args.samples, args.times = 1000 if args.data else 100, list(range(0, 1001, 50))
    if args.small:
        args.samples, args.sets, args.times = 20, 2, [0, 10, 20]

    for name in args.only:
        print(f"\n== {name}")
        torch.manual_seed(args.seed)
        data = ones_and_sevens(args.data)
        model = ntk.finite_mlp(data[0].shape[1], width=WIDTH, depth=1, activation=softplus)
        figure = experiments[name](model, data, args)
        if args.out:
            args.out.mkdir(parents=True, exist_ok=True)
            figure.savefig(args.out / f"paper_{name}.png")


if __name__ == "__main__":
    main()
