"""Optimizers whose settings, state or weights are changed around the update."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim import SGD, Adam, RMSprop

import lpk
from tests import reference
from tests.models import cross_entropy
from tests.training import Experiment, adam, momentum, plain_loop, sgd


def with_settings(key, values):
    def loop(loop):
        for value, batch in zip(values, (batch for _ in values for batch in loop.loader), strict=False):
            loop.optimizer.param_groups[0][key] = value
            loop.step(batch)

    return loop


def by_linearity(experiment):
    """Under SGD the weights are linear in the gradients, so torch's own optimizer can move each sample's part."""
    loop = experiment.start()
    size, samples = len(reference.flat(loop.model.parameters())), len(experiment.dataset)
    parts = torch.zeros(samples, size, dtype=torch.float64, requires_grad=True)
    mover, total = experiment.optimizer([parts]), torch.zeros(3, samples, dtype=torch.float64)

    def step(batch):
        probes = reference.jacobian(copy.deepcopy(loop.model), loop.loss_fn, experiment.probes)
        shares = reference.jacobian(copy.deepcopy(loop.model), loop.loss_fn, batch) / len(batch[0])
        parts.grad, before = torch.zeros_like(parts).index_add(0, batch[-1], shares), parts.detach().clone()
        mover.param_groups[0].update(loop.optimizer.param_groups[0] | {"params": [parts]})
        if not loop.optimizer.state:
            mover.state.clear()
        mover.step(), type(loop).step(loop, batch)
        total.add_(probes @ (parts.detach() - before).T)

    loop.step = step
    experiment.loop(loop)
    return total


def cleared(loop):
    plain_loop(loop, 1)
    loop.optimizer.state.clear()
    plain_loop(loop, 1)


def reloaded(loop):
    plain_loop(loop, 1)
    loop.optimizer.load_state_dict(copy.deepcopy(loop.optimizer.state_dict()))
    plain_loop(loop, 1)


@pytest.mark.parametrize(
    "loop",
    [
        with_settings("momentum", [0.9, 0.9, 0, 0, 0.9, 0.5]),
        with_settings("momentum", [0, 0, 0.9, 0.9]),
        cleared,
        reloaded,
    ],
)
def test_momentum_that_is_paused_begun_cleared_or_reloaded_is_credited_as_torch_moves_it(loop):
    experiment = Experiment(loop=loop, optimizer=lambda parameters: SGD(parameters, 0.1, 0.9, dampening=0.3))
    run = experiment.tracked(quadrature="left")
    assert reference.relative_error(run.contributions, by_linearity(experiment)) < 1e-9
    assert not run.unattributed.any() and not run.other["earlier_momentum"].any()
    assert bool(run.notes) == (loop is cleared)


def test_a_beta_that_rises_from_zero():
    betas = [(beta, 0.99) for beta in (0.0, 0.0, 0.5, 0.9, 0.0, 0.9)]
    Experiment(loop=with_settings("betas", betas), optimizer=lambda p: Adam(p, 0.01)).check()


def halved(loop):
    plain_loop(loop, 1)
    for state in loop.optimizer.state.values():
        state["exp_avg"].mul_(0.5)
    plain_loop(loop, 1)


@pytest.mark.parametrize(
    ("loop", "optimizer"),
    [
        (cleared, adam),
        (halved, adam),
        (with_settings("momentum", [0.9, 0, 0.9]), lambda p: RMSprop(p, 0.01, momentum=0.9)),
    ],
)
def test_other_changes_of_momentum_add_up(loop, optimizer):
    run = Experiment(loop=loop, optimizer=optimizer).tracked(rtol=1e-7)
    assert run.verify().passed and not run.unattributed.any()
    assert run.other["earlier_momentum"].any() == (loop is halved)


@pytest.mark.parametrize("register", ["register_step_pre_hook", "register_step_post_hook"])
@pytest.mark.parametrize("early", [False, True])
def test_a_scheduler_stepped_in_a_hook(register, early):
    def schedule(optimizer, *_):
        optimizer.param_groups[0]["lr"] *= 0.5

    def optimizer(parameters):
        made = momentum(parameters)
        return (early and getattr(made, register)(schedule), made)[1]

    def loop(loop):
        if not early:
            getattr(loop.optimizer, register)(schedule)
        plain_loop(loop)

    run = Experiment(loop=loop, optimizer=optimizer).tracked(rtol=1e-7)
    assert run.verify().passed and not run.unattributed.any()


def base_step(optimizer, nested):
    """torch gives `SGD.step` hooks of its own once a plain SGD has been made."""
    SGD([nn.Parameter(torch.zeros(1))])
    return (SGD.step if nested else inspect.unwrap(SGD.step, stop=lambda f: not hasattr(f, "hooked")))(optimizer)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("probes", [{}, {"probes": None}])
def test_a_subclass_that_edits_the_weights_after_its_step_is_seen(nested, probes):
    class Shrinking(SGD):
        def step(self):
            base_step(self, nested)
            self.param_groups[0]["params"][0].data.mul_(0.5)

    experiment = Experiment(loop=lambda loop: loop.step(next(iter(loop.loader))), optimizer=lambda p: Shrinking(p, 0.1))
    run = experiment.tracked(**probes)
    assert "update rule" in run.notes[0] and "something other than the optimizer's update" in str(run.bound())
    if not probes:
        torch.testing.assert_close(run.final_loss, cross_entropy(experiment.last.model, experiment.probes).detach())


@pytest.mark.parametrize("nested", [False, True])
def test_sign_sgd_is_not_taken_for_plain_sgd(nested):
    class Sign(SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.grad.sign_()
            base_step(self, nested)

    plain = Experiment().tracked(probes=None).bound().assumptions_not_met
    found = Experiment(optimizer=lambda p: Sign(p, 0.01)).tracked(probes=None).bound().assumptions_not_met
    assert len(found) > len(plain)


def test_an_optimizer_that_clears_its_own_gradients():
    def optimizer(parameters):
        made = momentum(parameters)
        made.register_step_post_hook(lambda optimizer, *_: optimizer.zero_grad())
        return made

    class Tidy(SGD):
        def step(self):
            base_step(self, nested=False)
            self.zero_grad()

    expected = Experiment(optimizer=momentum)
    run = expected.tracked()
    for expected.optimizer in (optimizer, lambda parameters: Tidy(parameters, 0.05, 0.9)):  # noqa: B020
        assert torch.equal(expected.tracked().contributions, run.contributions)


def test_a_second_optimizer_is_named_without_probes():
    def loop(loop):
        other = sgd(loop.model[0].parameters())
        for batch in loop.loader:
            other.zero_grad(), loop.step(batch), other.step()

    run = Experiment(loop=loop, optimizer=lambda parameters: sgd(list(parameters)[2:])).tracked(probes=None)
    assert "second optimizer" in run.notes[0] and "something other" in str(run.bound())


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].weight.data.mul_(0.9),
        lambda model: prune.l1_unstructured(model[0], "weight", 0.5),
        lambda model: model[1].running_mean.add_(1),
        lambda model: model[0].bias.data.add_(1),
    ],
)
def test_a_change_after_the_last_step_is_noted(change):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).double()
    model[0].bias.requires_grad_(False)
    experiment = Experiment(model=model)
    assert not experiment.tracked().notes
    change(experiment.last.model)
    run = experiment.last.tracker.result()
    assert (
        run.verify().passed and "changed after the last tracked step" in run.notes[0] and "changed after" in repr(run)
    )


def test_a_rule_that_never_worked_is_a_mistake():
    class Own(SGD):
        pass

    lpk.register_update_rule(Own, lambda optimizer: optimizer.missing)
    with pytest.warns(UserWarning, match="At step 1"), pytest.raises(lpk.LPKError, match="update rule failed.*missing"):
        Experiment(optimizer=lambda parameters: Own(parameters, 0.1)).tracked()
