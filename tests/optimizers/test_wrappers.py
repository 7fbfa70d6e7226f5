"""Optimizers around optimizers: the inner one is followed, and what the wrapper adds is edited weights."""

import warnings
from collections import OrderedDict

import pytest
import torch
from torch.optim import SGD, AdamW, Optimizer

import lpk
from tests import reference
from tests.models import cross_entropy
from tests.training import Experiment, adam, momentum, plain_loop, sgd


class Lookahead:
    """Every second step, it takes the weights halfway back. It is no Optimizer."""

    attribute = "optimizer"

    def __init__(self, inner):
        setattr(self, self.attribute, inner)
        self.param_groups, self.state, self.defaults, self.count = inner.param_groups, inner.state, inner.defaults, 0
        self.slow = {p: p.detach().clone() for p in inner.param_groups[0]["params"]}

    def zero_grad(self):
        getattr(self, self.attribute).zero_grad()

    def step(self):
        getattr(self, self.attribute).step()
        self.count += 1
        for p, slow in self.slow.items() if self.count % 2 == 0 else ():
            p.data.copy_(slow.lerp_(p.data, 0.5))


class Uninitialized(Lookahead, Optimizer):
    attribute = "base_optimizer"


class WithIdleHooks(Lookahead, Optimizer):
    """As in timm, it has tables for hooks, which nothing calls."""

    attribute = "_base_optimizer"

    def __init__(self, inner):
        super().__init__(inner)
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = OrderedDict(), OrderedDict()


class Initialized(Lookahead, Optimizer):
    def __init__(self, inner):
        Optimizer.__init__(self, inner.param_groups, inner.defaults)
        super().__init__(inner)


class SharpnessAware(Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.base_optimizer = inner

    def first_step(self):
        self.moves = {p: 0.3 * p.grad for p in self.param_groups[0]["params"]}
        for p, move in self.moves.items():
            p.data += move
        self.zero_grad()

    def second_step(self):
        for p, move in self.moves.items():
            p.data -= move
        self.base_optimizer.step()

    def step(self, closure):
        self.first_step()
        closure()
        self.second_step()


class AcceleratedOptimizer(Optimizer):
    """It stands in for accelerate's, which needs state that the whole process would share."""

    def __init__(self, inner):
        self.optimizer = Initialized(inner)
        self.step, self.zero_grad = self.optimizer.step, self.optimizer.zero_grad


def nested(inner):
    return Initialized(Lookahead(inner))


def decaying(parameters):
    return AdamW(parameters, 0.01, weight_decay=0.5)


class Wrapped(Experiment):
    """The reference follows the inner optimizer. The tracker gets the wrapper, unless `passes_inner`."""

    def __init__(self, wrap, inner, loop=plain_loop, passes_inner=False):
        def with_wrapper(own):
            if not self.is_given_wrapper:
                own.optimizer = wrap(own.optimizer)
            loop(own)

        super().__init__(loop=with_wrapper, optimizer=inner)
        self.wrap, self.is_given_wrapper = wrap, not passes_inner

    def start(self):
        loop = super().start()
        loop.optimizer = self.wrap(loop.optimizer) if self.is_given_wrapper else loop.optimizer
        return loop

    def reference(self):
        self.is_given_wrapper = False
        return super().reference()


def assert_entries(run, account, names=("contributions", "kernel", "self_influence")):
    for name in names:
        assert reference.worst_entry(getattr(run, name), getattr(account, name)) < 1e-9, name


@pytest.mark.parametrize("wrap", [Lookahead, Uninitialized, WithIdleHooks, Initialized, nested, AcceleratedOptimizer])
def test_lookahead_credits_the_inner_steps_and_names_its_own_moves(wrap):
    experiment = Wrapped(wrap, decaying)
    run, without_probes = experiment.tracked(quadrature="trapezoid"), experiment.tracked(probes=None)
    assert_entries(run, account := experiment.reference())
    assert "From step 3" in run.notes[0] and "Lookahead" in run.notes[0]
    assert without_probes.times_seen.tolist() == [2] * 10
    if wrap in (Lookahead, Uninitialized, WithIdleHooks):  # the others need no rule there, and are followed themselves
        assert_entries(without_probes, account, ["self_influence"])
        assert without_probes.notes[0] == run.notes[0]


def test_without_probes_an_optimizer_that_switches_is_followed_itself():
    class Switching(Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters := list(parameters), {"lr": 0.1})
            self.turns, self.count = [adam(parameters), sgd(parameters)], 0

        def step(self):
            self.count += 1
            self.turns[self.count > 2].step()

    assert Experiment(optimizer=Switching).tracked(probes=None).times_seen.tolist() == [2] * 10
    with pytest.raises(lpk.LPKError, match="Switching"):
        Experiment(optimizer=Switching).tracked()


def test_what_lookahead_adds_is_measured_and_replayed(tmp_path):
    def loop(loop):
        def losses():
            return cross_entropy(loop.model, experiment.probes).detach()

        loop.optimizer.optimizer.register_step_pre_hook(lambda *_: starts.append(losses()))
        loop.optimizer.optimizer.register_step_post_hook(lambda *_: ends.append(losses()))
        plain_loop(loop)

    starts, ends, experiment = [], [], Wrapped(Lookahead, decaying, loop)
    run = experiment.tracked(record=tmp_path, rtol=1e-6)
    assert reference.worst_entry(run.unattributed, sum(starts[1:6]) - sum(ends[:5])) < 1e-9
    assert reference.worst_entry(run.verify().residual, run.unattributed) < 1e-5 and "Lookahead" in run.verify().cause
    again = lpk.replay(tmp_path, experiment.model, experiment.loss_fn, experiment.probes, rtol=1e-6, progress=False)
    assert torch.equal(again.contributions, run.contributions) and torch.equal(again.unattributed, run.unattributed)


def test_lookahead_ends_a_recording_of_batches_with_the_true_cause(tmp_path):
    with pytest.warns(UserWarning, match="after 2 steps: the weights moved by something other"):
        Wrapped(Lookahead, momentum).tracked(record=tmp_path, record_as="batches")


def sharpness_aware(by_closure):
    def loop(loop):
        for batch in loop.loader:
            loop.optimizer.zero_grad()
            loop.loss_fn(loop.model, batch).mean().backward()
            if by_closure:
                loop.optimizer.step(lambda: loop.weighted(batch).backward())  # noqa: B023  (it is called at once)
            else:
                loop.optimizer.first_step()
                loop.weighted(batch).backward()
                loop.optimizer.second_step()

    return loop


@pytest.mark.parametrize("passes_inner", [False, True])
@pytest.mark.parametrize("by_closure", [False, True])
def test_sam_credits_the_shares_of_its_second_pass(by_closure, passes_inner):
    experiment = Wrapped(SharpnessAware, adam, sharpness_aware(by_closure), passes_inner)
    run, without_probes = experiment.tracked(quadrature="trapezoid"), experiment.tracked(probes=None)
    assert_entries(run, account := experiment.reference())
    assert_entries(without_probes, account, ["self_influence"])
    assert run.verify() and not run.notes and run.times_seen.tolist() == [1] * 10


def test_sam_cannot_be_recorded_as_batches(tmp_path):
    with pytest.raises(lpk.LPKError, match="at the weights that the step began with"):
        Wrapped(SharpnessAware, sgd, sharpness_aware(False)).tracked(record=tmp_path, record_as="batches")


def test_a_wrapper_with_a_rule_of_its_own_is_followed_itself():
    class Twice(Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, inner.defaults)
            self.optimizer = inner

        def step(self):
            self.optimizer.step(), self.optimizer.step()

    lpk.register_update_rule(Twice, lambda own: dict.fromkeys(own.param_groups[0]["params"], lpk.Update(lr=0.1)))
    experiment = Experiment()
    account, experiment.optimizer = experiment.reference(), lambda parameters: Twice(SGD(parameters, 0.05))
    assert_entries(experiment.tracked(quadrature="trapezoid"), account)


def test_an_optimizer_that_was_never_initialized_is_refused():
    class Bare(Optimizer):
        def __init__(self, parameters):
            self.param_groups = [{"params": list(parameters)}]

    with pytest.raises(lpk.LPKError, match="Bare does not call Optimizer.__init__"):
        Experiment(optimizer=Bare).tracked()


def test_backward_passes_without_a_step_are_told_at_the_close():
    def another_steps(loop):
        loop.optimizer = sgd(loop.model.parameters())
        plain_loop(loop)

    def raises(loop):
        another_steps(loop)
        raise KeyError

    with pytest.warns(UserWarning, match=r"backward passes but no call of step\(\) on the SGD") as caught:
        experiment = Experiment(loop=another_steps)
        experiment.tracked(), experiment.last.tracker.close()
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Experiment().tracked(), Experiment(loop=lambda loop: list(loop.loader)).tracked()
        with pytest.raises(KeyError):
            Experiment(loop=raises).tracked()
