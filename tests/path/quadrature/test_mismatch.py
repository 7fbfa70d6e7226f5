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


def test_torchs_own_fake_quantization_trains_as_it_does_untracked():
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), nn.Linear(10, 20), nn.ReLU(), nn.Linear(20, 3))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    data = [(torch.randn(count, 10), torch.randint(3, (count,))) for count in (12, 3)]
    run = Experiment(model=quantization.prepare_qat(model), data=data[0], probes=data[1]).tracked(probes=None)
    assert run.times_seen.sum() == 24 and not run.stopped


def test_rounding_in_a_first_tiny_step_leaves_no_note():
    def warming_up(loop):
        for number, batch in enumerate(batch for _ in range(4) for batch in loop.loader):
            loop.optimizer.param_groups[0]["lr"] = 0.03 if number else 1e-4
            loop.step(batch)

    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
    nn.init.constant_(model[2].bias, 100)
    data = [(torch.randn(count, 4), 100 + torch.randn(count, 1) / 10) for count in (12, 6)]
    experiment = Experiment(loop=warming_up, model=model, data=data[0], probes=data[1])
    experiment.loss_fn = lambda model, batch: lpk.losses.squared_error(model, batch[:2])
    run = experiment.tracked()
    assert run.verify().passed and not run.notes


def test_kinks_are_no_mismatch():
    experiment = digits_cnn(lambda parameters: torch.optim.SGD(parameters, 0.5), 20)
    run = experiment.tracked(rtol=3e-4)
    assert run.verify().passed and not run.notes
