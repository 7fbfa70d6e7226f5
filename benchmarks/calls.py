"""The function calls that a steady step makes, as cProfile counts them. A GPU would wait for every one.

A step is counted from naming its batch to the end of the optimizer's step. Probes take the trapezoid rule.
"""

import copy
import cProfile
import pstats
import statistics
import warnings

import torch.nn.functional as F
from workloads import cosine_momentum, logits, parser, sample_losses, sgd, workload

import lpk

WARM_UP, STEPS = 10, 9


def calls(work, make_optimizer, options):
    """The median over some steps after the first few, tracked if there are `options`."""
    model, loader, counts = copy.deepcopy(work.model), work.loader(WARM_UP + STEPS), []
    optimizer = make_optimizer(model.parameters())
    tracker = None if options is None else lpk.Tracker(model, optimizer, sample_losses, **options)
    for (x, y), ids in zip(loader, loader.sampler, strict=True):
        with cProfile.Profile() as profile:
            if tracker is not None:
                tracker.observe((x, y), ids)
            optimizer.zero_grad()
            F.cross_entropy(logits(model, x).flatten(0, -2), y.flatten()).backward()
            optimizer.step()
        counts.append(pstats.Stats(profile).total_calls)
    if tracker is not None:
        tracker.close()
    return statistics.median(counts[WARM_UP:])


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--workloads", nargs="+", default=("mlp", "resnet", "gpt"))
    args = arguments.parse_args()
    warnings.filterwarnings("ignore", "lpk expects to take")
    print(f"{'':<8}{'plain':>8}{'no probes':>11}{'probes':>8}")
    for name in args.workloads:
        work, optimizer = workload(name, args.data, args.device), cosine_momentum(100) if name == "resnet" else sgd
        settings = {"num_samples": len(work.train)}
        probes = {"probes": work.probes, "quadrature": "trapezoid"}
        found = [calls(work, optimizer, options) for options in (None, settings, settings | probes)]
        print(f"{name:<8}{found[0]:>8,}{found[1]:>11,}{found[2]:>8,}", flush=True)


if __name__ == "__main__":
    main()
