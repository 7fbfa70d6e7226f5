"""Loops that reach lpk in an unusual phase of a step."""

import pytest
import torch

import lpk
from tests.models import cross_entropy, floats, mlp
from tests.training import Experiment, adam, plain_loop


def test_a_result_from_the_users_own_step_hook_has_that_step():
    steps = []

    def loop(loop):
        if loop.tracker:
            loop.optimizer.register_step_post_hook(lambda *_: steps.append(len(loop.tracker.result().history.time)))
        plain_loop(loop)

    run = Experiment(loop=loop, optimizer=adam).tracked()
    torch.manual_seed(0)
    assert steps == [1, 2, 3, 4, 5, 6]
    assert torch.equal(run.contributions, Experiment(optimizer=adam).tracked().contributions)


def test_two_backward_passes_on_one_batch_are_one_visit():
    def loop(loop):
        for batch in loop.loader:
            loop.optimizer.zero_grad()
            losses = loop.loss_fn(loop.model, batch)
            (0.25 * losses.mean()).backward(retain_graph=True)
            (0.75 * losses.mean()).backward()
            loop.optimizer.step()

    experiment = Experiment(loop=loop)
    run, experiment.loop = experiment.tracked(), lambda loop: plain_loop(loop, 1)
    expected = experiment.tracked()
    for name in ("contributions", "self_influence", "times_seen"):
        torch.testing.assert_close(getattr(run, name), getattr(expected, name), rtol=1e-10, atol=1e-14)


def started(loss_fn=cross_entropy):
    model = mlp().double()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return model, optimizer, lpk.Tracker(model, optimizer, loss_fn)


def test_a_step_inside_the_backward_pass_is_refused():
    (model, optimizer, tracker), batch = started(), floats(4)(4)
    model[0].weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with tracker, pytest.raises(lpk.LPKError, match=r"inside loss.backward\(\)"):
        tracker.observe(batch, range(4))
        cross_entropy(model, batch).mean().backward()


def test_a_loss_fn_that_cannot_take_the_training_batch_is_named():
    *_, tracker = started(lambda model, batch: cross_entropy(model, batch["pair"]))
    with tracker, pytest.raises(lpk.LPKError, match="loss_fn failed on a training batch with TypeError"):
        tracker.observe(floats(4)(4), range(4))
