"""Loops that do something which `loss_fn` does not show: their recordings answer rightly, or say why they cannot."""

import copy
import re
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import lpk
from lpk.removal import effects, retrain
from tests.models import Net, cross_entropy, floats, mlp, tokens
from tests.removal.loops import by_norm, everything_in, ridge
from tests.removal.scripts import GONE, Script, usual_step
from tests.training import adam, momentum, sgd, without_ids

MODELS = {
    "tanh": mlp,
    "relu": partial(mlp, nn.ReLU),
    "dropout": lambda: mlp(partial(nn.Dropout, 0.2)),
    "batch_norm": lambda: mlp(lambda: nn.Sequential(nn.Tanh(), nn.BatchNorm1d(6))),
}
OPTIMIZERS = {"sgd": sgd, "momentum": momentum, "adam": adam, "rmsprop": partial(torch.optim.RMSprop, lr=0.003)}


class Departing:
    """A loop's body and `loss_fn`. At the `steps`, the method of this `name` is the body."""

    def __init__(self, name, steps):
        self.name, self.steps, self.coefficient, self.noise = name, steps, 0.0, 0.0

    def loss_fn(self, model, batch):
        logits = model(batch[0]) * (1 + self.noise * np.random.rand())
        return F.cross_entropy(logits, batch[1], reduction="none") + self.coefficient * logits.square().mean(1)

    def __call__(self, loop):
        (getattr(self, self.name) if loop.number in self.steps else usual_step)(loop)

    def _step(self, loop, loss=torch.mean, edit=lambda parameters: None):
        loop.optimizer.zero_grad()
        loss(loop.losses()).backward()
        edit(list(loop.model.parameters()))
        loop.optimizer.step()

    def _with(self, loop, **values):
        vars(self).update(values), usual_step(loop), vars(self).update(dict.fromkeys(values, 0.0))

    # These are recorded.

    def learning_rate(self, loop):
        loop.optimizer.param_groups[0]["lr"] *= 0.9
        usual_step(loop)

    def scaled_loss(self, loop):
        self._step(loop, lambda losses: losses.sum() / 2)

    def clipping(self, loop):
        self._step(loop, edit=by_norm)

    def eval_mode(self, loop):
        loop.model.eval(), usual_step(loop), loop.model.train()

    def frozen_layer(self, loop):
        loop.model[0].requires_grad_(False), usual_step(loop), loop.model.requires_grad_()

    def validation(self, loop):
        with torch.no_grad():
            loop.model.eval()(loop.batch[0] + torch.rand(4, 4))
        loop.model.train(), usual_step(loop)

    def discarded_gradient(self, loop):
        loop.losses().mean().backward()
        usual_step(loop)

    # These are not.

    def coefficient_in_loss_fn(self, loop):
        self._with(loop, coefficient=0.02)

    def numpy_in_loss_fn(self, loop):
        self._with(loop, noise=0.1)

    def augmentation(self, loop):
        loop.batch = loop.batch[0] + 0.02, *loop.batch[1:]
        usual_step(loop)

    def regularizer(self, loop):
        self._step(loop, lambda losses: losses.mean() + 0.1 * ridge(loop.model))

    def gradient_noise(self, loop):
        self._step(loop, edit=lambda parameters: parameters[0].grad.add_(0.003))

    def edited_weights(self, loop):
        loop.model[0].weight.data.mul_(0.999), usual_step(loop)

    def edited_state(self, loop):
        for state in loop.optimizer.state.values():
            for key in state.keys() - {"step"}:
                state[key].mul_(0.9)
        usual_step(loop)

    def further_pass(self, loop):
        with torch.no_grad():
            loop.model(loop.batch[0] + 1)
        usual_step(loop)

    def edited_buffers(self, loop):
        for buffer in loop.model.buffers():
            buffer.data.add_(buffer.is_floating_point() and 0.05 or 0)
        usual_step(loop)

    def look_ahead(self, loop):
        before = copy.deepcopy(list(loop.model.parameters()))
        for parameter in loop.model.parameters():
            parameter.data.add_(0.003)
        self._step(loop, edit=lambda own: [p.data.copy_(old) for p, old in zip(own, before, strict=True)])


_NAMES = [name for name in vars(Departing) if not name.startswith("_") and name != "loss_fn"]
RECORDED, UNRECORDED = _NAMES[:7], _NAMES[7:]


@pytest.mark.parametrize("name", RECORDED + UNRECORDED)
@settings(max_examples=4)
@given(
    st.sampled_from(list(MODELS)),
    st.sampled_from(list(OPTIMIZERS)),
    st.sampled_from([torch.float32, torch.float64]),
    st.sampled_from(range(19, -1, -1)),
    st.sampled_from([1, 20]),
)
def test_retraining_is_the_loops_own_or_is_refused(name, model, optimizer, dtype, first, count):
    torch.manual_seed(first)
    body = Departing(name, range(first, first + count))
    script = Script(MODELS[model], body, OPTIMIZERS[optimizer], body.loss_fn, 20, dtype)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            retrained = retrain(*script.record(Path(folder)).arguments(), without=GONE)
        except lpk.LPKError:
            assert name in UNRECORDED
            return
    served = re.search(r"Only the recording's (\d+) steps", " ".join(str(own.message) for own in said))
    assert not served or name in UNRECORDED
    if not served or int(served[1]) >= 3:  # by then, a removed sample has been trained on
        assert script.error(retrained, served and int(served[1])) < (1e-6 if dtype is torch.float64 else 1e-3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("call", ["retrain", "effects", "gap", "replay"])
def test_every_answer_checks_the_steps_before_its_start_and_after_a_removed_sample(call, tmp_path):
    body = Departing("coefficient_in_loss_fn", [])
    script = Script(body=body, loss_fn=body.loss_fn).record(tmp_path)

    def late(model, batch):
        """Another loss, for the one batch whose samples are those of step 5."""
        return body.loss_fn(model, batch) * (1.01 if batch[-1].tolist() == fifth else 1)

    seen = []
    script.body = lambda loop: seen.append(loop.batch[-1].tolist())
    script.train()
    fifth, arguments = seen[4], script.arguments(late)
    with pytest.raises(lpk.LPKError, match=r"Step 5 does not come out.*gradient is 0.99% away.*its loss is"):
        if call == "retrain":
            retrain(*arguments, without=seen[0], start=7)
        elif call == "effects":
            effects(*arguments, script.probes, start=7)
        elif call == "gap":
            lpk.bounds.cross_validated_gap(*arguments, script.data, fraction=0.25)
        else:
            lpk.replay(*arguments, script.probes)


def test_the_check_costs_one_training_and_is_shared_no_further_than_one_result(tmp_path):
    passes, script = [], Script(steps=6).record(tmp_path)

    def counted(model, batch):
        passes.append(model.training)
        return script.loss_fn(model, batch)

    def trainings(work):
        passes.clear(), work()
        return sum(passes) // 6

    assert trainings(lambda: retrain(*script.arguments(counted))) == 1
    assert trainings(lambda: retrain(*script.arguments(counted), without=GONE)) == 2
    bad_measure = partial(effects, *script.arguments(counted), script.probes, measure=lambda m, b: m(b[0]).sum())
    assert trainings(lambda: pytest.raises(lpk.LPKError, bad_measure).match("measure must")) == 0
    found = effects(*script.arguments(counted), script.probes)
    assert trainings(lambda: found.verify(subsets=8, fraction=0.25)) == 8 and found.check
    gap = partial(lpk.bounds.cross_validated_gap, *script.arguments(counted), script.data, fraction=0.25, folds=3)
    assert trainings(gap) == 4


@pytest.mark.parametrize(
    ("name", "first", "message"),
    [
        ("further_pass", 5, r"after 5 steps.*buffer 1.1.\w+ is .* away.*pass in training mode"),
        ("edited_buffers", 5, r"after 5 steps.*buffer 1.1.\w+ is .* away.*the loop itself"),
        ("edited_weights", 5, "after 5 steps"),
        ("augmentation", 3, "after 3 steps.*augmentation"),
    ],
)
def test_what_can_be_seen_in_training_ends_the_recording_then(name, first, message, tmp_path):
    script = Script(MODELS["batch_norm"], Departing(name, [first]))
    with pytest.warns(UserWarning, match=message):
        script.record(tmp_path)
    assert torch.equal(everything_in(script.trained), everything_in(script.train()))


class Centred(nn.Module):
    """Its buffer is replaced by each pass, and never written to."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(6))

    def forward(self, x):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return x - self.mean


@pytest.mark.parametrize("moment", range(4))
def test_a_further_pass_is_seen_wherever_it_is_in_the_step(moment, tmp_path):
    model = mlp(Centred).double()
    optimizer = sgd(model.parameters())
    with pytest.warns(UserWarning, match="ended after 4 steps"):
        with lpk.Tracker(model, optimizer, cross_entropy, record=tmp_path, record_as="batches") as tracker:
            for number in range(6):
                optimizer.zero_grad()
                batch, losses = floats(4)(4), []
                parts = [
                    partial(tracker.observe, batch, range(4)),
                    lambda: losses.append(cross_entropy(model, batch)),  # noqa: B023
                    lambda: losses[0].mean().backward(),  # noqa: B023
                    optimizer.step,
                ]
                if number == 4:
                    parts.insert(moment, torch.no_grad()(partial(model, floats(4)(4)[0])))
                for part in parts:
                    part()


def test_a_refusal_names_a_move_or_a_buffer_that_differs(tmp_path):
    script = Script(MODELS["batch_norm"], optimizer=sgd).record(tmp_path)
    folder, model, loss_fn = script.arguments()

    def with_other_momentum(model, batch):
        model[1][1].momentum = 0.2
        return loss_fn(model, batch)

    with pytest.raises(lpk.LPKError, match="Step 1 .*its buffer 1.1.running_mean is"):
        retrain(folder, model, with_other_momentum)
    handle = register_optimizer_step_post_hook(lambda own, *_: own.param_groups[0]["params"][0].data.add_(0.01))
    with handle, pytest.raises(lpk.LPKError, match="Step 1 .*its move of the weights is"):
        retrain(folder, model, loss_fn)


def test_a_step_that_is_skipped_after_its_backward_pass_still_moves_the_statistics(tmp_path):
    def body(loop):
        loop.losses().mean().backward() if loop.number % 4 == 2 else usual_step(loop)

    script = Script(MODELS["batch_norm"], body).record(tmp_path)
    assert script.error(retrain(*script.arguments(), without=GONE)) < 1e-9


def mined(losses):
    return losses.topk(len(losses) // 2).values.mean()


def focal(losses):
    return (losses * (1 - (-losses.detach()).exp()) ** 2).mean()


def by_a_rare_class(losses):
    """A class that is learned late has the largest losses, and the largest weight."""
    return (losses * (1 + (losses == losses.max()))).mean()


@pytest.mark.parametrize(
    "reduce", [mined, focal, torch.mean, by_a_rare_class, lambda losses: losses @ torch.rand(8).double()]
)
def test_weights_that_follow_the_losses_are_said_to_be_held_fixed(reduce, tmp_path):
    def body(loop):
        loop.optimizer.zero_grad(), reduce(loop.losses()).backward(), loop.optimizer.step()

    script = Script(body=body, data=floats(4)(24), batch_size=8).record(tmp_path)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        retrain(*script.arguments(), without=GONE)
    assert any("held fixed" in str(own.message) for own in said) == (reduce in (mined, focal))


def gradient_penalty(model, batch):
    x = batch[0].clone().requires_grad_()
    with torch.enable_grad():
        losses = cross_entropy(model, (x, batch[1]))
        return losses + torch.autograd.grad(losses.sum(), x, create_graph=True)[0].square().sum(1)


def numpy_mask(model, batch):
    return cross_entropy(model, (batch[0] * torch.tensor(np.random.rand(4) > 0.3), batch[1]))


def with_average():
    return Net(lambda m, x: m.net(x), net=mlp(), average=mlp().requires_grad_(False))


def averaging(loop):
    usual_step(loop)
    for mean, weight in zip(loop.model.average.parameters(), loop.model.net.parameters(), strict=True):
        mean.lerp_(weight.detach(), 0.1)


def sparse_table():
    return Net(lambda m, x: m.table(x).sum(1), table=nn.Embedding(11, 3, sparse=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_fn": gradient_penalty}, "takes a gradient itself, as a gradient penalty does"),
        ({"loss_fn": numpy_mask}, "NumPy's or Python's generator"),
        ({"make": with_average, "body": averaging}, "moving average"),
        ({"make": sparse_table, "optimizer": torch.optim.SparseAdam, "data": tokens(2)(12)}, "SparseAdam"),
    ],
)
def test_a_refusal_has_the_true_cause(options, message, tmp_path):
    with warnings.catch_warnings(), pytest.raises((lpk.LPKError, UserWarning), match=message):
        warnings.simplefilter("error")
        Script(**options).record(tmp_path)


def test_a_loss_without_a_second_derivative_is_retrained_and_effects_says_why_not(tmp_path):
    def loss_fn(model, batch):
        steps, lengths = model(batch[0]).log_softmax(2).transpose(0, 1), torch.ones_like(batch[1])
        return F.ctc_loss(steps, 1 + batch[1][:, None] % 2, 3 * lengths, lengths, reduction="none")

    script = Script(loss_fn=without_ids(loss_fn), data=floats(3, 4)(12)).record(tmp_path)
    assert script.error(retrain(*script.arguments(), without=GONE)) < 1e-9
    with pytest.raises(lpk.LPKError, match="second derivatives.*ctc_loss"):
        effects(*script.arguments(), script.probes)
