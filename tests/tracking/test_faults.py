"""What the ledger cannot explain, and bad input."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import lpk
from tests.models import cross_entropy, floats, mlp
from tests.training import Experiment, adam, has_global_hooks, plain_loop, sgd


def regularized(loop, batch):
    loop.optimizer.zero_grad()
    (loop.weighted(batch) + 0.3 * sum(p.square().sum() for p in loop.model.parameters())).backward()
    loop.optimizer.step()


def noisy(loop, batch):
    loop.optimizer.zero_grad()
    loop.weighted(batch).backward()
    for parameter in loop.model[0].parameters():
        parameter.grad += 0.1 * torch.randn_like(parameter)
    loop.optimizer.step()


def never_cleared(loop, batch):
    loop.weighted(batch).backward()
    loop.optimizer.step()


def edited(loop, batch):
    loop.model[0].weight.data.mul_(0.8)
    loop.step(batch)


def frozen_edited(loop, batch):
    loop.model[2].bias.data[0] += 0.1
    loop.step(batch)


@pytest.mark.parametrize("optimizer", [sgd, adam])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (regularized, "undeclared regularizer"),
        (noisy, "noise added"),
        (never_cleared, "missing zero_grad"),
        (edited, "weights edited"),
        (frozen_edited, "weights edited"),
    ],
)
def test_the_unexplained_is_unattributed_and_named(body, cause, optimizer):
    model = mlp().double()
    model[2].bias.requires_grad_(False)
    experiment = Experiment(loop=lambda loop: [body(loop, b) for b in loop.loader], optimizer=optimizer, model=model)
    run = experiment.tracked(rtol=1e-5)
    verification = run.verify(1e-2)
    assert not verification.passed and cause in verification.cause
    assert (verification.residual - run.unattributed).norm() < 1e-3 * run.unattributed.norm()


@pytest.mark.parametrize("probes", [True, False])
def test_a_nan_keeps_the_steps_before_it_and_training_goes_on(probes):
    def loop(loop):
        for number, (x, y, ids) in enumerate(loop.loader):
            loop.step((x * (torch.nan if number == 2 else 1), y, ids))

    experiment = Experiment(loop=loop, optimizer=adam, samples=16)
    with pytest.warns(UserWarning, match="At step 3"):
        run = experiment.tracked(**{} if probes else {"probes": None})
    assert run.times_seen.sum() == 8 and run.contributions.isfinite().all() and "step 3" in str(run.bound())
    if probes:
        verification = run.verify()
        assert not verification.passed and "step 3" in verification.cause and verification.relative_error < 1e-2


def test_a_nan_in_the_very_first_batch_does_not_interrupt_training():
    experiment = Experiment(data=(torch.full((8, 4), torch.nan, dtype=torch.float64), torch.zeros(8).long()))
    with pytest.warns(UserWarning, match="At step 1"):
        assert "step 1" in experiment.tracked().verify().cause


def test_another_loss_is_noticed():
    def loop(loop):
        for x, y, _ in loop.loader:
            loop.optimizer.zero_grad()
            F.cross_entropy(loop.model(x), y, label_smoothing=0.3).backward()
            loop.optimizer.step()

    with pytest.warns(UserWarning, match="another loss"):
        run = Experiment(loop=loop).tracked()
    assert run.verify().passed and "another loss" in str(run.bound())


@pytest.fixture
def parts():
    model = mlp().double()
    return model, sgd(model.parameters()), floats(4)(6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_fn": lambda m, b: cross_entropy(m, b).mean()}, 'reduction="none"'),
        ({"loss_fn": lambda m, b: cross_entropy(m, b)[1:]}, r"shape \(5,\) for a batch of 6"),
        ({"loss_fn": None}, "must be a function"),
        ({"probes": floats(4)(0)}, "probes is empty"),
        ({"probes": DataLoader([])}, "probes is empty"),
        ({"probes": []}, "no tensor"),
        ({"probes": "test"}, "not known"),
        ({"probe_groups": [0, 1]}, "one integer for each of the 6"),
        ({"probes": None, "probe_groups": [0]}, "without probes"),
        ({"quadrature": "simpson"}, "'adaptive', 'trapezoid', 'left'"),
        ({"kernel": True}, "'none', 'final', 'history'"),
        ({"rtol": 0}, "between 0 and 1"),
        ({"memory_budget": -1}, "above 0"),
        ({"spill_dir": "no such folder"}, "not a folder"),
        ({"num_samples": 10**13}, r"would take \d+\.\d TiB"),
        ({"optimizer": torch.optim.SGD(mlp().parameters())}, "no trainable parameter of this model"),
    ],
)
def test_bad_arguments_are_refused_at_construction(parts, options, message):
    model, optimizer, batch = parts
    with pytest.raises(lpk.LPKError, match=message):
        lpk.Tracker(**{"model": model, "optimizer": optimizer, "loss_fn": cross_entropy, "probes": batch, **options})
    assert not optimizer._optimizer_step_pre_hooks


def test_an_optimizer_without_a_rule_takes_no_probes(parts):
    model, _, batch = parts
    with pytest.raises(lpk.LPKError, match="no update rule for Rprop.*register_update_rule"):
        lpk.Tracker(model, torch.optim.Rprop(model.parameters()), cross_entropy, batch)


def test_a_result_beyond_memory_is_refused_at_watch(parts):
    class Huge(TensorDataset):
        def __len__(self):
            return 10**8

    model, optimizer, batch = parts
    with lpk.Tracker(model, optimizer, cross_entropy, floats(4)(2000), kernel="none") as tracker:
        with pytest.raises(lpk.LPKError, match="100000000 samples"):
            tracker.watch(DataLoader(Huge(*batch)))


def test_a_step_with_no_batch_is_refused_before_it_moves_the_weights(parts):
    model, optimizer, batch = parts
    before = model[0].weight.clone()
    with lpk.Tracker(model, optimizer, cross_entropy), pytest.raises(lpk.LPKError, match="saw no batch"):
        cross_entropy(model, batch).mean().backward()
        optimizer.step()
    assert torch.equal(before, model[0].weight)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            lambda loop, batches: loop.step([torch.cat([column, column]) for column in next(batches)]),
            "filters.*observe",
        ),
        (
            lambda loop, batches: loop.step([torch.tensor(c.tolist(), dtype=c.dtype) for c in list(batches)[0]]),
            "3 batches were fetched.*observe",
        ),
        (lambda loop, _: loop.tracker.watch(DataLoader(range(3))), "already watches another dataset"),
        (lambda loop, _: loop.tracker.watch([1, 2]), "not a DataLoader.*observe"),
        (lambda loop, batches: loop.tracker.observe(next(batches), [0, 1]), "4 samples, and there are 2 ids"),
        (lambda loop, batches: loop.tracker.observe(next(batches), [0, 1, 2, 10]), "id 10 is out of range"),
        (lambda loop, batches: loop.tracker.observe(next(batches), [0, 1, 2, -1]), "from 0 up"),
        (lambda loop, batches: loop.tracker.observe(next(batches), "abcd"), "must be integers"),
    ],
)
def test_a_loop_that_hides_its_samples_is_refused(body, message):
    with pytest.raises(lpk.LPKError, match=message):
        Experiment(loop=lambda loop: body(loop, iter(loop.loader))).tracked()


def test_a_scalar_loss_without_probes_is_refused_before_the_first_step():
    experiment = Experiment()
    loop = experiment.start()
    with lpk.Tracker(loop.model, loop.optimizer, lambda m, b: loop.loss_fn(m, b).mean()) as tracker:
        with pytest.raises(lpk.LPKError, match='reduction="none"'):
            for batch in tracker.watch(loop.loader):
                loop.step(batch)
    with pytest.raises(lpk.LPKError, match="no probes"):
        tracker.result().verify()


def test_an_exception_detaches_and_keeps_the_completed_steps():
    experiment = Experiment(optimizer=adam, num_workers=1, persistent_workers=True)
    loop = experiment.start()
    sampler, attributes = loop.loader.batch_sampler, [dict(vars(module)) for module in loop.model.modules()]
    with pytest.raises(KeyError), lpk.Tracker(loop.model, loop.optimizer, loop.loss_fn, experiment.probes) as tracker:
        for number, batch in enumerate(tracker.watch(loop.loader)):
            if number == 2:
                loop.weighted(batch).backward()
                raise KeyError
            loop.step(batch)
    run = tracker.result()
    assert run.verify().passed and run.times_seen.sum() == 8
    assert not torch.overrides._get_current_function_mode_stack() and not has_global_hooks()
    assert not loop.optimizer._optimizer_step_pre_hooks and not loop.optimizer._optimizer_step_post_hooks
    assert loop.loader.batch_sampler is sampler is loop.loader._iterator._index_sampler
    assert attributes == [dict(vars(module)) for module in loop.model.modules()]
    plain_loop(loop)
    assert torch.equal(tracker.result().contributions, run.contributions)
    model = weakref.ref(loop.model)
    del loop, tracker, attributes
    gc.collect()
    assert model() is None


@pytest.mark.parametrize("case", ["conv2d", "custom_function"])
def test_no_tensor_is_kept_from_step_to_step(case):
    counts = []

    def loop(loop):
        for _ in range(2):
            plain_loop(loop, 4)
            gc.collect()
            counts.append(sum(type(value) is torch.Tensor for value in gc.get_objects()))

    Experiment(case, loop).tracked()
    assert counts[1] - counts[0] < 12  # the steps between the two counts
