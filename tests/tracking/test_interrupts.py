"""A real SIGINT at each place where lpk calls a function of its own, and faults at a sample of those."""

import collections
import contextlib
import copy
import inspect
import os
import random
import signal
import sys
import threading
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointFunction

import lpk
from lpk._interrupts import uninterrupted
from lpk._path.quadrature.integrator import Integrator
from lpk._tracking.checks import audit
from tests.comparing import mishaps
from tests.models import Net, cross_entropy, floats
from tests.training import has_global_hooks

PACKAGE = str(Path(lpk.__file__).parent)
RECORDERS = ("writer", "recorder", "batch_recorder")


@pytest.fixture(autouse=True)
def _steps_that_are_alike(monkeypatch, request):
    """Every step is audited, or none; and none has tapes, unless a test is of those."""
    monkeypatch.setattr("lpk._tapes.cache.RUNS_BEFORE_TAPING", 0 if "tape" in request.node.name else 10**6)
    monkeypatch.setattr(audit, "FIRST_STEPS", 0)
    monkeypatch.setattr(audit, "SHARE_OF_STEPS", float("closure" in request.node.name))


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def out_of_memory():
    raise MemoryError


@pytest.fixture(autouse=True)
def _the_usual_handler():
    """A process that is started in the background ignores SIGINT."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


class Tripping:
    """Calls `trip` on entering lpk's function number `target`, and lists the places up to there."""

    def __init__(self, target=None, trip=ctrl_c):
        self.target, self.trip, self.places = target, trip, []

    def __call__(self, frame, event, _):
        code = frame.f_code
        # Python also enters a generator to close it, and swallows what is raised there. Those of `with` blocks count.
        is_block = frame.f_back.f_code.co_name in ("__enter__", "__exit__")
        if code.co_filename.startswith(PACKAGE) and (is_block or not code.co_flags & inspect.CO_GENERATOR):
            caller = frame.f_back.f_back if is_block else frame.f_back
            self.places.append((code, caller.f_code, caller.f_lasti))
            if len(self.places) - 1 == self.target:
                sys.settrace(None)
                self.trip()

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
            (signal.getsignal(signal.SIGINT), torch.get_float32_matmul_precision()),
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
    "plain": ({"optimizer": plain, "quadrature": "trapezoid"}, first_from_each_place),
    "momentum": (
        {"optimizer": forgetful, "norm": True, "memory_budget": 1, "quadrature": "trapezoid"},
        first_in(
            "accountant", "probe_accounts", "momenta", "preconditioner", "sweep", "window", "spill", "table", "loop"
        ),
    ),
    "closure": (
        {"optimizer": plain, "closure": True, "quadrature": "left"},
        first_in("borrowing", "sandbox", "randomness", "patches", "audit", "second_pass", "replaced_calls"),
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
            if number % 5 == 0:  # an error stays in the ledger; and in between, the next batch finishes the step
                assert_same_ledger(training.tracker.result(), calm.tracker.result())
    assert_same_ledger(run := training.tracker.result(), calm.tracker.result())
    assert run.stopped is None and not mishaps(run)
    assert not has_global_hooks() and not torch.overrides._get_current_function_mode_stack()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("number", [1, 2, 4], ids=["recorded", "checked", "replayed"])
def test_ctrl_c_while_tapes_are_at_work(number):
    def make():
        training = Training(plain, quadrature="trapezoid")
        training.model.log = collections.deque(maxlen=0)  # so that the model stays the same
        return training

    by_step = []
    with (calm := make()).tracker:
        for step in range(number + 2):
            with Tripping() as counting:
                calm.step(step)
            by_step.append(counting.places)
    targets = first_in("cache", "passes", "recorder", "tape", "steady_loss", "reusing", "contents")(by_step[number])
    for target in random.Random(number).sample(targets, 12):
        with (training := make()).tracker:
            for step in range(number):
                training.step(step)
            before, start = training.surroundings(), training.weights()
            with pytest.raises(KeyboardInterrupt), Tripping(target):
                training.step(number)
            assert training.surroundings() == before and not torch._C._len_torch_dispatch_stack()
            for step in range(number + (not torch.equal(start, training.weights())), number + 2):
                training.step(step)
        assert_same_ledger(training.tracker.result(), calm.tracker.result())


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


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("record_as", ["shares", "batches"])
def test_ctrl_c_leaves_a_recording_whole(record_as, tmp_path, monkeypatch):
    def make(folder):
        return Training(plain, quadrature="left", record=folder, record_as=record_as)

    monkeypatch.setattr("lpk._recording.writer._MOST_STEPS", 1)  # so the first step has a checkpoint too
    with (training := make(tmp_path / "counted")).tracker:
        with Tripping() as counting:
            training.step(0)
        training.step(1)
    expected, probes, places = training.tracker.result(), floats(4)(2), counting.places
    writing = [n for n in first_from_each_place(places) if Path(places[n][1].co_filename).stem in RECORDERS]
    assert record_as == "shares" or any(places[n][1].co_name == "write_checkpoint" for n in writing)
    for target in writing:
        with (training := make(folder := tmp_path / str(target))).tracker:
            start = training.weights()
            with pytest.raises(KeyboardInterrupt), Tripping(target):
                training.step(0)
            if torch.equal(start, training.weights()):
                training.step(0)
            training.step(1)
        replayed = lpk.replay(folder, training.model, cross_entropy, probes, quadrature="left", progress=False)
        assert replayed.stopped is None and torch.allclose(replayed.self_influence, expected.self_influence, 1e-14, 0)
        assert sorted(os.listdir(folder)) == sorted(os.listdir(tmp_path / "counted"))
    assert len(writing) > 10


class BeforeChanging(TorchDispatchMode):
    """Ctrl-C lands just before `parameter` is changed."""

    def __init__(self, parameter):
        super().__init__()
        self.parameter = parameter

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function._schema.is_mutable and args[0] is self.parameter:
            ctrl_c()
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("optimizer", [plain, forgetful])
def test_a_recording_of_batches_ends_before_an_update_that_was_cut_short(optimizer, tmp_path):
    model, batch = nn.Linear(4, 3).double(), floats(4)(4)
    optimizer = optimizer(model.parameters())
    with lpk.Tracker(model, optimizer, cross_entropy, record=tmp_path, record_as="batches") as tracker:
        for is_cut in (False, False, True):
            whole = model.weight.detach().clone()
            tracker.observe(batch, range(4))
            optimizer.zero_grad()
            cross_entropy(model, batch).mean().backward()
            with contextlib.suppress(KeyboardInterrupt), BeforeChanging(model.bias if is_cut else None):
                optimizer.step()
        with pytest.warns(UserWarning, match="ended after 2 steps.*interrupted"):
            assert len(tracker.result().history.time) == 3
    with pytest.warns(UserWarning, match="Only the recording's 2 steps"):
        assert torch.equal(lpk.removal.retrain(tmp_path, model, cross_entropy).weight, whole)


class Slow:
    """A loss_fn that gets a SIGINT in its next pass over the probes, and counts the passes that go on after it."""

    def __init__(self):
        self.armed, self.went_on = False, 0

    def __call__(self, model, batch):
        if self.armed and not model.training:
            self.armed = False
            ctrl_c()
            self.went_on += 1
        return cross_entropy(model, batch)


def with_slow_probes():
    training, loss_fn = Training(forgetful), Slow()
    training.tracker.close()
    training.tracker = lpk.Tracker(training.model, training.optimizer, loss_fn, floats(4)(2), num_samples=6)
    training.step(0)
    loss_fn.armed = True
    return training, loss_fn


def test_a_pass_over_the_probes_is_left_at_once():
    training, loss_fn = with_slow_probes()
    with training.tracker, pytest.raises(KeyboardInterrupt):
        training.step(1)
    run = training.tracker.result()
    assert not loss_fn.went_on and len(run.history.time) == 2 and run.verify().passed


@pytest.mark.parametrize("work", ["step", "result", "state"])
def test_the_sweep_is_left_at_once(work, monkeypatch):
    training, went_on = Training(forgetful), []
    works = {"step": lambda: training.step(3), "result": training.tracker.result}
    works["state"] = lambda: training.tracker.state_dict(exact=False)
    with training.tracker:
        for number in range(3):
            training.step(number)
        with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
            patched.setattr("lpk._path.ledger.credits.Credits.add", lambda *_: (ctrl_c(), went_on.append(None)))
            works[work]()
    assert not went_on and training.tracker.result().verify().passed


@pytest.mark.parametrize("work", ["gradient_flow", "loss_tangent_kernel", "alignment", "chord", "replay", "retrain"])
def test_long_work_without_a_tracker_is_left_with_the_model_as_it_was(work, tmp_path):
    training = Training(plain, record=tmp_path, record_as="batches")
    model, data, start = training.model, training.data, copy.deepcopy(training.model.state_dict())
    with training.tracker:
        training.step(0), training.step(1)
    calls = []

    def counting(model, batch):
        calls.append(None)
        if len(calls) == last:
            ctrl_c()
        return cross_entropy(model, batch)

    run = {
        "gradient_flow": lambda: lpk.gradient_flow(copy.deepcopy(model), counting, data, times=[0, 0.1]),
        "loss_tangent_kernel": lambda: lpk.loss_tangent_kernel(model, counting, data),
        "alignment": lambda: lpk.influence.alignment(model, counting, data, data),
        "chord": lambda: lpk.bounds.chord(model, start, counting, data),
        "replay": lambda: lpk.replay(tmp_path, model, counting, data, kernel="none"),
        "retrain": lambda: lpk.removal.retrain(tmp_path, model, counting),
    }[work]
    last, before = None, training.surroundings()
    run()
    for last in {1, len(calls) // 2 + 1, len(calls)}:
        calls.clear()
        with pytest.raises(KeyboardInterrupt):
            run()
        to_finish = 2 * (work == "replay")  # its tracker books the interrupted step as it closes
        assert last <= len(calls) <= last + to_finish and training.surroundings() == before
        assert not has_global_hooks() and not torch.overrides._get_current_function_mode_stack()


@pytest.mark.filterwarnings("error")
def test_a_handler_of_the_users_own_is_called_once_and_need_not_raise():
    runs, _, places = undisturbed(lambda: Training(forgetful), 2)
    for target in random.Random(0).sample(range(len(places)), 12):
        training, calls = Training(forgetful), []
        signal.signal(signal.SIGINT, handler := lambda number, frame: calls.append(number))  # noqa: B023
        with training.tracker:
            training.step(0)
            with Tripping(target):
                training.step(1)
            assert calls == [signal.SIGINT] and signal.getsignal(signal.SIGINT) is handler
        assert_same_ledger(training.tracker.result(), runs[1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("error", [SystemExit, TimeoutError, lpk.LPKError])
def test_what_the_users_handler_raises_reaches_the_user_and_is_no_fault(error):
    def handler(number, frame):
        raise error

    training, _ = with_slow_probes()
    signal.signal(signal.SIGINT, handler)
    with training.tracker, pytest.raises(error):
        training.step(1)
    assert training.tracker.result().verify().passed and len(training.tracker.result().history.time) == 2


@pytest.mark.parametrize("call", ["result", "state_dict", "close"])
def test_the_users_handler_may_use_the_tracker_and_set_another_handler(call):
    def handler(number, frame):
        getattr(training.tracker, call)()
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    training, _ = with_slow_probes()
    calm, loss_fn = with_slow_probes()
    loss_fn.armed = False
    signal.signal(signal.SIGINT, handler)
    with training.tracker, calm.tracker:
        training.step(1), calm.step(1)
    assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN
    assert_same_ledger(training.tracker.result(), calm.tracker.result())


@pytest.fixture
def sigterm():
    earlier = signal.getsignal(signal.SIGTERM)
    yield partial(signal.raise_signal, signal.SIGTERM)
    signal.signal(signal.SIGTERM, earlier)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["momentum", "closure"])
def test_a_state_saved_by_a_signal_handler_has_the_steps_that_the_weights_have(name, sigterm):
    options, states = SETTINGS[name][0], []
    runs, weights, places = undisturbed(lambda: Training(**options), 3)
    for target in random.Random(0).sample(first_in("loop", "accountant", "sandbox", "precision")(places), 15):
        training = Training(**options)
        signal.signal(signal.SIGTERM, lambda *_: states.append((training.tracker.state_dict(), training.weights())))  # noqa: B023
        with training.tracker:
            training.step(0)
            with Tripping(target, sigterm):
                training.step(1)
            training.step(2)
        assert_same_ledger(training.tracker.result(), runs[2])
        state, saved_weights = states.pop()
        assert state["ranks"][0]["accounts"]["totals"]["steps"] == 1 + torch.equal(saved_weights, weights[1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("record_as", ["shares", "batches"])
def test_a_handler_that_closes_the_tracker_while_it_books_leaves_that_step_in_the_recording(record_as, tmp_path):
    training = Training(plain, record=tmp_path, record_as=record_as)
    signal.signal(signal.SIGINT, lambda *_: training.tracker.close())
    training.step(0)
    with pytest.MonkeyPatch.context() as patched:
        usual = Integrator.integrate
        patched.setattr(Integrator, "integrate", lambda *args: (patched.undo(), ctrl_c(), usual(*args))[-1])
        training.step(1)
    replayed = lpk.replay(tmp_path, training.model, cross_entropy, floats(4)(2), progress=False)
    assert len(replayed.history.time) == len(training.tracker.result().history.time) == 2 and not replayed.stopped


def test_two_signals_that_are_held_back_both_arrive_though_one_raises(sigterm):
    arrived = []
    signal.signal(signal.SIGTERM, handler := lambda number, frame: arrived.append(number))
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        sigterm(), ctrl_c()
        arrived.append("end of the block")
    assert arrived == ["end of the block", signal.SIGTERM] and signal.getsignal(signal.SIGTERM) is handler


def test_an_ignored_signal_stays_ignored():
    training, loss_fn = with_slow_probes()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with training.tracker:
        training.step(1)
    assert loss_fn.went_on == 1 and signal.getsignal(signal.SIGINT) is signal.SIG_IGN


def test_a_tracker_on_another_thread_leaves_the_handler_alone():
    handlers, runs = set(), []

    def work():
        with (training := Training(plain)).tracker:
            training.model.register_forward_hook(lambda *_: handlers.add(signal.getsignal(signal.SIGINT)))
            training.step(0)
        runs.append(training.tracker.result())

    (thread := threading.Thread(target=work)).start(), thread.join()
    assert handlers == {signal.default_int_handler} and runs[0].verify().passed


def test_running_out_of_memory_in_lpks_own_work_never_ends_training():
    options = SETTINGS["momentum"][0]
    runs, weights, places = undisturbed(lambda: Training(**options), 3)
    allocating = ("terms", "linear", "gradients", "spill", "momenta", "sweep", "window", "table", "twin")
    targets = [n for n in first_from_each_place(places) if Path(places[n][0].co_filename).stem in allocating]
    for target in random.Random(0).sample(targets, 40):
        with (training := Training(**options)).tracker, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            training.step(0)
            with Tripping(target, out_of_memory):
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
                ctrl_c()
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
                ctrl_c()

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
