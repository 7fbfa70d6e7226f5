"""Recordings of models that are pruned, normed, checkpointed, or changed in mid-run."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import lpk
from lpk.removal import effects, retrain
from tests import reference
from tests.comparing import assert_same_ledger
from tests.models import CASES, Net, floats, mlp
from tests.removal.loops import Training, everything_in
from tests.removal.scripts import GONE, Script, usual_step
from tests.training import adam, sgd

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::FutureWarning")


def assert_serves(script, folder, model=None):
    """Retraining is the loop's own, a replay is the live run, and the effects are near what they predict."""
    script.record(folder, probes=script.probes)
    live, arguments = script.run, (folder, model or script.model(), script.loss_fn)
    assert script.error(retrained := retrain(*arguments, without=GONE)) < 1e-9
    assert torch.equal(*(own.eval()(script.probes[0]) for own in (retrain(*arguments), script.trained)))
    replayed = lpk.replay(*arguments, script.probes)
    assert live.verify().passed and reference.worst_entry(replayed.contributions, live.contributions) < 1e-8
    change = (script.loss_fn(retrained.eval(), script.probes) - live.final_loss).detach()
    assert torch.dist(effects(*arguments, script.probes).if_removed[:, GONE].sum(1), change) < 0.2 * change.norm()


def slowly(parameters):
    return torch.optim.SGD(parameters, 0.005, 0.5)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
        nn.utils.weight_norm,
        parametrizations.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.spectral_norm,
    ],
)
def test_a_layer_whose_weight_is_computed(wrap, tmp_path):
    def make():
        model = mlp().double()
        wrap(model[0])
        return model

    assert_serves(Script(make, optimizer=slowly), tmp_path)


@pytest.mark.parametrize(("step", "is_in_body"), [(3, False), (3, True), (16, False), (32, False)])
def test_parameters_that_are_unfrozen_in_mid_run(step, is_in_body, tmp_path):
    def make():
        (model := mlp())[0].requires_grad_(False)
        return model

    def body(loop):
        if is_in_body and loop.number == step:
            loop.model.requires_grad_()
        usual_step(loop)
        if loop.number + 1 == step and not is_in_body:
            loop.model.requires_grad_()

    assert_serves(Script(make, body, slowly, steps=step + 3), tmp_path)


def adapter(start=0.0):
    """It adds nothing if its weights `start` at 0."""
    linear = nn.Linear(3, 3).double()
    for parameter in linear.parameters():
        nn.init.uniform_(parameter, -start, start)
    return Net(lambda m, x: x + m.linear(x), linear=linear)


# For each way to grow: the model before, and what gives it a new part.
GROWTH = {
    "None": (
        lambda: Net(lambda m, x: m.part(m.net(x)) if m.part else m.net(x), net=mlp(), part=None),
        lambda model, part: setattr(model, "part", part),
    ),
    "Identity": (lambda: nn.Sequential(mlp(), nn.Identity()), lambda model, part: model.add_module("1", part)),
    "appended": (mlp, nn.Sequential.append),
    "flag": (
        lambda: Net(lambda m, x: m.part(m.net(x)) if m.has_part else m.net(x), net=mlp(), has_part=False),
        lambda model, part: (setattr(model, "part", part), setattr(model, "has_part", True)),
    ),
    "ParameterList": (
        lambda: Net(lambda m, x: m.net(x) + sum(m.shifts), net=mlp(), shifts=nn.ParameterList()),
        lambda model, part: model.shifts.append(part.linear.bias),
    ),
}


def grow(way, model, optimizer=None, start=0.0):
    known = set(model.parameters())
    GROWTH[way][1](model, adapter(start))
    if optimizer:
        optimizer.add_param_group({"params": [own for own in model.parameters() if own not in known]})
    return model


def growing(way, step=4, start=0.0, optimizer=slowly):
    def body(loop):
        if loop.number == step:
            grow(way, loop.model, loop.optimizer, start)
        usual_step(loop)

    return Script(GROWTH[way][0], body, optimizer)


@pytest.mark.parametrize("way", GROWTH)
def test_a_part_that_is_added_in_mid_run(way, tmp_path):
    assert_serves(script := growing(way), tmp_path, grow(way, script.model(), start=5))
    with pytest.raises(lpk.LPKError, match="gained a parameter .* after 4 steps"):
        retrain(*script.arguments())


@pytest.mark.parametrize(("step", "start"), [(4, 0.0), (4, 0.1), (0, 0.1)])
def test_an_added_part_is_replayed_from_shares(step, start, tmp_path):
    script = growing("None", step, start, adam)
    for _ in range(2):
        script.train(record=tmp_path, probes=script.probes, if_recorded="overwrite")
    before = everything_in(model := grow("None", script.model(), start=5))
    assert_same_ledger(replayed := lpk.replay(tmp_path, model, script.loss_fn, script.probes), script.run)
    assert replayed.verify().passed == (not start) == ("gained a part" not in " ".join(replayed.notes))
    assert torch.equal(everything_in(model), before)


def test_a_part_with_buffers_that_is_added_under_accumulation(tmp_path):
    def body(loop):
        if loop.number == 4:
            loop.optimizer.add_param_group({"params": loop.model.append(norm())[-1].parameters()})
        loop.losses().mean().backward()
        if loop.number % 2:
            loop.optimizer.step(), loop.optimizer.zero_grad()

    norm = partial(nn.BatchNorm1d, 3, dtype=torch.float64)
    script = Script(body=body, steps=8).record(tmp_path)
    assert script.error(retrain(tmp_path, script.model().append(norm()), script.loss_fn, without=GONE)) < 1e-9


def test_a_part_that_is_added_after_the_last_step_is_not_in_the_recording(tmp_path):
    def body(loop):
        if loop.number < 3:
            usual_step(loop)
        else:
            grow("appended", loop.model, loop.optimizer), loop.losses()

    script = Script(body=body, steps=4).record(tmp_path)
    assert torch.equal(everything_in(retrain(*script.arguments())), everything_in(script.trained[:3]))


def test_a_part_that_is_added_around_a_resume(tmp_path):
    def train(folder, state=None, grows=None):
        optimizer, options = sgd(model.parameters()), {"record_as": "batches", "if_recorded": "resume"}
        with lpk.Tracker(model, optimizer, Script.loss_fn, record=tmp_path / folder, **options) as tracker:
            if state:
                tracker.load_state_dict(state)
            if grows:
                grow("appended", model, optimizer)
            tracker.observe(batch := floats(4)(4), range(4))
            optimizer.zero_grad(), Script.loss_fn(model, batch).mean().backward(), optimizer.step()
        return tracker.state_dict()

    model = mlp().double()
    train("after", train("after", train("after"), grows=True))
    assert torch.equal(everything_in(retrain(tmp_path / "after", model, Script.loss_fn)), everything_in(model))
    model = mlp().double()
    state, _ = train("before"), grow("appended", model)
    with pytest.warns(UserWarning, match="resumed with a parameter 3.linear.bias"):
        train("before", state)


def test_a_float_of_a_module_that_the_loop_anneals(tmp_path):
    def body(loop):
        loop.model.scale = 1 + 0.2 * loop.number
        usual_step(loop)

    script = Script(lambda: Net(lambda m, x: m.scale * m.net(x), net=mlp(), scale=0.5), body, slowly)
    live, expected = script.record(tmp_path, probes=script.probes).run, script.train(GONE)
    final, without = (script.loss_fn(own, script.probes).detach() for own in (script.trained, expected))
    for model in (script.model(), script.trained):
        arguments, scale = (tmp_path, model, script.loss_fn), model.scale
        torch.testing.assert_close(script.loss_fn(retrain(*arguments, without=GONE), script.probes), without)
        found, replayed = effects(*arguments, script.probes), lpk.replay(*arguments, script.probes)
        check = found.verify(subsets=6, fraction=0.1)
        assert torch.equal(found.final, final) and not check.drift and abs(check.slope - 1) < 0.1
        assert_same_ledger(replayed, live)
        assert model.scale == scale


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        (lambda model: prune.l1_unstructured(model[0], "weight", 0.3), "parameter 0.weight was replaced"),
        (lambda model: model.add_module("1", nn.PReLU().double()), "module 1 was replaced"),
    ],
)
def test_a_part_that_is_replaced_ends_the_recording(replace, message, tmp_path):
    def body(loop):
        usual_step(loop)
        if loop.number == 3:
            replace(loop.model)

    with pytest.warns(UserWarning, match=f"after 4 steps: the {message}"):
        Script(body=body).record(tmp_path)


@pytest.mark.parametrize("reentrant", [False, True])
def test_effects_under_gradient_checkpointing_are_those_without(reentrant, tmp_path):
    found, plain = [], Training("gpt2", sgd, epochs=1)
    for is_checkpointed in (False, True):
        if is_checkpointed:
            plain.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        plain.record(folder := tmp_path / str(is_checkpointed))
        found.append(effects(*plain.arguments(folder), plain.probes).if_removed)
    assert found[0].all() and reference.worst_entry(*found) < 1e-9


def serves_under_float64(folder):
    torch.set_default_dtype(torch.float64)
    assert_serves(Script(CASES["mlp"].model, optimizer=slowly), Path(folder))


def test_float64_as_the_default(tmp_path):
    """In a new process, in which nothing has been cached under float32."""
    code = f"import sys, {__name__} as own; own.serves_under_float64(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True, cwd=Path(__file__).parents[2])
    assert everything_in(retrain(tmp_path, mlp().double(), Script.loss_fn)).all()
