"""Credit from the first steps of an optimizer that divides by a second moment."""

import itertools
import warnings
from functools import partial

import pytest
import torch
from torch import nn, optim

import lpk
from lpk import influence
from lpk.losses import cross_entropy
from tests.comparing import assert_same
from tests.models import mlp
from tests.training import Experiment, adam, momentum


def for_steps(count, after_step=lambda loop, step: None):
    def loop_of(loop):
        batches = (batch for _ in range(count) for batch in loop.loader)
        for step, batch in enumerate(itertools.islice(batches, count), 1):
            loop.step(batch)
            after_step(loop, step)

    return loop_of


def scores_of(explanation):
    scores = torch.zeros(10, dtype=torch.float64)
    for table in (explanation.against, explanation.towards):
        scores[table.keys] = table.scores
    return scores


def speaks_of_warm_up(run):
    return any("warm-up from zero" in note for note in run.notes)


@pytest.mark.parametrize(
    ("optimizer", "steps"),
    [(adam, 4), (optim.Adagrad, 4), (optim.RMSprop, 4), (partial(optim.RMSprop, momentum=0.5), 8), (momentum, 0)],
)
def test_explain_ranks_by_what_the_reference_credits_after_those_steps(optimizer, steps):
    experiment = Experiment(loop=for_steps(9), optimizer=optimizer)
    run, whole = experiment.tracked(quadrature="trapezoid", parts={}), experiment.reference()
    experiment.loop = for_steps(steps)
    expected = (whole.contributions - experiment.reference().contributions) / whole.self_influence.sqrt()
    torch.testing.assert_close(scores_of(explanation := influence.explain(run, 1)), expected[1])
    torch.testing.assert_close(run.contributions, whole.contributions)
    assert (f"first {steps} steps" in " ".join(explanation.warnings)) == speaks_of_warm_up(run) == (steps > 0)


def test_results_stretches_files_and_states_agree_wherever_they_are_taken(tmp_path):
    results, states = {}, {}

    def keep(loop, step):
        if loop.tracker is not None:
            results[step], states[step] = loop.tracker.result(), loop.tracker.state_dict()

    experiment = Experiment(loop=for_steps(7, keep), optimizer=adam)
    run = experiment.tracked()
    expected = (run.parts["output"] - results[4].parts["output"])[0]
    for own in (run, run.since(results[2]), run.since(results[4])):
        torch.testing.assert_close(scores_of(influence.explain(own, 0)), expected)
    assert speaks_of_warm_up(run.since(results[2])) and not speaks_of_warm_up(run.since(results[4]))
    table = influence.explain(run, 0).towards
    assert torch.equal(table.contributions, run.parts["output"][0, table.keys])
    run.save(tmp_path / "run")
    assert_same(lpk.load(tmp_path / "run"), run)
    for step in (3, 4, 5):
        loop = experiment.start()
        with lpk.Tracker(loop.model, loop.optimizer, experiment.loss_fn, experiment.probes) as tracker:
            tracker.load_state_dict(states[step])
        torch.testing.assert_close(*(scores_of(influence.explain(own, 0)) for own in (tracker.result(), results[step])))
    assert torch.equal(scores_of(influence.explain(results[3], 0)), results[3].parts["output"][0])
    assert "All of this run" in " ".join(influence.explain(results[3], 0).warnings)


def test_nothing_is_left_out_if_the_optimizer_has_stepped_before():
    experiment = Experiment(model=mlp().double(), optimizer=adam)
    for_steps(5)(loop := experiment.start())
    with lpk.Tracker(loop.model, loop.optimizer, experiment.loss_fn, experiment.probes) as tracker:
        loop.loader = tracker.watch(loop.loader)
        for_steps(6)(loop)
    run = tracker.result()
    assert torch.equal(scores_of(influence.explain(run, 0)), run.parts["output"][0]) and not run.notes


def one_epoch(make_optimizer, warm_up=0):
    """Samples 0 to 7 are the first step's."""
    x = torch.randn(4 + 8 * 80, 32)
    y, model = x[:, :4].argmax(1), nn.Sequential(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 4))
    optimizer = make_optimizer(model.parameters())
    schedule = optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / warm_up) if warm_up else 1)
    options = {"quadrature": "trapezoid", "kernel": "none", "num_samples": 640}
    with lpk.Tracker(model, optimizer, cross_entropy, (x[640:], y[640:]), **options) as tracker:
        for ids in torch.arange(640).split(8):
            tracker.observe(batch := (x[ids], y[ids]), ids)
            optimizer.zero_grad()
            cross_entropy(model, batch).mean().backward()
            optimizer.step()
            schedule.step()
    return tracker.result()


def places_of_the_first_batch(rank):
    return sum(int((rank(probe).keys[:5] < 8).sum()) for probe in range(4))


@pytest.mark.parametrize("optimizer", [optim.AdamW, partial(optim.RMSprop, lr=1e-4, momentum=0.9)])
def test_the_first_batch_leads_harmful_with_a_warning_and_does_not_lead_explain(optimizer):
    run = one_epoch(optimizer)
    with pytest.warns(UserWarning, match="most of their credit from the first"):
        assert places_of_the_first_batch(partial(influence.harmful, run)) >= 10
    assert places_of_the_first_batch(lambda probe: influence.explain(run, probe).against) <= 4
    title = lpk.plot.samples(run, 0, torch.rand(2, 2), torch.rand(640, 2, 2), count=1).get_title()
    assert "without the first" in title
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(influence.helpful(run, 0, among=range(400, 640), part="rest")) == 10


@pytest.mark.filterwarnings("error")
def test_a_warm_up_from_zero_avoids_it():
    run = one_epoch(optim.AdamW, warm_up=10)
    assert places_of_the_first_batch(partial(influence.harmful, run)) <= 4 and not run.notes
    assert "noise" not in repr(influence.explain(run, 0))


@pytest.mark.parametrize(
    "restart",
    [lambda loop: loop.optimizer.state.clear(), lambda loop: loop.model.requires_grad_()],
    ids=["reset", "thaw"],
)
def test_a_second_moment_that_begins_in_mid_run_is_named(restart):
    model = mlp().double()
    model[0].requires_grad_(False)
    run = Experiment(
        loop=for_steps(8, lambda loop, step: step == 6 and restart(loop)), optimizer=adam, model=model
    ).tracked()
    for sentences in (run.notes, influence.explain(run, 0).warnings):
        assert any("in step 7, some parameters began with a new second moment" in text for text in sentences)


def test_a_stretch_names_a_new_second_moment_only_if_it_has_some_of_its_first_steps():
    results = {}

    def after_step(loop, step):
        if loop.tracker is not None:
            results[step] = loop.tracker.result()
        if step in (2, 8):
            loop.optimizer.state.clear()

    run = Experiment(loop=for_steps(14, after_step), optimizer=adam).tracked()
    for start, named in {7: True, 11: True, 12: False}.items():
        stretch = run.since(results[start])
        for sentences in (stretch.notes, influence.explain(stretch, 0).warnings):
            assert ["in step 9," in text for text in sentences if "new second moment" in text] == [True] * named


def test_a_stretch_of_a_run_with_a_warm_up_is_not_told_to_have_one():
    results = {}

    def after_step(loop, step):
        if loop.tracker is not None:
            results[step] = loop.tracker.result()
        loop.optimizer.param_groups[0]["lr"] = step / 1000

    run = Experiment(loop=for_steps(9, after_step), optimizer=partial(optim.Adam, lr=0.0)).tracked()
    assert not speaks_of_warm_up(run) and not speaks_of_warm_up(run.since(results[2]))
