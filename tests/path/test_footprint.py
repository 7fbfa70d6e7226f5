"""Memory, temporary files, and the warning of both."""

import gc
import os
import re
import sys
import types
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import lpk
from lpk._isolation.model import TrackedModel
from lpk._isolation.sandbox import Sandbox
from tests.models import cross_entropy
from tests.training import Experiment, momentum, plain_loop, sgd

MIB = 2**20


def peak_bytes(work):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(torch.tensor([0, *(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))]).cumsum(0).max())


def images(count):
    return torch.randn(count, 8, 8, 8), torch.randint(3, (count,))


def convolutional(epochs):
    layers = nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.Tanh(), nn.Conv2d(16, 16, 3), nn.Flatten(), nn.Linear(256, 3)
    data = {"data": images(320), "probes": images(16), "batch_size": 32}
    return Experiment(
        loop=lambda loop: plain_loop(loop, epochs), optimizer=momentum, model=nn.Sequential(*layers), **data
    )


def test_the_peak_is_within_the_budget_with_a_light_state_and_a_result(tmp_path):
    experiment, budget = convolutional(epochs=2), 4 * MIB

    def tracked():
        loop = experiment.start()
        options = {"memory_budget": budget, "spill_dir": tmp_path, "quadrature": "trapezoid"}
        with lpk.Tracker(loop.model, loop.optimizer, loop.loss_fn, experiment.probes, **options) as tracker:
            loop.loader = tracker.watch(loop.loader)
            experiment.loop(loop)
            assert tracker._accountant.waiting_bytes() > 3 * budget
            tracker.state_dict(exact=False), tracker.result()

    weights = sum(parameter.nbytes for parameter in experiment.model.parameters())
    assert peak_bytes(tracked) < peak_bytes(experiment.untracked) + budget + 10 * weights


def test_a_result_copies_no_more_than_it_returns():
    model, batch = nn.Linear(4, 3), (torch.randn(50, 4), torch.randint(3, (50,)))
    optimizer = momentum(model.parameters())
    with lpk.Tracker(model, optimizer, cross_entropy, batch, num_samples=20_000) as tracker:
        tracker.observe(batch, range(50))
        cross_entropy(model, batch).mean().backward()
        optimizer.step()
    assert peak_bytes(tracker.result) < 1.1 * 2 * tracker.result().contributions.nbytes  # and the output's part


def open_bytes(folder):
    links = [path for path in Path("/proc/self/fd").iterdir() if path.exists() and str(folder) in os.readlink(path)]
    return [path.stat().st_size for path in links]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("optimizer", [sgd, momentum])
def test_temporary_files_go_when_they_are_no_longer_needed(optimizer, tmp_path):
    loop = (experiment := Experiment(optimizer=optimizer, samples=12)).start()
    gc.disable()
    try:
        tracker = lpk.Tracker(
            loop.model, loop.optimizer, loop.loss_fn, experiment.probes, memory_budget=1, spill_dir=tmp_path
        )
        for batch in tracker.watch(loop.loader):
            loop.weighted(batch).backward()
        loop.optimizer.step()
        assert len(open_bytes(tmp_path)) == 2 + (optimizer is momentum)
        tracker.close()
        assert len(open_bytes(tmp_path)) == (optimizer is momentum)  # an exact state still needs the waiting steps
        assert tracker.result().verify().passed
        del tracker
        assert not open_bytes(tmp_path)
    finally:
        gc.enable()


def test_one_warning_gives_the_memory_and_the_disk_that_a_run_comes_to(monkeypatch, tmp_path):
    monkeypatch.setattr("lpk._memory.LARGE_DISK", 10 * MIB)
    experiment = convolutional(epochs=4)
    experiment.optimizer = lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.6)
    held = []
    experiment.loop = lambda loop: [
        (loop.step(batch), loop.tracker and held.append(loop.tracker._accountant.waiting_bytes()))
        for _ in range(4)
        for batch in loop.loader
    ]
    with pytest.warns(UserWarning) as caught:
        experiment.tracked(memory_budget=8 * MIB, spill_dir=tmp_path, quadrature="trapezoid")
    (message,) = [str(warning.message) for warning in caught]
    assert re.match(r"lpk expects to take up to \S+ MiB of memory and \S+ MiB of disk", message)
    assert message.endswith("use lpk.build_index.")
    expected = float(re.search(r"(\S+) MiB is for the steps that wait.*probe_groups", message)[1])
    assert max(held) / MIB == pytest.approx(expected, rel=0.1)


def test_a_small_run_is_not_warned_of():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert Experiment(optimizer=momentum).tracked().verify().passed


def test_an_audit_takes_less_memory_under_a_small_budget():
    layers = [part for _ in range(16) for part in (nn.Linear(32, 32), nn.Tanh())]
    data = {"data": (torch.randn(512, 32), torch.randint(3, (512,))), "batch_size": 512}
    experiment = Experiment(loop=lambda loop: plain_loop(loop, 1), model=nn.Sequential(*layers), **data)
    runs, gradients_at_calls = [], 16 * 512 * 32 * 4
    whole, grouped = (
        peak_bytes(lambda budget=budget: runs.append(experiment.tracked(probes=None, memory_budget=budget)))
        for budget in (None, MIB)
    )
    assert grouped < whole - 0.75 * gradients_at_calls and all(run._details.audits.steps == 1 for run in runs)


def test_a_twin_with_a_forward_of_its_own_does_not_wait_for_the_collector():
    model, twins = nn.Linear(4, 3), []
    model.forward = types.MethodType(
        lambda self, x: twins.append(weakref.ref(self)) or nn.Linear.forward(self, x), model
    )
    gc.disable()
    try:
        Sandbox(TrackedModel.of(model), cross_entropy).run(lambda own: own.module(torch.ones(4)).tolist())
        assert len(twins) == 1 and twins[0]() is None
    finally:
        gc.enable()


def test_a_state_in_smaller_blocks_resumes_under_a_larger_budget():
    experiment = Experiment(optimizer=momentum)
    run, loop = experiment.tracked(memory_budget=1), experiment.start()
    with lpk.Tracker(loop.model, loop.optimizer, loop.loss_fn, experiment.probes) as tracker:
        tracker.load_state_dict(experiment.last.tracker.state_dict())
    torch.testing.assert_close(tracker.result().contributions, run.contributions)
