"""Finding a model's tensors in a checkpoint, however they are named."""

import pytest
import torch
from torch import nn

import lpk
from tests.index.problems import Problem
from tests.models import Case, Net, floats, mlp

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def renamed(state, pattern):
    return {pattern.format(*key.split(".")): value for key, value in state.items()}


def other(state):
    return {key: value + 1 for key, value in state.items()}


FORMS = {
    "compiled": lambda state: renamed(state, "_orig_mod.{}.{}"),
    "compiled in part": lambda state: renamed(state, "{}._orig_mod.{}"),
    "parallel": lambda state: renamed(state, "module._orig_mod.{}.{}"),
    "parallel in part": lambda state: renamed(state, "{}.module.{}"),
    "inside a dict": lambda state: {"epoch": 3, "net": state, "optimizer": {"state": {0: {"m": torch.ones(4)}}}},
    "beside its moments": lambda state: renamed(state, "app.model.{}.{}") | renamed(other(state), "app.opt.{}.{}.m"),
    "twice alike": lambda state: {"model": state, "best": state},
    "beside a narrower model": lambda state: {"big": state, "small": {k: v.new_zeros(1) for k, v in state.items()}},
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_keys_are_found_behind_any_wrapper(form):
    problem = Problem.of("batch_norm", samples=4)
    assert torch.equal(problem.values(checkpoints=list(map(form, problem.states))), problem.values())


def test_the_model_may_have_a_wrapper_that_the_checkpoint_lacks_or_a_part_called_module():
    problem = Problem.of(samples=4)
    wrapped = Net(lambda m, x: m.net(x), net=problem.model)
    for states in (problem.states, [renamed(state, "model.{}.{}") for state in problem.states]):
        assert torch.equal(problem.values(model=wrapped, checkpoints=states), problem.values())
    twice = Case(lambda: Net(lambda m, x: m.module(x) * m.bias, module=nn.Linear(4, 3), bias=torch.ones(3)), floats(4))
    problem = Problem.of(twice, samples=4)
    torch.testing.assert_close(problem.values(), problem.alignment(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("dropped", ["out.weight", "embed.weight"])
def test_either_key_of_a_tied_weight_serves_but_they_must_agree(dropped):
    problem = Problem.of("tied", samples=4)
    states = [{key: value for key, value in state.items() if key != dropped} for state in problem.states]
    assert torch.equal(problem.values(checkpoints=states), problem.values())
    with pytest.raises(lpk.LPKError, match="ambiguous: embed.weight and out.weight differ"):
        problem.index(checkpoints=[problem.states[0] | {dropped: problem.states[1][dropped]}])


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda state: {"model": state, "ema": other(state)}, "ambiguous: model.0.weight and ema.0.weight differ"),
        (lambda state: state | renamed(other(state), "module.{}.{}"), "0.weight and module.0.weight differ"),
        (lambda state: renamed(state, "layer{}.{}"), "lacks 4 of the 4 indexed parameters: 0.weight.*keys are layer0"),
        (lambda state: dict(list(state.items())[:3]), "lacks 1 of the 4 indexed parameters: 2.bias"),
        (lambda state: {"epoch": 1}, "lacks 4 .* keys are of no tensor"),
        (
            lambda state: state | {"0.bias": torch.zeros(1)},
            r"0.bias has shape \(1,\), and the model's 0.bias has \(6,\)",
        ),
        (lambda state: state | {"0.bias": torch.full((6,), torch.nan)}, "0.bias is NaN"),
        (lambda state: mlp().to("meta").state_dict(), "has no values for 0.weight"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_with_its_keys(form, message):
    problem = Problem.of(samples=4)
    with pytest.raises(lpk.LPKError, match=message) as refusal:
        problem.index(checkpoints=[problem.states[0], form(problem.states[1])])
    assert "checkpoints[1]" in str(refusal.value)


def test_what_the_checkpoint_lacks_or_has_besides_is_warned_of():
    problem = Problem.of("batch_norm", samples=4)
    state = problem.states[0]
    with pytest.warns(UserWarning, match="lacks 1.running_mean, 1.running_var"):
        problem.index(checkpoints={key: value for key, value in state.items() if "running" not in key})
    with pytest.warns(UserWarning, match="lacks 4.bias, which training may have changed"):
        problem.index(checkpoints={key: value for key, value in state.items() if key != "4.bias"}, parameters="0.*")
    with pytest.warns(UserWarning, match="has 6.weight, which the model lacks"):
        problem.index(checkpoints=state | {"6.weight": torch.ones(3, 3)})
