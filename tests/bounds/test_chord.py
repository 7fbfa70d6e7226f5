import copy
import dataclasses
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

import lpk
from lpk import LPKError, bounds
from lpk.losses import miss_probability
from tests import reference
from tests.models import CASES, Net, cross_entropy, floats, mlp
from tests.training import Stream, everything


def trained(model, loss_fn, batch, steps=5, rate=0.02):
    """The state that it started from."""
    start, optimizer = copy.deepcopy(model.state_dict()), torch.optim.Adam(reference.trainable(model), rate)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_fn(model, batch).mean().backward()
        optimizer.step()
    return start


def slow_chord(model, start, loss_fn, batch, nodes=8):
    """The complexity and the relative error of the identity, from the whole table of samples by parameters."""
    twin = copy.deepcopy(model).eval()
    ends = [(p, start[name], p.detach().clone()) for name, p in twin.named_parameters() if p.requires_grad]
    phi, change = 0, loss_fn(twin, batch)
    for parameter, first, _ in ends:
        parameter.data = first
    change = (change - loss_fn(twin, batch)).detach()
    for place, weight in zip(*np.polynomial.legendre.leggauss(nodes), strict=True):
        for parameter, first, last in ends:
            parameter.data = first + (place + 1) / 2 * (last - first)
        phi = phi + weight / 2 * reference.jacobian_in_place(twin, loss_fn, batch)
    spreads = [part.var(0, correction=0).sum().sqrt() for part in phi.split([p.numel() for p, _, _ in ends], 1)]
    lengths = [(last - first).norm() for _, first, last in ends]
    error = reference.relative_error(phi @ reference.flat([last - first for _, first, last in ends]), change)
    return float(torch.stack(lengths) @ torch.stack(spreads)) / math.sqrt(len(phi)), float(error)


@pytest.fixture
def problem():
    model, (x, _) = mlp().double(), floats(4)(300)
    train = x, x[:, :3].argmax(1)
    return model, trained(model, cross_entropy, train, 20), train


@pytest.mark.parametrize(
    "name", ["mlp", "conv2d", "batch_norm", "dropout", "tied", "frozen_and_unused", "lora", "gru", "embedding", "gpt2"]
)
def test_the_complexity_is_that_of_the_formula(name):
    case = CASES[name]
    model, train = case.model(), case.data(7)
    start = trained(model, case.loss_fn, train)
    expected, error = slow_chord(model, start, case.loss_fn, train)
    for budget in (None, 50_000):
        found = bounds.chord(model, start, case.loss_fn, train, memory_budget=budget)
        assert found.complexity == pytest.approx(expected, rel=1e-8) and found.sampling_error == 0
        assert found.relative_error == pytest.approx(error, abs=1e-9)
        assert ("buffers are held" in repr(found)) == (name == "batch_norm")
    assert found.training_loss == pytest.approx(case.loss_fn(model.eval(), train).mean().item())


def test_the_result_and_a_loss_that_was_not_trained_on(problem):
    model, start, train = problem
    found = bounds.chord(model, start, miss_probability, train, delta=0.1)
    assert isinstance(found, bounds.Bound) and found.assumptions_not_met == () and found.samples == 300
    assert found.value == pytest.approx(2 * found.complexity + 3 * math.sqrt(math.log(20) / 600))
    assert found.loss_bound == pytest.approx(miss_probability(model, train).mean().item() + found.value)
    assert all(words in repr(found) for words in (f"at most {found.loss_bound:.4g}", "an estimate", "all 300"))
    assert f"with the training loss {found.loss_bound:.3g}" in bounds.table(found)
    for training_loss, is_vacuous in ((0.2, False), (0.8, True)):  # beside a gap of 0.3, which is not
        changed = dataclasses.replace(found, complexity=0.1, confidence=0.1, training_loss=training_loss)
        assert ("vacuous" in repr(changed)) == ("vacuous" in bounds.table(changed)) == is_vacuous
    assert "must lie in [0, 1]" in bounds.chord(model, start, cross_entropy, train).assumptions_not_met[0]


FORMS = [
    lambda samples: samples,
    list,
    Stream,
    lambda samples: DataLoader(Stream(samples), 7),
    lambda samples: DataLoader(list(DataLoader(samples, 7)), None),
    lambda samples: DataLoader(samples, 7, shuffle=True, drop_last=True),
    lambda samples: DataLoader(samples, None, sampler=data.BatchSampler(data.RandomSampler(samples), 7, True)),
    lambda samples: DataLoader(samples + samples, 7, sampler=data.WeightedRandomSampler([1] * 300 + [0] * 300, 50)),
    lambda samples: DataLoader(samples, 7, sampler=np.arange(300).repeat(3)),
    lambda samples: DataLoader(samples + samples, 7, sampler=data.SubsetRandomSampler(torch.arange(300))),
    lambda samples: DataLoader(samples + samples, batch_sampler=np.arange(300).reshape(-1, 10)),
]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_training_set_gives_the_same_and_nothing_is_changed(problem, form):
    model, start, train = problem
    formed = form(TensorDataset(*train))
    before, random_state = [tensor.clone() for tensor in everything(model)[:-1]], torch.get_rng_state()
    for samples in (40, 300):
        found, expected = (
            bounds.chord(model, start, miss_probability, given, samples=samples) for given in (formed, train)
        )
        assert found.samples == samples and found.loss_bound == pytest.approx(expected.loss_bound, rel=1e-9)
    torch.testing.assert_close(everything(model)[:-1], before, rtol=0, atol=0)
    assert model.training and torch.equal(torch.get_rng_state(), random_state)


def test_only_the_samples_that_are_used_are_fetched(problem):
    class Huge(data.Dataset):
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            fetched.append(index)
            return train[0][index % 300], train[1][index % 300]

    (model, start, train), fetched = problem, []
    found = bounds.chord(model, start, miss_probability, Huge(), samples=50)
    assert len(set(fetched)) == len(fetched) == 50 and "50 of 1000000000" in repr(found)


def test_the_sampling_error_is_the_scatter_between_draws(problem):
    model, start, (x, y) = problem
    orders = (torch.randperm(300) for _ in range(40))
    draws = [bounds.chord(model, start, miss_probability, (x[order], y[order]), samples=150) for order in orders]
    values, errors = np.array([(found.value, found.sampling_error) for found in draws]).T
    assert errors.mean() == pytest.approx(values.std(), rel=0.25)
    assert abs(values.mean() - bounds.chord(model, start, miss_probability, (x, y)).value) < 0.5 * errors.mean()


def test_batches_that_cannot_be_cut():
    def loss_fn(model, batch):  # each sample has some of the rows
        rows, owners = batch
        return rows.new_zeros(int(owners.max()) + 1).index_add(0, owners, model(rows)[:, 0]).mul(9).sigmoid()

    model, batch = mlp().double(), (floats(4)(9)[0], torch.tensor([0, 0, 1, 2, 2, 2, 3, 3, 3]))
    start = trained(model, loss_fn, batch, rate=0.3)
    expected = slow_chord(model, start, loss_fn, batch, 256)[0]
    assert bounds.chord(model, start, loss_fn, batch).complexity == pytest.approx(expected, rel=0.05)
    assert bounds.chord(model, start, loss_fn, batch, samples=3).samples == 3


def test_a_loss_that_changes_sharply_gets_more_nodes():
    model, x = Net(lambda m, x: (40 * (m.w - x[:, :2]).sum(1)).sigmoid(), w=torch.zeros(2)).double(), floats(4)(30)[0]
    start, model.w.data = copy.deepcopy(model.state_dict()), torch.tensor([1.0, 0.5]).double()
    model.w.data += 0.5
    found, (few, many) = (
        bounds.chord(model, start, Net.__call__, x),
        (slow_chord(model, start, Net.__call__, x, nodes)[0] for nodes in (8, 256)),
    )
    assert found.complexity == pytest.approx(many, rel=0.03) and few != pytest.approx(many, rel=0.2)
    assert found.relative_error < 0.05 and not found.assumptions_not_met


def test_a_gradient_that_is_not_the_derivative_is_reported(problem):
    def error_rate(model, batch):
        return miss_probability(model, batch).round()

    model, start, (x, y) = problem
    [broken] = bounds.chord(model, start, error_rate, (x[:20], y[:20])).assumptions_not_met
    assert "miss the change in loss by 100%" in broken


def test_what_start_may_leave_out_and_parameters_that_were_frozen_later():
    case = CASES["tied"]
    model, train = nn.Sequential(nn.Identity(), case.model()), case.data(6)
    start = trained(model, cross_entropy, train)
    expected = bounds.chord(model, start, cross_entropy, train).value
    one_name_each = {name: start[name] for name, _ in model.named_parameters()}
    assert len(one_name_each) < len(start)
    assert bounds.chord(model.requires_grad_(False), one_name_each, cross_entropy, train).value == expected
    assert not any(parameter.requires_grad for parameter in model.parameters())

    model, train = CASES["lora"].model(), floats(4)(6)
    start, trainable = trained(model, cross_entropy, train), {n for n, p in model.named_parameters() if p.requires_grad}
    adapter = {name: start[name] for name in trainable}
    found = [bounds.chord(model, s, cross_entropy, train).value for s in (start, adapter, model.state_dict() | adapter)]
    assert len(adapter) < len(start) and len(set(found)) == 1


def test_weights_that_have_not_moved_are_pointed_out(problem):
    model, _, train = problem
    found = bounds.chord(model, copy.deepcopy(model.state_dict()), miss_probability, train)
    assert found.complexity == 0 and "copied too late" in found.assumptions_not_met[0]


def test_an_open_tracker_takes_no_notice(problem):
    model, start, train = problem
    with lpk.Tracker(model, torch.optim.SGD(model.parameters(), 0.1), cross_entropy) as tracker:
        found = bounds.chord(model, start, miss_probability, tracker.watch(DataLoader(TensorDataset(*train), 50)))
    assert found.value == pytest.approx(bounds.chord(model, start, miss_probability, train).value)
    assert not tracker.result().times_seen.any()


def test_refusals(problem):
    model, start, (x, y) = problem
    name = next(iter(start))
    for changes, message in [
        ({"start": model.state_dict()}, "shares its memory"),
        ({"start": start | {name: model.state_dict()[name]}}, f"{name} shares its memory"),
        ({"start": model}, "must be a state_dict"),
        ({"start": {}}, f"no entry for the parameter {name}"),
        ({"start": {"state_dict": start}}, "has the entry 'state_dict'"),
        ({"start": start | {name: nn.UninitializedParameter()}}, "lazy module"),
        ({"start": start | {name: torch.zeros(2)}}, r"has shape \(2,\)"),
        ({"start": start | {name: start[name] * math.nan}}, "NaN or infinite"),
        ({"train": (x[:0], y[:0])}, "train is empty"),
        ({"train": TensorDataset(x[:0], y[:0])}, "train is empty"),
        ({"train": Stream(zip(x, y, strict=True))}, "read a second time"),
        ({"loss_fn": lambda *given: cross_entropy(*given).mean()}, "one loss per sample"),
        ({"samples": 1}, "at least 2"),
        ({"delta": 0}, "delta"),
    ]:
        with pytest.raises(LPKError, match=message):
            bounds.chord(**{"model": model, "start": start, "loss_fn": cross_entropy, "train": (x, y)} | changes)
    with pytest.raises(LPKError, match="shares its memory"):
        bounds.chord(model.requires_grad_(False), model.state_dict(), cross_entropy, (x, y))
