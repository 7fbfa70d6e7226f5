import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from lpk._cli.files import MOST_DATA_BYTES
from lpk._cli.reading import arrays
from lpk._cli.verifying import network

pytestmark = pytest.mark.usefixtures("few_flow_rows")

X = np.random.default_rng(0).integers(0, 256, (30, 12))
Y = np.arange(30) % 2


def loaded(**contents):
    np.savez_compressed("data.npz", **contents)
    problem = network.problem(arrays.read(Path("data.npz")), None, None, None)
    return [batch.data for batch in problem.train.batches + problem.held_out.batches]


@pytest.mark.parametrize(
    "contents",
    [
        {"x_train": X, "y_train": Y, "x_test": X[:2]},
        {"X": X, "Y": Y},
        {"x": X.astype(np.uint8).reshape(30, 2, 2, 3), "y": Y.astype(bool)},
        {"x": np.asfortranarray(X.astype(">f4")), "y": 2.0 * Y - 1},
        {"x": X.astype(np.float16), "y": (10**12 * Y + 7)[:, None]},
        {"x": X * 1e305, "y": np.eye(2)[Y]},
        {"x": X * np.logspace(-6, 6, 12) - 5, "y": np.array(["cat", "dog"])[Y]},
    ],
)
def test_every_way_of_saving_gives_the_same_problem(contents):
    torch.testing.assert_close(loaded(**contents), loaded(x=X, y=Y))


def test_a_subsample_keeps_rows_with_their_labels_and_draws_from_the_whole_file():
    y = np.arange(3000) // 1000
    x, labels = (torch.cat(part) for part in zip(*loaded(x=y * 1.0, y=y), strict=True))
    assert len(x) == 900 and labels.bincount().min() > 250
    assert torch.equal(x[:, 0].unique(return_inverse=True)[1], labels)


@pytest.mark.parametrize("x", [X, X[:3], np.ones((30, 2))])
def test_a_file_verifies(verify, x):
    np.savez("data.npz", x=x, y=Y[: len(x)])
    assert verify("--data", "data.npz", "--steps", "4")["passed"]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"a": X, "y": Y}, "holds a, y; it needs x and y"),
        ({"x": X, "y": Y[:-1]}, "each of the 30 rows"),
        ({"x": X, "y": np.ones((30, 2))}, "each of the 30 rows"),
        ({"x": X, "y": np.where(Y, np.inf, 0)}, "inf in sample 1"),
        ({"x": X, "y": Y * 0}, "one label"),
        ({"x": X, "y": Y * 1j}, "complex"),
        ({"x": X.astype(str), "y": Y}, "real numbers"),
        ({"x": np.where(Y[:, None], np.nan, X), "y": Y}, "NaN or infinite in sample 1"),
        ({"x": X[:0], "y": Y[:0]}, "3 or more rows"),
        ({"x": 1, "y": 1}, "3 or more rows"),
        ({"x": np.zeros((30, 20_000), np.uint8), "y": Y}, "the limit is 16384"),
    ],
)
def test_unusable_arrays(refusal, contents, message):
    np.savez("data.npz", **contents)
    assert message in refusal("verify", "--data", "data.npz")


class LeavesATrace:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_nothing_is_unpickled(refusal):
    np.savez("objects.npz", x=np.array([LeavesATrace()] * 30), y=Y)
    Path("pickle.npz").write_bytes(pickle.dumps(LeavesATrace()))
    for name in ("objects.npz", "pickle.npz"):
        assert "never loaded" in refusal("verify", "--data", name)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-30], lambda b: b[:80] + bytes(99) + b[179:]])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damaged_archives(refusal, save, damage):
    save("data.npz", x=X, y=Y)
    Path("data.npz").write_bytes(damage(Path("data.npz").read_bytes()))
    assert "numpy.savez" in refusal("verify", "--data", "data.npz")


def test_oversized_files_are_refused_unread(refusal, monkeypatch):
    with open("data.npz", "wb") as file:
        file.truncate(MOST_DATA_BYTES + 1)
    assert "the limit is 1.0 GiB" in refusal("verify", "--data", "data.npz")
    monkeypatch.setattr(arrays, "MOST_DATA_BYTES", 2**16)
    np.savez_compressed("data.npz", x=np.zeros((30, 1000)), y=Y)
    assert "unpacks to 234.9 KiB" in refusal("verify", "--data", "data.npz")
