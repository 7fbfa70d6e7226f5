"""`run.since`."""

import dataclasses

import pytest
import torch
from torch.utils.data import DataLoader

import lpk
from lpk._run.figures import details_of
from lpk._run.loss_means import LossMeans
from tests.comparing import assert_same
from tests.models import CASES, cross_entropy, mlp
from tests.training import Experiment, adam, plain_loop, sgd


def results_after_each_epoch(experiment, epochs=3, **options):
    def loop(loop):
        for _ in range(epochs):
            if loop.tracker is not None:
                results.append(loop.tracker.result())
            plain_loop(loop, 1)

    results, experiment.loop = [], loop
    last = experiment.tracked(**options)
    return [*results, last]


def test_a_stretch_of_sgd_is_what_a_tracker_of_those_steps_alone_gives(tmp_path):
    model, (x, y), probes = CASES["in_place"].model(), CASES["in_place"].data(8), CASES["in_place"].data(3)
    optimizer, loader = (
        torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.01),
        DataLoader(list(zip(x, y, strict=True)), 4),
    )
    options = {"quadrature": "trapezoid", "kernel": "history", "tokens": True}

    def train(*trackers):
        for batch, ids in zip(loader, loader.batch_sampler, strict=True):
            for tracker in trackers:
                tracker.observe(batch, ids)
            optimizer.zero_grad()
            cross_entropy(model, batch).mean().backward()
            optimizer.step()

    with lpk.Tracker(model, optimizer, cross_entropy, probes, **options) as whole:
        train(whole)
        earlier = whole.result()
        with lpk.Tracker(model, optimizer, cross_entropy, probes, **options) as late:
            train(whole, late)
    stretch, expected = whole.result().since(earlier), late.result()
    for name in (
        "initial_loss",
        "final_loss",
        "contributions",
        "parts",
        "other",
        "kernel",
        "self_influence",
        "times_seen",
    ):
        torch.testing.assert_close(getattr(stretch, name), getattr(expected, name))
    torch.testing.assert_close(vars(stretch.history), vars(expected.history))
    torch.testing.assert_close(stretch.tokens(3), expected.tokens(3))
    torch.testing.assert_close(*(details_of(run).output_influence for run in (stretch, expected)))
    torch.testing.assert_close(*(LossMeans.of(details_of(run).loss_sums).plain for run in (stretch, expected)))
    assert "stretch after step 2" in repr(stretch) and "already depend on the training set" in str(stretch.bound())
    stretch.save(tmp_path / "run")
    assert_same(lpk.load(tmp_path / "run"), stretch)


def test_stretches_under_momentum_verify_and_add_up_to_the_run():
    results = results_after_each_epoch(Experiment(optimizer=adam))
    stretches = [later.since(earlier) for earlier, later in zip(results, results[1:], strict=False)]
    assert all(stretch.verify().passed and stretch.times_seen.eq(1).all() for stretch in stretches)
    torch.testing.assert_close(sum(stretch.parts["output"] for stretch in stretches), results[-1].parts["output"])
    nested = results[3].since(results[1]).since(stretches[1])
    torch.testing.assert_close(nested.contributions, stretches[2].contributions)
    assert nested.notes == stretches[2].notes
    assert "0 steps" in repr(results[2].since(results[2]))


def test_a_stretch_is_allowed_the_error_of_the_whole_run_and_no_more():
    *_, earlier, run = results_after_each_epoch(Experiment(), epochs=12)
    stretch, allowed = run.since(earlier), 1e-2 * (run.final_loss - run.initial_loss).norm()
    for share, passes in ((0.7, True), (1.3, False)):
        contributions = stretch.contributions.clone()
        contributions[0, 0] += share * allowed
        verification = dataclasses.replace(stretch, contributions=contributions).verify()
        assert verification.passed == passes and verification.relative_error > 1e-2
        assert ("what the whole run is allowed" in str(verification)) == passes


def test_samples_that_are_new_in_a_stretch_keep_all_their_credit():
    model, probes = mlp().double(), CASES["mlp"].data(3)
    optimizer, results = sgd(model.parameters()), []
    with lpk.Tracker(model, optimizer, cross_entropy, probes) as tracker:
        for ids in ([0, 1], [2, 3]):
            tracker.observe(batch := CASES["mlp"].data(2), ids)
            optimizer.zero_grad()
            cross_entropy(model, batch).mean().backward()
            optimizer.step()
            results.append(tracker.result())
    stretch = results[1].since(results[0])
    assert stretch.times_seen.tolist() == [0, 0, 1, 1] and not stretch.contributions[:, :2].any()
    assert torch.equal(stretch.contributions[:, 2:], results[1].contributions[:, 2:])


def test_only_an_earlier_result_of_the_same_tracker_is_taken():
    experiment = Experiment()
    _, earlier, run = results_after_each_epoch(experiment, epochs=2)
    experiment.optimizer = adam
    flow = lpk.gradient_flow(mlp().double(), cross_entropy, experiment.probes, times=[0, 1])
    for later, other, message in [
        (earlier, run, "later of the two"),
        (run, results_after_each_epoch(experiment, epochs=2)[1], "not results of one tracker"),
        (run, 3, "is a int"),
        (flow, flow, "stretch of a flow"),
    ]:
        with pytest.raises(lpk.LPKError, match=message):
            later.since(other)


def test_results_that_are_split_differently_leave_the_rest_alone():
    experiment = Experiment()
    earlier = results_after_each_epoch(experiment, parts={"output": "0.*"})[1]
    assert list(results_after_each_epoch(experiment)[-1].since(earlier).parts) == ["rest"]
