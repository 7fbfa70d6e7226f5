"""Contributions by parameter."""

import copy

import pytest
import torch
from torch import nn

import lpk
from tests import reference
from tests.models import CASES, Net, Scale, cross_entropy, floats, mlp
from tests.training import Experiment, adam, momentum, plain_loop, sgd


def assert_parts(experiment, expected, **options):
    """`expected` has the parameters of each part but the rest."""
    run = experiment.tracked(quadrature="trapezoid", **options)
    names = {name for name, _ in experiment.model.named_parameters()}
    expected = expected | {"rest": names.difference(*expected.values())}
    assert list(run.parts) == list(expected)
    for part, own in expected.items():
        wanted = experiment.reference(only=own).contributions
        torch.testing.assert_close(run.parts[part], wanted, rtol=1e-8, atol=1e-11)
    return run


@pytest.mark.parametrize(
    ("case", "optimizer", "output"),
    [
        ("mlp", sgd, ["2.weight", "2.bias"]),
        ("dropout", momentum, ["4.weight", "4.bias"]),
        ("lstm", lambda p: torch.optim.RMSprop(p, 0.01), ["out.weight", "out.bias"]),
        ("lora", adam, ["out.weight", "out.bias"]),
        ("tied", adam, ["embed.weight", "out.bias"]),
        ("bare_parameters", lambda p: torch.optim.SGD(p, 0.05, 0.8, nesterov=True), ["matrix", "other", "temperature"]),
        ("gpt2", adam, ["transformer.wte.weight"]),
        ("bert", sgd, ["classifier.weight", "classifier.bias"]),
    ],
)
def test_the_default_parts_are_the_output_layer_and_the_rest(case, optimizer, output):
    assert_parts(Experiment(case, optimizer=optimizer, samples=5), {"output": output})


def heads(m, x):
    hidden = m.body(x).tanh()
    return m.main(hidden) + 0.3 * m.auxiliary(hidden)


def declared_last(m, x):
    return m.out(m.body(x).tanh())


def calibrated(m, x):
    return Scale.apply(m.out(m.body(x).tanh()), m.scale) + m.offset


@pytest.mark.parametrize(
    ("forward", "output"),
    [
        (heads, ["main.weight", "main.bias", "auxiliary.weight", "auxiliary.bias"]),
        (declared_last, ["out.weight", "out.bias"]),
        (calibrated, ["out.weight", "out.bias", "scale", "offset"]),
    ],
)
def test_the_output_layer_is_what_comes_last_in_the_pass(forward, output):
    layers = {name: nn.Linear(5, 3) for name in ("out", "main", "auxiliary")} | {"body": nn.Linear(4, 5)}
    model = Net(forward, **layers, scale=torch.rand(3), offset=torch.rand(1, 3)).double()
    assert_parts(Experiment(model=model, samples=5), {"output": output})


def test_a_temperature_is_not_taken_for_a_frozen_output_layer():
    model = Net(lambda m, x: m.net(x) * m.temperature, net=mlp(), temperature=torch.tensor(1.0)).double()
    model.net[2].requires_grad_(False)
    assert_parts(Experiment(model=model), {})


def test_a_hidden_layer_is_not_taken_for_a_frozen_output_layer():
    model = mlp().double()
    model[2].requires_grad_(False)
    run = assert_parts(Experiment(model=model), {})
    assert torch.equal(run.parts["rest"], run.contributions)


def test_an_output_layer_that_is_unfrozen_gets_its_part(tmp_path):
    def loop(loop):
        plain_loop(loop, 1)
        loop.model[2].requires_grad_()
        plain_loop(loop, 1)

    model = mlp().double()
    model[2].requires_grad_(False)
    experiment = Experiment(loop=loop, optimizer=adam, model=model)
    run, own = experiment.tracked(record=tmp_path), experiment.tracked(parts={"last": "2.*"})
    assert run.parts["output"].all() and torch.equal(run.parts["output"], own.parts["last"])
    torch.testing.assert_close(lpk.replay(tmp_path, mlp().double(), cross_entropy, experiment.probes).parts, run.parts)


def test_a_model_that_is_all_output_layer_has_no_rest():
    run = assert_parts(Experiment(model=nn.Linear(4, 3).double(), optimizer=adam), {"output": ["weight", "bias"]})
    assert not run.parts["rest"].any()


def test_the_first_pattern_to_match_any_name_of_a_parameter_takes_it():
    parts = {"matrices": ["out.weight"], "layers": "out.*"}
    run = assert_parts(
        Experiment("tied", optimizer=adam), {"matrices": ["embed.weight"], "layers": ["out.bias"]}, parts=parts
    )
    assert not run.parts["rest"].any()
    assert_parts(Experiment(optimizer=momentum), {"biases": ["0.bias", "2.bias"]}, parts={"biases": ["*.bias"]})
    assert_parts(Experiment(), {}, parts={})


def test_a_replay_takes_a_split_of_its_own(tmp_path):
    experiment, parts = Experiment(optimizer=adam), {"first": ["0.*"]}
    experiment.tracked(probes=None, record=tmp_path)
    replayed = lpk.replay(tmp_path, mlp().double(), cross_entropy, experiment.probes, parts=parts)
    torch.testing.assert_close(replayed.parts, experiment.tracked(parts=parts).parts)


def test_a_stochastic_flow_is_split_as_small_steps_are():
    model, train, probes = mlp().double(), floats(4)(4), floats(4)(3)
    parts = {"first": "0.*", "last": "2.*"}
    run = lpk.gradient_flow(
        copy.deepcopy(model), cross_entropy, train, probes, times=[0, 1e-4], parts=parts, batch_size=2
    )
    a, b = (reference.jacobian(model, cross_entropy, batch) for batch in (probes, train))
    for part, own in (("first", slice(30)), ("last", slice(30, None))):
        assert reference.worst_entry(run.parts[part], -1e-4 / 2 * a[:, own] @ b[:, own].T * run.times_seen) < 1e-3
    assert not run.parts["rest"].any()


def test_a_resumed_run_goes_on_with_its_parts():
    def loop(loop):
        plain_loop(loop, 1)
        if loop.tracker is not None:
            loop.tracker.load_state_dict(states.setdefault("half", loop.tracker.state_dict()))
        plain_loop(loop, 1)

    states, parts = {}, {"first": ["0.*"]}
    experiment = Experiment(loop=loop, optimizer=adam)
    assert_parts(experiment, {"first": ["0.weight", "0.bias"]}, parts=parts)
    with pytest.raises(lpk.LPKError, match="saved with parts={'first'.*parts=None"):
        experiment.tracked(quadrature="trapezoid")


def test_a_penalty_inside_loss_fn_does_not_make_everything_the_output_layer():
    def loss_fn(model, batch):
        return cross_entropy(model, batch) + 0.01 * sum(p.square().sum() for p in model.parameters())

    model, batch = mlp().double(), floats(4)(4)
    runs = [
        lpk.gradient_flow(copy.deepcopy(model), loss_fn, batch, times=[0, 0.1], parts=parts)
        for parts in (None, {"output": "2.*"})
    ]
    assert torch.equal(*(run.parts["output"] for run in runs))


def test_frozen_layers_that_autograd_cannot_follow_leave_the_rest_alone():
    def forward(m, x):
        return m.out(torch.from_numpy(m.body(x).numpy()))

    model = Net(forward, body=nn.Linear(4, 5).requires_grad_(False), out=nn.Linear(5, 3)).double()
    run = lpk.gradient_flow(model, cross_entropy, floats(4)(4), times=[0, 1])
    assert run.verify().passed and list(run.parts) == ["rest"]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (["0.*"], "parts is a list"),
        ({"first": ["0"]}, "'0' of part 'first' matches no parameter.*'0.weight'"),
        ({"first": []}, "some patterns"),
        ({"first": [nn.Linear(1, 1)]}, "some patterns"),
        ({0: "0.*"}, "a name"),
    ],
)
def test_bad_parts(parts, message):
    with pytest.raises(lpk.LPKError, match=message):
        Experiment().tracked(parts=parts)
    with pytest.raises(lpk.LPKError, match=message):
        lpk.gradient_flow(mlp().double(), cross_entropy, CASES["mlp"].data(2), times=[0, 1], parts=parts)


def test_parts_need_probes():
    with pytest.raises(lpk.LPKError, match="parts was given without probes"):
        Experiment().tracked(probes=None, parts={"first": "0.*"})
