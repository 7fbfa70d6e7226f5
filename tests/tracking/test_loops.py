import copy
import io
import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import WeightedRandomSampler

from tests import reference
from tests.models import CASES, floats, mlp
from tests.training import Experiment, adam, assert_matches, ids_of, momentum, plain_loop, sgd


def summed(loop):
    for batch in loop.loader:
        loop.step(batch, weights=0.3)


def class_weighted(loop):
    classes = torch.tensor([1.0, 5.0, 0.5], dtype=torch.float64)
    for batch in loop.loader:
        x, y, _ = batch
        loop.weighted(batch, classes[y] / classes[y].sum())
        loop.optimizer.zero_grad()
        F.cross_entropy(loop.model(x), y, weight=classes).backward()
        loop.optimizer.step()


def accumulated(loop):
    for _ in range(2):
        for number, batch in enumerate(loop.loader, 1):
            loop.weighted(batch, 1 / len(batch[0]) / 2).backward()
            if number % 2 == 0 or number == len(loop.loader):
                loop.optimizer.step()
                loop.optimizer.zero_grad(set_to_none=False)


def fetched_ahead(loop):
    batches = iter(loop.loader)
    while window := [[column.clone() for column in batch] for batch in itertools.islice(batches, 2)]:
        loop.optimizer.zero_grad()
        sum(loop.weighted(batch) for batch in window).backward()
        loop.optimizer.step()


def augmented(loop):
    for x, y, ids in loop.loader:
        noise = torch.randn_like(x) * np.random.rand() * random.random()
        loop.step((x + noise, y, ids))


def cleared_late(loop):
    for batch in loop.loader:
        loss = loop.weighted(batch)
        loop.model.zero_grad()
        loss.backward()
        loop.optimizer.step()


def with_closure(loop):
    for batch in loop.loader:

        def closure(batch=batch):
            loop.optimizer.zero_grad()
            loop.weighted(batch).backward()
            if loop.account:
                loop.account.before()

        loop.optimizer.step(closure)


def interrupted(loop):
    """Validation, copies and saving in every awkward place."""
    held_out = floats(4)(7)
    for batch in loop.loader:
        with torch.no_grad():
            loop.model.eval()(held_out[0])
        loss = (loop.model.train(), loop.weighted(batch))[1]
        loop.model(held_out[0])  # validation by someone who forgot no_grad
        twin = copy.deepcopy(loop.model)
        twin(batch[0]).sum().backward()
        torch.save(loop.model, io.BytesIO())
        loop.optimizer.zero_grad()
        loss.backward()
        loop.optimizer.step()
        if loop.tracker:
            loop.tracker.result()


def skipping_and_breaking(loop):
    for _ in range(3):
        for number, batch in enumerate(loop.loader):
            if number == 0:
                continue
            loop.step(batch)
            break


def adversarial(loop):
    for x, y, ids in loop.loader:
        x.requires_grad_()
        F.cross_entropy(loop.model(x), y).backward()
        torch.autograd.grad(F.cross_entropy(loop.model(x), y), x)
        loop.step((x.detach() + 0.1 * x.grad.sign(), y, ids))


def twice_on_each_batch(loop):
    for batch in loop.loader:
        loop.step(batch)
        loop.step(batch)


def filtered(loop):
    for batch in loop.loader:
        batch = [column.flip(0)[:3] for column in batch]
        if loop.tracker:
            loop.tracker.observe(batch, ids_of(batch))
        loop.step(batch)


def refilled_buffer(loop):
    buffer = torch.zeros(2, 4, dtype=torch.float64)
    for x, y, ids in loop.loader:
        loop.step((buffer.resize_as_(x).copy_(x), y, ids))


LOOPS = [
    *(summed, class_weighted, accumulated, fetched_ahead, augmented, cleared_late, with_closure, interrupted),
    *(skipping_and_breaking, adversarial, twice_on_each_batch, filtered, refilled_buffer),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("optimizer", [sgd, momentum, adam])
@pytest.mark.parametrize("loop", LOOPS)
def test_loop(loop, optimizer):
    if loop is with_closure:  # the reference reads the gradient itself, inside the closure
        make, optimizer = optimizer, lambda parameters: with_zero_gradients(make(parameters))
    Experiment(loop=loop, optimizer=optimizer).check()


def with_zero_gradients(optimizer):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.zeros_like(parameter)
    return optimizer


@pytest.mark.parametrize("optimizer", [sgd, momentum, adam])
@pytest.mark.parametrize(
    "clip",
    [
        lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.2),
        lambda parameters: nn.utils.clip_grad_value_(parameters, 0.03),
        lambda parameters: [nn.utils.clip_grad_norm_(parameter, 0.1) for parameter in parameters],
        lambda parameters: [parameter.grad.data.clamp_(-0.03, 0.03) for parameter in parameters],
    ],
)
def test_clipping(clip, optimizer):
    def loop(loop):
        for batch in loop.loader:
            loop.optimizer.zero_grad()
            loop.weighted(batch).backward()
            clip(loop.model.parameters())
            loop.optimizer.step()

    Experiment(loop=loop, optimizer=optimizer).check(clipped=True)


def test_a_token_mean_computed_by_the_model():
    def loop(loop):
        for batch in loop.loader:
            counts = batch["attention_mask"][:, 1:].sum(1).double()
            loop.optimizer.zero_grad()
            if loop.account:
                loop.weighted(batch, counts / counts.sum()).backward()
            else:
                labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
                loop.model(batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels).loss.backward()
            loop.optimizer.step()

    experiment = Experiment("gpt2", loop)
    run, account = experiment.tracked(quadrature="trapezoid"), experiment.reference()
    # The model computes its own loss in float32.
    assert reference.relative_error(run.contributions, account.contributions) < 1e-5
    assert run.bound().complexity == pytest.approx(account.complexity, rel=1e-5)
    assert "another loss" not in str(run.bound())


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 1},
        {"num_workers": 2, "persistent_workers": True},
        {"sampler": WeightedRandomSampler([9.0, *[1.0] * 9], 12)},
        {"drop_last": True},
    ],
)
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_loaders(options):
    experiment = Experiment(loop=lambda loop: (skipping_and_breaking(loop), plain_loop(loop, 1)), **options)
    run, account = experiment.tracked(quadrature="trapezoid"), experiment.reference()
    assert reference.worst_entry(run.contributions, account.contributions) < 1e-9


def l1(model):
    return 0.01 * sum(parameter.abs().sum() for parameter in model.parameters())


@pytest.mark.parametrize("optimizer", [sgd, momentum, adam])
def test_a_declared_penalty_with_accumulation(optimizer):
    def loop(loop):
        for number, batch in enumerate(loop.loader):
            (loop.weighted(batch) + l1(loop.model) / 3).backward()
            if number != 0:
                loop.optimizer.step()
                loop.optimizer.zero_grad()

    run = Experiment(loop=loop, optimizer=optimizer).check(penalty=l1)
    assert run.other["penalty"].abs().min() > 0


@pytest.mark.parametrize("optimizer", [sgd, momentum])
def test_a_declared_penalty_is_clipped_with_the_rest(optimizer):
    def loop(loop):
        for batch in loop.loader:
            loop.optimizer.zero_grad()
            loss = loop.weighted(batch)
            (loss + 10 * l1(loop.model)).backward()
            norm = nn.utils.clip_grad_norm_(loop.model.parameters(), 0.1)
            if loop.account:
                loop.account.shares *= 0.1 / (norm + 1e-6)
            loop.optimizer.step()

    experiment = Experiment(loop=loop, optimizer=optimizer)
    run = experiment.tracked(penalty=l1, rtol=1e-6)
    assert run.verify().passed and not run.unattributed.any()
    run = experiment.tracked(penalty=l1, quadrature="trapezoid")
    assert reference.worst_entry(run.contributions, experiment.reference().contributions) < 1e-9


def single_precision(name, loop, optimizer=sgd, scale=torch.float32):
    case = CASES[name]
    (x, y), (probe_x, probe_y) = case.data(24), case.data(6)
    data = {"data": (x.float(), y), "probes": (probe_x.float(), probe_y)}
    return Experiment(loop=loop, optimizer=optimizer, model=case.build(), **data)


@pytest.mark.filterwarnings("error:The loop trains")
@pytest.mark.parametrize("name", ["mlp", "conv2d", "batch_norm", "encoder", "prelu"])
def test_autocast(name):
    def loop(loop, enabled=True):
        for batch in loop.loader:
            loop.optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled):
                loss = loop.weighted(batch)
            loss.backward()
            loop.optimizer.step()

    experiment = single_precision(name, loop)
    run = experiment.tracked()
    assert run.verify().passed and not run.unattributed.any()
    experiment.loop = lambda state: loop(state, False)
    exact = experiment.tracked()
    assert reference.relative_error(run.contributions, exact.contributions) < 0.05
    assert run.bound().complexity == pytest.approx(exact.bound().complexity, rel=0.05)


@pytest.mark.parametrize(
    "optimizer", [sgd, momentum, lambda parameters: torch.optim.Adam(parameters, 0.01, fused=True)]
)
def test_a_grad_scaler_with_a_skipped_step_changes_nothing(optimizer):
    def scaled(loop):
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        for number, batch in enumerate(loop.loader):
            loop.optimizer.zero_grad()
            scaler.scale(loop.weighted(batch) * (1e38 if number == 2 else 1)).backward()
            scaler.step(loop.optimizer)
            scaler.update()

    def unscaled(loop):
        for number, batch in enumerate(loop.loader):
            if number != 2:
                loop.step(batch)

    experiment = single_precision("mlp", scaled, optimizer)
    run = experiment.tracked()
    experiment.loop = unscaled
    expected = experiment.tracked()
    assert run.verify().passed and len(run.history.time) == 5 and run.times_seen.sum() == 20
    assert reference.relative_error(run.contributions, expected.contributions) < 1e-5
    assert reference.relative_error(run.self_influence, expected.self_influence) < 1e-5
    assert run.bound().complexity == pytest.approx(expected.bound().complexity, rel=1e-5)


@pytest.mark.parametrize("budget", [3000, 6000, 12_000])
def test_shares_that_pass_through_the_disk_outlive_their_step(budget):
    def loop(loop):
        for _ in range(3):
            loop.optimizer.zero_grad()
            for batch in loop.loader:
                loop.weighted(batch).backward()
            loop.optimizer.step()

    experiment = Experiment(loop=loop, optimizer=adam, samples=40, probes=floats(4)(12))
    assert_matches(experiment.tracked(quadrature="trapezoid", memory_budget=budget), experiment.reference())


def test_a_batch_with_no_gradient_still_counts():
    def loop(loop):
        for number, batch in enumerate(loop.loader):
            loop.weighted(batch, float(number)).backward()
        loop.optimizer.step()

    experiment = Experiment(loop=loop, optimizer=momentum)
    run = experiment.tracked(quadrature="trapezoid")
    assert run.times_seen.sum() == 10
    assert reference.worst_entry(run.contributions, experiment.reference().contributions) < 1e-9


def test_parameters_unfrozen_and_frozen_in_mid_run():
    def loop(loop):
        for first, last in ((False, True), (True, True), (True, False)):
            loop.model[0].requires_grad_(first), loop.model[2].requires_grad_(last)
            plain_loop(loop, 1)

    model = mlp().double()
    model[0].requires_grad_(False)
    run = Experiment(loop=loop, optimizer=adam, model=model).tracked(rtol=1e-6)
    assert run.verify().passed and run.unattributed.abs().max() < 1e-14


def test_validation_keeps_its_fused_attention():
    outputs = []

    def loop(loop):
        for batch in loop.loader:
            loop.step(batch)
            with torch.no_grad():
                outputs.append(loop.model.eval()(batch[0]))
            loop.model.train()

    single_precision("encoder", loop).tracked(probes=None)
    assert torch.equal(torch.cat(outputs[:6]), torch.cat(outputs[6:]))
