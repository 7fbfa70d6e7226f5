"""The cost of `influence.alignment` in plain epochs, and of `bounds.chord` in plain steps, on trained models."""

import copy
import dataclasses
import time

from scaling import peak_mib
from torch.utils.data import TensorDataset
from workloads import NAMES, adam, run_parts, sample_losses, sgd, workload

import lpk
from lpk.losses import miss_probability


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def train(model, work, steps, make_optimizer):
    """In place. Returns the seconds of a step."""
    optimizer, start = make_optimizer(model.parameters()), time.perf_counter()
    for batch in work.loader(steps):
        optimizer.zero_grad()
        sample_losses(model, batch).mean().backward()
        optimizer.step()
    return (time.perf_counter() - start) / steps


def alignment(data):
    def cosines(count):
        return lpk.influence.alignment(work.model, sample_losses, work.probes, TensorDataset(*work.train[:count]))

    work = workload("cnn", data)
    epoch = (steps := len(work.train) // work.batch_size) * train(work.model, work, steps, sgd)
    seconds, found = timed(lambda: cosines(len(work.train)))
    print(f"alignment of shape {tuple(found.shape)}: {seconds:.0f} s, or {seconds / epoch:.2f} plain epochs")
    few, many = (peak_mib(lambda count=count: cosines(count)) for count in (500, 5000))
    print(f"  {few:.0f} MiB at the peak for 500 samples, and {many:.0f} MiB for 5,000")


def chord(data):
    for name in NAMES:
        work = dataclasses.replace(workload(name, data), batch_size=128)
        start, count = copy.deepcopy(work.model.state_dict()), 400 if name == "mlp" else 40
        train(work.model, work, 40 if name == "gpt" else 400, adam)
        loss_fn = sample_losses if name == "gpt" else miss_probability
        step = train(copy.deepcopy(work.model), work, count, sgd)
        seconds, bound = timed(lambda: lpk.bounds.chord(work.model, start, loss_fn, work.train))  # noqa: B023
        print(f"chord, {name}: {seconds / step:.0f} plain steps of 128; relative error {bound.relative_error:.1e}")


if __name__ == "__main__":
    run_parts(__doc__, alignment, chord)
