"""`loss_tangent_kernel` on 2,000 samples of a 784-100-1 network, against vmap(grad) and a matrix product."""

import time

import torch
import torch.nn.functional as F
from torch import nn
from workloads import images, parser

import lpk


def loss_fn(model, batch):
    return F.binary_cross_entropy_with_logits(model(batch[0])[:, 0], batch[1], reduction="none")


def with_vmap(model, batch):
    def loss(weights, x, y):
        return loss_fn(lambda x: torch.func.functional_call(model, weights, (x,)), (x[None], y[None]))[0]

    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    grads = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, *batch)
    return sum(grad.flatten(1) @ grad.flatten(1).T for grad in grads.values()).cpu()


def main():
    args = parser(__doc__).parse_args()
    torch.manual_seed(0)
    x, y = images(args.data)
    rows = torch.arange(2000) % len(x)
    batch = x[rows].flatten(1).to(args.device), (y[rows] % 2).float().to(args.device)
    model = nn.Sequential(nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 1)).to(args.device)
    ways = {"lpk": lambda: lpk.loss_tangent_kernel(model, loss_fn, batch), "vmap": lambda: with_vmap(model, batch)}
    seconds, kernels = {name: [] for name in ways}, {}
    for _ in range(3):
        for name, way in ways.items():
            start = time.perf_counter()
            kernels[name] = way()
            seconds[name].append(time.perf_counter() - start)
    ours, theirs = min(seconds["lpk"]), min(seconds["vmap"])
    difference = (kernels["lpk"] - kernels["vmap"]).norm() / kernels["vmap"].norm()
    print(f"lpk {ours:.3f} s, vmap(grad) {theirs:.2f} s: {theirs / ours:.0f}x faster; they differ by {difference:.0e}")


if __name__ == "__main__":
    main()
