import copy
import itertools
import math
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import lpk
from lpk import LPKError, bounds, ntk

N = 6


def loss_fn(model, batch):
    return F.binary_cross_entropy_with_logits(model(batch[0])[:, 0], batch[1], reduction="none")


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()


@pytest.fixture
def sets():
    return [(torch.randn(N, 3).double(), torch.randint(2, (N,)).double()) for _ in range(3)]


def flow(model, data, probes, times=(0, 0.5, 1), **options):
    return lpk.gradient_flow(copy.deepcopy(model), loss_fn, data, probes, times=times, rtol=1e-3, **options)


def descent(model, data, probes, optimizer=torch.optim.SGD, batch_size=N, steps=2, **options):
    model = copy.deepcopy(model)
    stepper = optimizer(model.parameters(), lr=1 / steps)
    with lpk.Tracker(model, stepper, loss_fn, probes, num_samples=N, **options) as tracker:
        for ids in itertools.islice(itertools.cycle(torch.arange(N).split(batch_size)), steps):
            batch = data[0][ids], data[1][ids]
            tracker.observe(batch, ids)
            stepper.zero_grad()
            loss_fn(model, batch).mean().backward()
            stepper.step()
    return tracker.result()


def slow_u1(kernels, norms):
    pairs = itertools.permutations(range(N), 2)
    spread = sum(max(k[i, j] for k in kernels) - min(k[i, j] for k in kernels) for i, j in pairs) / 2
    return float(max(norms)) / N * math.sqrt(max(k.trace() for k in kernels) + spread)


def slow_u2(runs):
    return max(float((a.final_loss - b.final_loss).abs().sum()) for a in runs for b in runs) / N


def test_matches_the_authors_program():
    stored = {name: torch.tensor(array) for name, array in np.load(Path(__file__).parents[1] / "data/flow.npz").items()}
    model = ntk.finite_mlp(784, width=16, depth=1, activation=lambda x: F.softplus(x, beta=10)).double()
    model.load_state_dict(dict(zip(model.state_dict(), (stored["weight_0"], stored["weight_1"]), strict=True)))
    sets = [(stored["pixels"][rows].double() / 255, stored["labels"][rows].double()) for rows in stored["train_sets"]]
    options = {"times": stored["times"], "kernel": "history"}
    found = bounds.rademacher(lpk.gradient_flow(copy.deepcopy(model), loss_fn, s, sets[0], **options) for s in sets)

    assert_close(found.history.u1, stored["u1"].double(), rtol=1e-4, atol=0)
    assert_close(found.history.u2, stored["u2"], rtol=1e-4, atol=0)
    assert_close(found.history.complexity, stored["u2"].minimum(stored["u1"]), rtol=1e-4, atol=0)
    assert (found.u1, found.u2) == pytest.approx((stored["u1"][-1].item(), stored["u2"][-1].item()), rel=1e-4)
    assert found.value == pytest.approx(2 * found.u2 + 3 * math.sqrt(math.log(200) / 120), rel=1e-4)
    assert found.history.value[-1].item() == pytest.approx(found.value)
    assert isinstance(found, bounds.Bound) and "not a guarantee" in repr(found)


@pytest.mark.parametrize("kernels", ["fff", "hhf", "fhh"])
def test_final_kernels_give_u1_at_the_end_alone(model, sets, kernels):
    modes = [{"f": "final", "h": "history"}[letter] for letter in kernels]
    runs = [flow(model, data, sets[0], kernel=mode) for data, mode in zip(sets, modes, strict=True)]
    found = bounds.rademacher(runs)
    u1 = [slow_u1([r.kernel for r in runs[:k]], [r.history.rkhs_norm[-1] for r in runs[:k]]) for k in (2, 3)]
    assert (found.u1, found.u2) == pytest.approx((u1[1], slow_u2(runs)))
    assert found.growth.tolist() == pytest.approx([0, min(u1[0], slow_u2(runs[:2])), min(found.u1, found.u2)])
    assert found.history.u1 is None


def test_stochastic_flow_sums_u1_over_intervals(model, sets):
    # With one sample over and over, each interval is a full-batch flow that can be run on its own.
    copies = [(x[:1].expand(N, 3), y[:1].expand(N)) for x, y in sets]
    runs = [flow(model, data, sets[0], batch_size=2, kernel="history") for data in copies]
    models, terms = [copy.deepcopy(model) for _ in copies], []
    for _ in range(2):
        parts = [lpk.gradient_flow(m, loss_fn, d, sets[0], times=[0, 0.5]) for m, d in zip(models, copies, strict=True)]
        terms.append(slow_u1([part.kernel for part in parts], [part.history.rkhs_norm[-1] for part in parts]))
    assert bounds.rademacher(runs).history.u1.tolist() == pytest.approx([0, terms[0], sum(terms)], rel=1e-3)


def test_u1_of_small_steps_approaches_the_flows(model, sets):
    expected = bounds.rademacher(flow(model, data, sets[0]) for data in sets)
    found = bounds.rademacher(descent(model, data, sets[0], steps=20) for data in sets)
    assert (found.u1, found.u2) == pytest.approx((expected.u1, expected.u2), rel=0.03)
    assert any("finite steps" in text for text in found.assumptions_not_met)


def test_u1_of_mini_batch_steps_is_summed_over_steps(model, sets):
    runs = [descent(model, data, sets[0], batch_size=3, kernel="history") for data in sets]
    kernels = [run.history.kernel.diff(dim=0, prepend=torch.zeros(1, N, N)) for run in runs]
    norms = [run.history.rkhs_norm.square().diff(prepend=torch.zeros(1)).sqrt() for run in runs]
    expected = sum(slow_u1([k[step] for k in kernels], [b[step] for b in norms]) for step in range(2))
    assert bounds.rademacher(runs).u1 == pytest.approx(expected)


@pytest.mark.parametrize(
    ("train", "options", "reason"),
    [
        (descent, {"optimizer": torch.optim.Adam}, "not plain SGD"),
        (descent, {"batch_size": 3}, 'kernel="history"'),
        (flow, {"kernel": "none"}, 'kernel="final"'),
    ],
)
def test_u2_alone(model, sets, train, options, reason):
    runs = [train(model, data, sets[0], **options) for data in sets]
    found = bounds.rademacher(runs)
    assert found.u1 is None and found.complexity == found.u2 == pytest.approx(slow_u2(runs))
    assert reason in repr(found) and "finite steps" not in repr(found)


def test_names_broken_assumptions(model, sets):
    x, y = sets[0]
    found = bounds.rademacher(flow(model, data, (x[:4], 9 * y[:4])) for data in sets)
    assert "[0, 1]" in found.assumptions_not_met[0] and "as large as the 4 probes" in found.assumptions_not_met[1]


def test_no_kernel_outlives_its_turn(model, sets):
    kernels = []

    def train(model, data, probes):
        assert all(kernel() is None for kernel in kernels)
        run = flow(model, data, probes, kernel="history")
        kernels.append(weakref.ref(run.history.kernel))
        return run

    bounds.rademacher(train(model, data, sets[0]) for data in sets)
    bounds.resample(model, train, sets[0], sets[1], sets=3)
    assert len(kernels) == 6


def test_refusals(model, sets):
    first, other = flow(model, sets[0], "train"), nn.Linear(3, 1).double()
    sets[2][0][-1] = math.nan
    with pytest.warns(match="stopped"):
        diverged = descent(model, sets[2], sets[0], batch_size=3)
    for runs, message in [
        (first, "at least two runs"),
        ([first, first], "one function"),
        ([first, flow(other, sets[1], sets[0])], "other weights"),
        ([first, flow(model, sets[1], "train")], "other probes"),
        ([first, flow(model, sets[1], sets[0], times=(0, 0.5, 2))], "other times"),
        ([first, descent(model, sets[1], sets[0])], "the same way"),
        ([descent(model, sets[1], None)], "no probes"),
        ([diverged], "Run 1 did not finish"),
        ([first, model], "Run 2 is a Sequential"),
    ]:
        with pytest.raises(LPKError, match=message):
            bounds.rademacher(runs)


def test_resample_trains_copies_on_the_samples_and_on_draws_from_the_pool(model, sets):
    samples, pool, seen, runs = sets[0], sets[1], [], []
    weights, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    def train(model, data, probes):
        seen.append(data)
        runs.append(lpk.gradient_flow(model, loss_fn, data, probes, times=[0, 1], rtol=1e-3, batch_size=3))
        return runs[-1]

    found = bounds.resample(model, train, samples, pool, sets=3)
    assert found.u2 == pytest.approx(slow_u2(runs)) and seen[0] is samples
    for x, y in seen[1:]:
        distance, rows = (x[:, None] - pool[0]).norm(dim=2).min(1)
        assert len(x) == N and not distance.any() and torch.equal(y, pool[1][rows])
    assert not torch.equal(seen[1][0], seen[2][0])
    assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)

    def on_datasets(model, data, probes):
        return train(model, DataLoader(data, 4), DataLoader(probes, 4))

    longer = bounds.resample(model, on_datasets, TensorDataset(*samples), TensorDataset(*pool), sets=4)
    assert_close(longer.growth[:3], found.growth)
    assert bounds.resample(model, train, samples, pool, sets=3, seed=1).u2 != found.u2


def test_resample_refuses_before_training(model, sets):
    def train(*_):
        raise AssertionError

    for pool, options, message in [
        (sets[1], {"sets": 1}, "at least 2"),
        (sets[1], {"delta": 2}, "delta"),
        (sets[1], {"seed": -1}, "seed"),
        (TensorDataset(*sets[1]), {}, "two Datasets"),
        (DataLoader(TensorDataset(*sets[1])), {}, "no rows to draw"),
        (torch.empty(0, 3), {}, "no samples"),
    ]:
        with pytest.raises(LPKError, match=message):
            bounds.resample(model, train, sets[0], pool, **options)
