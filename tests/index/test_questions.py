"""Asking an index's scores what a run is asked, checking them against retraining, and saving them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lpk
from lpk import influence, plot
from tests.index.problems import Problem
from tests.influence.blobs import blobs
from tests.models import cross_entropy, mlp

ESTIMATES = "estimates from 2 checkpoints"


@pytest.mark.parametrize("by", ["alignment", "removal"])
def test_rankings_take_scores_and_say_what_they_are(by):
    problem = Problem.of()
    scores, labels = problem.index().query(problem.probes, by=by), problem.train[1]
    row, mean = scores.values[1], scores.values.mean(0)
    explanation = influence.explain(scores, 1, labels=labels, names=[f"text {i}" for i in range(30)])
    assert explanation.towards.keys.tolist() == row.argsort(descending=True)[: (row > 0).sum()].tolist()
    assert explanation.against.keys.tolist() == row.argsort()[: (row < 0).sum()].tolist()
    assert f"text {row.argmax()}" in str(explanation) and len(explanation.to_pandas()) == 30
    helpful, harmful = influence.helpful(scores, count=3), influence.harmful(scores, -2, count=2, among=labels == 0)
    assert torch.equal(helpful.scores, mean.topk(3).values) and helpful.to_numpy().dtype.names == ("sample", "score")
    assert harmful.keys.tolist() == row.masked_fill(labels != 0, 9).argsort()[:2].tolist()
    totals = influence.totals(scores, labels, 1)
    torch.testing.assert_close(totals.scores, torch.stack([row[labels == label].sum() for label in range(3)]))
    for result in (scores, explanation, helpful, harmful, totals):
        text = " ".join(str(result).split())
        assert ESTIMATES in text and "do not add up" in text and ("unverified" in text) == (by == "removal")
    ax = plot.samples(scores, 1, torch.rand(2, 2), torch.rand(30, 2, 2), count=1)
    assert ESTIMATES in ax.get_title()
    assert [text.get_text().split()[0] for text in ax.texts[1:3]] == [f"#{row.argmax()}", f"#{row.argmin()}"]


def test_with_top_the_leaders_are_the_same_and_what_needs_all_samples_is_refused():
    problem = Problem.of()
    index = problem.index(train=(problem.train[0] / 9, 0 * problem.train[1]))
    probes = problem.probes[0] / 9, torch.tensor([0, 1, 2])
    whole, kept = index.query(probes), index.query(probes, top=3)
    assert (whole.values[0] > 0).all()  # so that the lowest help too, and are not the next after the highest
    for probe in range(3):
        for ranking in (influence.helpful, influence.harmful):
            assert ranking(kept, probe).keys.tolist() == ranking(whole, probe).keys[:3].tolist()
    assert "Only the 3 highest" in str(influence.explain(kept, 0))
    for refused in (
        lambda: influence.helpful(kept),
        lambda: influence.explain(kept, None),
        lambda: influence.totals(kept, problem.train[1], 0),
        lambda: index.query(probes, by="removal", top=3).verify(print),
    ):
        with pytest.raises(lpk.LPKError, match="every sample.*top=3"):
            refused()


def test_the_wrong_kind_of_result_is_refused():
    problem = Problem.of()
    scores = (index := problem.index()).query(problem.probes)
    for refused, message in (
        (lambda: influence.explain(index, 0), "index.query"),
        (lambda: influence.label_errors(scores), "a Run or an Index"),
        (lambda: influence.helpful(scores, 0, part="output"), "no parts"),
        (lambda: influence.explain(scores, 0, alignment=scores.values), "ranking of their own"),
        (lambda: scores.verify(print), 'by="removal"'),
    ):
        with pytest.raises(lpk.LPKError, match=message):
            refused()


def fit(data, seed=0, steps=20):
    torch.manual_seed(seed)
    model, states = nn.Linear(4, 3).double(), []
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    for _ in range(steps):
        optimizer.zero_grad(), cross_entropy(model, data).mean().backward(), optimizer.step()
        states.append(copy.deepcopy(model.state_dict()))
    return model, states[steps // 2 - 1 :: steps // 2]


def test_labels_are_scored_by_their_losses_at_the_checkpoints():
    model, states = fit(data := blobs(60, flipped=6))
    problem = Problem(model, cross_entropy, data, None, states)
    index, (first, last) = problem.index(), (cross_entropy(problem.at(number), data).detach() for number in (0, 1))
    torch.testing.assert_close(influence.label_errors(index), 0.25 * first + 0.75 * last)
    assert influence.core_set(index, 0.1).tolist() == list(range(6))
    assert influence.core_set(index, 0.1, skip=0.1, labels=data[1]).min() >= 6


def test_verify_retrains_with_the_users_function_and_a_file_keeps_the_check(tmp_path):
    (x, y), probes, calls = blobs(60, flipped=12), blobs(6), []
    model, states = fit((x, y))
    index, groups = Problem(model, cross_entropy, (x, y), None, states).index(), torch.tensor([0, 0, 0, 1, 1, 2])
    scores = index.query(probes, by="removal", probe_groups=groups)

    def retrain(keep, seed):
        calls.append((keep, seed, fit((x[keep], y[keep]), seed)[0]))
        return calls[-1][2]

    check, means = scores.verify(retrain, subsets=10, fraction=0.3), F.normalize(F.one_hot(groups).T.double(), 1)
    assert check.passed and check.correlation > 0.7 and scores.check is check and check.subset_size == 18
    assert [seed for _, seed, _ in calls] == list(range(1, 11))
    for (keep, _, own), predicted, retrained in zip(calls, check.predicted, check.retrained, strict=True):
        torch.testing.assert_close(predicted, scores.values.sum(1) - scores.values[:, keep].sum(1))
        torch.testing.assert_close(retrained, means @ (cross_entropy(own, probes) - cross_entropy(model, probes)))
    assert "; verified" in str(influence.helpful(scores))

    scores.save(tmp_path / "scores")
    loaded = lpk.load(tmp_path / "scores")
    assert torch.equal(loaded.values, scores.values) and torch.equal(loaded.samples, scores.samples)
    assert str(loaded) == str(scores) and loaded.check.correlation_interval == check.correlation_interval
    with pytest.raises(lpk.LPKError, match="cannot be verified again"):
        loaded.verify(retrain)

    def on_the_others(keep, seed):
        return fit(([part[~torch.isin(torch.arange(60), keep)] for part in (x, y)]), seed)[0]

    assert "from chance" in scores.verify(on_the_others, subsets=6).cause and "FAILED" in str(influence.helpful(scores))
    assert "same measure" in scores.verify(lambda keep, seed: model, subsets=4).cause
    with pytest.raises(lpk.LPKError, match="retrain returned a tuple"):
        scores.verify(lambda keep, seed: fit((x, y), steps=2))


def test_other_routes_point_to_the_index(tmp_path):
    model, problem = mlp().double(), Problem.of()
    torch.save(model.state_dict(), tmp_path / "step-1.pt")
    for refused in (
        lambda: lpk.load(tmp_path),
        lambda: lpk.load(tmp_path / "step-1.pt"),
        lambda: lpk.replay(tmp_path, model, cross_entropy, problem.probes),
        lambda: lpk.Tracker(torch.compile(model), torch.optim.SGD(model.parameters()), cross_entropy),
    ):
        with pytest.raises(lpk.LPKError, match="checkpoints alone, use lpk.build_index"):
            refused()
    problem.index(folder=tmp_path)
    with pytest.raises(lpk.LPKError, match="belongs to an index"):
        lpk.load(tmp_path)
