"""The cost of tracked training, `result()` included, in plain steps; and that of the peers in the same run."""

import warnings

import peers
import torch
from workloads import NAMES, adam, cosine_momentum, interleaved, parser, sgd, training, workload

RESNET_EPOCH = 47  # steps


def settings(work, optimizer):
    ends = {"probes": work.probes, "quadrature": "trapezoid"}
    if optimizer is adam:
        return {"one group": ends | {"probe_groups": [0] * len(work.probes[0])}, "probes apart": ends}
    if optimizer is not sgd:
        return {"probes=None": {}, "default": {"probes": work.probes}}
    return {
        "probes=None": {},
        "trapezoid": ends,
        "default": {"probes": work.probes},
        "parts={}": {"probes": work.probes, "parts": {}},
    }


def measure(work, steps, optimizer):
    options = {"plain": None, **settings(work, optimizer)}
    interleaved({name: training(work, 2, optimizer, found) for name, found in options.items()})  # warm up
    seconds, runs = interleaved({name: training(work, steps, optimizer, found) for name, found in options.items()})
    print(f"  {optimizer.__name__}, {steps} steps; a plain step takes {1000 * seconds['plain'] / steps:.1f} ms")
    for name in list(options)[1:]:
        check = f"relative error {runs[name].verify().relative_error:.1e}" if options[name] else ""
        failed = ", FAILED" if name == "default" and not runs[name].verify() else ""
        print(f"    {name:<14}{seconds[name] / seconds['plain']:6.2f}x  {check}{failed}", flush=True)


def measure_peers(work, steps):
    for name, peer in peers.available().items():
        try:
            with warnings.catch_warnings(action="ignore"):
                interleaved({name: peer(work, 1)})
                seconds, _ = interleaved({"plain": training(work, steps), name: peer(work, steps)}, turn=2)
        except Exception as error:
            print(f"    {name:<14}raised {type(error).__name__}: {str(error)[:60]}")
        else:
            print(f"    {name:<14}{seconds[name] / seconds['plain']:6.2f}x", flush=True)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--workloads", nargs="+", choices=(*NAMES, "resnet"), default=(*NAMES, "resnet"))
    arguments.add_argument("--parts", nargs="+", choices=("sgd", "peers", "adam"), default=("sgd", "peers", "adam"))
    arguments.add_argument("--steps", type=int, default=100, help="twice as many for mlp")
    arguments.add_argument("--epochs", type=int, default=6, help="for resnet")
    args = arguments.parse_args()
    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads")
    for name in args.workloads:
        print(name)
        work, steps = workload(name, args.data, args.device), args.steps * (2 if name == "mlp" else 1)
        if name == "resnet":
            measure(work, args.epochs * RESNET_EPOCH, cosine_momentum(args.epochs * RESNET_EPOCH))
            continue
        if "sgd" in args.parts:
            measure(work, steps, sgd)
        if "peers" in args.parts:
            measure_peers(work, 6)
        if "adam" in args.parts:
            measure(work, steps, adam)


if __name__ == "__main__":
    main()
