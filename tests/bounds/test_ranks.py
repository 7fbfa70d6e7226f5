"""Resampling and the search on two gloo ranks."""

import json
import os
from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lpk
from tests.processes import on_two_ranks


def loss_fn(model, batch):
    return (model(batch[0])[:, 0] - batch[1]).square()


def work(checkpoint):
    """Returns the results, and how many sets and candidates this process trained."""
    torch.manual_seed(0)
    model, x, y, trained = nn.Linear(3, 1), torch.randn(20, 3), torch.randn(20), [0, 0]

    def train(model, data, probes):
        trained[0] += 1
        return lpk.gradient_flow(model, loss_fn, data, probes, times=[0, 0.1, 0.2], batch_size=3, kernel="history")

    def network(width):
        trained[1] += 1
        return nn.Sequential(nn.Linear(3, width), nn.Dropout(), nn.Linear(width, 1))

    torch.manual_seed(os.getpid())
    bound = lpk.bounds.resample(model, train, (x[:6], y[:6]), (x, y), sets=3)
    loader = DataLoader(TensorDataset(x, y), 8, shuffle=True)
    options = {"optimizer": partial(torch.optim.SGD, lr=0.05), "checkpoint": checkpoint}
    for widths in ((2,), (2, 3, 4, 5)):  # the second search resumes the first
        ranking = lpk.nas.search({str(w): partial(network, w) for w in widths}, loss_fn, loader, **options)
    try:
        refusal = repr(lpk.nas.search({"2": partial(network, 2)}, loss_fn, loader, epochs=2, **options))
    except lpk.LPKError as error:
        refusal = str(error).removeprefix(str(checkpoint))
    scores = [[name, score.gene] for name, score in ranking.scores.items()]
    return [bound.history.u1.tolist(), bound.history.u2.tolist(), bound.growth.tolist(), scores, refusal], trained


def work_as_a_rank(rank, folder):
    (folder / f"{rank}.json").write_text(json.dumps(work(folder / "shared")))


def test_two_ranks_share_the_work_and_match_one_process(tmp_path):
    expected, trained = work(tmp_path / "alone")
    on_two_ranks(work_as_a_rank, tmp_path)
    assert trained == [3, 4] and "other epochs" in expected[-1]
    assert json.loads((tmp_path / "0.json").read_text()) == [expected, [2, 3]]
    assert json.loads((tmp_path / "1.json").read_text()) == [expected, [1, 1]]
