import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.integrate import solve_ivp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lpk
from tests import reference
from tests.models import Net, cross_entropy, floats, mlp


def test_the_kernel_and_losses_match_the_authors_program():
    data = {name: torch.tensor(array) for name, array in np.load(Path(__file__).parents[1] / "data/flow.npz").items()}
    sets = [(data["pixels"][rows] / 255, data["labels"][rows].float()) for rows in data["train_sets"]]

    def forward(m, x):
        return (F.softplus(x @ m.first.T / 28, beta=10) @ m.second.T / 4)[:, 0]

    def loss_fn(model, batch):
        return F.binary_cross_entropy_with_logits(model(batch[0]), batch[1], reduction="none")

    for number, train in enumerate(sets[:2]):
        model = Net(forward, first=data["weight_0"].clone(), second=data["weight_1"].clone())
        run = lpk.gradient_flow(model, loss_fn, train, sets[0], times=data["times"])
        assert run.verify().relative_error < 1e-5
        assert reference.relative_error(run.kernel, data["kernel"][number]) < 1e-4
        assert reference.relative_error(run.history.predicted_loss, data["losses"][number]) < 1e-4
        assert reference.relative_error(run.history.rkhs_norm, data["rkhs_norm"][number]) < 1e-4


def test_float64_reaches_1e_8_and_matches_another_solver():
    model, batch = mlp().double(), floats(4)(6)
    twin = copy.deepcopy(model)
    size = len(reference.flat(model.parameters()))

    def derivative(_, state):
        nn.utils.vector_to_parameters(torch.tensor(state[:size]), twin.parameters())
        gradients = reference.jacobian(twin, cross_entropy, batch)
        length = gradients.mean(0).norm() * gradients.square().sum(1).mean().sqrt()
        output = gradients[:, -21:]
        return reference.flat([-gradients.mean(0), output @ output.T, gradients @ gradients.T, length]).numpy()

    start = np.concatenate([reference.flat(model.parameters()).numpy(), np.zeros(73)])
    end = torch.tensor(solve_ivp(derivative, (0, 3), start, "DOP853", rtol=1e-10, atol=1e-12).y[:, -1])
    weights, (output, kernel), length = end[:size], end[size:-1].view(2, 6, 6), end[-1]
    run = lpk.gradient_flow(model, cross_entropy, batch, times=[0, 1, 3], rtol=1e-8, kernel="history")
    assert run.verify().passed and run.verify().relative_error < 1e-8
    assert reference.relative_error(reference.flat(model.parameters()), weights) < 1e-8
    assert reference.relative_error(run.kernel, kernel) < 1e-8
    torch.testing.assert_close(run.contributions, -run.kernel / 6)
    torch.testing.assert_close(run.parts, {"output": -output / 6, "rest": (output - kernel) / 6})
    assert run.history.time.tolist() == [0, 1, 3] and torch.equal(run.history.kernel[-1], run.kernel)
    norm = (run.initial_loss - run.final_loss).mean().sqrt()
    assert run.bound(method="rkhs").complexity == pytest.approx(float(norm / 6 * kernel.trace().sqrt()), rel=1e-7)
    assert run.bound().complexity == pytest.approx(float(length) / 6**0.5, rel=1e-7)


def test_a_relu_flow_that_slides_along_kinks_verifies():
    x, y = floats(4)(12)
    model, batch = mlp(nn.ReLU), (x.float(), y)
    twin = copy.deepcopy(model)
    run = lpk.gradient_flow(model, cross_entropy, batch, times=[0, 20])
    assert run.verify(1e-3).passed and "1e-3" in run.verify(1e-7).cause and "kinks" in str(run.bound())
    optimizer = torch.optim.SGD(twin.parameters(), 0.01)
    for _ in range(2000):
        optimizer.zero_grad()
        cross_entropy(twin, batch).mean().backward()
        optimizer.step()
    change = cross_entropy(twin, batch).detach() - run.initial_loss
    assert reference.relative_error(run.contributions.sum(1), change) < 0.02


def test_a_stiff_smooth_flow_is_not_taken_for_a_kinked_one():
    x = torch.randn(8, 3, dtype=torch.float64) * torch.tensor([10, 1, 0.3])
    model, y = nn.Linear(3, 1, bias=False).double(), torch.randn(8, dtype=torch.float64)
    best, start = torch.linalg.lstsq(x, y).solution, model.weight.detach()[0].clone()
    run = lpk.gradient_flow(model, lambda m, b: (m(b[0])[:, 0] - b[1]) ** 2 / 2, (x, y), times=[0, 5])
    assert run.verify().passed
    assert reference.relative_error(model.weight[0], best + torch.matrix_exp(-5 * x.T @ x / 8) @ (start - best)) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_long_stiff_flow_takes_few_passes_and_matches_an_implicit_solver(dtype):
    def loss_fn(model, batch):
        passes.append(1)
        return F.softplus(-batch[1] * model(batch[0])[:, 0])

    def derivative(_, state):
        gradients = -(y * torch.sigmoid(-y * (x @ torch.tensor(state[:4]))))[:, None] * x
        return reference.flat([-gradients.mean(0), -gradients @ gradients.T / 12]).numpy()

    x = torch.randn(12, 4, dtype=torch.float64) * torch.tensor([10, 1, 0.1, 0.05])
    model, y, passes = nn.Linear(4, 1, bias=False), torch.tensor([1.0, -1]).repeat(6), []
    start = np.concatenate([model.weight[0].detach().numpy(), np.zeros(144)])
    end = torch.tensor(solve_ivp(derivative, (0, 1000), start, "LSODA", rtol=1e-8, atol=1e-10).y[:, -1])
    run = lpk.gradient_flow(model.to(dtype), loss_fn, (x.to(dtype), y), times=[0, 1000], rtol=1e-2)
    assert run.verify().passed and "kinks" not in str(run.bound())
    assert reference.relative_error(model.weight[0].double(), end[:4]) < 1e-3
    assert reference.worst_entry(run.contributions, end[4:].view(12, 12)) < 1e-3
    assert len(passes) < 5000  # at a curvature near 25, stability alone costs dopri5 tens of thousands


def test_a_stochastic_flow_credits_each_interval_to_its_batch():
    model, train, probes = mlp().double(), floats(4)(6), floats(4)(3)
    twin = copy.deepcopy(model)
    run = lpk.gradient_flow(model, cross_entropy, train, probes, times=[0, 0.5], batch_size=2, rtol=1e-8)
    drawn = run.times_seen > 0
    alone = lpk.gradient_flow(twin, cross_entropy, reference.take(train, drawn), probes, times=[0, 0.5], rtol=1e-8)
    assert drawn.sum() == 2 and not run.contributions[:, ~drawn].any()
    torch.testing.assert_close(run.contributions[:, drawn], alone.contributions)
    loader = DataLoader(TensorDataset(*train), 4)
    run = lpk.gradient_flow(model, cross_entropy, loader, times=np.arange(7) / 10, batch_size=2, memory_budget=5000)
    assert run.verify().passed and run.times_seen.tolist() == [2] * 6


def test_the_tracker_approaches_the_flow_as_steps_shrink():
    first, train = mlp().double(), floats(4)(6)
    flow = lpk.gradient_flow(copy.deepcopy(first), cross_entropy, train, times=[0, 2])
    errors = []
    for steps in (10, 40):
        model = copy.deepcopy(first)
        optimizer = torch.optim.SGD(model.parameters(), 2 / steps)
        with lpk.Tracker(model, optimizer, cross_entropy, train) as tracker:
            for _ in range(steps):
                tracker.observe(train, range(6))
                optimizer.zero_grad()
                cross_entropy(model, train).mean().backward()
                optimizer.step()
        run = tracker.result()
        errors.append(
            [reference.relative_error(getattr(run, n), getattr(flow, n)) for n in ("contributions", "kernel")]
        )
        errors[-1] += [
            abs(run.bound(method=m).complexity / flow.bound(method=m).complexity - 1) for m in ("path", "rkhs")
        ]
    assert all(fine < min(0.02, coarse / 3) for coarse, fine in zip(*errors, strict=True))


def test_a_gradient_that_is_not_the_losss_derivative_fails_in_bounded_time(monkeypatch):
    monkeypatch.setattr("lpk._flow.kinked.NODE_RESERVE", 64)

    def doubled(model, batch):
        return cross_entropy(model, batch) + cross_entropy(model, batch).detach()

    run = lpk.gradient_flow(nn.Linear(4, 3).double(), doubled, floats(4)(5), times=[0, 0.02])
    assert "detach" in run.verify(1e-2).cause


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"times": [1, 2]}, "start at 0"),
        ({"times": [0, 2, 2]}, "increase"),
        ({"times": 5}, "at least two"),
        ({"batch_size": 7}, "only 6 samples"),
        ({"probes": None}, "not known"),
        ({"train": floats(4)(0)}, "train is empty"),
        ({"train": floats(4)(30_000), "kernel": "history", "times": range(99)}, "would take"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(lpk.LPKError, match=message):
        lpk.gradient_flow(mlp().double(), cross_entropy, **{"train": floats(4)(6), "times": [0, 1], **options})


@pytest.mark.parametrize(("beta", "dtype", "end"), [(10, torch.float32, 500), (50, torch.float64, 60)])
def test_a_sharply_bent_network_is_not_taken_for_a_kinked_one(beta, dtype, end):
    """In float32 its losses are rounded far more coarsely than their size suggests."""

    def forward(m, h):
        for k, weight in enumerate(m.weights):
            h = (F.softplus(h, beta=beta) if k else h) @ weight.T / weight.shape[1] ** 0.5
        return h[:, 0]

    def logistic(model, batch):
        return F.binary_cross_entropy_with_logits(model(batch[0]), batch[1], reduction="none")

    weights = nn.ParameterList([torch.randn(24, 20), torch.randn(16, 24), torch.randn(1, 16)])
    samples = torch.rand(24, 20).to(dtype), (torch.rand(24) > 0.5).to(dtype)
    run = lpk.gradient_flow(Net(forward, weights=weights).to(dtype), logistic, samples, times=[0, end])
    assert run.verify().passed and "kinks" not in str(run.bound())


def test_a_flow_that_blows_up_ends_without_asserts_and_keeps_what_came_before():
    """lpk and the solver are compiled as under `python -O`. The flag itself would have all of torch compiled anew."""
    script = """
from importlib.machinery import SourceFileLoader
def get_code(self, name, usual=SourceFileLoader.get_code):
    if name.partition(".")[0] not in ("lpk", "torchdiffeq"):
        return usual(self, name)
    return compile(self.get_source(name), self.path, "exec", optimize=1)
SourceFileLoader.get_code = get_code
import torch, lpk
model, x = torch.nn.Linear(1, 1, bias=False).double(), torch.ones(2, 1).double()
torch.nn.init.ones_(model.weight)
run = lpk.gradient_flow(model, lambda m, x: -(m(x)[:, 0] ** 3) / 3, x, times=[0, 0.5, 2], rtol=1e-3)
print(run.verify().cause, float(run.history.loss[1, 0]))"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert "At time 1" in done.stdout, done.stderr
    assert float(done.stdout.split()[-1]) == pytest.approx(-8 / 3, rel=1e-5)
