"""What lpk changes in the whole process is put back, beside other threads, other modes and other versions of torch."""

import contextlib
import random
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.data import DataLoader, dataloader

import lpk
from lpk._torch import patches
from tests.models import cross_entropy, floats, mlp
from tests.training import Experiment, has_global_hooks, sgd


def shared_state():
    owners = (random, np.random, CheckpointFunction, dataloader._BaseDataLoaderIter)
    backends, stance = torch.backends, torch._dynamo.eval_frame._stance.stance
    switches = backends.cudnn.enabled, backends.mkldnn.enabled, backends.cuda.flash_sdp_enabled()
    settings = torch.autograd.backward, torch.get_float32_matmul_precision(), list(warnings.filters), has_global_hooks()
    return [dict(vars(owner)) for owner in owners], stance, switches, settings


def crossing(first, second):
    """Run both in threads. Each gets a function to call inside its block: the first enters first, and leaves first."""
    first_in, second_in, first_done, results = threading.Event(), threading.Event(), threading.Event(), {}

    def run(work, arrived, awaited):
        results[work] = work(lambda: (arrived.set(), awaited.wait(20)))

    threads = [
        threading.Thread(target=run, args=a) for a in ((first, first_in, second_in), (second, second_in, first_done))
    ]
    threads[0].start(), first_in.wait(20), threads[1].start(), threads[0].join()
    first_done.set(), threads[1].join()
    return results[first], results[second]


@pytest.mark.parametrize("precision", ["highest", "medium"])
def test_two_trackers_in_two_threads_leave_nothing_behind(precision):
    model, loader = mlp().double(), DataLoader(list(zip(*floats(4)(8), strict=True)), 4)
    probes, start, seen = floats(4)(2), model.state_dict(), set()

    def tracked(meet):
        def loss_fn(model, batch):
            meet()
            if not model.training:
                seen.add((torch.get_float32_matmul_precision(), torch._dynamo.eval_frame._stance.stance))
            return cross_entropy(model, batch)

        (own := mlp().double()).load_state_dict(start)
        with lpk.Tracker(own, optimizer := sgd(own.parameters()), loss_fn, probes) as tracker:
            for batch in tracker.watch(loader):
                optimizer.zero_grad(), cross_entropy(own, batch).mean().backward(), optimizer.step()
        return tracker.result()

    alone = tracked(lambda: None)
    torch.set_float32_matmul_precision(precision)
    try:
        before = shared_state()
        runs = crossing(tracked, lambda meet: tracked(meet))
        assert shared_state() == before
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {("highest", "force_eager")}  # also in the second thread's pass, after the first had left its own
    assert all(torch.equal(run.contributions, alone.contributions) for run in runs)


@pytest.mark.parametrize(
    "name", [name for name, found in vars(patches).items() if isinstance(found, patches.SharedPatch)]
)
def test_a_patch_lasts_until_the_last_thread_has_left(name):
    def inside(meet):
        with getattr(patches, name):
            patched = shared_state()
            meet()
            return patched, shared_state()

    sgd([nn.Parameter(torch.ones(1))])  # this loads dynamo
    before = shared_state()
    (first, _), (_, after_the_first_left) = crossing(inside, lambda meet: inside(meet))
    assert first == after_the_first_left and shared_state() == before
    assert first != before or name == "backward_seen_by_modes"


def test_two_threads_that_begin_on_one_loader_each_get_their_own_ids():
    class Meeting(list):
        """The first thread stops while its iterator is being made, until the second has had time to begin."""

        def __iter__(self):
            if not began.is_set():
                began.set(), second_done.wait(0.2)
            return super().__iter__()

    began, second_done, runs = threading.Event(), threading.Event(), []
    loader = DataLoader(list(zip(*floats(4)(4), strict=True)), batch_sampler=Meeting([[3, 1], [2]]))

    def work():
        with lpk.Tracker(model := mlp().double(), optimizer := sgd(model.parameters()), cross_entropy) as tracker:
            for batch in tracker.watch(loader):
                optimizer.zero_grad(), cross_entropy(model, batch).mean().backward(), optimizer.step()
        runs.append(tracker.result()), second_done.set()

    (thread := threading.Thread(target=work)).start(), began.wait(20), work(), thread.join()
    assert [run.times_seen.tolist() for run in runs] == [[0, 1, 1, 1]] * 2 and "_get_iterator" not in vars(loader)


class Halving(TorchFunctionMode):
    """A mode that changes what the model computes."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {}) * 0.5 if function is F.linear else function(*args, **kwargs or {})


class Counting(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls += 1
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def default_device():
    torch.set_default_device("cpu")
    yield
    torch.set_default_device(None)
    del torch._GLOBAL_DEVICE_CONTEXT.device_context  # torch 2.6's get_default_device fails on the None left there


@pytest.mark.parametrize("mode", [Counting, lambda: torch.device("cpu"), default_device])
@pytest.mark.parametrize("around", ["fetching", "forward", "backward", "update", "step", "all"])
def test_a_mode_of_the_users_own_is_taken_off_when_its_block_ends(mode, around):
    def block(*places):
        return mode() if around in places else contextlib.nullcontext()

    def loop(loop):
        batches = iter(loop.loader)
        for _ in range(3):
            with block("all"):
                with block("fetching"):
                    batch = next(batches)
                with block("step"):
                    with block("forward"):
                        loss = loop.weighted(batch)
                        with torch.no_grad():
                            loop.model(batch[0])
                    with block("backward"):
                        loss.backward()
                    with block("update"):
                        loop.optimizer.step(), loop.optimizer.zero_grad()
            assert all("lpk" in type(left).__module__ for left in torch.overrides._get_current_function_mode_stack())

    verification = Experiment(loop=loop).tracked().verify()
    assert verification.passed and verification.audited_steps == 3
    assert not torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize("case", ["mlp", "sorts_its_rows"])
def test_a_mode_that_changes_the_model_is_in_lpks_passes_too(case):
    with Halving():
        assert Experiment(case).check().verify().audited_steps == 3


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: torch.jit.trace(lambda x: x.sin().cos(), x) and model,
        lambda model, x: torch.jit.trace_module(model, {"forward": x}),
        lambda model, x: torch.jit.script(model),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.export.export(model, (x,)).module(),
    ],
    ids=["trace", "trace of a function", "trace_module", "script", "fx", "export"],
)
@pytest.mark.parametrize("before_the_step", [False, True])
def test_the_model_can_be_traced_inside_the_loop(convert, before_the_step):
    def loop(loop):
        for number, batch in enumerate(loop.loader):
            before_the_step or loop.step(batch)
            if number == 1 and loop.tracker:
                assert torch.allclose(convert(loop.model, batch[0])(batch[0]), loop.model(batch[0]))
            before_the_step and loop.step(batch)

    run = Experiment(loop=loop).tracked()
    assert run.verify().passed and run.times_seen.sum() == 10 and not run.notes


WITHOUT_PRIVATE_NAMES = """
import pytest, torch, torch._dynamo
del torch._weight_norm, torch._foreach_norm, torch._foreach_clamp_min_, torch.utils.data.dataloader._BaseDataLoaderIter
del torch.nn.modules.batchnorm._BatchNorm, torch.nn.modules.loss._Loss
import lpk
model, batch = torch.nn.Linear(2, 2), (torch.ones(3, 2), torch.zeros(3).long())
assert lpk.loss_tangent_kernel(model, lpk.losses.cross_entropy, batch).shape == (3, 3)
model.bias.requires_grad_(False)
with pytest.raises(lpk.LPKError, match="has no torch._foreach_norm, which lpk needs to compare weights"):
    lpk.Tracker(model, torch.optim.SGD([model.weight]), lpk.losses.cross_entropy, batch)
"""


def test_a_private_name_that_torch_lacks_refuses_only_what_needs_it():
    done = subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_NAMES], capture_output=True, text=True)
    assert not done.returncode, done.stderr
