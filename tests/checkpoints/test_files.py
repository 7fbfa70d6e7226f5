"""Checkpoints on disk: their formats, and their order in a folder."""

import argparse
import json
import os

import pytest
import safetensors.torch
import torch

import lpk
from lpk._checkpoints.folders import checkpoints_in
from tests.index.problems import Problem

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def in_shards(state, path):
    path.mkdir()
    files = {key: f"model-0000{1 + key.startswith('2')}-of-00002.safetensors" for key in state}
    for name in set(files.values()):
        safetensors.torch.save_file({key: state[key] for key in state if files[key] == name}, path / name)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (path / "training_args.bin").write_bytes(b"never read")


def alone_in_a_folder(state, path):
    path.mkdir()
    torch.save(state, path / "weights.pt"), torch.save({}, path / "optimizer.pt")


SAVERS = {
    "epoch {}.pt": torch.save,
    "{}.PTH": lambda state, path: torch.save({"model_state_dict": state, "loss": 0.1}, path),
    "resnet18_{}.pth.tar": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "step-{}.safetensors": safetensors.torch.save_file,
    "checkpoint-{}": in_shards,
    "iter_{}": alone_in_a_folder,
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_format_gives_what_its_state_dicts_do(name, tmp_path, monkeypatch):
    problem, paths = Problem.of(samples=4), [tmp_path / name.format(step) for step in (50, 100)]
    for state, path in zip(problem.states, paths, strict=True):
        SAVERS[name](state, path)
    (tmp_path / "notes.txt").touch(), (tmp_path / "runs").mkdir(), (tmp_path / f"._{paths[0].name}").touch()
    expected = problem.values()
    assert torch.equal(problem.values(checkpoints=map(str, paths)), expected)
    assert torch.equal(problem.values(checkpoints=paths[1]), problem.values(checkpoints=problem.states[1]))
    monkeypatch.chdir(tmp_path)
    index = problem.index(checkpoints=".")
    monkeypatch.chdir(tmp_path / "runs")
    assert torch.equal(index.query(problem.probes).values, expected)


def found_among(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True), (folder / name).touch()
    return " ".join(path.name for path in checkpoints_in(folder))


@pytest.mark.parametrize(
    "names",
    [
        "loss0.9-epoch2.pt loss0.35-epoch10.pt",
        "ep1_step900.pt ep2_step100.pt ep10_step50.pt",
        "gpt2-v3-999.bin gpt2-v3-1000.bin",
        "lr1e-3_ckpt_9.pt lr1e-3_ckpt_11.pt",
        "only.pt",
        "ckpt_20261231_200.tar ckpt_20261231_1000.tar",
        "weights.02-0.53.pt weights.10-0.21.pt",
    ],
)
def test_names_are_ordered_by_their_step(names, tmp_path):
    assert found_among(tmp_path, f"{names} optimizer_5.pt scheduler.pt rng_state_0.pth") == names


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("best.pt last.pt", "one order of steps: best.pt, last.pt"),
        ("model_1.pt model_2.pt ema_1.pt ema_2.pt", "one order of steps: ema_1.pt, model_1.pt"),
        ("acc0.91.pt acc0.93.pt", "one order"),
        ("seed1_epoch1.pt seed2_epoch1.pt", "one order"),
        ("run1_epoch10.pt run1_epoch20.pt run2_epoch5.pt", "one order"),
        ("checkpoint_2.31.pt checkpoint_1.20.pt", "one order"),
        ("seed0.pt seed1.pt", "one order"),
        ("final.pt checkpoints/1.pt checkpoints/2.pt", "one order of steps: checkpoints, final.pt"),
        ("version_0/a.ckpt version_1/a.ckpt", "one order"),
        ("1_5.pt 2_3.pt", "one order"),
        ("notes.txt", "holds no checkpoint"),
    ],
)
def test_a_folder_without_one_order_is_refused(names, message, tmp_path):
    with pytest.raises(lpk.LPKError, match=message):
        found_among(tmp_path, names)


@pytest.mark.parametrize(
    ("names", "taken", "left_out"),
    [
        ("resnet18_1.pt resnet18_2.pt resnet18_best.pt", "resnet18_1.pt resnet18_2.pt", "resnet18_best.pt"),
        ("model_9.pt model_10.pt best_epoch2.pt", "model_9.pt model_10.pt", "best_epoch2.pt"),
        ("model.safetensors model_1.safetensors 2_Dense/model.safetensors", "run", "2_Dense"),
        ("model.safetensors checkpoints/checkpoint_0/model.safetensors", "run", "checkpoints"),
    ],
)
def test_weights_that_are_left_out_are_named(names, taken, left_out, tmp_path):
    with pytest.warns(UserWarning, match=f"Left out {left_out}:"):
        assert found_among(tmp_path / "run", names) == taken


def test_a_step_with_two_files_of_weights_is_refused_and_not_passed_over(tmp_path):
    assert found_among(tmp_path, "step-1/a.pt step-1/rng.pt step-2/a.pt step-3/a.pt step-3/ema.pt").endswith("step-3")
    with pytest.raises(lpk.LPKError, match="step-3 does not hold exactly one checkpoint: it has a.pt, ema.pt"):
        Problem.of().index(checkpoints=[tmp_path / "step-3"])


def test_of_many_eight_are_taken_and_named_and_so_is_what_is_left_out(tmp_path):
    with pytest.warns(UserWarning) as warned:
        found = found_among(tmp_path, " ".join(f"{step}.pt" for step in range(1, 21)) + " best.pt")
    assert found == "2.pt 5.pt 7.pt 10.pt 12.pt 15.pt 17.pt 20.pt"
    assert "Left out best.pt" in str(warned[0].message) and found.replace(" ", ", ") in str(warned[1].message)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.makedirs, (str(self.path),)


def test_nothing_is_unpickled_and_the_remedy_works(tmp_path):
    problem, path = Problem.of(samples=4), tmp_path / "model.pt"
    torch.save({"model": problem.states[0], "more": MakesAFolder(tmp_path / "ran")}, path)
    with pytest.raises(lpk.LPKError, match="pass a function that loads it"):
        problem.index(checkpoints=[path])
    assert not (tmp_path / "ran").exists()
    torch.save({"model": problem.states[0], "args": argparse.Namespace()}, path)
    with pytest.raises(lpk.LPKError, match="holds a argparse.Namespace") as refusal:
        problem.index(checkpoints=[path])
    remedy = eval(str(refusal.value).partition("loads it: ")[2])
    assert torch.equal(problem.values(checkpoints=[remedy]), problem.values(checkpoints=problem.states[:1]))


@pytest.mark.parametrize("name", ["epoch {}.pt", "step-{}.safetensors", "checkpoint-{}"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_file_that_was_cut_short_is_named(name, kept, tmp_path):
    problem = Problem.of(samples=4)
    SAVERS[name](problem.states[0], path := tmp_path / name.format(1))
    file = next(path.glob("model-*")) if path.is_dir() else path
    os.truncate(file, int(kept * file.stat().st_size))
    with pytest.raises(lpk.LPKError, match=f"{path.name}.* (cannot be read|is damaged)"):
        problem.index(checkpoints=tmp_path)
