import inspect
import shutil
from functools import partial

import pytest
import torch
from torch.optim import SGD, Adadelta, Adafactor, Adagrad, Adam, Adamax, AdamW, NAdam, RAdam, RMSprop

import lpk
from tests import reference
from tests.comparing import mishaps
from tests.models import cross_entropy, floats, mlp
from tests.training import Experiment, adam, assert_matches, digits_cnn, plain_loop


class Blended(torch.optim.Optimizer):
    """Steps by a blend of the gradient and its running mean. The reference has no formula for it."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                mean = self.state[p].setdefault("mean", torch.zeros_like(p)).lerp_(p.grad, 0.1)
                p -= group["lr"] * (0.7 * mean + 0.3 * p.grad)


def blended_rule(optimizer):
    blend = {"carry": 0.9, "gain": 0.1, "of_momentum": 0.7, "of_gradient": 0.3}
    return {p: lpk.Update(lr=group["lr"], **blend) for group in optimizer.param_groups for p in group["params"]}


lpk.register_update_rule(Blended, blended_rule, momentum_key="mean")

# To test a new rule, add its optimizer here, with options that make it use every part of its state within six steps.
OPTIMIZERS = {
    "momentum": partial(SGD, lr=0.02, momentum=0.9, dampening=0.2),
    "nesterov": partial(SGD, lr=0.02, momentum=0.9, nesterov=True),
    "adam": partial(Adam, lr=0.003),
    "adamw": partial(AdamW, lr=0.003),
    "amsgrad": partial(Adam, lr=0.003, betas=(0.8, 0.9), amsgrad=True),
    "rmsprop": partial(RMSprop, lr=0.002),
    "centered": partial(RMSprop, lr=0.0005, momentum=0.8, centered=True),
    "adagrad": partial(Adagrad, lr=0.03, lr_decay=0.001),
    "nadam": partial(NAdam, lr=0.003),
    "nadamw": partial(NAdam, lr=0.003, decoupled_weight_decay=True),
    "radam": partial(RAdam, lr=0.03, betas=(0.9, 0.99)),  # its sixth step is the first to use the second moment
    "adamax": partial(Adamax, lr=0.005),
    "adadelta": partial(Adadelta, lr=1.0),
    "adafactor": partial(Adafactor, lr=0.02, d=1.1),
    "blended": partial(Blended, lr=0.1),
}


def takes(make, option):
    return option in inspect.signature(make).parameters


def forms_of(make):
    """The options for each of torch's implementations of a step. Fused ones write to the gradient if they maximize."""
    forms = [{"foreach": False, "maximize": True}, {"foreach": True}]
    forms += [{"fused": True}, {"fused": True, "maximize": True}] if takes(make, "fused") else []
    forms = [{option: value for option, value in form.items() if takes(make, option)} for form in forms]
    return [form for number, form in enumerate(forms) if form not in forms[:number]]


def coasting(loop):
    """The last step has no gradient, so a rule explains its move only by carrying the earlier samples' momentum."""
    plain_loop(loop)
    loop.step(next(iter(loop.loader)), weights=0.0)


def assert_adds_up(run):
    """With no quadrature error left in it, the ledger adds up only if the rule's moves are the optimizer's own."""
    assert not run.stopped, run.stopped
    assert not mishaps(run) and not run.unattributed.any(), f"its coefficients or momentum_key are off: {run.notes}"
    assert (run.verify().residual - run._details.quadrature_error).norm() < 1e-12


def assert_the_rule_is_the_update(optimizer, case="mlp"):
    """The run's entries are compared with the reference's too, if that has the optimizer's formula."""
    experiment = Experiment(case, optimizer=optimizer)
    has_formula = reference.has_formula(experiment.start().optimizer)
    experiment.loop = plain_loop if has_formula else coasting
    run = experiment.tracked(quadrature="trapezoid")
    assert_adds_up(run)
    if has_formula:
        assert_matches(run, experiment.reference())


@pytest.mark.parametrize(
    ("name", "form"), [(name, form) for name, make in OPTIMIZERS.items() for form in forms_of(make)], ids=str
)
def test_each_rule_is_torchs_update_and_credits_as_the_reference(name, form):
    def optimizer(parameters):
        (first, *rest), make = parameters, OPTIMIZERS[name]
        own = {option: value for option, value in {"lr": 0.01, "weight_decay": 0.2}.items() if takes(make, option)}
        return make([{"params": [first], **own}, {"params": rest}], **form)

    assert_the_rule_is_the_update(optimizer)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_rule_joins_in_mid_training_and_copes_with_gradients_of_zero(name):
    experiment = Experiment("embedding", optimizer=OPTIMIZERS[name])
    plain_loop(loop := experiment.start(), 1)
    with lpk.Tracker(loop.model, loop.optimizer, loop.loss_fn, experiment.probes, quadrature="trapezoid") as tracker:
        loop.loader = tracker.watch(loop.loader)
        coasting(loop)
    assert_adds_up(tracker.result())


def test_a_rule_that_gives_nan_ends_tracking_and_is_named():
    class Sign(SGD):
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.data -= 0.01 * p.grad.sign()

    lpk.register_update_rule(
        Sign, lambda own: {p: lpk.Update(lr=0.01 / p.grad.abs()) for p in own.param_groups[0]["params"]}
    )
    with pytest.warns(UserWarning, match="At step 1, the optimizer's update rule gave NaN"):
        assert not Experiment("embedding", optimizer=Sign).tracked().contributions.any()


@pytest.mark.parametrize(
    "options",
    [{}, {"beta1": 0.8, "weight_decay": 0.1}, {"lr": 0.01, "relative_step": False, "scale_parameter": False}],
)
@pytest.mark.parametrize("case", ["mlp", "conv2d"])
def test_the_adafactor_of_transformers(options, case):
    from transformers.optimization import Adafactor

    assert_the_rule_is_the_update(partial(Adafactor, **options), case)


@pytest.mark.parametrize(
    ("name", "steps", "rtol"),
    [("adamw", 300, 1e-3), ("nesterov", 20, 1e-2), ("centered", 20, 1e-3), ("adagrad", 20, 1e-2)],
)
def test_a_relu_cnn_verifies(name, steps, rtol):
    verification = digits_cnn(OPTIMIZERS[name], steps).tracked(rtol=rtol, kernel="none").verify()
    assert verification.passed, verification


FORGETFUL = {  # the window turns over every 20 steps or so
    "nesterov": partial(OPTIMIZERS["nesterov"], momentum=0.6),
    "adam": partial(OPTIMIZERS["adam"], betas=(0.6, 0.999)),
    "centered": partial(OPTIMIZERS["centered"], momentum=0.6),
}


@pytest.mark.parametrize("name", FORGETFUL)
def test_the_window_cuts_off_little_and_books_what_it_does(name):
    experiment = digits_cnn(FORGETFUL[name], 50, torch.float64)
    run, account = experiment.tracked(quadrature="trapezoid"), experiment.reference(jacobian=reference.batched_jacobian)
    assert 1e-9 < reference.relative_error(run.contributions, account.contributions) < 1e-3
    torch.testing.assert_close(run.unattributed, (account.contributions - run.contributions).sum(1))


@pytest.mark.parametrize("name", ["momentum", "adam"])
def test_a_schedule_that_changes_beta(name):
    def loop(loop):
        schedule = torch.optim.lr_scheduler.OneCycleLR(loop.optimizer, 0.05, total_steps=9)
        for batch in (batch for _ in range(3) for batch in loop.loader):
            loop.step(batch)
            schedule.step()

    Experiment(loop=loop, optimizer=OPTIMIZERS[name]).check()


def test_a_result_in_mid_run_changes_nothing():
    runs = []

    def loop(loop):
        plain_loop(loop, 1)
        runs.append(loop.tracker and loop.tracker.result())
        plain_loop(loop, 1)

    experiment = Experiment(loop=loop, optimizer=adam)
    run = experiment.tracked()
    assert runs[0].verify().passed and runs[0].times_seen.sum() == 10
    experiment.loop = plain_loop
    assert torch.equal(run.contributions, experiment.tracked().contributions)


def test_momentum_from_before_tracking_is_its_own_term():
    experiment = Experiment(optimizer=OPTIMIZERS["nesterov"])
    loop = experiment.start()
    plain_loop(loop)
    with lpk.Tracker(loop.model, loop.optimizer, loop.loss_fn, experiment.probes, rtol=1e-7) as tracker:
        loop.loader = tracker.watch(loop.loader)
        plain_loop(loop)
    run = tracker.result()
    assert run.verify().passed and run.other["earlier_momentum"].norm() > 0.1 * run.contributions.sum(1).norm()


@pytest.mark.parametrize("name", ["nesterov", "adamw"])
def test_an_inexact_state_credits_what_has_happened_and_books_the_rest_as_earlier_momentum(name):
    def tracker():
        return lpk.Tracker(loop.model, loop.optimizer, loop.loss_fn, experiment.probes, quadrature="trapezoid")

    def train(*trackers):
        for batch in batches:
            for each in trackers:
                each.observe(batch, batch[-1])
            loop.step(batch)

    experiment = Experiment(optimizer=OPTIMIZERS[name])
    batches = list((loop := experiment.start()).loader)
    with tracker() as live, tracker() as undisturbed:
        train(live, undisturbed)
        first, state = live.result(), live.state_dict(exact=False)
        assert not any(half["items"] for half in state["ranks"][0]["accounts"]["probes"]["window"]["halves"])
        with tracker() as resumed, tracker() as late:
            resumed.load_state_dict(state)
            train(live, undisturbed, resumed, late)
    assert torch.equal(live.result().contributions, undisturbed.result().contributions)
    run, second = resumed.result(), late.result()
    torch.testing.assert_close(run.parts, {part: first.parts[part] + second.parts[part] for part in run.parts})
    lost = (live.result().contributions - run.contributions).sum(1)
    torch.testing.assert_close(run.other["earlier_momentum"], lost)
    assert lost.norm() > 1e-3 and not mishaps(run) and not run.unattributed.any()


def test_a_large_exact_state_warns_once(monkeypatch):
    monkeypatch.setattr("lpk._tracking.tracker._LARGE_STATE_BYTES", 1000)
    (experiment := Experiment(optimizer=adam)).tracked()
    with pytest.warns(UserWarning, match=r"about .* KiB .*exact_checkpoints=False") as warned:
        for exact in (False, True, True):
            experiment.last.tracker.state_dict(exact)
            assert len(warned) == exact


def test_a_parameter_without_a_gradient_keeps_its_momentum():
    def loop(loop):
        for number, batch in enumerate(batch for _ in range(3) for batch in loop.loader):
            loop.optimizer.zero_grad()
            loop.weighted(batch).backward()
            if number % 2:
                loop.model[0].weight.grad = None
            loop.optimizer.step()

    run = Experiment(loop=loop, optimizer=adam).tracked(rtol=1e-7)
    assert run.verify().passed and not run.unattributed.any()


def test_a_subclass_that_calls_super_is_counted_once():
    class Logged(SGD):
        def step(self, closure=None):
            return super().step(closure)

    SGD(mlp().parameters())  # from now on the base class fires hooks too
    run = Experiment(optimizer=lambda parameters: Logged(parameters, 0.1, momentum=0.5)).tracked()
    assert run.verify().passed and len(run.history.time) == 6


def test_a_window_that_cannot_fit_on_disk_ends_tracking_at_the_first_step(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(1, 1, 1000))
    experiment = Experiment(optimizer=adam)
    with pytest.warns(UserWarning, match="At step 1.*KiB of disk.*spill_dir"):
        assert not experiment.tracked(memory_budget=1000).times_seen.any()
    assert experiment.tracked(probes=None, memory_budget=10**5).times_seen.sum() == 20


class Preconditioned(torch.optim.Optimizer):
    def __init__(self, parameters, matrix):
        super().__init__(parameters, {"lr": 1.0})
        self.matrix = matrix

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        step = self.matrix @ reference.flat(p.grad for p in parameters)
        for parameter, part in zip(parameters, step.split([p.numel() for p in parameters]), strict=True):
            parameter -= part.view_as(parameter)


lpk.register_update_rule(Preconditioned, lambda optimizer: optimizer.matrix)


@pytest.mark.parametrize("definite", [True, False])
def test_a_registered_matrix_rule(definite):
    model, batch, root = mlp().double(), floats(4)(5), torch.randn(51, 51, dtype=torch.float64)
    matrix = (root @ root.T - (0 if definite else 20) * torch.eye(51)) / 500
    gradients, optimizer = reference.jacobian(model, cross_entropy, batch), Preconditioned(model.parameters(), matrix)
    optimizer.zero_grad()
    with (
        lpk.Tracker(model, optimizer, cross_entropy, batch, quadrature="left") as left,
        lpk.Tracker(model, optimizer, cross_entropy, batch, rtol=1e-6) as adaptive,
    ):
        left.observe(batch, range(5)), adaptive.observe(batch, range(5))
        cross_entropy(model, batch).mean().backward()
        optimizer.step()
    run, expected = left.result(), gradients @ matrix @ gradients.T
    assert adaptive.result().verify().passed and reference.relative_error(run.contributions, -expected / 5) < 1e-9
    if definite:
        torch.testing.assert_close((run.kernel, run.self_influence), (expected, expected.diagonal() / 5))
    else:
        assert run.kernel is None and run.self_influence.min() > 0


def test_a_registered_elementwise_rule_and_a_wrong_one():
    class Sign(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"lr": 0.01})

        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter -= 0.01 * parameter.grad.sign()

    def rule(lr):
        return lambda optimizer: {p: lpk.Update(lr=lr / p.grad.abs()) for p in optimizer.param_groups[0]["params"]}

    lpk.register_update_rule(Sign, rule(0.01))
    assert Experiment(optimizer=Sign).tracked().verify().passed
    lpk.register_update_rule(Sign, rule(0.02))
    assert "update rule" in Experiment(optimizer=Sign).tracked().verify().cause
