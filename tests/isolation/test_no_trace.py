"""lpk's own passes leave nothing behind, and an abandoned tracker does not either."""

import collections
import functools
import gc
import random
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import lpk
from tests import reference
from tests.models import Net, bert, cross_entropy, floats, mlp, padded_text
from tests.training import Experiment, adam, assert_matches, has_global_hooks, plain_loop, sgd

STATE = {
    "list": (list, lambda m: m.state.append(1), len),
    "nested": (lambda: {"a": ([], set())}, lambda m: m.state["a"][0].append(1), lambda s: len(s["a"][0])),
    "deque": (collections.deque, lambda m: m.state.append(1), len),
    "object": (lambda: types.SimpleNamespace(n=0), lambda m: setattr(m.state, "n", m.state.n + 1), lambda s: s.n),
    "tensor": (lambda: torch.zeros(()), lambda m: m.state.add_(1), int),
    "array": (lambda: np.zeros(()), lambda m: np.add(m.state, 1, out=m.state), int),
    "parameter": (lambda: nn.Parameter(torch.zeros(()), False), lambda m: m.state.data.add_(1), int),
    "hooks": (nn.Identity, lambda m: m.state.register_forward_hook(print), lambda s: len(s._forward_hooks)),
    "modules": (nn.ModuleList, lambda m: m.state.append(nn.Identity()), len),
}


def train(model, loss_fn=cross_entropy, after_step=lambda: None, **options):
    optimizer, loader = adam(p for p in model.parameters() if p.requires_grad), DataLoader(samples(12), 4)
    with lpk.Tracker(model, optimizer, loss_fn, floats(4)(3), **options) as tracker:
        for batch in tracker.watch(loader):
            optimizer.zero_grad()
            loss_fn(model, batch).mean().backward()
            optimizer.step()
            after_step()
    return tracker.result()


def samples(count):
    return list(zip(*floats(4)(count), strict=True))


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("kind", STATE)
def test_state_that_forward_changes_sees_only_the_training_passes(kind, closure):
    make, change, count = STATE[kind]
    model = Net(lambda m, x: (change(m), m.net(x))[1], net=mlp().double())
    model.state = make()
    run = train(model, (lambda _, batch: cross_entropy(model, batch)) if closure else cross_entropy)
    assert count(model.state) == 3 and run.verify().passed


def test_a_generator_of_the_models_own_is_not_drawn_from():
    def forward(m, x):
        return m.net(x + m.training * torch.randn(x.shape, generator=m.generator))

    Experiment(model=Net(forward, net=mlp().double(), generator=torch.Generator().manual_seed(3))).tracked()


def test_a_module_added_in_mid_run_never_sees_the_probes():
    def loop(loop):
        plain_loop(loop, 1)
        loop.model.append(nn.BatchNorm1d(3, affine=False).double())
        plain_loop(loop, 1)

    experiment = Experiment(loop=loop, optimizer=adam)
    assert experiment.tracked().verify().passed and experiment.last.model[3].num_batches_tracked == 3


def test_the_hooks_that_transformers_installs_once_are_installed_once():
    def loss_fn(model, batch):
        inputs = {key: batch[key] for key in ("input_ids", "attention_mask")}
        return model.bert(**inputs, output_hidden_states=True).hidden_states[-1].sin().mean((1, 2))

    experiment = Experiment("bert", model=bert().double(), probes=padded_text(3))
    experiment.loss_fn = loss_fn
    assert_matches(experiment.tracked(quadrature="trapezoid"), experiment.reference())
    tracked, plain = experiment.last.model, experiment.start().model
    loss_fn(plain, padded_text(2))
    assert [len(m._forward_hooks) for m in tracked.modules()] == [len(m._forward_hooks) for m in plain.modules()]


class Featured(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.found = mlp().double(), {}

    def save(self, module, args, output):
        self.found["hidden"] = output

    def losses(self, _, batch):
        return cross_entropy(self, batch) + self.found["hidden"].square().mean(1)

    def forward(self, x):
        return self.net(x)


def hidden_behind(model):
    """Further from `loss_fn` than lpk looks."""
    return functools.reduce(lambda inner, _: lambda: inner(), range(6), lambda: model)


REACHES = {
    "bound hook": lambda m: (m.save, lambda model, batch: model.losses(None, batch)),
    "bound loss": lambda m: (m.save, m.losses),
    "closure hook": lambda m: (lambda *a: m.save(*a), lambda model, batch: model.losses(None, batch)),
    "hook on a dict": lambda m: (
        lambda _, __, out, found=m.found: found.update(hidden=out),
        lambda model, batch: model.losses(None, batch),
    ),
    "closure loss": lambda m: (m.save, lambda _, batch: m.losses(None, batch)),
    "read by closure": lambda m: (m.save, lambda x, b: cross_entropy(x, b) + m.found["hidden"].square().mean(1)),
    "far closure": lambda m: (m.save, lambda _, batch, far=hidden_behind(m): far().losses(None, batch)),  # noqa: B008
    "far read": lambda m: (
        m.save,
        lambda x, b, far=hidden_behind(m): cross_entropy(x, b) + far().found["hidden"].square().mean(1),  # noqa: B008
    ),
}


@pytest.mark.parametrize("kind", REACHES)
def test_code_that_reaches_the_model_itself_gives_the_same_run(kind):
    runs = []
    for reach in (REACHES["bound hook"], REACHES[kind]):
        torch.manual_seed(0)
        hook, loss_fn = reach(model := Featured())
        model.net[1].register_forward_hook(hook)
        runs.append(train(model, loss_fn, rtol=1e-5))
        assert model.training and len(model.found["hidden"]) == 4
    assert runs[1].verify().passed and reference.relative_error(runs[1].contributions, runs[0].contributions) < 1e-12


def test_a_parameter_outside_the_model_is_followed_but_cannot_be_recorded(tmp_path):
    model, temperature, batch = mlp().double(), nn.Parameter(torch.ones((), dtype=torch.float64)), floats(4)(5)
    optimizer = sgd([*model.parameters(), temperature])

    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0]) * temperature, batch[1], reduction="none")

    with pytest.raises(lpk.LPKError, match="not a parameter of the model"):
        lpk.Tracker(model, optimizer, loss_fn, record=tmp_path)
    with lpk.Tracker(model, optimizer, loss_fn, batch, rtol=1e-6) as tracker:
        tracker.observe(batch, range(5))
        loss_fn(model, batch).mean().backward()
        optimizer.step()
    assert tracker.result().verify().passed and temperature != 1


def beside(work, main):
    """Run `work` again and again in another thread."""
    done = threading.Event()

    def repeat():
        while not done.is_set():
            work(), time.sleep(1e-4)

    (thread := threading.Thread(target=repeat)).start()
    try:
        return main()
    finally:
        done.set(), thread.join()


def slowly(m, x):
    time.sleep(2e-3)
    return m.net(x)


def test_another_thread_sees_neither_eval_mode_nor_repeated_random_numbers():
    model, seen = Net(slowly, net=mlp().double()), []
    weight = model.net[0].weight
    memory = weight.data_ptr()
    random.seed(0), np.random.seed(0)
    beside(
        lambda: seen.append((random.random(), np.random.rand(), model.training, weight.data_ptr())),
        lambda: train(model),
    )
    python, numpy = random.Random(0), np.random.RandomState(0)
    assert len(seen) > 20 and seen == [(python.random(), numpy.rand(), True, memory) for _ in seen]


def test_a_model_that_draws_random_numbers_trains_the_same_beside_another_thread():
    def forward(m, x):
        return m.net(x + np.random.rand() + random.random() if m.training else x)

    beside(lambda: None, Experiment(model=Net(forward, net=mlp().double())).check)


@pytest.mark.parametrize("held_by_the_model", [False, True])
def test_a_tracker_left_open_is_freed_with_all_its_hooks(held_by_the_model):
    model = mlp().double()
    optimizer = sgd(model.parameters())
    tracker = lpk.Tracker(model, optimizer, cross_entropy, floats(4)(3))
    model.tracker = tracker if held_by_the_model else None
    for batch in tracker.watch(DataLoader(samples(8), 4)):
        cross_entropy(model, batch).mean().backward()
        break
    assert has_global_hooks()
    model = weakref.ref(model)
    del tracker
    gc.collect()
    assert model() is None and not optimizer._optimizer_step_pre_hooks and not optimizer._optimizer_step_post_hooks
    assert not has_global_hooks() and not torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize("same_optimizer", [False, True])
@pytest.mark.parametrize("left_at", ["start", "batch", "backward"])
@pytest.mark.filterwarnings("ignore:lpk closed a tracker")
def test_a_tracker_left_open_gives_way_to_a_new_one(left_at, same_optimizer):
    model, loader = mlp().double(), DataLoader(samples(10), 4, shuffle=True)
    optimizer = sgd(model.parameters())
    old = lpk.Tracker(model, optimizer, cross_entropy)
    for batch in old.watch(loader) if left_at != "start" else ():
        if left_at == "backward":
            cross_entropy(model, batch).mean().backward()
        break
    optimizer = optimizer if same_optimizer else sgd(model.parameters())
    with old, lpk.Tracker(model, optimizer, cross_entropy, floats(4)(3)) as new:
        for batch in new.watch(loader):
            optimizer.zero_grad()
            cross_entropy(model, batch).mean().backward()
            optimizer.step()
    assert new.result().verify().passed and new.result().times_seen.sum() == 10 and not old.result().times_seen.any()


def test_a_loss_that_the_loop_keeps_does_not_keep_its_batch():
    losses, inputs = [], []

    def loop(loop):
        for batch in loop.loader:
            loop.optimizer.zero_grad()
            losses.append(loop.weighted(batch))
            losses[-1].backward()
            loop.optimizer.step()
            inputs.append(weakref.ref(batch[0].untyped_storage()))

    Experiment(loop=loop, samples=40).tracked()
    gc.collect()
    assert sum(storage() is not None for storage in inputs) <= 1


@pytest.mark.parametrize("case", ["conv2d", "experts", "gpt2"])
def test_audits_and_labelling_leave_no_tensor_for_the_garbage_collector(case):
    """It runs seldom, so the activations of many steps would pile up."""

    def loop(loop):
        batches = iter(loop.loader)
        loop.step(next(batches))
        gc.collect()
        try:
            gc.set_debug(gc.DEBUG_SAVEALL)
            for batch in batches:
                loop.step(batch)
            gc.collect()
            assert not [found.shape for found in gc.garbage if type(found) is torch.Tensor]
        finally:
            gc.set_debug(0)
            gc.garbage.clear()

    Experiment(case, loop=loop).tracked()
