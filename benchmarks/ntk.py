"""The time of ntk.empirical against the contraction of vmap(jacrev) Jacobians, on the mlp 784-512-512-10."""

import argparse
import statistics
import time

import torch
from torch import nn
from torch.func import functional_call, jacrev, vmap
from workloads import images

from lpk import ntk


def contraction(model, x):
    def outputs(weights, sample):
        return functional_call(model, weights, (sample[None],))[0]

    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    jacobians = [found.flatten(2) for found in vmap(jacrev(outputs), (None, 0))(weights, x).values()]
    return sum(torch.einsum("iap,jbp->ijab", jacobian, jacobian) for jacobian in jacobians)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="an .npz with MNIST as x_train and y_train; by default enlarged 8x8 digits")
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
    x = images(args.data)[0][: args.samples].flatten(1)
    methods = {"ntk.empirical": ntk.empirical, "vmap(jacrev)": contraction}
    seconds, kernels = {name: [] for name in methods}, {}
    for method in methods.values():
        method(model, x[:2])  # first calls load code
    for _ in range(args.repeats):
        for name, method in methods.items():
            began = time.perf_counter()
            kernels[name] = method(model, x)
            seconds[name].append(time.perf_counter() - began)

    ours, theirs = kernels.values()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * float(theirs.abs().max()))
    fast, slow = map(statistics.median, seconds.values())
    print(f"{len(x)} samples, {torch.get_num_threads()} threads, median of {args.repeats}")
    print(f"ntk.empirical {fast:.3f} s, vmap(jacrev) {slow:.2f} s: {slow / fast:.0f} times faster")
    print(f"relative difference {(ours - theirs).norm() / theirs.norm():.1e}")


if __name__ == "__main__":
    main()
