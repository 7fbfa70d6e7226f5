import sys
from pathlib import Path

import pytest

import lpk
from lpk._cli.main import main

pytestmark = pytest.mark.usefixtures("few_flow_rows", "blank_figures")

SOURCE = """\
import os, sys, torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

x, y = torch.randn(33, 4), torch.arange(33) % 3
data, model = TensorDataset(x, y), nn.Linear(4, 3)

def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")

class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randn(4), 1

def make():
    return {}
"""


def returning(expression):
    Path("mine.py").write_text(SOURCE.format(expression))
    return "mine.py:make"


@pytest.mark.parametrize(
    ("expression", "sizes"),
    [
        ("model, loss_fn, (x, y)", "33 training and 0 held-out"),
        ("model, loss_fn, x, y", "33 training and 0 held-out"),
        ("model, loss_fn, data, DataLoader(data, 5, shuffle=True)", "33 training and 33 held-out"),
        ("dict(model=model, loss_fn=loss_fn, train=Endless(), held_out=[x[:2], y[:2]])", "128 training and 2 held-out"),
        ("dict(model=model, loss=loss_fn, data=(x.repeat(9, 1), y.repeat(9)))", "128 training and 0 held-out"),
        ("model, lambda m, b: loss_fn(m, (b['x'], b['y'])), dict(x=x, y=y)", "33 training and 0 held-out"),
        ("model, lambda m, b: m(b[0] * 1000).square().sum(1), data", "33 training and 0 held-out"),
    ],
)
def test_what_users_return(verify, expression, sizes):
    result = verify(returning(expression), "--steps", "3")
    assert result["passed"] and sizes in result["subject"]


def test_the_gap_is_measured_on_all_samples_and_not_on_the_probes_alone(verify):
    target = returning("model, loss_fn, (x[:20], y[:20]), (x[20:], y[20:])")
    gap = verify(target, "--steps", "3")["checks"]["flow"]["gap"]
    mine = sys.modules["_lpk_checked_file"]  # the flow is trained last
    losses = mine.loss_fn(mine.model, (mine.x, mine.y)).detach()
    assert gap == pytest.approx(float(losses[20:].mean() - losses[:20].mean()), abs=1e-6)


def test_relu_dropout_and_batch_norm(verify, capfd):
    layers = "nn.Linear(4, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, 3)"
    result = verify(returning(f"nn.Sequential({layers}), loss_fn, DataLoader(data, 16)"), "--steps", "8", "--out", ".")
    flow = result["checks"]["flow"]
    assert result["passed"] and flow["rtol"] == 1e-3 and "kinks" in flow["note"]
    assert lpk.load("sgd.safetensors").other["buffers"].all()
    assert main(["verify", "flow.safetensors"]) == 0 and "judged at that" in capfd.readouterr().out
    assert verify("flow.safetensors", "--rtol", "1e-5")["checks"]["saved"]["rtol"] == 1e-5


def test_what_the_user_prints_stays_out_of_the_json(verify):
    assert verify(returning("print('a') or os.write(1, b'b') and (model, loss_fn, data)"), "--steps", "1")["passed"]


def test_the_file_imports_its_neighbours_and_sees_no_arguments(verify):
    Path("neighbour_of_mine.py").write_text("import argparse\nargparse.ArgumentParser().parse_args()\nROWS = 7")
    before = list(sys.path)
    result = verify(returning("model, loss_fn, data[: __import__('neighbour_of_mine').ROWS]"), "--steps", "1")
    assert "7 training" in result["subject"] and sys.path == before


def test_a_wrong_gradient_fails(verify):
    result = verify(returning("model, lambda m, b: loss_fn(m, b) + loss_fn(m, b).detach(), data"), "--steps", "1")
    assert not result["passed"] and result["relative_error"] == pytest.approx(0.5, abs=0.01)
    assert "true derivative" in result["checks"]["sgd"]["note"]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("1 / 0", "mine.py, line 18: ZeroDivisionError"),
        ("sys.exit(0)", "line 18: SystemExit"),
        ("(", "SyntaxError"),
        ("model", "returned a Linear"),
        ("dict(model=model, train=data)", "returned the keys"),
        ("loss_fn, model, data", "torch.nn.Module"),
        ("model, nn.CrossEntropyLoss(), data", "must take (model, batch)"),
        ("model, lambda m, b: loss_fn(m, b).mean(), data", 'reduction="none"'),
        ("model, lambda m, b: loss_fn(m, b).detach(), data", "no gradient"),
        ("model, loss_fn, (x / 0, y)", "is nan before training"),
        ("model, loss_fn, (x[:, :2], y)", "line 10: RuntimeError"),
        ("model, loss_fn, (x[:0], y[:0])", "train is empty"),
        ("model, loss_fn, TensorDataset(x[:0], y[:0])", "train is empty"),
    ],
)
def test_mistakes_in_the_file(refusal, expression, message):
    assert message in refusal("verify", returning(expression))


def test_mistakes_in_the_name(refusal):
    returning("None")
    assert "it defines loss_fn, Endless, make" in refusal("verify", "mine.py:other")
    assert "names no function" in refusal("verify", "mine.py")
    assert "does not exist" in refusal("verify", "other.py:make")
