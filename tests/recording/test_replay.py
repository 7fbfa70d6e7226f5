import errno
import multiprocessing
import os
import signal

import pytest
import torch
from torch import nn

import lpk
from tests import reference
from tests.comparing import assert_same_ledger
from tests.models import CASES, cross_entropy, mlp
from tests.training import Experiment, adam, plain_loop, sgd


def augmented_and_clipped(loop):
    for batch in (batch for _ in range(2) for batch in loop.loader):
        if not isinstance(batch, dict):
            batch[0] = batch[0] + 0.1 * torch.randn_like(batch[0])
        loop.optimizer.zero_grad()
        loop.weighted(batch).backward()
        nn.utils.clip_grad_value_(loop.model.parameters(), 0.1)
        loop.optimizer.step()


@pytest.mark.parametrize(
    ("name", "optimizer"), [("dropout", sgd), ("batch_norm", adam), ("lora", adam), ("gru", sgd), ("gpt2", adam)]
)
def test_a_replay_is_the_live_ledger_and_leaves_the_model_alone(name, optimizer, tmp_path):
    experiment = Experiment(name, augmented_and_clipped, optimizer)
    experiment.tracked(probes=None, record=tmp_path)
    model = CASES[name].model().requires_grad_(False)  # with weights of its own
    state = {key: value.clone() for key, value in model.state_dict().items()}
    replayed = lpk.replay(tmp_path, model, experiment.loss_fn, experiment.probes)
    assert replayed.verify().passed
    assert_same_ledger(replayed, experiment.tracked())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.training and not any(parameter.requires_grad for parameter in model.parameters())


def test_parameters_that_join_or_are_edited_are_replayed(tmp_path):
    def loop(loop):
        plain_loop(loop, 1)
        loop.model[0].weight.requires_grad_()
        loop.model[0].bias.data += 0.1
        plain_loop(loop, 1)
        loop.model[0].bias = nn.Parameter(loop.model[0].bias + 0.1, requires_grad=False)
        plain_loop(loop, 1)

    model = mlp().double()
    model[0].requires_grad_(False)
    experiment = Experiment(loop=loop, optimizer=adam, model=model)
    live = experiment.tracked(record=tmp_path)
    assert_same_ledger(lpk.replay(tmp_path, mlp().double(), cross_entropy, experiment.probes), live)


def test_after_a_kill_in_another_process_every_completed_step_opens(tmp_path):
    experiment = Experiment(optimizer=adam)

    def train_and_die():
        calls = iter(range(99))
        os.fsync = lambda _: next(calls) == 3 and os.kill(os.getpid(), signal.SIGKILL)
        experiment.tracked(probes=None, record=tmp_path)

    process = multiprocessing.get_context("fork").Process(target=train_and_die)
    process.start(), process.join()
    assert process.exitcode == -signal.SIGKILL
    experiment.loop = lambda loop: plain_loop(loop, 1)
    assert_same_ledger(lpk.replay(tmp_path, mlp().double(), cross_entropy, experiment.probes), experiment.tracked())


def test_a_full_disk_ends_the_recording_and_nothing_else(tmp_path, monkeypatch):
    calls = iter(range(99))

    def fsync(_):
        if next(calls) > 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    experiment = Experiment()
    with pytest.warns(UserWarning, match="after 2 steps.*No space"):
        live = experiment.tracked(record=tmp_path)
    assert live.verify().passed and len(live.history.time) == 6 and "No space" in live.stopped
    replayed = lpk.replay(tmp_path, mlp().double(), cross_entropy, experiment.probes)
    assert replayed.verify().passed and len(replayed.history.time) == 2
    assert "cut short after 2 steps" in replayed.stopped and "cut short" in repr(replayed)
    assert not list(tmp_path.glob("*.partial"))


def test_a_recording_is_overwritten_only_when_asked(tmp_path):
    experiment = Experiment()
    (tmp_path / "notes.txt").write_text("mine")
    experiment.tracked(record=tmp_path)
    with pytest.raises(lpk.LPKError, match="holds a recording"):
        experiment.tracked(record=tmp_path)
    with pytest.raises(lpk.LPKError, match="needs load_state_dict"):
        experiment.tracked(record=tmp_path, if_recorded="resume")
    experiment.loop = lambda loop: plain_loop(loop, 1)
    live = experiment.tracked(record=tmp_path, if_recorded="overwrite")
    assert_same_ledger(lpk.replay(tmp_path, mlp().double(), cross_entropy, experiment.probes), live)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_resumed_recording_drops_the_abandoned_steps(tmp_path):
    saved = []

    def first(loop):
        plain_loop(loop, 1)
        if loop.tracker:
            saved.extend([loop.tracker.state_dict(), reference.flat(loop.model.parameters())])
        plain_loop(loop, 2)

    experiment = Experiment(loop=first)
    experiment.tracked(record=tmp_path)
    loop, options = experiment.start(), {"record": tmp_path, "if_recorded": "resume"}
    with lpk.Tracker(loop.model, loop.optimizer, loop.loss_fn, experiment.probes, **options) as tracker:
        nn.utils.vector_to_parameters(saved[1], loop.model.parameters())
        tracker.load_state_dict(saved[0])
        loop.loader = tracker.watch(loop.loader)
        plain_loop(loop, 1)
    assert tracker.result().verify().passed
    assert_same_ledger(lpk.replay(tmp_path, mlp().double(), cross_entropy, experiment.probes), tracker.result())


def test_another_model_or_a_folder_without_a_recording_is_refused(tmp_path):
    experiment = Experiment()
    experiment.tracked(record=tmp_path / "run")

    def refused(message, model=None, path=tmp_path / "run"):
        with pytest.raises(lpk.LPKError, match=message):
            lpk.replay(path, model or mlp().double(), cross_entropy, experiment.probes)

    refused("computes something else", mlp(nn.ReLU).double())
    refused(r"0.weight is \(8, 4\)", CASES["dropout"].model())
    refused("float32 here", mlp())
    refused("holds no recording", path=tmp_path)
