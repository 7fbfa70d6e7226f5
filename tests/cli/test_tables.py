"""Tables as people save them, and samples that go by their rows."""

import csv
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_diabetes

import lpk
from lpk._cli.main import main
from lpk._cli.reading import tables

pytestmark = pytest.mark.usefixtures("few_flow_rows")

HEADER = "name,height,colour,kind"
ROWS = [f"n{i},{'' if i == 4 else 1.5 + i % 7 / 4},{('red', 'grün', '')[i % 3]},{'ab'[i % 7 > 3]}" for i in range(30)]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
QUICK = ("--steps", "3")


def read(content, **flags):
    Path("t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    usual = {"id": "name", "ignore": [], "separator": None, "decimal": ".", "skip_rows": 0, "missing": []}
    data = tables.read(Path("t.csv"), tables.Layout("kind", **usual | {"encoding": "utf-8"} | flags))
    return data.features(np.arange(30)).tolist(), data.targets.tolist(), data.names.tolist()


def test_a_clean_table():
    features, targets, names = read(CLEAN)
    assert features[:2] == [[1.5, 0, 0, 1], [1.75, 0, 1, 0]] and features[4] == [2.25, 0, 1, 0]
    assert targets[3:5] == ["a", "b"] and names[29] == "n29"


EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}, None),
        ("\n" + CLEAN.replace("\nn9", "\n\n,,,\nn9").replace(",", " , ") + "\n", {}, None),
        (CLEAN.replace(",", "\t").replace("\n", "\t\r"), {}, None),
        (CLEAN.replace("n4,,", "n4,N/A,"), {}, None),
        ("  \n" + CLEAN.replace(",", "\t").replace("height", "height, m"), {}, None),
        ("".join(f"{i - 1 if i else ''},{line}\n" for i, line in enumerate([HEADER, *ROWS])), {}, None),
        ("".join(f"{line},{f'{i}.03.2024' if i else 'day'}\n" for i, line in enumerate([HEADER, *ROWS])), {}, None),
        (EUROPEAN, {"decimal": ","}, "'height' has '1,5' in row 0.*--decimal ','"),
        ("Survey of 2024\n\n" + CLEAN, {"skip_rows": 1}, "--skip-rows"),
        ("Survey, 2024,,\n" + CLEAN, {"skip_rows": 1}, "no column 'kind'.*--skip-rows"),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}, "--encoding"),
        (CLEAN.replace("n4,,", "n4,?,"), {"missing": ["?"]}, r"'\?' in row 4.*--missing"),
    ],
)
def test_it_gives_the_same_as_a_clean_file_or_names_the_flag(content, flags, message):
    assert read(content, **flags) == read(CLEAN)
    if message:
        with pytest.raises(lpk.LPKError, match=message):
            read(content)


def test_a_missing_target_is_no_class():
    lines = [f"n{i},{i},{'?' if i % 3 == 0 else i}" for i in range(30)]
    with pytest.raises(lpk.LPKError, match="--missing"):
        read("\n".join(["name,height,kind", *lines]))
    Path("t.csv").write_text(CLEAN + "n30,1,red,NA\n")
    data = tables.read(Path("t.csv"), tables.Layout("kind", "name", [], None, ".", 0, "utf-8", []))
    assert data.usable.tolist() == list(range(30)) and "1 rows without a target" in data.remarks


@pytest.mark.usefixtures("blank_figures")
def test_the_first_line_says_what_was_done_and_the_report_has_the_names(verify):
    Path("t.tsv").write_text(CLEAN.replace(",", "\t").replace("n7\t", "=1+1\t") + "n30\t1\tred\t\n")
    result = verify("--data", "t.tsv", "--target", "kind", "--id", "name", "--held-out", "0", "--out", "out", *QUICK)
    for words in ("30 training and 0 held-out", "2 classes", "one-hot", "1 missing numbers", "1 rows without a target"):
        assert words in result["subject"]
    assert result["passed"] and result["checks"]["sgd"]["gap"] is None
    for _ in range(2):  # it may replace its own
        assert main(["report", "out/sgd.safetensors", "--csv", "scores.csv"]) == 0
    with open("scores.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["name"] for row in rows[6:9]] == ["n6", "'=1+1", "n8"] and rows[4]["label"] == "b"
    scores = lpk.influence.label_errors(lpk.load("out/sgd.safetensors"))
    assert [float(row["label_error_score"]) for row in rows] == scores.tolist()


def test_whole_numbers_that_are_amounts_are_regression(verify):
    x, y = load_diabetes(return_X_y=True)
    np.savez("diabetes.npz", x=x, y=y.astype(int))
    result = verify("--data", "diabetes.npz", "--samples", "40", *QUICK)
    assert result["passed"] and "10-64-1 " in result["subject"] and "--task classes" in result["subject"]
    assert "10-64-1 " not in verify("--data", "diabetes.npz", "--samples", "40", "--task", "classes", *QUICK)["subject"]


CORRUPTED = """
import torch, lpk
from torch.utils.data import DataLoader, TensorDataset
x = torch.randn(60, 3)
y = x.sum(1, keepdim=True).index_fill(0, torch.arange(3, 60, 10), 30)
data = TensorDataset(x, y)
def backward(samples):
    return torch.utils.data.default_collate(samples[::-1])
def make():
    return torch.nn.Linear(3, 1), lpk.losses.squared_error, {}
"""


@pytest.mark.parametrize(
    ("train", "samples"),
    [("(x, y)", 60), ("(x, y)", 40), ("data", 40), ("DataLoader(data, 7, shuffle=True, collate_fn=backward)", 60)],
)
@pytest.mark.usefixtures("blank_figures")
@pytest.mark.filterwarnings("ignore:Most samples were seen only once")
def test_a_report_blames_the_rows_that_were_corrupted(train, samples, verify, refusal):
    Path("mine.py").write_text(CORRUPTED.format(train))
    Path("names.txt").write_text("\n".join(f"line-{row}" for row in range(60)))
    verify("mine.py:make", "--out", "out", "--samples", str(samples), "--steps", "9", "--lr", "0.01")
    for name in ("sgd", "flow"):
        assert main(["report", f"out/{name}.safetensors", "--names", "names.txt", "--csv", f"{name}.csv"]) == 0
        with open(f"{name}.csv", encoding="utf-8-sig") as file:
            rows = sorted(csv.DictReader(file), key=lambda row: -float(row["label_error_score"]))
        assert all(int(row["sample"]) % 10 == 3 and row["name"] == f"line-{row['sample']}" for row in rows[:2])
        assert f"<td>{rows[0]['sample']}</td><td>{rows[0]['name']}</td>" in Path(f"out/{name}.html").read_text()
    run = lpk.load("out/sgd.safetensors")
    if samples == 40:
        drawn = sorted(int(row["sample"]) for row in rows)
        for table in (lpk.influence.harmful(run), lpk.influence.explain(run, 0).towards):
            assert table.to_numpy()["row"].tolist() == [drawn[key] for key in table.keys]
            assert f"{table.keys[0]} (row {drawn[table.keys[0]]})" in repr(table)
        found = lpk.influence.explain(run, 0).to_pandas()
        assert found["row"].tolist() == [drawn[key] for key in found["sample"]]
    else:
        scores = lpk.influence.label_errors(run)
        assert sorted(scores.topk(6).indices.tolist()) == list(range(3, 60, 10))


@pytest.mark.usefixtures("blank_figures")
def test_a_report_replaces_only_its_own_kind_of_file(tracked, refusal):
    tracked().save("run.safetensors"), tracked().save("other.safetensors"), Path("data.csv").write_text(CLEAN)
    assert "not an earlier page" in refusal("report", "run.safetensors", "--out", "other.safetensors")
    assert "not an earlier table" in refusal("report", "run.safetensors", "--csv", "data.csv")
    assert "too long" in refusal("report", "run.safetensors", "--out", "x" * 300 + ".html")
    assert lpk.load("other.safetensors").verify() and Path("data.csv").read_text() == CLEAN
    assert main(["report", "run.safetensors", "--out", "x" * 245 + ".html"]) == 0


def test_a_verdict_gives_its_real_reason(tracked, verify, capfd):
    tracked(steps=0).save("empty.safetensors")
    assert main(["verify", "empty.safetensors"]) == 1 and "FAILED: the run has no steps" in capfd.readouterr().out
    deep = "torch.nn.Sequential(torch.nn.Linear(3, 16), torch.nn.Linear(16, 1))"
    Path("mine.py").write_text(CORRUPTED.replace("torch.nn.Linear(3, 1)", deep).format("(x, 300 * y)"))
    assert verify("mine.py:make", "--steps", "12")["checks"]["sgd"]["passed"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert main(["verify", "mine.py:make", "--lr", "0.005", "--steps", "12", "--samples", "8"]) == 1
    assert "FAILED: tracking stopped early" in capfd.readouterr().out


def test_a_closed_pipe_ends_quietly(tracked):
    tracked().save("run.safetensors")
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(
        [sys.executable, "-m", "lpk", "verify", "run.safetensors"], stdout=writing, stderr=subprocess.PIPE
    )
    assert (done.returncode, done.stderr) == (141, b"")


def test_long_and_foreign_labels(tracked):
    run, labels = tracked(), ["猫", "狗", "x" * 1000]
    run.save("run.safetensors"), Path("labels.txt").write_text("\n".join(labels), "utf-8")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert main(["report", "run.safetensors", "--probe-labels", "labels.txt"]) == 0
    keys, places = lpk._run.selection.grouped([*map(str, range(20_000)), labels[2]], 20_001, "labels", "samples")
    assert keys.nbytes < 200_000 and keys[places[-1]] == labels[2] and torch.equal(places[:2], torch.tensor([0, 1]))
