"""Embeddings with `scale_grad_by_freq`: shares are of the scaled gradient, and a probe's gradient is the true one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lpk
from lpk import removal
from tests import reference
from tests.models import Net, cross_entropy, tokens
from tests.training import Experiment, assert_matches, plain_loop, sgd


def with_module(table, pooled=lambda rows: rows):
    def forward(m, x):
        m.table.scale_grad_by_freq = m.scales
        return m.out(pooled(m.table(x)).tanh())

    return Net(forward, table=table, out=nn.Linear(4, 3))


def with_function(lookup):
    return Net(lambda m, x: m.out(lookup(x, m.table, m.scales).tanh()), table=torch.randn(11, 4), out=nn.Linear(4, 3))


def weighted_bags(x, table, scales):
    kept, weights = x > 2, (x / 3).sin().double()
    starts = F.pad(kept.sum(1).cumsum(0), (1, 0))
    return F.embedding_bag(x[kept], table, starts, None, 2, scales, "sum", False, weights[kept], True, 5)


def with_positions(x, table, scales):
    words, places = (F.embedding(i, table, scale_grad_by_freq=scales) for i in (x, torch.arange(x.shape[1])))
    return (words + places).square().mean(1)


MODELS = {
    "embedding": lambda: with_module(nn.Embedding(11, 4, padding_idx=3), lambda rows: rows.mean(1)),
    "bag": lambda: with_module(nn.EmbeddingBag(11, 4)),
    "weighted_bags": lambda: with_function(weighted_bags),
    "derived": lambda: with_function(lambda x, table, s: F.embedding(x, 2 * table, scale_grad_by_freq=s).mean(1)),
    "positions": lambda: with_function(with_positions),
    "general": lambda: with_function(lambda x, table, scales: torch.embedding(table, x, -1, scales).mean(1)),
}


def true_jacobian(model, loss_fn, batch):
    model.scales = False
    return reference.jacobian(model, loss_fn, batch)


@pytest.mark.parametrize("name", MODELS)
def test_every_entry(name):
    model = MODELS[name]().double()
    model.scales = True
    experiment = Experiment(loop=lambda loop: plain_loop(loop, 1), model=model, data=tokens(7)(9), probes=tokens(7)(3))
    run = experiment.tracked(quadrature="trapezoid")
    assert_matches(run, experiment.reference(jacobian=true_jacobian))
    assert run.verify().passed and run.verify().audited_steps == 3 and not run.notes
    assert experiment.last.tracker.parameter_paths().get("table") != "general" or name == "general"
    assert experiment.last.tracker.parameter_paths().get("table.weight") != "general"
    if name == "derived":
        grouped = experiment.tracked(quadrature="trapezoid", probe_groups=[0, 0, 0])
        assert reference.worst_entry(grouped.contributions[0], run.contributions.mean(0)) < 1e-9


def test_the_effects_of_removals_are_the_derivatives_of_scaled_training(tmp_path):
    """The model is linear in its weights, so the prediction's curvature is exact."""
    model = Net(lambda m, x: m.table(x).mean(1), table=nn.Embedding(11, 3, scale_grad_by_freq=True)).double()
    batch, probes, start = tokens(7)(4), tokens(7)(2), copy.deepcopy(model)

    def train(model, optimizer, weights, observe=lambda batch, ids: None):
        for _ in range(3):
            observe(batch, range(4))
            optimizer.zero_grad()
            (10 * weights * cross_entropy(model, batch)).mean().backward()
            optimizer.step()
        return cross_entropy(model, probes).detach()

    def with_weights(weights):
        return train(own := copy.deepcopy(start), sgd(own.parameters()), weights)

    optimizer = sgd(model.parameters())
    with lpk.Tracker(model, optimizer, cross_entropy, record=tmp_path / "run", record_as="batches") as tracker:
        train(model, optimizer, 1, tracker.observe)
    slopes = [(with_weights(1 - nudge) - with_weights(1 + nudge)) / 2e-5 for nudge in 1e-5 * torch.eye(4).double()]
    effects = removal.effects(tmp_path / "run", model, cross_entropy, probes, progress=False)
    assert reference.worst_entry(effects.if_removed, torch.stack(slopes, 1)) < 1e-6
