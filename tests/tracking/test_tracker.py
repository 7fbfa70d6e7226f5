import multiprocessing

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import lpk
from tests import reference
from tests.models import cross_entropy, floats, mlp
from tests.training import Experiment, adam, assert_matches, digits_cnn, plain_loop, sgd


def test_a_relu_cnn_at_a_large_learning_rate():
    experiment = digits_cnn(sgd, 40, torch.float64)
    account = experiment.reference(reference.midpoints(12), jacobian=reference.batched_jacobian)
    run = experiment.tracked()
    assert run.verify().passed and reference.relative_error(run.contributions, account.contributions) < 1e-2
    assert run.bound().complexity == pytest.approx(account.complexity, rel=1e-9)
    run = experiment.tracked(rtol=1e-3)
    assert run.verify().passed and reference.relative_error(run.contributions, account.contributions) < 1e-3
    verification = experiment.tracked(quadrature="left").verify()
    assert not verification.passed and 'quadrature="left"' in verification.cause and "adaptive" in str(verification)


def test_the_left_rule_matches_the_reference():
    experiment = Experiment("conv2d")
    assert_matches(experiment.tracked(quadrature="left"), experiment.reference(reference.LEFT))


def test_schedules_groups_and_weight_decay():
    def optimizer(parameters):
        first, *rest = parameters
        return torch.optim.SGD([{"params": [first], "lr": 0.3, "weight_decay": 0.1}, {"params": rest}], lr=0.05)

    def loop(loop):
        schedule = torch.optim.lr_scheduler.ExponentialLR(loop.optimizer, 0.7)
        for batch in loop.loader:
            loop.step(batch)
            schedule.step()

    run = Experiment(loop=loop, optimizer=optimizer).check(rtol=1e-6)
    assert run.other["weight_decay"].abs().min() > 0
    assert run.history.time.tolist() == pytest.approx([0.3, 0.51, 0.657])


def test_the_bound_is_the_same_for_a_mean_and_a_sum():
    mean = Experiment(samples=12)
    expected = mean.tracked()
    mean.optimizer = lambda parameters: torch.optim.SGD(parameters, 0.1 / 4)
    mean.loop = lambda loop: [loop.step(batch, weights=1.0) for _ in range(2) for batch in loop.loader]
    run = mean.tracked()
    for method in ("path", "rkhs"):
        assert run.bound(method=method).value == pytest.approx(expected.bound(method=method).value, rel=1e-9)


@pytest.mark.parametrize("optimizer", [sgd, adam])
@pytest.mark.parametrize("budget", [None, 2000])
def test_groups_are_mean_losses_whatever_the_budget(optimizer, budget):
    experiment = Experiment(optimizer=optimizer, probes=floats(4)(5))
    apart = experiment.tracked(quadrature="trapezoid")
    grouped = experiment.tracked(quadrature="trapezoid", probe_groups=[7, 2, 7, 7, 2], memory_budget=budget)
    means = torch.tensor([[0, 1 / 2, 0, 0, 1 / 2], [1 / 3, 0, 1 / 3, 1 / 3, 0]], dtype=torch.float64)
    torch.testing.assert_close(grouped.final_loss, means @ apart.final_loss)
    assert reference.relative_error(grouped.contributions, means @ apart.contributions) < 1e-12
    assert reference.relative_error(grouped.kernel, means @ apart.kernel @ means.T) < 1e-12


@pytest.mark.parametrize("optimizer", [sgd, adam])
def test_results_do_not_depend_on_the_budget(optimizer, tmp_path):
    experiment = Experiment("conv2d", optimizer=optimizer)
    roomy, tight = experiment.tracked(rtol=1e-4), experiment.tracked(rtol=1e-4, memory_budget=1, spill_dir=tmp_path)
    assert reference.relative_error(tight.contributions, roomy.contributions) < 1e-12
    assert reference.relative_error(tight.kernel, roomy.kernel) < 1e-12
    assert not list(tmp_path.iterdir())


def test_the_history_ends_at_the_ledger():
    experiment = Experiment("batch_norm", optimizer=adam)
    run = experiment.tracked(kernel="history")
    history = run.history
    assert history.loss.shape == history.predicted_loss.shape == (6, 3) and history.kernel.shape == (6, 3, 3)
    torch.testing.assert_close(
        history.loss[-1], cross_entropy(experiment.last.model.eval(), experiment.probes).detach()
    )
    torch.testing.assert_close(history.predicted_loss[-1], run.final_loss - run.verify().residual)
    torch.testing.assert_close(history.kernel[-1], experiment.tracked().kernel)
    assert torch.linalg.eigvalsh(history.kernel.diff(dim=0)).min() > -1e-12
    assert experiment.tracked(kernel="none").kernel is None


def test_train_probes_are_the_watched_subset():
    model, (x, y) = mlp().double(), floats(4)(9)
    optimizer, subset = sgd(model.parameters()), Subset(TensorDataset(x, y), [8, 3, 5])
    expected = -0.1 / 3 * reference.tangent_kernel(model, cross_entropy, *[subset[:]] * 2)
    with lpk.Tracker(model, optimizer, cross_entropy, "train", quadrature="left") as tracker:
        for batch in tracker.watch(DataLoader(subset, 3, shuffle=True)):
            cross_entropy(model, batch).mean().backward()
            optimizer.step()
    assert reference.relative_error(tracker.result().contributions, expected) < 1e-9


def test_a_stream_of_nested_batches_is_numbered_by_arrival():
    experiment = Experiment(shuffle=False)

    class Stream(IterableDataset):
        def __iter__(self):
            for x, y, index in (experiment.dataset[i] for i in range(10)):
                yield {"input": {"x": x}, "target": [y], "name": f"sample {index}"}

    def loss_fn(model, batch):
        return cross_entropy(model, (batch["input"]["x"], batch["target"][0]))

    loop, (x, y) = experiment.start(), experiment.probes
    probes = {"input": {"x": x}, "target": [y]}
    with lpk.Tracker(loop.model, loop.optimizer, loss_fn, probes, quadrature="trapezoid") as tracker:
        loader = tracker.watch(DataLoader(Stream(), 4))
        for batch in (batch for _ in range(2) for batch in loader):
            loop.optimizer.zero_grad()
            loss_fn(loop.model, batch).mean().backward()
            loop.optimizer.step()
    assert_matches(tracker.result(), experiment.reference())


@pytest.mark.parametrize("kind", [torch.optim.Adadelta, torch.optim.LBFGS])
def test_any_optimizer_has_a_bound(kind):
    model, batch = mlp().double(), floats(4)(5)
    optimizer, before = kind(model.parameters(), lr=0.5), reference.flat(model.parameters())
    squares = reference.jacobian(model, cross_entropy, batch).square().sum(1)

    def closure():
        optimizer.zero_grad()
        (loss := cross_entropy(model, batch).mean()).backward()
        return loss

    with lpk.Tracker(model, optimizer, cross_entropy) as tracker:
        tracker.observe(batch, range(5))
        optimizer.step(closure)
    run, length = tracker.result(), (reference.flat(model.parameters()) - before).norm()
    assert run.bound().complexity == pytest.approx(float(length * squares.mean().sqrt()) / 5**0.5, rel=1e-9)
    torch.testing.assert_close(run.self_influence, 0.5 * squares / 5)


def test_two_trackers_share_a_loop():
    experiment = Experiment("encoder")
    loop = experiment.start()
    trackers = [lpk.Tracker(loop.model, loop.optimizer, loop.loss_fn, experiment.probes) for _ in range(2)]
    for batch in (batch for _ in range(2) for batch in trackers[0].watch(loop.loader)):
        trackers[1].observe(batch, batch[-1])
        loop.step(batch)
    for tracker in trackers:
        tracker.close()
    expected = experiment.tracked()
    assert all(torch.equal(tracker.result().contributions, expected.contributions) for tracker in trackers)


@pytest.mark.parametrize("probes", ["train", "given", None])
def test_a_run_resumed_in_another_process_matches_an_unbroken_one(probes, tmp_path):
    def optimizer(parameters):
        return torch.optim.Adam(parameters, 0.01, betas=(0.3, 0.99))  # the window turns over several times

    experiment = Experiment("batch_norm", lambda loop: plain_loop(loop, 8), optimizer)
    probes = experiment.probes if probes == "given" else probes
    unbroken, file = experiment.tracked(probes=probes), tmp_path / "checkpoint.pt"

    def train(epochs):
        loop = experiment.start()
        with lpk.Tracker(loop.model, loop.optimizer, loop.loss_fn, probes) as tracker:
            parts = tracker, loop.model, loop.optimizer
            if file.exists():
                *states, random_state = torch.load(file, weights_only=True)
                for part, state in zip(parts, states, strict=True):
                    part.load_state_dict(state)
                torch.set_rng_state(random_state)
            loop.loader = tracker.watch(loop.loader)
            plain_loop(loop, epochs)
        torch.save([*(part.state_dict() for part in parts), torch.get_rng_state()], file)
        return tracker.result()

    process = multiprocessing.get_context("fork").Process(target=train, args=(5,))
    process.start(), process.join()
    run = train(3)
    for name in ("contributions", "kernel", "unattributed", "self_influence", "initial_loss"):
        torch.testing.assert_close(getattr(run, name), getattr(unbroken, name), rtol=1e-12, atol=1e-14)
    assert run.fingerprints == unbroken.fingerprints and torch.equal(
        run.history.complexity, unbroken.history.complexity
    )


def test_a_state_that_does_not_fit_is_refused():
    experiment = Experiment()
    experiment.tracked()
    state = experiment.last.tracker.state_dict()
    for changes, options, message in [
        ({}, {"probes": floats(4)(3)}, "other probes"),
        ({}, {"rtol": 0.1}, "rtol=0.01"),
        ({"version": 99}, {}, "Upgrade"),
        ({"format": None}, {}, "not the state of a Tracker"),
    ]:
        loop = experiment.start()
        with lpk.Tracker(
            loop.model, loop.optimizer, loop.loss_fn, **{"probes": experiment.probes, **options}
        ) as tracker:
            with pytest.raises(lpk.LPKError, match=message):
                tracker.load_state_dict(state | changes)
