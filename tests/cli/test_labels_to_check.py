"""The list of suspect labels: how good it is, what it covers, and how a report shows and writes it."""

import csv
import json
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_wine
from sklearn.metrics import roc_auc_score

import lpk
from lpk._cli.main import main
from lpk._cli.verifying import label_checking, network
from lpk._run.figures import Source, details_of
from lpk._run.label_check import LabelCheck

QUICK = ("--steps", "1", "--samples", "8")


@pytest.fixture
def few_trees(monkeypatch):
    monkeypatch.setattr("lpk._cli.verifying.out_of_fold._TREES", 8)


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr("lpk._cli.reporting.report.figure", lambda *_: "")


def checked(x, y, task="classes", **fields):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return label_checking.check_labels(network.Data("data", lambda rows: x[rows], np.asarray(y), **fields), task)


def listed(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.usefixtures("few_flow_rows", "blank_figures", "no_figures")
def test_flipped_labels_lead_the_list_of_a_whole_table(verify, capfd):
    (x, true), wrong = load_wine(return_X_y=True), np.arange(178) % 10 == 3
    given = np.where(wrong, (true + 1 + np.arange(178) // 10 % 2) % 3, true)
    lines = [f"w{row},{'abc'[given[row]]},{','.join(map(str, x[row]))}" for row in range(178)]
    Path("t.csv").write_text("\n".join([f"id,y,{','.join('ABCDEFGHIJKLM')}", *lines, "w178,,1"]))
    table = ("--data", "t.csv", "--target", "y", "--id", "id", *QUICK)
    plain, saved = verify(*table), verify(*table, "--out", "out")
    assert plain["checks"] == saved["checks"] and "Labels" not in plain["subject"]
    assert main(["report", "out/sgd.safetensors"]) == 0 and "sgd-labels.csv" in capfd.readouterr().out

    found = listed("out/sgd-labels.csv")
    rows, scores = [int(line["row"]) for line in found], [float(line["score"]) for line in found]
    assert sorted(rows) == list(range(178)) and scores == sorted(scores, reverse=True)
    assert roc_auc_score(wrong[rows], scores) >= 0.97
    page = Path("out/sgd.html").read_text("utf-8")
    assert all("all 178 rows that have one" in text for text in (page, saved["subject"]))
    for row, line in zip(rows[:10], found, strict=False):
        cells = [str(row), f"w{row}", "abc"[given[row]], "abc"[true[row]]]
        assert [*line.values()][:4] == cells and "</td><td>".join(cells) in page


def test_classes_that_no_line_separates_in_heavy_tailed_columns(few_trees):
    x, wrong = np.random.default_rng(0).uniform(-1, 1, (600, 2)), np.arange(600) % 10 == 0
    assert roc_auc_score(wrong, checked(np.exp(40 * x), (x.prod(1) > 0) ^ wrong).scores) > 0.95


def test_copies_of_a_row_do_not_vouch_for_it(few_trees):
    x, y = np.random.default_rng(0).normal(size=(60, 8)), np.arange(60) % 2
    assert (checked(x.repeat(8, 0), y.repeat(8)).scores > 0).double().mean() > 0.3  # these labels are noise
    assert (checked(np.eye(3).repeat(8, 0), np.arange(3).repeat(8)).scores < 0).all()


def test_regression_suggests_the_value_despite_a_wild_one(few_trees):
    x = np.random.default_rng(0).uniform(size=(200, 3))
    true = 2e6 + 10 * x.sum(1)
    y = true.copy()
    y[[7, 9]] = 1e30, 2e6
    check = checked(x, y, "regression")
    assert check.scores.topk(2).indices.tolist() == [7, 9] and float(check.labels[7]) == 1e30
    assert np.abs(np.array(check.suggestions, float) - true)[[7, 9]].max() < 3


def test_a_small_group_of_large_values_is_not_suspect(few_trees):
    is_truck, noise = np.arange(200) >= 188, np.random.default_rng(0).normal(size=200)
    y = np.where(is_truck, 9000, 500) + 20 * noise
    y[:4] *= 2
    check = checked(np.c_[is_truck, np.arange(200) % 7], y, "regression")
    assert sorted(check.scores.topk(4).indices.tolist()) == [0, 1, 2, 3]


def test_a_lost_digit_in_a_group_of_large_values_leads(few_trees):
    is_premium, noise = np.arange(300) < 20, np.random.default_rng(0).normal(size=300)
    y = np.where(is_premium, 5000, 200) + 30 * noise
    y[0] = 500
    check = checked(np.c_[is_premium, np.arange(300) % 7], y, "regression")
    assert check.scores.argmax() == 0 and abs(float(check.suggestions[0]) - 5000) < 500


@pytest.mark.parametrize("task", ["classes", "regression"])
@pytest.mark.parametrize(
    ("x", "y"),
    [(np.eye(3), [0, 0, 1]), (np.ones((30, 2)), range(30)), (np.eye(9) * 1e308, [1e308] * 8 + [-1e308])],
)
def test_degenerate_data(few_trees, task, x, y):
    check = checked(x, y, task)
    assert check.fits(len(x)) and len(check.rows) == len(x) and check.scores.isfinite().all()


def test_limits_are_stated(few_trees, monkeypatch):
    monkeypatch.setattr(label_checking, "_MOST_PRODUCTS", 40 * 3 * 2)
    monkeypatch.setattr(label_checking, "_MOST_TEXT_BYTES", 40_000)
    y, names = np.arange(100) // 50, np.array([f"{row}{'猫' * 300}" for row in range(100)])
    check = checked(np.c_[y, y, y], y, names=names)
    assert "40 of the 100 rows, drawn at random" in check.method and "cut to 50 characters" in check.method
    assert check.labels == check.suggestions == [str(row // 50) for row in check.rows.tolist()]
    assert check.names == [f"{name[:49]}…" for name in names[check.rows]] and set(check.labels) == {"0", "1"}
    assert len(json.dumps(json.dumps([check.names, check.labels, check.suggestions]))) <= 40_000


def test_a_failure_of_the_check_is_only_mentioned(monkeypatch):
    monkeypatch.setattr("lpk._cli.verifying.out_of_fold.predictions", lambda *_: np.empty(2**60, np.uint8))
    data = network.Data("data", lambda rows: np.eye(6)[rows], np.arange(6) % 2)
    problem = label_checking.with_label_check(network.problem(data, None, None, None), data, None)
    assert problem.source.label_check is None and "could not be checked (MemoryError" in problem.description


@pytest.fixture
def report(tracked, no_figures, capfd):
    """Saves a run of 12 among 20 rows, with or without a check of three rows, and gives what its report printed."""
    run = tracked(probes=0, steps=1)

    def reported(*flags, has_check=True):
        texts = ["-1", "=b", "=b"], ["-1", "-1", "=b"], ["@x", "<y>", "z"]
        check = LabelCheck(torch.tensor([2, 15, 19]), torch.tensor([-0.5, 1, 0]), *texts, "By some model.")
        source = Source(list(range(12)), 20, [], None, None, check if has_check else None)
        replace(run, _details=replace(details_of(run), source=source)).save("run")
        assert main(["report", "run", *flags]) == 0
        return "".join(capfd.readouterr())

    return reported


def test_the_list_is_safe_and_takes_names_and_labels_from_files(report):
    def columns(*flags):
        assert "Wrote run-labels.csv" in report(*flags)
        return {name: [line[name] for line in listed("run-labels.csv")] for name in listed("run-labels.csv")[0]}

    found = columns()
    assert found["name"] == ["<y>", "z", "'@x"] and found["label"] == ["'=b", "'=b", "-1"]
    assert "<td>15</td><td>&lt;y&gt;</td>" in Path("run.html").read_text("utf-8")
    Path("each").write_text("\n".join(f"n{row}" for row in range(20)))
    Path("classes").write_text("cat\n" * 10 + "dog\n" * 10)
    own = ["n15", "n19", "n2"]
    assert columns("--names=each", "--labels=each") == found | {"name": own, "group": own}
    renamed = {"label": ["dog", "dog", "cat"], "suggested_label": ["cat", "dog", "cat"]}
    assert columns("--labels=classes") == found | renamed


def test_the_list_gives_way_to_other_files(report):
    Path("run-labels.csv").write_text(mine := '\ufeff"row","label"\n', "utf-8")
    assert "Did not write" in report() and Path("run-labels.csv").read_text("utf-8") == mine
    assert "Wrote new-labels.csv" in report("--out=new.html")
    assert "Did not write" in report("--out=new.html", "--csv=new-labels.csv")
    assert [line["sample"] for line in listed("new-labels.csv")] == [str(row) for row in range(12)]
    assert "Did not write" in report(f"--out={'x' * 248}.html")


def test_without_a_list_the_page_says_what_is_covered_and_shows_warnings(report, monkeypatch):
    def label_errors(run):
        warnings.warn("3 samples were never seen.", stacklevel=2)
        return run.self_influence

    monkeypatch.setattr(lpk.influence, "label_errors", label_errors)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert report("--csv=scores.csv", has_check=False) == "Wrote run.html\nWrote scores.csv\n"
    page = Path("run.html").read_text("utf-8")
    assert "12 training samples, and not the other 8 rows" in page and "<p>3 samples were never seen.</p>" in page
