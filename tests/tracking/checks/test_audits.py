"""Bugs planted in the way rows are given to samples. The totals survive them all."""

import itertools

import pytest
import torch
from torch import nn

import lpk
from lpk._gradients.rows.layouts import Blocks, Labelled
from lpk._tracking.capture.row_finder import RowFinder
from lpk._tracking.checks.audit import audit, is_audited
from tests.models import cross_entropy, mlp
from tests.training import Experiment, plain_loop


def two_rows_swapped(owners):
    owners[[0, -1]] = owners[[-1, 0]]
    return owners


def off_by_one(owners):
    return owners.roll(1)


def plant(monkeypatch, bug, parameter, when=lambda: True):
    found = RowFinder.rows

    def rows(finder, origins):
        result = found(finder, origins)
        for output, right in result.items():
            if parameter in output.key.parameters and when():
                assert isinstance(right, Blocks)
                shape = output.shape[:-1] if right.axis < len(output.shape) - 1 else output.shape
                stride = right.stride(output.shape) // output.shape[-1]
                owners = torch.arange(shape.numel()) // stride % right.size
                result[output] = Labelled(bug(owners).view(shape), right.size)
        return result

    monkeypatch.setattr(RowFinder, "rows", rows)


@pytest.mark.parametrize("bug", [two_rows_swapped, off_by_one])
@pytest.mark.parametrize(
    ("case", "parameter"),
    [
        ("mlp", "0.weight"),
        ("dropout", "0.weight"),
        ("batch_norm", "4.weight"),
        ("time_major", "inner.weight"),
        ("reentrant_checkpoint", "inner.0.weight"),
        ("gpt2", "transformer.h.0.mlp.c_fc.weight"),
    ],
)
def test_a_planted_bug_fails_the_first_audit(bug, case, parameter, monkeypatch):
    plant(monkeypatch, bug, parameter)
    verification = Experiment(case, lambda loop: plain_loop(loop, 1), samples=4).tracked().verify()
    assert verification.relative_error < 1e-2 and not verification.passed
    assert "audit of step 1 failed" in verification.cause and parameter.removesuffix("weight") in verification.cause


def test_rows_that_are_only_written_down_differently_pass(monkeypatch):
    plant(monkeypatch, lambda owners: owners, "inner.weight")
    verification = Experiment("time_major").tracked().verify()
    assert verification.passed and "audited in 3 of 6 steps" in str(verification)


def test_a_bug_that_starts_late_fails_the_next_audit_and_stays_with_the_run(monkeypatch, tmp_path):
    first, steps = next(step for step in range(20, 1000) if is_audited(step)), []

    def loop(loop):
        for _ in range(first + 1):
            steps.append(None)
            plain_loop(loop, 1)

    plant(monkeypatch, two_rows_swapped, "2.weight", lambda: len(steps) >= 20)
    experiment = Experiment(loop=loop, samples=4)
    experiment.tracked(record=tmp_path).save(tmp_path / "run")
    resumed = experiment.start()
    with lpk.Tracker(resumed.model, resumed.optimizer, resumed.loss_fn, experiment.probes) as tracker:
        tracker.load_state_dict(experiment.last.tracker.state_dict())
    replayed = lpk.replay(tmp_path, mlp().double(), cross_entropy, experiment.probes)
    for run in (lpk.load(tmp_path / "run"), tracker.result(), replayed):
        assert f"audit of step {first} failed" in run.verify().cause and "audit" in run.notes[0]
        assert run.verify().audited_steps == sum(map(is_audited, range(1, first + 2)))


def test_a_bug_that_comes_and_goes_between_audits_is_missed(monkeypatch):
    steps = []
    plant(monkeypatch, off_by_one, "0.weight", lambda: steps.append(None) or len(steps) == 5)
    assert not is_audited(5) and Experiment().tracked().verify().passed and len(steps) == 6


def test_a_small_share_of_a_long_run_is_audited():
    audited = [step for step in range(1, 20_000) if is_audited(step)]
    assert audited[:3] == [1, 2, 3] and 250 < len(audited) < 400 and len({step % 16 for step in audited}) == 16


@pytest.mark.parametrize("error", [MemoryError, KeyError])
def test_an_audit_that_raises_is_noted_and_its_step_does_not_count(error, monkeypatch):
    def loop(loop):  # two batches a step
        for _ in range(3):
            loop.optimizer.zero_grad()
            for batch in loop.loader:
                loop.weighted(batch).backward()
            loop.optimizer.step()

    def raising_once(*args):
        if next(calls) == 3:
            raise error
        return audit(*args)

    calls = itertools.count()
    monkeypatch.setattr("lpk._tracking.capture.backward_pass.audit", raising_once)
    run = Experiment(loop=loop, samples=8).tracked()
    assert run.verify().passed and run.verify().audited_steps == 2 and run.stopped is None
    assert len(run.notes) == 1 and "audit of step 2 raised an error" in run.notes[0]


def deep_in_bfloat16(samples):
    """A network that magnifies rounding, for one step."""

    def loop(loop):
        batch = next(iter(loop.loader))
        with torch.autocast("cpu", torch.bfloat16):
            loss = loop.weighted(batch)
        loss.backward(), loop.optimizer.step()

    layers = [part for _ in range(12) for part in (nn.Linear(16, 16), nn.LayerNorm(16), nn.Tanh())]
    for linear in layers[::3]:
        nn.init.normal_(linear.weight)
    data = {"data": (torch.randn(samples, 16), torch.randint(3, (samples,))), "batch_size": samples}
    return Experiment(loop=loop, model=nn.Sequential(*layers, nn.Linear(16, 3)), **data)


def test_an_audit_in_bfloat16_passes_and_catches_every_swap(monkeypatch):
    experiment = deep_in_bfloat16(6)
    assert not experiment.tracked(probes=None).notes
    for pair in map(list, itertools.combinations(range(6), 2)):
        with monkeypatch.context() as patch:
            plant(
                patch, lambda owners, pair=pair: owners.index_put([torch.tensor(pair)], owners[pair[::-1]]), "0.weight"
            )
            assert "audit of step 1 failed" in experiment.tracked(probes=None).notes[0], pair


@pytest.mark.parametrize("parameter", ["0.weight", "2.weight"])
def test_an_audit_in_groups_leaves_no_parameter_out(parameter, monkeypatch):
    plant(monkeypatch, two_rows_swapped, parameter)
    run = Experiment(loop=lambda loop: plain_loop(loop, 1), samples=4).tracked(probes=None, memory_budget=1)
    assert f"shares of {parameter.removesuffix('weight')}" in run.notes[0]
