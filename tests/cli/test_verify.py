import json
import math
import pickle
import subprocess
import sys
from pathlib import Path

import matplotlib.image
import pytest

import lpk
from lpk._cli import files
from lpk._cli.main import main


def test_the_built_in_check_agrees_with_the_runs_it_saves(verify, monkeypatch):
    monkeypatch.setattr("lpk._cli.verifying.label_checking.MOST_ROWS", 30)
    result = verify("--samples", "60", "--steps", "20", "--out", "new/folder")
    assert result["passed"]
    for name, rtol in (("flow", 1e-5), ("sgd", 1e-2)):
        run, check = lpk.load(f"new/folder/{name}.safetensors"), result["checks"][name]
        change = run.final_loss - run.initial_loss
        error = float((change - run.contributions.sum(1)).norm() / change.norm())
        assert check["relative_error"] == pytest.approx(error) and error <= check["rtol"] == rtol
        assert check["gap"] == pytest.approx(float(run.final_loss[60:].mean() - run.final_loss[:60].mean()))
        assert check["bound"] == run.bound().value > check["chord"]["value"] > check["gap"]
        assert run.history.time[-1] == pytest.approx(10) and change.mean() < -0.05
    flow, sgd = (lpk.load(path) for path in result["files"][1:])
    assert flow.fingerprints == sgd.fingerprints and "30 of the 1797 rows" in result["subject"]
    assert result["relative_error"] == max(check["relative_error"] for check in result["checks"].values())
    assert matplotlib.image.imread("new/folder/equivalence.png").shape[:2] == (660, 1100)


@pytest.mark.usefixtures("few_flow_rows")
def test_the_text_has_the_residuals_and_the_bound_beside_the_gap(capfd):
    assert main(["verify", "--samples", "20", "--steps", "2"]) == 0
    text = capfd.readouterr().out
    assert all(text.count(words) == 2 for words in ("Equivalence passed", "gap (path)", "gap (chord)", "Measured gap"))
    assert "20 training and 10 held-out samples, drawn at random from 1797" in text
    assert not list(Path().iterdir())


def test_a_saved_run_is_checked_again(verify, tracked):
    run = tracked()
    run.save("run")
    assert verify("run")["relative_error"] == run.verify().relative_error
    assert verify("run")["passed"] and not verify("run", "--rtol", "1e-6")["passed"]
    run.contributions[0, 0] += 1
    run.save("run")
    result = verify("run")
    assert not result["passed"] and "altered" in result["checks"]["saved"]["cause"]


def test_an_error_that_is_not_a_number_is_null(verify, tracked):
    run = tracked()
    run.contributions[0, 0] = math.nan
    run.save("run")
    result = verify("run")
    assert result["passed"] is False and result["relative_error"] is None


@pytest.mark.parametrize("command", ["verify", "report"])
def test_files_that_are_not_runs(refusal, tracked, monkeypatch, command):
    tracked().save("run")
    Path("cut").write_bytes(Path("run").read_bytes()[:-9])
    Path("pickled").write_bytes(pickle.dumps({"a": 1}))
    assert "does not exist" in refusal(command, "missing")
    assert "is not a file" in refusal(command, ".")
    assert "damaged" in refusal(command, "cut") and "damaged" in refusal(command, "pickled")
    monkeypatch.setattr(files, "MOST_RUN_BYTES", 1024)
    assert "the limit is 1.0 KiB" in refusal(command, "run")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required"),
        ("verify --nope", "--nope"),
        ("verify --rtol nan", "--rtol=nan"),
        ("verify --steps 0", "--steps=0"),
        ("verify --lr -1", "--lr=-1"),
        ("verify --out run", "Could not make the folder"),
        ("verify run", "no probes"),
        ("verify run --steps 3", "not trained again"),
        ("verify run --data a.npz", "only one"),
        ("verify a.npz", "--data a.npz"),
    ],
)
def test_bad_arguments(refusal, tracked, arguments, message):
    tracked(probes=0, steps=1).save("run")
    assert message in refusal(*arguments.split())


def test_the_module_runs_and_reports_bad_input_as_json():
    command = [sys.executable, "-m", "lpk", "verify", "--json", "--data", "missing.npz"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    message = "missing.npz does not exist; expected an .npz file."
    assert (done.returncode, done.stderr) == (2, f"lpk: {message}\n")
    assert json.loads(done.stdout) == {"passed": False, "relative_error": None, "error": message}
