import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import lpk
from lpk import influence
from lpk._run.figures import details_of
from lpk._run.loss_means import LossMeans
from tests.influence.blobs import blobs, loss_fn, train


def tracked(model, loss_fn, data, batches, rate=0.01):
    """The run, and the step and the loss of each visit to each sample."""
    optimizer, visits = torch.optim.Adam(model.parameters(), rate), [[] for _ in data[0]]
    with lpk.Tracker(model, optimizer, loss_fn, num_samples=len(data[0])) as tracker:
        for step, ids in enumerate(batches, 1):
            tracker.observe(batch := (data[0][ids], data[1][ids]), ids)
            optimizer.zero_grad()
            (losses := loss_fn(model, batch)).nanmean().backward()
            optimizer.step()
            for sample, loss in zip(ids.tolist(), losses.tolist(), strict=True):
                visits[sample].append((step, loss))
    return tracker.result(), visits


def mean_losses(visits, power):
    means = [sum(t**power * loss for t, loss in own) / sum(t**power for t, _ in own) for own in visits]
    return torch.tensor(means, dtype=torch.float64)


def epochs(size, count, batch=100):
    return [ids for _ in range(count) for ids in torch.randperm(size).split(batch)]


def network(inputs, outputs, width=32):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))


def planted(size):
    return torch.randperm(size) < size // 10


def digits(size):
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x[:size] / 16).float(), torch.tensor(y[:size])


def precision(scores, wrong):
    return float(wrong[scores.topk(int(wrong.sum())).indices].double().mean())


def test_the_score_is_the_recent_mean_loss_also_where_a_sample_is_drawn_twice():
    draws = [torch.randint(12, (10,)) for _ in range(12)]
    run, visits = tracked(network(4, 3).double(), loss_fn, blobs(12, flipped=2), draws)
    torch.testing.assert_close(influence.label_errors(run), mean_losses(visits, 6))


def test_memorized_labels_are_found_by_the_plain_mean_loss():
    (x, y), wrong, model = digits(200), planted(200), network(64, 10, 128)
    data = x, torch.where(wrong, (y + torch.randint(1, 10, y.shape)) % 10, y)
    run, visits = tracked(model, loss_fn, data, epochs(200, 80), rate=0.02)
    scores, settled = influence.label_errors(run), mean_losses(visits, 6).argsort()[:196]
    torch.testing.assert_close(scores[settled], mean_losses(visits, 0)[settled], rtol=1e-4, atol=1e-6)
    by_gradients = precision(details_of(run).output_influence, wrong)
    assert precision(scores, wrong) >= by_gradients - 0.051 > precision(loss_fn(model, data), wrong) + 0.1


def test_the_lead_is_kept_while_labels_are_being_memorized():
    (x, y), wrong = digits(400), torch.randperm(400) < 120
    data = x, torch.where(wrong, (y + torch.randint(1, 10, y.shape)) % 10, y)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    run, visits = tracked(model, loss_fn, data, epochs(400, 80))
    by_gradients = precision(details_of(run).output_influence, wrong)
    assert precision(influence.label_errors(run), wrong) >= by_gradients - 0.05
    assert by_gradients > precision(mean_losses(visits, 6), wrong) + 0.1


def test_large_first_losses_that_fall_fast_are_not_taken_for_memorized_labels():
    x, wrong = torch.randn(300, 20), planted(300)
    data = x, 2 * x @ torch.randn(20) + 2 * wrong * torch.randn(300).sign()
    model = nn.Sequential(nn.Linear(20, 256), nn.ReLU(), nn.Linear(256, 1))
    run, visits = tracked(model, lpk.losses.squared_error, data, epochs(300, 20, 50), rate=0.003)
    by_final_loss = precision(lpk.losses.squared_error(model, data), wrong)
    assert precision(influence.label_errors(run), wrong) >= by_final_loss - 0.05
    assert by_final_loss > precision(mean_losses(visits, 0), wrong) + 0.3


def absolute_error(wrong):
    x = torch.randn(len(wrong), 8)
    y = x @ torch.randn(8) / 3 + 3 * wrong * torch.randn(len(x)).sign()
    return network(8, 1), lambda model, batch: (model(batch[0])[:, 0] - batch[1]).abs(), (x, y)


def small_errors_beside_a_large_first_loss(wrong):
    x = torch.randn(len(wrong), 8)
    y = x @ torch.randn(8) / 4 + 0.3 * wrong * torch.randn(len(x)).sign()
    return nn.Linear(8, 1), lambda model, batch: (model(batch[0])[:, 0] - batch[1]).square(), (x, y)


def tagging_loss(model, batch):
    return F.cross_entropy(model(batch[0]).mT, batch[1], reduction="none").sum(1) / (batch[1] >= 0).sum(1)


def tags_of_varied_lengths(wrong):
    x = torch.randint(40, (len(wrong), 12))
    y = (x + (wrong[:, None] & (torch.arange(12) % 2 == 0))) % 5
    y[torch.arange(12) >= torch.randint(2, 13, (len(x), 1))] = -100
    return nn.Sequential(nn.Embedding(40, 16), nn.Linear(16, 5)), tagging_loss, (x, y)


def several_labels(wrong):
    x = torch.randn(len(wrong), 8)
    y = (x @ torch.randn(8, 6) > 0) ^ (wrong[:, None] & (torch.rand(len(x), 6).argsort(1) < 2))
    criterion = nn.BCEWithLogitsLoss(reduction="none")
    return network(8, 6), lambda model, batch: criterion(model(batch[0]), batch[1]).mean(1), (x, y.float())


@pytest.mark.parametrize(
    "problem", [absolute_error, small_errors_beside_a_large_first_loss, tags_of_varied_lengths, several_labels]
)
def test_it_does_as_well_as_the_final_loss(problem):
    model, own_loss, data = problem(wrong := planted(400))
    run, _ = tracked(model, own_loss, data, epochs(400, 20), rate=0.02)
    assert precision(influence.label_errors(run), wrong) >= precision(own_loss(model, data), wrong) - 0.05 > 0.7


@pytest.mark.parametrize("count", [10, 30])
def test_rare_errors_are_found_while_the_clean_samples_losses_fall(count):
    x, wrong, model = torch.randn(1000, 8), torch.randperm(1000) < count, network(8, 1)
    data = x, x @ torch.randn(8) / 2 + 0.05 * torch.randn(1000) + wrong * torch.randn(1000).sign()
    run, visits = tracked(model, lpk.losses.squared_error, data, epochs(1000, 20), rate=0.003)
    by_final_loss = precision(lpk.losses.squared_error(model, data), wrong)
    assert precision(influence.label_errors(run), wrong) >= by_final_loss - 0.05
    assert by_final_loss > precision(mean_losses(visits, 0), wrong) + 0.2


def test_samples_that_were_never_seen_are_named_and_come_last_also_below_negative_losses():
    run, visits = tracked(network(4, 3).double(), lambda m, b: loss_fn(m, b) - 9, blobs(6), [torch.arange(1, 5)] * 3)
    with pytest.warns(UserWarning, match="2 of the 6 samples were never seen .*: 0, 5"):
        scores = influence.label_errors(run)
    torch.testing.assert_close(scores[1:5], mean_losses(visits[1:5], 6))
    assert scores[[0, 5]].max() < scores[1:5].min()


def test_a_sample_without_a_labelled_token_does_not_take_anothers_loss():
    model, _, (x, y) = tags_of_varied_lengths(torch.tensor([True, False, False, False]))
    y[2] = -100
    run, visits = tracked(model, tagging_loss, (x, y), [torch.arange(4)] * 3)
    for found, power in zip(LossMeans.of(details_of(run).loss_sums), (0, 1, 6), strict=True):
        torch.testing.assert_close(found, mean_losses(visits, power), rtol=1e-5, atol=0, equal_nan=True)
    assert (influence.label_errors(run) > 0).tolist() == [True, True, False, True]


@pytest.mark.parametrize("count", [1, 2])
def test_a_single_epoch_is_warned_of(count):
    run, _ = tracked(network(4, 3).double(), loss_fn, blobs(12), epochs(12, count, 4))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        influence.label_errors(run)
    assert ["seen only once" in str(warning.message) for warning in caught] == [True] * (count == 1)


@pytest.mark.filterwarnings("error")
def test_a_flow_has_the_same_means_over_its_time():
    """The loss (w - y)^2 / 2 flows to w = mean(y) (1 - e^-t)."""
    model, y = nn.Linear(1, 1, bias=False).double(), torch.tensor([0.0, 1, 2, 9], dtype=torch.float64)
    nn.init.zeros_(model.weight)
    data, times = (torch.ones(4, 1, dtype=torch.float64), y), torch.linspace(0, 2, 2001, dtype=torch.float64)
    run = lpk.gradient_flow(model, lambda m, b: (m(b[0])[:, 0] - b[1]).square() / 2, data, times=[0, 1, 2])
    losses = (3 * (1 - (-times).exp()) - y[:, None]).square() / 2
    for found, power in zip(LossMeans.of(details_of(run).loss_sums), (0, 1, 6), strict=True):
        torch.testing.assert_close(found, losses @ times**power / (times**power).sum(), rtol=0.02, atol=0.01)
    assert influence.label_errors(run).argmax() == 3


def test_a_run_of_an_earlier_format_keeps_its_scores():
    run = lpk.load(Path(__file__).parents[1] / "data" / "format4" / "run.safetensors")
    assert torch.equal(influence.label_errors(run), details_of(run).output_influence)
    influence.label_errors(run).zero_()
    assert influence.label_errors(run).all()


@pytest.fixture(scope="module")
def run_and_order():
    """A run, and its samples by their summed squared gradient at the output, the largest first."""
    torch.manual_seed(0)
    run, squares = train(blobs(60, flipped=4), None)
    return run, squares.argsort(descending=True).tolist()


def test_core_set_takes_the_largest_output_gradients_after_those_skipped(run_and_order):
    run, order = run_and_order
    assert influence.core_set(run, 0.3).tolist() == sorted(order[:18])
    assert influence.core_set(run, 0.3, skip=0.1).tolist() == sorted(order[6:24])
    assert influence.core_set(run, 1e-6).tolist() == order[:1]


def test_core_set_keeps_each_class_its_share(run_and_order):
    (run, order), labels = run_and_order, ["a"] * 30 + ["b"] * 20 + ["c"] * 10
    shares = {"a": 9, "b": 6, "c": 3}
    expected = [i for label, share in shares.items() for i in [i for i in order if labels[i] == label][:share]]
    assert influence.core_set(run, 0.3, labels=labels).tolist() == sorted(expected)
