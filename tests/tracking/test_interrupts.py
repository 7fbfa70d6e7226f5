"""Ctrl-C at every function call inside lpk, and faults at a sample of them."""

import inspect
import random
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

import lpk
from lpk._tracking.checks import audit
from tests.models import Net, cross_entropy, floats
from tests.training import has_global_hooks

PACKAGE = str(Path(lpk.__file__).parent)


@pytest.fixture(autouse=True)
def _steps_that_are_alike(monkeypatch, request):
    """Every step is audited, or none."""
    monkeypatch.setattr(audit, "FIRST_STEPS", 0)
    monkeypatch.setattr(audit, "SHARE_OF_STEPS", float("closure" in request.node.name))


class Tripping:
    """Raises `error` on entering lpk's function number `target`, and counts them."""

    def __init__(self, target=None, error=KeyboardInterrupt):
        self.target, self.error, self.places = target, error, []

    def __call__(self, frame, event, _):
        # A generator is also entered when it is closed, and Python itself would swallow anything raised there.
        if frame.f_code.co_filename.startswith(PACKAGE) and not frame.f_code.co_flags & 0x20:
            self.places.append((frame.f_code, frame.f_back.f_code, frame.f_back.f_lasti))
            if len(self.places) - 1 == self.target:
                raise self.error

    def __enter__(self):
        self.earlier = sys.gettrace()
        sys.settrace(self)
        return self

    def __exit__(self, *_):
        sys.settrace(self.earlier)


class Training:
    """A small run. With `closure`, loss_fn holds the model itself."""

    def __init__(self, optimizer, closure=False, norm=False, **options):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        layers = [nn.Linear(4, 3, bias=False), *[nn.BatchNorm1d(3, affine=False)] * norm]
        self.model = model = Net(lambda m, x: m.log.append(m.training) or m.net(x), net=nn.Sequential(*layers), log=[])
        self.optimizer, self.data = optimizer(model.double().parameters()), floats(4)(6)
        self.loss_fn = (lambda _, batch: cross_entropy(model, batch)) if closure else cross_entropy
        probes = floats(4)(2)
        self.new_tracker = partial(lpk.Tracker, model, self.optimizer, self.loss_fn, probes, num_samples=6, **options)
        self.tracker = self.new_tracker()

    def step(self, number):
        ids = [2 * number % 6, (2 * number + 1) % 6]
        batch = [column[ids] for column in self.data]
        self.tracker.observe(batch, ids)
        self.optimizer.zero_grad()
        cross_entropy(self.model, batch).mean().backward()
        self.optimizer.step()

    def surroundings(self):
        """All that lpk changes for a while, or could."""
        modules, weight = list(self.model.modules()), self.model.net[0].weight
        return (
            [(sorted(vars(module)), module.training, list(map(id, module.buffers()))) for module in modules],
            (weight.data_ptr(), weight.requires_grad, all(self.model.log)),
            (torch.is_grad_enabled(), torch.is_autocast_cache_enabled(), "apply" in vars(CheckpointFunction)),
            (torch.get_rng_state().sum().item(), np.random.get_state()[2], random.getstate(), id(random.random)),
        )

    def weights(self):
        return self.model.net[0].weight.detach().clone()


def plain(parameters):
    return torch.optim.SGD(parameters, 0.3)


def forgetful(parameters):
    """Its window turns over at every step."""
    return torch.optim.Adam(parameters, 0.1, betas=(1e-4, 0.9))


def figures(run):
    parts = run.contributions, run.unattributed, run.kernel, run.self_influence, run.times_seen, run.history.loss
    return torch.cat([part.flatten() for part in (*parts, *run.other.values())])


def assert_same_ledger(run, expected):
    assert torch.allclose(figures(run), figures(expected), rtol=1e-10, atol=1e-13)


def undisturbed(make, steps):
    """The run after each step, and the calls inside the second."""
    runs, weights, calls = [], [], []
    for count in range(1, steps + 1):
        with (training := make()).tracker:
            for number in range(count):
                with Tripping() as counting:
                    training.step(number)
        runs.append(training.tracker.result()), weights.append(training.weights()), calls.append(counting.places)
    return runs, weights, calls[1]


def first_from_each_place(places):
    return sorted({place: number for number, place in reversed(list(enumerate(places)))}.values())


def first_in(*files):
    """Elsewhere, a step is like the plain one."""
    return lambda places: [n for n in first_from_each_place(places) if Path(places[n][0].co_filename).stem in files]


SETTINGS = {
    "plain": ({"optimizer": plain, "quadrature": "trapezoid"}, lambda places: range(len(places))),
    "momentum": (
        {"optimizer": forgetful, "norm": True, "memory_budget": 1, "quadrature": "trapezoid"},
        first_in("accountant", "probe_accounts", "momenta", "preconditioner", "sweep", "spill", "table", "loop"),
    ),
    "closure": (
        {"optimizer": plain, "closure": True, "quadrature": "left"},
        first_in("model", "sandbox", "_restoring", "_torch", "audit", "second_pass"),
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SETTINGS)
def test_ctrl_c_at_any_call_leaves_the_model_alone_and_tracking_goes_on(name):
    options, targets = SETTINGS[name]
    training, calm = Training(**options), Training(**options)
    with training.tracker, calm.tracker:
        for number in range(4):
            calm.step(number), training.tracker.result()
            with Tripping() as counting:
                training.step(number)
        assert len(counting.places) > 500
        for number, target in enumerate(targets(counting.places), 4):
            before, start = training.surroundings(), training.weights()
            buffers = [buffer.clone() for buffer in training.model.buffers()]
            with pytest.raises(KeyboardInterrupt), Tripping(target):
                training.step(number)
            assert training.surroundings() == before, counting.places[target]
            if torch.equal(training.weights(), start):  # the step did not take place, so the user repeats it
                for buffer, value in zip(training.model.buffers(), buffers, strict=True):
                    buffer.copy_(value)
                training.step(number)
            calm.step(number)
            assert torch.equal(training.weights(), calm.weights())
            assert_same_ledger(training.tracker.result(), calm.tracker.result())
    run = training.tracker.result()
    assert run.stopped is None and not run.notes
    assert not has_global_hooks() and not torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize("then", ["step", "result", "resume"])
def test_whatever_comes_after_ctrl_c_finds_whole_steps(then):
    options = SETTINGS["momentum"][0]
    runs, weights, places = undisturbed(lambda: Training(**options), 3)
    for target in random.Random(then).sample(first_from_each_place(places), 25):
        training = Training(**options)
        training.step(0)
        buffers = [buffer.clone() for buffer in training.model.buffers()]
        with pytest.raises(KeyboardInterrupt), Tripping(target):
            training.step(1)
        stepped = torch.equal(training.weights(), weights[1])
        if then == "result":
            assert_same_ledger(training.tracker.result(), runs[stepped])
        elif then == "resume":
            training.tracker.close()
            state, training.tracker = training.tracker.state_dict(), training.new_tracker()
            training.tracker.load_state_dict(state)
        if not stepped:
            for buffer, value in zip(training.model.buffers(), buffers, strict=True):
                buffer.copy_(value)
            training.step(1)
        with training.tracker:
            training.step(2)
        assert_same_ledger(training.tracker.result(), runs[2])


def test_ctrl_c_leaves_a_recording_whole(tmp_path):
    def make(folder=None):
        return Training(plain, quadrature="left", record=folder)

    with (training := make(tmp_path / "counted")).tracker:
        with Tripping() as counting:
            training.step(0)
        training.step(1)
    expected, probes = training.tracker.result(), floats(4)(2)
    writing = [n for n in first_from_each_place(counting.places) if "_recording" in counting.places[n][1].co_filename]
    for target in writing:
        with (training := make(folder := tmp_path / str(target))).tracker:
            start = training.weights()
            with pytest.raises(KeyboardInterrupt), Tripping(target):
                training.step(0)
            if torch.equal(start, training.weights()):
                training.step(0)
            training.step(1)
        replayed = lpk.replay(folder, training.model, cross_entropy, probes)
        assert replayed.stopped is None and torch.equal(replayed.self_influence, expected.self_influence)
    assert len(writing) > 10


def test_running_out_of_memory_in_lpks_own_work_never_ends_training():
    options = SETTINGS["momentum"][0]
    runs, weights, places = undisturbed(lambda: Training(**options), 3)
    allocating = ("terms", "rules", "gradients", "spill", "momenta", "sweep", "table", "twin", "model_changes")
    targets = [n for n in first_from_each_place(places) if Path(places[n][0].co_filename).stem in allocating]
    for target in random.Random(0).sample(targets, 40):
        with (training := Training(**options)).tracker, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            training.step(0)
            with Tripping(target, MemoryError):
                training.step(1)
            training.step(2)
        run = training.tracker.result()
        assert torch.equal(training.weights(), weights[2]) and len(caught) == 1, places[target]
        assert "At step 2, lpk ran out of memory" in run.stopped and not run.verify()
        assert_same_ledger(run, runs[0])


def test_ctrl_c_in_a_forward_pass_then_the_same_batch_again():
    class Once(nn.Module):
        armed = False

        def forward(self, x):
            if Once.armed:
                Once.armed = False
                raise KeyboardInterrupt
            return x

    runs = []
    for interrupted in (None, torch.enable_grad, torch.no_grad):
        torch.manual_seed(0)
        model, data = nn.Sequential(nn.Linear(4, 3), nn.Sequential(Once()), nn.Linear(3, 3)).double(), floats(4)(8)
        optimizer, loader = plain(model.parameters()), torch.utils.data.DataLoader(list(zip(*data, strict=True)), 4)
        with lpk.Tracker(model, optimizer, cross_entropy, data) as tracker:
            for batch in tracker.watch(loader):
                if interrupted:
                    Once.armed = True
                    with pytest.raises(KeyboardInterrupt), interrupted():
                        model(batch[0])
                optimizer.zero_grad()
                cross_entropy(model, batch).mean().backward()
                optimizer.step()
        runs.append(tracker.result())
    assert runs[0].times_seen.sum() == 8
    for run in runs[1:]:
        assert_same_ledger(run, runs[0])


def test_ctrl_c_halfway_through_the_optimizers_own_update():
    class Halting(torch.optim.SGD):
        def step(self):
            if self.halt:
                self.param_groups[0]["params"][-1].grad = None
            inspect.unwrap(torch.optim.SGD.step, stop=lambda step: not hasattr(step, "hooked"))(self)
            if self.halt:
                raise KeyboardInterrupt

    model, batch = nn.Linear(4, 3).double(), floats(4)(4)
    optimizer = Halting(model.parameters(), 0.1, 0.9)
    with lpk.Tracker(model, optimizer, cross_entropy, floats(4)(3), rtol=1e-7) as tracker:
        for optimizer.halt in (False, True, False):  # noqa: B020
            tracker.observe(batch, range(4))
            optimizer.zero_grad()
            cross_entropy(model, batch).mean().backward()
            with pytest.raises(KeyboardInterrupt) if optimizer.halt else warnings.catch_warnings():
                optimizer.step()
    run = tracker.result()
    assert run.verify().passed and len(run.history.time) == 3 and not run.unattributed.any()
