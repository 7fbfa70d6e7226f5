"""One long flow of the paper's label-noise experiment, with the solver for stiff flows and without it."""

import copy
import math
import time

import torch
import torch.nn.functional as F
from workloads import images, parser

import lpk
from lpk._flow import smooth


def loss_fn(model, batch):
    return F.binary_cross_entropy_with_logits(model(batch[0])[:, 0], batch[1], reduction="none")


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--noise", type=float, nargs="+", default=[0, 0.2, 0.6, 1], help="shares of labels redrawn")
    args = arguments.parse_args()
    x, digits = images(args.data)
    x, digits = x[kept := (digits == 1) | (digits == 7)].flatten(1), digits[kept]
    for share in args.noise:
        torch.manual_seed(0)
        y = torch.where(torch.rand(len(x)) < share, torch.rand(len(x)) < 0.5, digits == 1).float()
        drawn = torch.randint(len(x), (1000,))
        model = lpk.ntk.finite_mlp(784, width=100, depth=1, activation=lambda z: F.softplus(z, beta=10))
        runs, seconds, usual = [], [], smooth._STIFF
        for smooth._STIFF in (math.inf, usual):
            start, sets = time.perf_counter(), ((x[drawn], y[drawn]), (x[:1000], y[:1000]))
            options = {"times": [0, 20_000], "rtol": 1e-2, "kernel": "none"}
            runs.append(lpk.gradient_flow(copy.deepcopy(model), loss_fn, *sets, **options))
            seconds.append(time.perf_counter() - start)
        errors = " and ".join(f"{run.verify().relative_error:.1e}" for run in runs)
        apart = (runs[0].contributions - runs[1].contributions).norm() / runs[0].contributions.norm()
        print(f"noise {share}: {seconds[0]:.1f} s without, {seconds[1]:.1f} s with, {seconds[0] / seconds[1]:.1f}x")
        print(f"  relative errors {errors}; the contributions differ by {apart:.1e}", flush=True)


if __name__ == "__main__":
    main()
