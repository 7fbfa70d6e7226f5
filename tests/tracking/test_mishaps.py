"""Memory, disk and surroundings that fail or change. `Experiment.tracked` checks that training does not."""

import contextlib
import os
import resource
import signal
import subprocess
import sys

import pytest
import torch
from torch import nn

import lpk
from tests import reference
from tests.comparing import assert_same_ledger
from tests.models import Net, cross_entropy, floats, mlp
from tests.training import Experiment, adam, plain_loop


@contextlib.contextmanager
def files_of_at_most(size):
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def replayed(folder, experiment, model=None):
    return lpk.replay(folder, model or mlp().double(), cross_entropy, experiment.probes)


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (torch.OutOfMemoryError(), "ran out of memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "ran out of memory"),
        (KeyError("odd"), "KeyError: 'odd'"),
    ],
)
def test_a_probe_pass_that_fails_keeps_the_steps_before_it(error, reason):
    experiment = Experiment(optimizer=adam, samples=16)

    def loss_fn(model, batch):
        if len(batch[0]) == 3 and any(state["step"] >= 3 for state in experiment.last.optimizer.state.values()):
            raise error
        return cross_entropy(model, batch[:2])

    experiment.loss_fn = loss_fn
    with pytest.warns(UserWarning) as caught:
        run = experiment.tracked()
    assert len(caught) == 1 and run.stopped.startswith("At step 3") and reason in run.stopped
    assert run.times_seen.sum() == 8 and run.verify().relative_error < 1e-2 and not run.verify()


def accumulated(loop):
    for epoch in range(3):
        loop.optimizer.zero_grad()
        for batch in list(loop.loader)[: 1 if epoch < 2 else None]:
            loop.weighted(batch).backward()
        loop.optimizer.step()


@pytest.mark.parametrize(
    ("loop", "optimizer"), [(accumulated, torch.optim.SGD), (lambda loop: plain_loop(loop, 9), adam)]
)
def test_a_spill_that_fails_keeps_the_steps_before_it(loop, optimizer, tmp_path):
    experiment = Experiment(loop=loop, optimizer=optimizer, samples=160)
    with files_of_at_most(20_000), pytest.warns(UserWarning, match="disk failed.*spill_dir") as caught:
        run = experiment.tracked(memory_budget=30_000, spill_dir=tmp_path)
    assert len(caught) == 1 and len(run.history.time) > 1 and run.verify().relative_error < 1e-2


@pytest.mark.parametrize("limit", [200, 3000])
def test_an_overwrite_that_fails_keeps_the_old_recording(limit, tmp_path):
    experiment = Experiment()
    old = experiment.tracked(record=tmp_path)
    names = sorted(os.listdir(tmp_path))
    with files_of_at_most(limit), pytest.warns(UserWarning, match="stopped recording"):
        assert experiment.tracked(record=tmp_path, if_recorded="overwrite").verify().passed
    assert_same_ledger(run := replayed(tmp_path, experiment), old)
    assert run.stopped is None and sorted(os.listdir(tmp_path)) == names


def test_a_recording_and_a_spill_go_on_after_chdir(tmp_path, monkeypatch):
    def loop(loop):
        plain_loop(loop, 1)
        os.chdir("/")
        plain_loop(loop, 1)

    monkeypatch.chdir(tmp_path), os.mkdir("spill")
    experiment = Experiment(loop=loop, optimizer=adam)
    live = experiment.tracked(record="steps", spill_dir="spill", memory_budget=30_000)
    assert live.stopped is None
    assert_same_ledger(replayed(tmp_path / "steps", experiment), live)


def test_two_trackers_cannot_write_in_one_folder(tmp_path):
    def tracker(**options):
        model = mlp()
        return lpk.Tracker(model, adam(model.parameters()), cross_entropy, record=tmp_path, **options)

    script = "import sys, filelock; filelock.FileLock(sys.argv[1]).acquire(blocking=False)"
    with tracker():
        for choice in ("refuse", "overwrite", "resume"):
            with pytest.raises(lpk.LPKError, match="Another tracker is recording"):
                tracker(if_recorded=choice)
        [lock] = tmp_path.iterdir()
        assert b"Timeout" in subprocess.run([sys.executable, "-c", script, lock], capture_output=True).stderr
    tracker().close()
    assert not os.listdir(tmp_path)


def test_a_recording_that_was_left_open_can_be_overwritten(tmp_path):
    experiment = Experiment()
    loop = experiment.start()
    with lpk.Tracker(loop.model, loop.optimizer, loop.loss_fn, record=tmp_path) as old:
        loop.loader = old.watch(loop.loader)
        plain_loop(loop, 1)
        assert "not closed yet" in replayed(tmp_path, experiment).stopped
        live = experiment.tracked(record=tmp_path, if_recorded="overwrite")
        with pytest.warns(UserWarning, match="newer tracker has taken over"):
            plain_loop(loop, 1)
    assert_same_ledger(replayed(tmp_path, experiment), live)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_sparse_buffer(layout, tmp_path):
    def model():
        made = Net(lambda m, x: m.net((m.mix @ x.T).T), net=mlp().double())
        made.register_buffer("mix", torch.eye(4, dtype=torch.float64).roll(1, 0).to_sparse(layout=layout))
        return made

    runs, batch = [], floats(4)(4)
    for sparse in (True, False):
        torch.manual_seed(0)
        trained = model()
        trained.mix = trained.mix if sparse else trained.mix.to_dense()
        optimizer, options = adam(trained.parameters()), {"record": tmp_path / str(sparse)}
        with lpk.Tracker(trained, optimizer, cross_entropy, batch, **options) as tracker:
            tracker.observe(batch, range(4))
            cross_entropy(trained, batch).mean().backward()
            optimizer.step()
        with lpk.Tracker(trained, optimizer, cross_entropy, batch) as resumed:
            resumed.load_state_dict(tracker.state_dict())
        runs.append(resumed.result())
    runs.append(lpk.replay(tmp_path / "True", model(), cross_entropy, batch))
    assert all(reference.relative_error(run.contributions, runs[1].contributions) < 1e-12 for run in runs)
    assert not runs[0].notes


def test_a_default_device_that_is_not_the_models(tmp_path):
    model, batch = nn.Sequential(nn.Linear(4, 5), nn.PReLU(), nn.Linear(5, 3)).double(), floats(4)(6)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    with torch.device("meta"):
        with lpk.Tracker(model, optimizer, cross_entropy, batch, probe_groups=[0, 1] * 3, record=tmp_path) as tracker:
            tracker.observe(batch, range(6))
            cross_entropy(model, batch).mean().backward()
            optimizer.step()
            tracker.result().save(tmp_path / "run")
        runs = [lpk.load(tmp_path / "run"), lpk.replay(tmp_path, model, cross_entropy, batch)]
        runs.append(lpk.gradient_flow(model, cross_entropy, batch, times=[0, 0.01], batch_size=3))
        assert all(run.verify(1e-2).passed and run.stopped is None and "passed" in repr(run) for run in runs)
        assert len(lpk.influence.core_set(runs[0], 1 / 3, labels=batch[1])) == 2
        assert lpk.loss_tangent_kernel(model, cross_entropy, batch).isfinite().all()
