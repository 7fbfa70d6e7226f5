"""The function calls that a steady step makes, as cProfile counts them. A GPU would wait for every one."""

import cProfile
import itertools
import pstats
import statistics

from workloads import cosine_momentum, parser, sgd, training, workload

WARM_UP, STEPS = 10, 9


def profiles(work, optimizer, options):
    """The profile of each of some steps after the first few. Probes take the trapezoid rule, so one point a step."""
    steps = training(work, WARM_UP + STEPS + 1, optimizer, options)
    list(itertools.islice(steps, 1 + WARM_UP))
    for _ in range(STEPS):
        with cProfile.Profile() as profile:
            next(steps)
        yield pstats.Stats(profile)
    list(steps)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--workloads", nargs="+", default=("mlp", "resnet", "gpt"))
    args = arguments.parse_args()
    print(f"{'':<8}{'plain':>8}{'no probes':>11}{'probes':>8}")
    for name in args.workloads:
        work, optimizer = workload(name, args.data, args.device), cosine_momentum(100) if name == "resnet" else sgd
        settings = None, {}, {"probes": work.probes, "quadrature": "trapezoid"}
        calls = [statistics.median(found.total_calls for found in profiles(work, optimizer, own)) for own in settings]
        print(f"{name:<8}{calls[0]:>8,}{calls[1]:>11,}{calls[2]:>8,}", flush=True)


if __name__ == "__main__":
    main()
