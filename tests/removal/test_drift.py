"""Recordings whose steps do not repeat to the last bit, as on a GPU."""

import platform
import random
import re
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lpk
from lpk.removal import effects, retrain
from tests import reference
from tests.comparing import assert_same, mishaps
from tests.models import Net, floats, mlp
from tests.removal.loops import everything_in
from tests.removal.scripts import GONE, Script, usual_step
from tests.removal.test_departures import Departing
from tests.training import adam, momentum


class Unrepeatable(torch.autograd.Function):
    """The identity, with a gradient whose last bits differ from call to call. No generator is seen to be drawn from."""

    seeds = random.Random(0)

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        generator = torch.Generator().manual_seed(Unrepeatable.seeds.getrandbits(32))
        return grad * (1 + torch.finfo(grad.dtype).eps * torch.randn(grad.shape, generator=generator))


def unrepeatable(depth):
    """At a `depth` of 20, two runs part within a few steps."""

    def make():
        Unrepeatable.seeds.seed(next(calls))
        widths = 4, *[16] * (depth - 1)
        blocks = [(nn.Linear(inputs, 16, False), nn.BatchNorm1d(16), nn.ReLU()) for inputs in widths]
        body = nn.Sequential(*(layer for block in blocks for layer in block))
        return Net(lambda m, x: m.out(Unrepeatable.apply(m.body(x))), body=body, out=nn.Linear(16, 3))

    calls = iter(range(999))
    return make


def script_of(depth, optimizer=adam, steps=36, **options):
    data = {"data": floats(4)(32), "batch_size": 8}
    return Script(unrepeatable(depth), optimizer=optimizer, steps=steps, dtype=torch.float32, **data | options)


@pytest.fixture(scope="module")
def chaotic(tmp_path_factory):
    torch.manual_seed(0)
    script = script_of(20, steps=24).record(tmp_path_factory.mktemp("chaotic"))
    assert script.run.stopped is None
    return script


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("optimizer", [momentum, adam])
def test_slight_drift_is_booked_and_takes_nothing_from_the_samples(optimizer, tmp_path):
    script = script_of(1, optimizer)
    live = script.record(tmp_path, probes=script.probes).run
    replayed = lpk.replay(*script.arguments(), script.probes)
    assert replayed.verify().passed and not mishaps(replayed) and not replayed.unattributed.any()
    assert 0 < replayed.other["drift"].abs().max() < 1e-4 and "drift" not in live.other
    assert torch.equal(replayed.final_loss, live.final_loss)
    assert reference.worst_entry(replayed.contributions, live.contributions) < 1e-3
    assert not torch.equal(everything_in(retrain(*script.arguments())), everything_in(script.trained))
    assert script.error(retrain(*script.arguments(), without=GONE)) < 1e-3


def test_a_replay_that_drifts_far_ends_at_the_real_weights_and_verifies(chaotic, tmp_path, monkeypatch):
    monkeypatch.setattr("lpk._replay._NOTICEABLE_DRIFT", 1e-3)  # in eval mode, little of the drift reaches the probes
    with pytest.warns(UserWarning, match=r'other\["drift"\] is \d+% of what the samples'):
        replayed = lpk.replay(*chaotic.arguments(), chaotic.probes, rtol=0.1)
    real = chaotic.loss_fn(chaotic.trained.eval(), chaotic.probes).detach().double()
    torch.testing.assert_close(replayed.final_loss, real, rtol=1e-5, atol=0)
    assert replayed.verify().passed and replayed.other["drift"].abs().max() > 1e-3
    replayed.save(tmp_path / "run")
    assert_same(lpk.load(tmp_path / "run"), replayed)


def test_retrain_says_how_far_the_unchanged_rerun_drifts(chaotic):
    with pytest.warns(UserWarning, match="With nothing removed, the rerun drifts") as said:
        again = retrain(*chaotic.arguments())
    drift = torch.dist(*(reference.flat(model.parameters()) for model in (again, chaotic.trained)))
    assert float(re.search(r"drifts (\S+) ", str(said[0].message))[1]) == pytest.approx(float(drift), rel=0.06)
    with pytest.warns(UserWarning, match="% of what the removal moved them"):
        retrain(*chaotic.arguments(), without=GONE)


def test_a_check_and_a_gap_say_when_drift_drowns_the_effect(tmp_path):
    """A long run, many probes and a bounded measure keep chance out of the verdicts."""
    script = script_of(20, steps=48).record(tmp_path)
    with pytest.warns(UserWarning, match="drift drowns the effect"):
        check = effects(*script.arguments(), [own[:15] for own in script.data]).verify(subsets=4)
    assert check.drift > 0.25 and (check.passed or "drowns" in check.cause) and "drift " in repr(check)
    options = {"fraction": 0.25, "measure": lambda model, batch: script.loss_fn(model, batch).clamp(max=3)}
    with pytest.warns(UserWarning, match="drift drowns the effect"):
        lpk.bounds.cross_validated_gap(*script.arguments(), script.data, **options)


def test_a_rerun_that_rounds_otherwise_is_compared_with_a_rerun(tmp_path):
    """No sample that is left out here has any loss, so all that a comparison with the real run would show is drift."""

    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none") * (batch[0][:, 0] < 0)

    def rounded_otherwise(model, batch):
        logits = model(batch[0])
        return (logits.logsumexp(1) - logits.gather(1, batch[1][:, None])[:, 0]) * (batch[0][:, 0] < 0)

    # Adam scales the rounding that a bias in front of BatchNorm has for a gradient up to whole steps.
    script = Script(partial(mlp, partial(nn.BatchNorm1d, 6)), optimizer=adam, loss_fn=loss_fn, dtype=torch.float32)
    script.probes = -script.probes[0].abs(), script.probes[1]
    arguments, idle = script.record(tmp_path).arguments(rounded_otherwise), script.data[0][:, 0] >= 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        whole, rest = (everything_in(retrain(*arguments, without=ids)) for ids in ((), idle))
        check = effects(*arguments, script.probes).verify(subsets=8)
    assert torch.equal(whole, rest) and not torch.equal(whole, everything_in(script.trained))
    unaffected = ~check.predicted.any(1)
    assert check.drift > 0 and unaffected.any() and not check.retrained[unaffected].any()


@pytest.mark.parametrize(("depth", "step"), [(1, 7), (20, 17)])
def test_drift_is_no_excuse_for_another_loss(depth, step, tmp_path):
    """Under chaos, the step that is sure to be checked exactly is the one after a checkpoint."""
    body = Departing("coefficient_in_loss_fn", [step - 1])
    script = script_of(depth, steps=20, body=body, loss_fn=body.loss_fn).record(tmp_path)
    with pytest.raises(lpk.LPKError, match=f"Step {step} does not come out"):
        retrain(*script.arguments())


@pytest.mark.filterwarnings("ignore:With nothing removed")
@pytest.mark.parametrize("steps", [[], [5], [21, 22]])
def test_drift_in_weights_that_do_nothing_is_no_excuse_either(steps, tmp_path):
    """The classes' weights are measured to the last bit but one, and Adam walks the bias in front of BatchNorm."""

    def body(loop):
        departing.coefficient = 0.1 * (loop.number + 1 in steps)
        loop.optimizer.zero_grad()
        (loop.losses() * torch.tensor([1, 1.7, 0.6])[loop.batch[1]]).mean().backward()
        loop.optimizer.step()

    departing, make = Departing("", []), partial(mlp, lambda: nn.Sequential(nn.BatchNorm1d(6), nn.ReLU()))
    script = Script(make, body, adam, departing.loss_fn, 25, torch.float32, floats(4)(32), 16).record(tmp_path)
    if steps:
        with pytest.raises(lpk.LPKError, match=f"Step {steps[0]} does not come out.*its loss is"):
            retrain(*script.arguments())
    else:
        assert torch.dist(retrain(*script.arguments())[0].bias, script.trained[0].bias) > 0.01


@pytest.mark.parametrize("left_at", [0, 0.005])
def test_half_precision_is_no_excuse_where_the_forward_pass_repeats_exactly(left_at, tmp_path, monkeypatch):
    def loss_fn(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(batch[0]).float()
        return departing.loss_fn(lambda _: logits, batch)

    def body(loop):
        departing.coefficient = 0.005 * (loop.number >= 6)
        usual_step(loop)

    departing = Departing("", [])
    script = Script(body=body, loss_fn=loss_fn, dtype=torch.float32, data=floats(4)(32), batch_size=16)
    arguments, departing.coefficient = script.record(tmp_path).arguments(), left_at
    with pytest.raises(lpk.LPKError, match=f"Step {1 if left_at else 7} does not come out.*its loss is"):
        retrain(*arguments)
    monkeypatch.setattr(platform, "node", lambda: "one whose kernels may differ")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert 0 < torch.dist(everything_in(retrain(*arguments)), everything_in(script.trained)) < 0.01
