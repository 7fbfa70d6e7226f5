"""What is saved comes back whole, and what is damaged is refused."""

import dataclasses
import multiprocessing
import os
import random
import signal

import pytest
import safetensors
import safetensors.torch
import torch

import lpk
from lpk._storage import files
from tests.comparing import assert_same
from tests.models import cross_entropy, mlp
from tests.training import Experiment, adam


@pytest.fixture
def run():
    return Experiment(optimizer=adam).tracked(kernel="history")


@pytest.mark.parametrize("kind", ["steps", "no probes", "no steps", "flow"])
def test_a_saved_run_comes_back_whole(run, kind, tmp_path):
    if kind == "flow":
        run = lpk.gradient_flow(mlp().double(), cross_entropy, Experiment().probes, times=[0, 1])
    elif kind != "steps":
        run = Experiment().tracked(probes=None) if kind == "no probes" else Experiment(loop=lambda _: None).tracked()
    run.save(tmp_path / "run")
    assert_same(run, loaded := lpk.load(str(tmp_path / "run")))
    assert repr(loaded) == repr(run) and os.listdir(tmp_path) == ["run"]


def test_files_that_are_not_runs_are_named(run, tmp_path):
    run.save(path := tmp_path / "run")
    content, tensors = path.read_bytes(), safetensors.torch.load_file(path)
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    torch.save(run, tmp_path / "pickle")
    for damaged, message in [
        (content[:-9], "truncated"),
        (b"", "truncated"),
        ((tmp_path / "pickle").read_bytes(), "not an lpk run"),
        (safetensors.torch.save(tensors), "safetensors file, but not an lpk run"),
        (safetensors.torch.save(tensors, metadata | {"version": "99"}), "version 99.*Upgrade"),
        (safetensors.torch.save(tensors | {"0": torch.zeros(99)}, metadata), "checksum"),
        (safetensors.torch.save(tensors, metadata | {"content": '{"@type": "os"}'}), "damaged"),
    ]:
        (tmp_path / "damaged").write_bytes(damaged)
        with pytest.raises(lpk.LPKError, match=message):
            lpk.load(tmp_path / "damaged")
    for part in ({"kernel": torch.ones(3)}, {"_details": dataclasses.replace(run._details, notes=None)}):
        dataclasses.replace(run, **part).save(path)
        with pytest.raises(lpk.LPKError, match="damaged"):
            lpk.load(path)
    with pytest.raises(lpk.LPKError, match="does not exist"):
        lpk.load(tmp_path / "missing")
    with pytest.raises(lpk.LPKError, match="Could not write"):
        run.save(tmp_path / "missing" / "run")


def test_a_process_killed_while_saving_leaves_the_old_file(run, tmp_path):
    def save_and_die():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        dataclasses.replace(run, kernel=None).save(tmp_path / "run")

    run.save(tmp_path / "run")
    process = multiprocessing.get_context("fork").Process(target=save_and_die)
    process.start(), process.join()
    assert process.exitcode == -signal.SIGKILL
    assert_same(run, lpk.load(tmp_path / "run"))
    assert len(list(tmp_path.iterdir())) == 2
    run.save(tmp_path / "run")
    assert list(tmp_path.iterdir()) == [tmp_path / "run"]


def test_a_flipped_bit_is_refused_or_changes_nothing(tmp_path):
    experiment = Experiment(optimizer=adam, samples=4)
    run = experiment.tracked(record=tmp_path)
    run.save(tmp_path / "run")

    def replayed():
        return lpk.replay(tmp_path, mlp().double(), cross_entropy, experiment.probes, progress=False)

    readers = {"run": lambda: lpk.load(tmp_path / "run"), "start.safetensors": replayed}
    for name, read in (readers | {"steps-00000001.lpk": replayed}).items():
        content, expected, refused = (tmp_path / name).read_bytes(), read(), 0
        for bit in random.Random(0).sample(range(8 * len(content)), 60):
            damaged = bytearray(content)
            damaged[bit // 8] ^= 1 << bit % 8
            (tmp_path / name).write_bytes(damaged)
            try:
                assert_same(read(), expected)
            except lpk.LPKError:
                refused += 1
        (tmp_path / name).write_bytes(content)
        assert refused > 55

    state = experiment.last.tracker.state_dict()
    state["ranks"][0]["accounts"]["snapshot"]["weights"]["0.bias"].view(torch.uint8)[0] ^= 1
    with pytest.raises(lpk.LPKError, match="checksum"):
        experiment.last.tracker.load_state_dict(state)


@pytest.mark.parametrize("count", [0, 5000])
def test_the_header_of_a_file_does_not_grow_with_its_tensors(count, tmp_path):
    tensors = [torch.full((number % 3,), number) for number in range(count)]
    files.write(tmp_path / "state", "tracker state", tensors)
    assert int.from_bytes((tmp_path / "state").read_bytes()[:8], "little") < 300
    torch.testing.assert_close(files.read(tmp_path / "state", "tracker state"), tensors)
