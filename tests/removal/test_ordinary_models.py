"""Recordings of models that are pruned, normed, checkpointed, or changed in mid-run."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import lpk
from lpk.removal import effects, retrain
from tests import reference
from tests.comparing import assert_same_ledger
from tests.models import CASES, Net, mlp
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


def adaptable():
    def forward(m, x):
        return m.net(x) + (m.adapter(x) if m.adapter else 0)

    return Net(forward, net=mlp(), adapter=None)


def add_adapter(model, start=0.0):
    model.adapter = nn.Linear(4, 3).double()
    for parameter in model.adapter.parameters():
        nn.init.uniform_(parameter, -start, start)
    return model


def growing(start=0.0):
    def body(loop):
        if loop.number == 4:
            loop.optimizer.add_param_group({"params": list(add_adapter(loop.model, start).adapter.parameters())})
        usual_step(loop)

    return body


def test_a_module_that_is_added_in_mid_run(tmp_path):
    assert_serves(script := Script(adaptable, growing(), slowly), tmp_path, add_adapter(adaptable().double(), 5))
    with pytest.raises(lpk.LPKError, match="adapter"):
        retrain(*script.arguments())


@pytest.mark.parametrize("start", [0.0, 0.1])
def test_an_added_module_is_replayed_from_shares(start, tmp_path):
    script = Script(adaptable, growing(start), adam)
    script.train(record=tmp_path, probes=script.probes)
    model = add_adapter(adaptable().double(), 5)
    before = everything_in(model)
    assert_same_ledger(replayed := lpk.replay(tmp_path, model, script.loss_fn, script.probes), script.run)
    assert replayed.verify().passed == (not start) == ("gained a part" not in " ".join(replayed.notes))
    assert torch.equal(everything_in(model), before)


def test_a_parameter_that_is_replaced_ends_the_recording(tmp_path):
    def body(loop):
        usual_step(loop)
        if loop.number == 3:
            prune.l1_unstructured(loop.model[0], "weight", 0.3)

    with pytest.warns(UserWarning, match="after 4 steps.*0.weight was replaced, renamed or removed"):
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
