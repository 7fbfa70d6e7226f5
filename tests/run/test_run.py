import dataclasses
import math

import pytest
import torch

import lpk
from tests.models import mlp
from tests.training import Experiment, adam


@pytest.fixture
def run():
    return Experiment(optimizer=adam).tracked(kernel="history")


@pytest.mark.parametrize("damage", [0.05, math.nan, math.inf])
def test_one_corrupted_entry_fails_verification(run, damage):
    assert run.verify()
    run.contributions[1, 4] += damage
    verification = run.verify()
    assert not verification and "altered" in verification.cause and "worst probe, 1" in str(verification)


def test_unattributed_counts_as_error(run):
    moved = run.contributions[:, 0].clone()
    run.contributions[:, 0] = 0
    verification = dataclasses.replace(run, unattributed=moved).verify()
    assert not verification.passed and "unattributed" in verification.cause


def test_a_loss_that_barely_moves_passes_on_the_rounding_floor():
    x, y = torch.randn(8, 4), torch.randint(3, (8,))
    experiment = Experiment(optimizer=lambda p: torch.optim.SGD(p, 1e-8), model=mlp(), data=(x, y), probes=(x, y))
    verification = experiment.tracked().verify()
    assert verification.passed and verification.relative_error > 1e-2 and "barely moved" in str(verification)


def test_the_bound_shows_its_parts():
    run = (experiment := Experiment(optimizer=adam)).tracked()
    bound = run.bound(delta=0.05)
    assert bound.confidence == pytest.approx(3 * math.sqrt(math.log(40) / 20))
    complexity = experiment.reference().complexity
    assert bound.value == pytest.approx(2 * complexity + 3 * math.sqrt(math.log(40) / 20), rel=1e-9)
    assert all(
        word in str(bound) for word in ("vacuous", "estimate", "above 1", "not plain SGD", f"{bound.complexity:.4g}")
    )
    assert "vacuous" not in str(dataclasses.replace(bound, confidence=0.1, complexity=0.1))
    assert repr(run).startswith("Run: 6 steps of Adam, 10 training samples, 3 probes\n  verify(): passed")
    remarks = "an estimate; assumptions not met: 3; vacuous, so try lpk.bounds.chord"
    assert f"bound(): {run.bound().value:.4g} ({remarks})" in run._repr_html_()
    assert len(run.bound().assumptions_not_met) == 3 and "lpk.bounds.chord" in repr(run.bound())
    for options in ({"delta": 1}, {"method": "vc"}):
        with pytest.raises(lpk.LPKError):
            run.bound(**options)
