"""The sweep under Adam, when its adjoint does not fit at once."""

import pytest
from torch import nn

from tests.models import tokens
from tests.training import Experiment, adam, assert_matches


@pytest.mark.parametrize("max_elements", [1100, 10**6])
def test_every_entry_is_right_in_any_rounds_and_no_rates_wait_for_an_embedding(max_elements, monkeypatch):
    monkeypatch.setattr("lpk._memory.Budget.max_elements", max_elements)
    layers = nn.Embedding(200, 10), nn.Flatten(), nn.Linear(40, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 3)
    data = {"data": tokens(4)(8), "probes": tokens(4)(3)}
    experiment = Experiment(optimizer=adam, model=nn.Sequential(*layers).double(), **data)
    assert_matches(experiment.tracked(quadrature="trapezoid"), experiment.reference())
    for step in experiment.last.tracker._accountant._accounts.probes.window.latest_first():
        assert step.preconditioner.updates["0.weight"].lr == 1.0
