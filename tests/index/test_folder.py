"""An index in a folder: opening it again, finishing it, and refusing it for anything else."""

import copy
import gc
import os
import shutil
import signal
import tempfile

import pytest
import torch
from safetensors import safe_open
from torch import nn

import lpk
from lpk._index import sharing
from tests import reference
from tests.index.problems import SMALL_BUDGET, Problem, assert_within_float16
from tests.models import cross_entropy, mlp
from tests.processes import FORK

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def shards(folder):
    return {path.name: path.stat().st_mtime_ns for path in sorted(folder.glob("lpk-shard-*"))}


def build_until_killed(problem, folder):
    def loss_fn(model, batch):
        if len(shards(folder)) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return cross_entropy(model, batch)

    problem.index(loss_fn=loss_fn, folder=folder, memory_budget=SMALL_BUDGET)


def test_a_killed_build_goes_on_from_its_last_shard_under_another_budget(tmp_path):
    problem = Problem.of()
    (process := FORK.Process(target=build_until_killed, args=(problem, tmp_path))).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and len(before := shards(tmp_path)) == 2
    assert_within_float16(problem.values(folder=tmp_path), problem.alignment())
    assert len(after := shards(tmp_path)) == 3 and before.items() < after.items()
    assert len(list(tmp_path.iterdir())) == 4
    with safe_open(tmp_path / "lpk-shard-000000.safetensors", "pt") as file:
        assert file.get_tensor("0").dtype == torch.float16 and file.get_tensor("0").shape == (12, 1024)


def test_it_opens_in_another_place_with_a_fresh_model_and_keeps_its_inverse(tmp_path, monkeypatch):
    problem = Problem.of()
    expected = problem.index(folder=tmp_path / "a" / "b").query(problem.probes, by="removal").values
    folder = shutil.move(tmp_path / "a", tmp_path / "c") / "b"
    monkeypatch.setattr("lpk._index.index.inverse_of", None), monkeypatch.setattr("lpk._index.filling._shard", None)
    opened = problem.index(model=mlp().double(), folder=str(folder))
    assert torch.equal(opened.query(problem.probes, by="removal").values, expected)


def relabelled(data, sample):
    labels = data[1].clone()
    labels[sample] = (labels[sample] + 1) % 3
    return data[0], labels


def test_another_model_data_set_or_setting_is_refused_and_nothing_is_lost(tmp_path):
    problem = Problem.of()
    problem.index(folder=tmp_path, memory_budget=SMALL_BUDGET)
    before, last = {path: path.read_bytes() for path in tmp_path.iterdir()}, problem.train[0][29, 0]
    for options, message in [
        ({"width": 4096}, "width=1024, and not 4096"),
        ({"seed": 1}, "seed=0, and not 1"),
        ({"parameters": ["0.*"]}, "differ in 2.bias, 2.weight"),
        ({"model": mlp(nn.ReLU).double()}, "another model or loss_fn"),
        ({"loss_fn": lambda model, batch: 1.01 * cross_entropy(model, batch)}, "another model or loss_fn"),
        (
            {"loss_fn": lambda model, batch: cross_entropy(model, batch) * (1 + (batch[0][:, 0] == last))},
            "sample 29 had",
        ),
        ({"checkpoints": problem.states[:1]}, "2 checkpoints, and not 1"),
        ({"checkpoints": problem.states[::-1]}, r"checkpoints\[0\] are not those"),
        ({"train": reference.take(problem.train, slice(29))}, "30 samples, and this one has 29"),
        ({"train": relabelled(problem.train, 0)}, "samples 0 to 15 differ"),
        ({"train": relabelled(problem.train, 29)}, "samples 24 to 29 differ"),
    ]:
        with pytest.raises(lpk.LPKError, match=message):
            problem.index(folder=tmp_path, **options)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_frozen_weights_that_only_the_model_has_must_stay(tmp_path):
    problem = Problem.of("lora")
    adapters = [{key: value for key, value in state.items() if "base" not in key} for state in problem.states]
    index = problem.index(checkpoints=adapters, folder=tmp_path)
    assert_within_float16(index.query(problem.probes).values, problem.alignment())
    problem.model.base.weight.data[0, 0] += 1e-6
    with pytest.raises(lpk.LPKError, match="base.weight changed after"):
        index.query(problem.probes)
    with pytest.raises(lpk.LPKError, match="another model: base.weight"):
        problem.index(checkpoints=adapters, folder=tmp_path)


def test_it_keeps_its_checkpoints_when_their_folder_grows_and_names_one_that_is_gone_or_changed(tmp_path):
    problem, options = Problem.of(), {"checkpoints": tmp_path, "folder": tmp_path}
    for step, state in zip((50, 100), problem.states, strict=True):
        torch.save(state, tmp_path / f"step-{step}.pt")
    index = problem.index(**options)
    torch.save(problem.model.state_dict(), tmp_path / "step-150.pt")
    assert_within_float16(problem.values(**options), problem.alignment())
    torch.save(problem.model.state_dict(), tmp_path / "step-100.pt")
    for message in ("step-100.pt are not those that were indexed", "step-100.pt does not exist.*save_total_limit"):
        for use in (lambda: index.query(problem.probes), lambda: problem.index(**options)):
            with pytest.raises(lpk.LPKError, match=message):
                use()
        (tmp_path / "step-100.pt").unlink(missing_ok=True)


def test_state_dicts_that_share_the_models_tensors_are_noticed():
    problem = Problem.of()
    with pytest.warns(UserWarning, match=r"same weights: checkpoints\[0\], checkpoints\[1\]"):
        index = problem.index(checkpoints=[problem.model.state_dict(), problem.model.state_dict()])
    problem.model.load_state_dict(problem.states[0])
    with pytest.raises(lpk.LPKError, match=r"checkpoints\[0\] are not those"):
        index.query(problem.probes)


@pytest.mark.parametrize("harm", ["flipped", "truncated", "swapped", "foreign"])
def test_a_shard_that_is_not_sound_is_refused_by_a_query_and_built_again_by_opening(harm, tmp_path):
    problem, options = Problem.of(), {"memory_budget": SMALL_BUDGET}
    index, _ = (
        problem.index(folder=tmp_path / name, seed=seed, **options) for name, seed in (("own", 0), ("other", 1))
    )
    expected, content = (
        index.query(problem.probes).values,
        (path := tmp_path / "own/lpk-shard-000001.safetensors").read_bytes(),
    )
    others = {"swapped": path.with_stem("lpk-shard-000000"), "foreign": tmp_path / "other" / path.name}
    damaged = {"flipped": content[:-9] + bytes([content[-9] ^ 1]) + content[-8:], "truncated": content[:999]}
    path.write_bytes(others[harm].read_bytes() if harm in others else damaged[harm])
    with pytest.raises(lpk.LPKError, match=path.name):
        index.query(problem.probes)
    with pytest.warns(UserWarning, match=f"{path.name}.*built again"):
        assert torch.equal(problem.values(folder=tmp_path / "own"), expected)


def test_the_disk_is_checked_before_any_gradient_is_taken(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=60_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr("lpk._index.filling._shard", None)
    for options in ({"folder": tmp_path / "new" / "index"}, {"memory_budget": 100_000}):
        with pytest.raises(lpk.LPKError, match="needs about 180.9 KiB of disk"):
            Problem.of().index(**options)
    assert not list(tmp_path.iterdir())


def test_without_a_folder_it_is_in_memory_or_past_the_budget_in_a_temporary_one(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    problem = Problem.of()
    assert "in memory" in repr(problem.index()) and not list(tmp_path.iterdir())
    scores = (index := problem.index(memory_budget=100_000)).query(problem.probes)
    assert len(list(tmp_path.glob("*/lpk-shard-*"))) == 10
    del index
    gc.collect()
    assert not list(tmp_path.iterdir())
    assert_within_float16(copy.copy(scores).values, problem.alignment())


def test_a_rank_whose_fellows_never_come_builds_their_shards_too(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setattr(sharing, "_SECONDS_TO_BEGIN", 0.05)
    problem = Problem.of()
    assert_within_float16(problem.values(folder=tmp_path), problem.alignment())
    assert len(times := shards(tmp_path)) == 3 and min(times, key=times.get) == "lpk-shard-000001.safetensors"
