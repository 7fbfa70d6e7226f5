"""Predicted removals against finite differences of the loop itself, and against retraining."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.utils.data import DataLoader, TensorDataset

import lpk
from lpk import influence, removal
from lpk.removal import _curvature
from tests import reference
from tests.models import Net, cross_entropy, floats
from tests.removal.loops import Training, by_norm, by_value, ridge, two_optimizers, uneven
from tests.training import momentum, sgd

smooth_adam = partial(Adam, lr=0.02, eps=1e-3)


def differences(training, measure=None, start=0, samples=None):
    """Central differences in each sample's weight, with the sign of a removal."""

    def final(sample, change):
        kept = torch.ones(training.samples, dtype=torch.float64).index_fill(0, torch.tensor(sample), 1 + change)
        return (measure or training.loss_fn)(training.run(kept, start).eval(), training.probes).detach()

    columns = [(final(sample, -1e-5) - final(sample, 1e-5)) / 2e-5 for sample in samples or range(training.samples)]
    return torch.stack(columns, 1)


def predicted(training, folder, **options):
    training.record(folder)
    return removal.effects(*training.arguments(folder), training.probes, penalty=training.penalty, **options)


LINEAR = {
    "sgd": {"optimizer": sgd},
    "dampened": {"optimizer": partial(SGD, lr=0.1, momentum=0.8, dampening=0.3, weight_decay=0.1)},
    "nesterov": {"optimizer": partial(SGD, lr=0.01, momentum=0.9, nesterov=True, maximize=True), "clip": by_value},
    "adam": {"optimizer": partial(Adam, lr=0.05, weight_decay=0.1), "accumulate": 2, "weigh": uneven},
    "adamw": {"optimizer": partial(AdamW, lr=0.05, weight_decay=0.3), "clip": by_norm},
    "amsgrad": {"optimizer": partial(Adam, lr=0.05, betas=(0.8, 0.5), amsgrad=True), "penalty": ridge},
    "two": {"optimizer": two_optimizers, "clip": by_norm, "epochs": 7},
}


@pytest.mark.parametrize("name", LINEAR)
def test_they_are_the_derivatives_of_the_loop_where_gauss_newton_is_exact(name, tmp_path):
    training = Training(**LINEAR[name], given={"model": nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 3)).double()})
    assert reference.worst_entry(predicted(training, tmp_path).if_removed, differences(training)) < 1e-6


def test_they_are_the_finite_differences_of_retrain(tmp_path):
    training = Training(optimizer=sgd, samples=200, epochs=1, given={"model": nn.Linear(4, 3).double()})
    found = predicted(training, tmp_path)
    for sample in (3, 100):
        model = removal.retrain(*training.arguments(tmp_path), without=[sample])
        change = training.loss_fn(model, training.probes) - found.final
        assert reference.worst_entry(change, found.if_removed[:, sample]) < 0.02


@pytest.mark.parametrize(
    "case", ["mlp", "batch_norm", "lstm", "encoder", "tied", "lora", "checkpoint", "spectral_norm"]
)
def test_with_the_whole_hessian_they_are_exact_on_any_model(case, tmp_path, monkeypatch):
    monkeypatch.setattr(_curvature, "_outputs", lambda graph, parameters: list(parameters))
    training = Training(case, smooth_adam, accumulate=2 if case != "batch_norm" else 1, epochs=2)
    found = predicted(training, tmp_path).if_removed[:, [0, 5]]
    # The vectors of spectral norm's power iteration are taken as constant.
    assert reference.worst_entry(found, differences(training, samples=[0, 5])) < (
        0.2 if case == "spectral_norm" else 1e-5
    )


def test_the_curvature_is_gauss_newtons():
    model, (x, y) = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).double(), floats(4)(5)
    parameters, weights = list(model.parameters()), torch.rand(5).double()
    rows = [reference.flat_gradient(model, output, retain_graph=True) for output in model(x).flatten()]
    hessian = torch.autograd.functional.hessian(lambda f: F.cross_entropy(f, y, reduction="none") @ weights, model(x))
    expected = torch.stack(rows).T @ hessian.view(15, 15) @ torch.stack(rows)
    directions = [
        part.reshape(51, *p.shape)
        for part, p in zip(torch.eye(51).double().split([24, 6, 18, 3], 1), parameters, strict=True)
    ]
    products, moved = _curvature.Curvature(cross_entropy(model, (x, y)), weights, parameters, [], False).products(
        directions, []
    )
    assert reference.worst_entry(torch.cat([part.flatten(1) for part in moved], 1), expected) < 1e-12
    assert reference.worst_entry(products.T, reference.jacobian(model, cross_entropy, (x, y))) < 1e-12


def test_a_loss_that_reaches_past_the_last_layer_gets_the_whole_hessian(tmp_path):
    model = Net(lambda m, x: (hidden := m.a(x).tanh()) + m.b(hidden), a=nn.Linear(4, 3), b=nn.Linear(3, 3)).double()
    training = Training(given={"model": model})
    assert (
        reference.worst_entry(predicted(training, tmp_path).if_removed[:, :2], differences(training, samples=[0, 1]))
        < 1e-6
    )


def test_a_measure_groups_a_start_and_a_small_budget(tmp_path):
    def margin(model, batch):
        return model(batch[0])[:, 0]

    training = Training(optimizer=smooth_adam, epochs=8, given={"model": nn.Linear(4, 3).double()})
    found = predicted(training, tmp_path, measure=margin, probe_groups=[1, 0, 1], start=5, memory_budget=1)
    expected = differences(training, margin, start=5, samples=[1, 4])
    assert reference.worst_entry(found.if_removed[:, [1, 4]], torch.stack([expected[1], expected[::2].mean(0)])) < 1e-6


def test_a_hugging_face_model_with_lora(tmp_path):
    from peft import LoraConfig, get_peft_model

    training = Training("bert", partial(AdamW, lr=0.005), clip=by_norm, samples=40, epochs=2)
    training.model = get_peft_model(
        training.model, LoraConfig(r=2, target_modules=["query", "value"], lora_dropout=0.1)
    )
    check = predicted(training, tmp_path).verify(subsets=6)
    assert check.passed and check.correlation > 0.8 and 0.6 < check.slope < 1.5


def test_a_layer_without_second_derivatives_is_named(tmp_path):
    with pytest.raises(lpk.LPKError, match="second derivatives.*embedding_bag"):
        predicted(Training("bags"), tmp_path)


def digits(optimizer, epochs):
    data = load_digits()
    x, y = torch.tensor(data.data / 16).float(), torch.tensor(data.target)
    model, pieces = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)), iter([slice(64), slice(-8, None)])
    given = {"model": model, "data": lambda count: (x[rows := next(pieces)], y[rows])}
    return Training(optimizer=optimizer, samples=64, epochs=epochs, given=given), (x[100:], y[100:])


def test_verify_passes_a_stable_run_and_tables_say_what_they_show(tmp_path):
    training, _ = digits(momentum, 3)
    found = predicted(training, tmp_path)
    assert all("unverified" in str(shown) for shown in (found, influence.helpful(found), influence.explain(found, 0)))
    check = found.verify()
    assert check.passed and not check.chaotic and check.correlation_interval[0] < check.correlation < 1
    assert check.slope_interval[0] < check.slope < check.slope_interval[1] and abs(check.slope - 1) < 0.2
    assert "passed" in str(found) and "unverified" not in str(found) + str(influence.explain(found, 0))

    found.save(tmp_path / "effects")
    loaded = lpk.load(tmp_path / "effects")
    assert torch.equal(loaded.if_removed, found.if_removed) and torch.equal(loaded.check.retrained, check.retrained)
    assert str(loaded) == str(found) and str(influence.explain(loaded, 1)) == str(influence.explain(found, 1))
    with pytest.raises(lpk.LPKError, match="cannot be verified again"):
        loaded.verify()

    harmful, row = influence.harmful(found, 2, count=3), found.if_removed[2]
    assert harmful.keys.tolist() == row.argsort()[:3].tolist() == influence.explain(found, 2).against.keys[:3].tolist()
    assert influence.helpful(found, 2).keys[0] == row.argmax() and "would be higher; verified" in str(harmful)
    assert list(harmful.to_pandas()) == ["sample", "if_removed"]
    torch.testing.assert_close(influence.totals(found, torch.arange(64) % 2, 2).contributions, row.view(-1, 2).sum(0))
    halves, singles = (" ".join(str(influence.totals(found, torch.arange(64) % n)).split()) for n in (2, 64))
    assert "unverified: the largest group has 32 samples" in halves and "removal.retrain" in halves
    assert "; verified" in singles and "; verified" not in halves
    without = removal.retrain(*training.arguments(tmp_path), without=harmful.keys)
    assert training.loss_fn(without, training.probes)[2] < found.final[2]


def test_verify_says_when_training_is_chaotic(tmp_path):
    """A sine never saturates, so a nudge grows about 1e15-fold. Many probes keep chance out of the verdict."""
    training, held_out = digits(partial(SGD, lr=3.0), 4)
    training.model[1], training.probes = Net(lambda _, x: x.sin()), reference.take(held_out, slice(48))
    check = predicted(training, tmp_path).verify(subsets=6)
    assert (
        not check
        and check.chaotic
        and "too chaotic" in check.cause
        and "start such as 42" in str(check).replace("\n ", "")
    )


def test_the_cross_validated_gap_is_the_held_out_gap(tmp_path):
    torch.manual_seed(0)
    x, y = torch.randn(2200, 30), torch.randint(3, (2200,))
    model, train = nn.Linear(30, 3), TensorDataset(x[:200], y[:200])
    optimizer, loader = SGD(model.parameters(), 0.5), DataLoader(train, 50, shuffle=True)
    with lpk.Tracker(model, optimizer, cross_entropy, record=tmp_path, record_as="batches") as tracker:
        for batch in (batch for _ in range(10) for batch in tracker.watch(loader)):
            optimizer.zero_grad(), cross_entropy(model, batch).mean().backward(), optimizer.step()
    gap = lpk.bounds.cross_validated_gap(tmp_path, model, cross_entropy, loader, folds=5)
    held_out = lpk.bounds.held_out_gap(model, cross_entropy, train, (x[200:], y[200:]))
    assert 0.1 < gap.low < held_out.high and held_out.low < gap.high < 2 * held_out.value
    assert gap == lpk.bounds.cross_validated_gap(tmp_path, model, cross_entropy, train[:], folds=5)
    with pytest.raises(lpk.LPKError, match="train has 9 samples, and the recording 200"):
        lpk.bounds.cross_validated_gap(tmp_path, model, cross_entropy, train[:9])
    with pytest.raises(lpk.LPKError, match="another order"):
        lpk.bounds.cross_validated_gap(tmp_path, model, cross_entropy, [part.flip(0) for part in train[:]])
    with pytest.raises(lpk.LPKError, match="must not overlap"):
        lpk.bounds.cross_validated_gap(tmp_path, model, cross_entropy, train, folds=11)


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn(x.shape), y


def test_the_cross_validated_gap_of_a_dataset_that_augments_at_random(tmp_path):
    x, y = torch.randn(60, 30), torch.randint(3, (60,))
    optimizer, loader = SGD((model := nn.Linear(30, 3)).parameters(), 0.5), DataLoader(Augmented(x, y), 20)
    with lpk.Tracker(model, optimizer, cross_entropy, record=tmp_path, record_as="batches") as tracker:
        for batch in (batch for _ in range(5) for batch in tracker.watch(loader)):
            optimizer.zero_grad(), cross_entropy(model, batch).mean().backward(), optimizer.step()
    gap = partial(lpk.bounds.cross_validated_gap, tmp_path, model, cross_entropy, folds=5)
    assert gap(loader) == gap(loader.dataset) and gap(loader).value == pytest.approx(gap((x, y)).value, rel=0.1)
