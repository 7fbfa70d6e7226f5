"""Where the gradient is not the loss's derivative, refining stops and the cause is named."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lpk
from tests import reference
from tests.models import Net, floats
from tests.training import Experiment, digits_cnn, plain_loop

WEIGHTS = {
    "detached_norm": lambda w: w / w.norm(dim=1, keepdim=True).detach(),
    "fake_quantization": lambda w: w + ((w * 16).round() / 16 - w).detach(),
}


def experiment_with(weight, passes):
    def forward(m, x):
        passes.append(not m.training)
        return m.out(F.linear(x, weight(m.w)).tanh())

    model = Net(forward, w=torch.randn(20, 10) / 3, out=nn.Linear(20, 3)).double()
    return Experiment(loop=lambda loop: plain_loop(loop, 10), model=model, data=floats(10)(12), probes=floats(10)(3))


@pytest.mark.parametrize("name", WEIGHTS)
def test_refining_stops_and_credit_still_follows_the_gradient(name):
    experiment = experiment_with(WEIGHTS[name], passes := [])
    run = experiment.tracked(rtol=1e-3)
    assert sum(passes) < 8 * 30  # the ration allows 4096, and 64 more at each step
    verification = run.verify()
    assert not verification and "not the loss's derivative" in verification.cause
    assert "not the loss's derivative" in run.notes[0]
    assert reference.worst_entry(run.contributions, experiment.reference(reference.midpoints(8)).contributions) < 1e-2


def test_a_resumed_run_remembers_it():
    experiment = experiment_with(WEIGHTS["detached_norm"], passes := [])
    experiment.tracked(rtol=1e-3)
    loop = experiment.last
    with lpk.Tracker(loop.model, loop.optimizer, loop.loss_fn, experiment.probes, rtol=1e-3) as tracker:
        tracker.load_state_dict(loop.tracker.state_dict())
        for _ in range(2):  # the first has the self-check
            passes.clear()
            loop.step(next(iter(tracker.watch(loop.loader.__wrapped__))))
    assert sum(passes) <= 4


def test_a_steep_place_between_the_nodes_is_no_mismatch():
    model = Net(lambda m, x: x[:, :3] * (m.w + 0.3 * (300 * (m.w - 0.1)).tanh()), w=torch.zeros(3)).double()
    x, y = torch.eye(3).double().repeat(2, 1), torch.arange(3).repeat(2)
    experiment = Experiment(model=model, data=(x, y), probes=(x[:3], y[:3]), batch_size=6)
    experiment.optimizer = lambda parameters: torch.optim.SGD(parameters, 1.4)
    run = experiment.tracked(rtol=1e-4)
    assert run.verify().passed and not run.notes


def test_kinks_are_no_mismatch():
    experiment = digits_cnn(lambda parameters: torch.optim.SGD(parameters, 0.5))
    experiment.loop = lambda loop: plain_loop(loop, 5)
    run = experiment.tracked(rtol=3e-4)
    assert run.verify().passed and not run.notes
