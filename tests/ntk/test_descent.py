from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from lpk import LPKError, ntk

cross_entropy = partial(F.cross_entropy, reduction="none")


def test_both_descents_are_sgd_on_a_linear_model():
    x, labels = torch.randn(12, 4).double(), torch.randint(3, (12,))
    model = torch.nn.Linear(4, 3, bias=False).double()
    origin, options = model.weight.detach().clone(), {"loss": cross_entropy, "ridge": 0.2, "learning_rate": 0.5}
    start = x @ origin.T
    with torch.inference_mode():
        machine = ntk.kernel_descent(x @ x.T, labels, steps=6, decay=True, initial=start, **options)
        network = ntk.train_network(model, x.numpy(), labels.numpy(), steps=6, decay=True, **options)
    assert torch.equal(model.weight, origin)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=6)
    for step in range(1, 7):
        optimizer.zero_grad()
        (F.cross_entropy(model(x), labels) + 0.1 * (model.weight - origin).square().sum()).backward()
        optimizer.step()
        schedule.step()
        assert_close(machine.predict(x @ x.T)[step], model(x) - start)

    from_zero = ntk.kernel_descent(x @ x.T, labels, steps=6, decay=True, initial=torch.zeros(12, 3), **options)
    assert_close(network(x), from_zero.predict(x @ x.T)[-1])


def test_small_steps_follow_the_flow():
    kernel, y = ntk.mlp(torch.randn(8, 3).double(), depth=2).ntk, torch.randn(8)

    def distance(steps):
        descent = ntk.kernel_descent(kernel, y, learning_rate=10 / steps, steps=steps, ridge=0.1)
        flow = ntk.kernel_flow(kernel, y, times=descent.times, ridge=0.1)
        return (descent.predict(kernel) - flow.predict(kernel)).abs().max()

    assert 8 < distance(20) / distance(200) < 12


@pytest.mark.parametrize(
    ("loss", "ridge", "machine_ridge"),
    [
        ("square", 0.0, 0.0),
        ("square", 0.1, 0.1),
        ("hinge", 0.03, 0.0),  # small enough a ridge to leave the margin hard
        ("hinge", 0.3, 0.3),
        ("squared_hinge", 0.1, 0.1),
        ("epsilon_insensitive", 0.1, 0.1),
        ("logistic", 0.05, 0.05),
    ],
)
def test_wide_network_approaches_its_machine(loss, ridge, machine_ridge):
    x = torch.randn(20, 8)
    y, architecture = x[:6, 0].sign(), {"depth": 1, "activation": "erf", "w_std": 2.0, "b_std": 0.3}
    kernel = ntk.mlp(x, x[:6], **architecture).ntk
    expected = ntk.fit_machine(kernel[:6], y, loss=loss, ridge=machine_ridge).predict(kernel)

    def distance(width):
        model = ntk.finite_mlp(8, width=width, **architecture)
        network = ntk.train_network(model, x[:6], y, loss=loss, ridge=ridge, learning_rate=0.3, steps=400, decay=True)
        return (network(x)[:, 0] - expected).norm() / expected.norm()

    assert distance(4096) < min(0.06, distance(16) / 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss": F.mse_loss}, 'reduction="none"'),
        ({"learning_rate": 1e200}, "lower learning_rate"),
        ({"initial": torch.zeros(2, 1)}, "initial has shape"),
        ({"steps": 10**14}, "fewer steps"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(LPKError, match=message):
        ntk.kernel_descent(torch.eye(2), [1.0, -1.0], **{"learning_rate": 0.1, "steps": 5, **change})


def test_refuses_targets_that_would_broadcast():
    with pytest.raises(LPKError, match="one target for each output"):
        ntk.train_network(torch.nn.Linear(3, 2), torch.ones(2, 3), [1.0, -1.0], learning_rate=0.1, steps=1)
