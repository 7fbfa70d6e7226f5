"""Peak memory against plain training, and how time and memory grow with the steps, the training set and the probes.

Memory is the peak of the bytes that tensors hold, beyond the data, as torch's profiler counts them on the CPU.
"""

import dataclasses
import time

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import TensorDataset
from workloads import NAMES, adam, interleaved, run_parts, sample_losses, sgd, training, workload

import lpk


def training_mib(work, steps, options):
    return peak_mib(lambda: list(training(work, steps, sgd, options)))


def peak_mib(function):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    held = peak = 0
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak / 2**20


def memory(data):
    for name in NAMES:
        work = workload(name, data)
        work.train = TensorDataset(*work.train[:2000])  # or the result itself would be most of it
        plain, bound, default = (training_mib(work, 5, options) for options in (None, {}, {"probes": work.probes}))
        print(f"{name}: plain {plain:.0f} MiB; probes=None {bound / plain:.2f}x, default {default / plain:.2f}x")
    work = workload("mlp", data)
    few, many = (training_mib(work, steps, {"probes": work.probes, "quadrature": "trapezoid"}) for steps in (20, 200))
    print(f"mlp at ten times the steps: {many / few:.2f}x the memory")


def growth(data):
    def tracked(work, steps, optimizer=sgd):
        return training(work, steps, optimizer, {"probes": work.probes, "quadrature": "trapezoid", "kernel": "none"})

    work = workload("mlp", data)
    tenth = dataclasses.replace(work, train=TensorDataset(*work.train[: len(work.train) // 10]))
    pairs = {
        "steps": (tracked(work, 40), tracked(work, 400)),
        "training set": (tracked(tenth, 40), tracked(work, 40)),
        "probes": (tracked(work, 40), tracked(workload("mlp", data, probes=320), 40)),
    }
    for name, (small, large) in pairs.items():
        seconds, _ = interleaved({"small": small, "large": large})
        print(f"mlp at ten times the {name}: {seconds['large'] / seconds['small']:.1f}x the time")
    counts = (1, 4, 16, 64)
    trainings = {count: tracked(workload("mlp", data, probes=count), 40, adam) for count in counts}
    seconds, _ = interleaved({"plain": training(work, 40, adam), **trainings})
    print("mlp under Adam:", ", ".join(f"{count} probes {seconds[count] / seconds['plain']:.1f}x" for count in counts))


def epoch(data):
    work, start = workload("cnn", data), time.perf_counter()
    *_, run = training(work, len(work.train) // work.batch_size, sgd, {"probes": work.probes})
    print(f"cnn, one epoch of {len(work.train)} images: {time.perf_counter() - start:.0f} s\n{run.verify()}")


def muon(data):
    work = workload("mlp", data)
    weights, biases = ([p for p in work.model.parameters() if p.ndim == axes] for axes in (2, 1))
    optimizers = [torch.optim.Muon(weights, 0.005), adam(biases)]
    with lpk.Tracker(work.model, optimizers, sample_losses, work.probes) as tracker:
        for batch in tracker.watch(work.loader(40)):
            work.model.zero_grad()
            sample_losses(work.model, batch).mean().backward()
            for optimizer in optimizers:
                optimizer.step()
    run = tracker.result()
    share = run.other["newton_schulz"].norm() / (run.final_loss - run.initial_loss).norm()
    print(f"mlp under Muon: newton_schulz is {share:.1%} of the change\n{run.verify()}")


if __name__ == "__main__":
    run_parts(__doc__, memory, growth, epoch, muon)
