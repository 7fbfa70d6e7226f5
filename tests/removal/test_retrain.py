"""Recordings of batches, and running them again."""

import dataclasses
import shutil
from collections import namedtuple
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, AdamW, RMSprop

import lpk
from lpk.removal import retrain
from tests import reference
from tests.comparing import mishaps
from tests.models import Net, cross_entropy, floats, mlp
from tests.removal.loops import Training, by_norm, by_value, everything_in, ridge, two_optimizers, uneven
from tests.training import adam, sgd

LOOPS = {
    "momentum": {},
    "dropout_accumulated": {"case": "dropout", "accumulate": 2, "optimizer": adam, "clip": by_norm},
    "batch_norm": {"case": "batch_norm", "optimizer": partial(SGD, lr=0.05, momentum=0.9, weight_decay=0.01)},
    "value_clipping": {"clip": by_value, "optimizer": partial(AdamW, lr=0.01, fused=True)},
    "a_limit_never_reached": {"clip": partial(nn.utils.clip_grad_norm_, max_norm=1.7, norm_type=float("inf"))},
    "penalty": {"penalty": ridge, "clip": by_norm, "accumulate": 2},
    "weighted": {"weigh": uneven, "optimizer": partial(RMSprop, lr=0.01)},
    "two_optimizers": {"optimizer": two_optimizers},
    "frozen": {"case": "frozen_and_unused", "optimizer": adam},
    "lstm": {"case": "lstm"},
    "checkpointed": {"case": "reentrant_checkpoint"},
    "gpt2": {"case": "gpt2", "optimizer": adam, "clip": by_norm},
    "past_checkpoints": {"epochs": 12, "optimizer": adam},
}
# Their factors are measured from gradients, and so are right only to the last bits.
MEASURED_FACTORS = ("penalty", "weighted")


@pytest.mark.parametrize("name", LOOPS)
def test_retraining_is_the_loop_with_those_terms_times_zero(name, tmp_path):
    training = Training(**LOOPS[name])
    trained, before, state = training.record(tmp_path), everything_in(training.model), torch.get_rng_state()
    again = partial(retrain, *training.arguments(tmp_path), penalty=training.penalty)
    drift = reference.worst_entry(everything_in(again()), everything_in(trained))
    assert drift < 1e-13 if name in MEASURED_FACTORS else drift == 0
    assert torch.equal(before, everything_in(training.model)) and torch.equal(state, torch.get_rng_state())
    assert torch.equal(everything_in(trained), everything_in(training.run()))
    kept = torch.ones(12).index_fill(0, torch.tensor([2, 7]), 0)
    for start in (0, 3 * training.epochs - 4):
        expected = everything_in(training.run(kept, start))
        assert reference.worst_entry(everything_in(again(without=[2, 7], start=start)), expected) < 1e-9
        assert reference.worst_entry(everything_in(trained), expected) > 1e-4


@pytest.mark.parametrize("name", ["dropout_accumulated", "batch_norm", "penalty", "two_optimizers", "past_checkpoints"])
def test_a_replay_is_the_live_run(name, tmp_path):
    training = Training(**LOOPS[name])
    training.record(tmp_path, probes=training.probes)
    live = training.tracker.result()
    replayed = lpk.replay(*training.arguments(tmp_path), training.probes, penalty=training.penalty)
    for field in ("contributions", "kernel", "self_influence", "final_loss"):
        assert reference.worst_entry(getattr(replayed, field), getattr(live, field)) < 1e-8, field
    assert replayed.verify().passed and replayed.fingerprints == live.fingerprints and not mishaps(replayed)


def observed(folder, loss_fn, batches, model=None, step=None, make_optimizer=sgd, **options):
    model = model or mlp()
    optimizer = make_optimizer(model.parameters())
    with lpk.Tracker(model, optimizer, loss_fn, record=folder, record_as="batches", **options) as tracker:
        for number, batch in enumerate(batches):
            tracker.observe(batch, range(4))
            optimizer.zero_grad()
            if step is None:
                loss_fn(model, batch).mean().backward(), optimizer.step()
            else:
                step(model, optimizer, batch, number)
    return model, tracker


def pairs(count=3):
    return [(torch.randn(4, 4), torch.randint(3, (4,))) for _ in range(count)]


@dataclasses.dataclass
class Fields:
    x: torch.Tensor
    y: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (namedtuple("Pair", "x y"), lambda batch: (batch.x, batch.y)),
        (Fields, lambda batch: (batch.x, batch.y)),
        (lambda x, y: {0: [x], "y": y.numpy(), "names": list("abcd")}, lambda b: (b[0][0], torch.from_numpy(b["y"]))),
    ],
)
def test_batches_of_many_forms_come_back(pack, unpack, tmp_path):
    def loss_fn(model, batch):
        return cross_entropy(model, unpack(batch))

    model, _ = observed(tmp_path, loss_fn, [pack(*pair) for pair in pairs()])
    assert torch.equal(everything_in(retrain(tmp_path, mlp(), loss_fn)), everything_in(model))


def trains(loss, after=lambda model: None):
    def step(model, optimizer, batch, number):
        loss(model, *batch).backward(), after(model), optimizer.step()

    return step


def plain(model, x, y):
    return F.cross_entropy(model(x), y)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (trains(lambda m, x, y: plain(m, x + 0.1 * torch.randn_like(x), y)), "augmentation.*tracker.observe"),
        (trains(lambda m, x, y: plain(m, 0.7 * x + 0.3 * x.flip(0), y)), "mixup"),
        (trains(lambda m, x, y: F.cross_entropy(m(x), y, label_smoothing=0.1)), "another loss.*measure="),
        (trains(lambda m, x, y: plain(m, x, y) + ridge(m)), "penalty="),
        (trains(plain, lambda m: [p.grad.mul_(0.37) for p in m.parameters()]), "clip_grad_norm_"),
        (trains(plain, lambda m: m[0].weight.data.mul_(0.9)), "moved by something other"),
    ],
)
def test_a_loop_that_cannot_be_repeated_is_told_so_at_its_first_step(step, message, tmp_path):
    with pytest.raises(lpk.LPKError, match=message):
        observed(tmp_path, cross_entropy, pairs(1), step=step)


def test_random_numbers_from_elsewhere_and_closures_are_refused(tmp_path):
    model = mlp()
    model[1] = nn.Sequential(nn.Tanh())
    model[1].register_forward_hook(lambda _, __, hidden: hidden * torch.tensor(np.random.rand(4, 6)).float())
    with pytest.raises(lpk.LPKError, match="run again, its gradient is .* no random numbers but torch's"):
        observed(tmp_path / "numpy", cross_entropy, pairs(1), model)
    other = mlp()
    with pytest.raises(lpk.LPKError, match="closure"):
        observed(tmp_path / "closure", lambda _, batch: cross_entropy(other, batch), pairs(1), other)


def test_a_loop_that_changes_later_keeps_its_earlier_steps_and_goes_on_training(tmp_path):
    training = Training(change=lambda batch, step: (batch[0] + (step >= 4), *batch[1:]))
    with pytest.warns(UserWarning, match="ended after 4 steps.*augmentation"):
        trained = training.record(tmp_path)
    assert torch.equal(everything_in(trained), everything_in(training.run()))
    with pytest.warns(UserWarning, match="Only the recording's 4 steps.*cut short.*augmentation"):
        retrain(*training.arguments(tmp_path))


def test_noise_in_loss_fn_micro_batches_and_a_scaled_loss_are_repeated(tmp_path):
    def loss_fn(model, batch):
        return cross_entropy(model, batch) * (1 + model(batch[0]).square().mean(1))

    def step(model, optimizer, batch, number):
        torch.rand(3)
        with torch.autocast("cpu", torch.bfloat16):
            losses = [loss_fn(model, part).mean() / 2 for part in zip(*(t.chunk(2) for t in batch), strict=True)]
        for loss in losses:
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer), by_norm(model.parameters()), scaler.step(optimizer), scaler.update()

    def build():
        return nn.Sequential(nn.Linear(4, 16), nn.Dropout(), nn.Linear(16, 3))

    scaler = torch.amp.GradScaler("cpu")
    model, _ = observed(tmp_path, loss_fn, pairs(), build(), step)
    assert reference.worst_entry(everything_in(retrain(tmp_path, build(), loss_fn)), everything_in(model)) < 2e-3


def test_class_weights_and_clipping_by_hand_under_bfloat16(tmp_path):
    def weighted(model, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return F.cross_entropy(model(x), y, torch.tensor([1, 1.1, 0.9]))

    model, _ = observed(tmp_path / "weights", cross_entropy, pairs(), step=trains(weighted))
    again = retrain(tmp_path / "weights", mlp(), cross_entropy)
    assert reference.worst_entry(everything_in(again), everything_in(model)) < 1e-3
    by_hand = trains(weighted, lambda m: [p.grad.mul_(0.0712) for p in m.parameters()])
    with pytest.raises(lpk.LPKError, match="clip_grad_norm_"):
        observed(tmp_path / "clipped", cross_entropy, pairs(), step=by_hand)


def test_a_rate_of_dropout_is_followed_and_a_counter_is_caught(tmp_path):
    def step(model, optimizer, batch, number):
        model.drop.p, model.late = 0.1 * (number % 3), int(number > 20)
        plain(model, *batch).backward(), optimizer.step()

    def build():
        return Net(lambda m, x: m.net(m.drop(x)) * (1 + m.late), net=mlp(), drop=nn.Dropout(), late=0)

    model, _ = observed(tmp_path / "rate", cross_entropy, pairs(5), build(), step)
    assert torch.equal(everything_in(retrain(tmp_path / "rate", build(), cross_entropy)), everything_in(model))
    with pytest.warns(UserWarning, match="ended after 32 steps.*no state but buffers"):
        observed(tmp_path / "counter", cross_entropy, pairs(34), build(), step)


def test_a_model_that_is_changed_after_its_last_step_is_warned_of(tmp_path):
    def step(model, optimizer, batch, number):
        plain(model, *batch).backward(), optimizer.step()
        model[0].bias.data.zero_()

    with pytest.warns(UserWarning, match="changed after its last step"):
        observed(tmp_path, cross_entropy, pairs(1), step=step)
    model = mlp()
    with torch.inference_mode():
        assert retrain(tmp_path, model, cross_entropy, without=[0])[0].bias.all()


def test_a_parameter_that_is_unfrozen_later(tmp_path):
    def step(model, optimizer, batch, number):
        plain(model, *batch).backward(), optimizer.step()
        model[0].requires_grad_(number > 0)

    (model := mlp())[0].requires_grad_(False)
    observed(tmp_path, cross_entropy, pairs(4), model, step, adam)
    assert torch.equal(everything_in(retrain(tmp_path, mlp(), cross_entropy)), everything_in(model))


class Halved(torch.optim.Optimizer):
    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p -= self.param_groups[0]["lr"] / 2 * p.grad


lpk.register_update_rule(Halved, lambda own: dict.fromkeys(own.param_groups[0]["params"], lpk.Update(lr=0.15)))


def test_what_was_not_stored_is_asked_for_and_what_differs_is_named(tmp_path):
    model, _ = observed(tmp_path, cross_entropy, pairs(), make_optimizer=partial(Halved, lr=0.3))
    for given in (Halved, Halved(mlp().parameters()), [partial(Halved, lr=9)]):
        assert torch.equal(
            everything_in(retrain(tmp_path, mlp(), cross_entropy, optimizer=given)), everything_in(model)
        )
    for arguments, options, message in [
        ((mlp(), cross_entropy), {"optimizer": None}, "made with tests.*Halved.*optimizer="),
        ((mlp(), cross_entropy), {"optimizer": SGD}, "gives a SGD"),
        ((mlp(), cross_entropy), {"penalty": ridge}, "without a penalty"),
        ((mlp(), cross_entropy), {"without": [4]}, "without has ids from 4"),
        ((mlp(), cross_entropy), {"start": 3}, "from 0 to 2"),
        ((mlp(nn.ReLU), cross_entropy), {}, "computes something else"),
        ((mlp(), lambda m, b: cross_entropy(m, b) ** 2), {"without": [0]}, "Step 1 does not come out.*gradient is"),
    ]:
        with pytest.raises(lpk.LPKError, match=message):
            retrain(tmp_path, *arguments, **{"optimizer": Halved} | options)
    with pytest.raises(lpk.LPKError, match="cannot predict removals under tests.*Halved"):
        lpk.removal.effects(tmp_path, mlp(), cross_entropy, floats(4)(2))
    Training().run(record=tmp_path / "shares")
    with pytest.raises(lpk.LPKError, match='record_as="batches"'):
        retrain(tmp_path / "shares", mlp().double(), cross_entropy)


def test_a_recording_is_resumed_and_opens_after_a_kill(tmp_path):
    batches, options = pairs(20), {"make_optimizer": adam}
    first = mlp()
    twin = mlp()
    twin.load_state_dict(first.state_dict())
    whole, _ = observed(tmp_path / "whole", cross_entropy, batches, twin, **options)
    optimizer = adam(first.parameters())
    _, tracker = observed(tmp_path / "two", cross_entropy, batches[:17], first, make_optimizer=lambda _: optimizer)
    with lpk.Tracker(
        first, optimizer, cross_entropy, record=tmp_path / "two", record_as="batches", if_recorded="resume"
    ) as resumed:
        resumed.load_state_dict(tracker.state_dict())
        for batch in batches[17:]:
            resumed.observe(batch, range(4))
            optimizer.zero_grad(), cross_entropy(first, batch).mean().backward(), optimizer.step()
        shutil.copytree(tmp_path / "two", tmp_path / "killed")
    expected = everything_in(retrain(tmp_path / "whole", mlp(), cross_entropy, without=[1], start=18))
    assert torch.equal(everything_in(retrain(tmp_path / "two", mlp(), cross_entropy, without=[1], start=18)), expected)
    with pytest.warns(UserWarning, match="cut short"):
        assert torch.equal(everything_in(retrain(tmp_path / "killed", mlp(), cross_entropy)), everything_in(whole))


def test_the_rounding_of_a_bias_before_batchnorm_is_no_factor(tmp_path):
    from sklearn.datasets import load_digits

    torch.manual_seed(0)
    digits = load_digits()
    x = F.pad(F.interpolate(torch.tensor(digits.images[:512] / 16).float()[:, None], 16), (12,) * 4)
    batches = list(zip(x.split(64), torch.tensor(digits.target[:512]).split(64), strict=True))
    layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(648, 10)
    optimizer = torch.optim.SGD((model := nn.Sequential(*layers)).parameters(), 0.05, 0.9)
    with lpk.Tracker(model, optimizer, cross_entropy, record=tmp_path, record_as="batches") as tracker:
        for number, batch in enumerate(batches):
            tracker.observe(batch, 64 * number + torch.arange(64))
            optimizer.zero_grad(), cross_entropy(model, batch).mean().backward(), optimizer.step()
    assert tracker.result().stopped is None and not tracker.result().notes
