import pytest
import torch
from torch import nn

import lpk
from tests import reference
from tests.comparing import assert_same_ledger
from tests.models import CASES, Net, cross_entropy, floats, mlp
from tests.training import Experiment, adam, assert_matches, plain_loop


def one_epoch(loop):
    plain_loop(loop, 1)


# The reference differentiates each sample's loss, which these two do not allow or do not mean.
SPECIAL = ("batch_norm", "reentrant_checkpoint")


@pytest.mark.parametrize("name", CASES)
def test_every_entry_matches_the_reference_and_only_what_needs_to_leaves_the_fast_path(name):
    experiment = Experiment(name, one_epoch, samples=9)  # the last batch has one sample
    run, paths = experiment.tracked(quadrature="trapezoid"), experiment.last.tracker.parameter_paths()
    general = {parameter for parameter, path in paths.items() if path == "general"}
    expected = {parameter for parameter in paths if parameter.startswith(CASES[name].general)}
    assert general == expected, "the self-check leaves to autograd a parameter whose rule is missing, misnamed or wrong"
    if name not in SPECIAL:
        assert_matches(run, experiment.reference())


@pytest.mark.parametrize("name", CASES)
def test_tapes_give_every_entry_as_the_long_way_does(name, monkeypatch):
    monkeypatch.setattr("lpk._tracking.checks.audit.FIRST_STEPS", 0)
    experiment = Experiment(name, one_epoch, samples=10, batch_size=2)
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr("lpk._tapes.cache.RUNS_BEFORE_TAPING", 0)
        run = experiment.tracked(quadrature="trapezoid")
    monkeypatch.setattr("lpk._tapes.cache.RUNS_BEFORE_TAPING", 1000)
    assert_same_ledger(run, expected := experiment.tracked(quadrature="trapezoid"))
    assert run.notes == expected.notes


@pytest.mark.parametrize("name", ["tied", "embedding", "wide_conv", "encoder", "gru", "gpt2"])
def test_a_preconditioner_meets_every_form_of_share(name):
    experiment = Experiment(name, one_epoch, lambda parameters: torch.optim.Adam(parameters, 0.01, eps=1e-4))
    assert_matches(experiment.tracked(quadrature="trapezoid"), experiment.reference())


def test_a_reentrant_checkpoint_changes_nothing():
    runs = []
    for name in ("checkpoint", "reentrant_checkpoint"):
        torch.manual_seed(0)
        runs.append(Experiment(name).tracked())
    assert runs[1].verify().passed
    assert reference.relative_error(runs[1].contributions, runs[0].contributions) < 1e-12


def test_batch_norm_shares_are_each_samples_rows_and_buffers_are_booked():
    experiment = Experiment("batch_norm", lambda loop: loop.step(next(iter(loop.loader))), samples=4, shuffle=False)
    run = experiment.tracked(quadrature="left")
    model, (x, y) = experiment.start().model, experiment.dataset.data
    outputs = [x]
    for layer in model:
        outputs.append(layer(outputs[-1]))
    loss = nn.functional.cross_entropy(outputs[-1], y)
    shares = []
    for i in range(4):
        row = []
        for layer, output in zip(model, outputs[1:], strict=True):
            if parameters := list(layer.parameters()):
                grad = torch.autograd.grad(loss, output, retain_graph=True)[0]
                row += torch.autograd.grad(output[i], parameters, grad[i], retain_graph=True)
        shares.append(reference.flat(row))
    expected = -0.1 * reference.jacobian(model.eval(), cross_entropy, experiment.probes) @ torch.stack(shares).T
    assert reference.relative_error(run.contributions, expected) < 1e-9
    torch.testing.assert_close(
        run.other["buffers"], cross_entropy(model, experiment.probes).detach() - run.initial_loss
    )
    assert "BatchNorm" in str(run.bound())


def test_a_bias_before_batch_norm_under_adam_is_booked_as_rounding():
    case = CASES["batch_norm"]
    (x, y), (probe_x, probe_y) = case.data(12), case.data(3)
    experiment = Experiment(optimizer=adam, model=case.build(), data=(x.float(), y), probes=(probe_x.float(), probe_y))
    run = experiment.tracked(rtol=1e-3)
    assert run.verify().passed and run.other["rounding"].any()
    assert run.contributions.abs().max() < 1


def test_a_layer_used_only_in_training_is_followed():
    def forward(m, x):
        return m.net(x) + (m.extra(x) if m.training else 0)

    experiment = Experiment(model=Net(forward, net=mlp(), extra=nn.Linear(4, 3)).double())
    experiment.check()


def test_a_layer_that_appears_in_mid_run_is_followed():
    def loop(loop):
        plain_loop(loop, 1)
        loop.model.late = True
        plain_loop(loop, 1)

    model = Net(lambda m, x: m.net(x) + (m.extra(x) if m.late and m.training else 0), net=mlp(), extra=nn.Linear(4, 3))
    model.late = False
    Experiment(model=model.double(), loop=loop).check()


def test_a_model_whose_forward_is_bypassed_is_followed():
    class Functional(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(4, 3, dtype=torch.float64))

    experiment = Experiment(model=Functional())
    experiment.loss_fn = lambda model, batch: cross_entropy(lambda x: x @ model.weight, batch[:2])
    experiment.check()


def test_state_that_a_forward_pass_leaves_is_not_disturbed():
    def forward(m, x):
        m.calls += 1
        return m.out(m.embed(x).flatten(1)) * (1 + m.calls / 10 if m.training else 1)

    model = Net(forward, embed=nn.Embedding(11, 5, max_norm=1.0), out=nn.Linear(20, 3), calls=0).double()
    experiment = Experiment("embedding", model=model)
    experiment.tracked(quadrature="trapezoid")  # compares with untracked training
    assert experiment.last.model.calls == 6


def test_a_sparse_embedding_is_followed():
    model = nn.Sequential(nn.Embedding(11, 5, sparse=True), nn.Flatten(), nn.Linear(20, 3)).double()
    assert Experiment("embedding", model=model).tracked().verify().passed


def test_a_compiled_model_is_refused():
    model = mlp()
    with pytest.raises(lpk.LPKError, match="torch.compile"):
        lpk.Tracker(torch.compile(model, backend="eager"), torch.optim.SGD(model.parameters()), cross_entropy)


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_a_compiled_pass_is_refused_at_its_step():
    model, batch = mlp().double(), floats(4)(4)
    optimizer, compiled = torch.optim.SGD(model.parameters()), torch.compile(model, backend="aot_eager")
    with lpk.Tracker(model, optimizer, cross_entropy) as tracker, pytest.raises(lpk.LPKError, match="torch.compile"):
        tracker.observe(batch, range(4))
        cross_entropy(compiled, batch).mean().backward()
        optimizer.step()


def test_a_compiled_helper_without_parameters_is_followed():
    activation = torch.compile(lambda x: 2 * x.tanh(), backend="aot_eager")
    model = Net(lambda m, x: m.out(activation(m.first(x))), first=nn.Linear(4, 5), out=nn.Linear(5, 3)).double()
    assert Experiment(model=model, samples=8).tracked().verify().passed


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["conv2d", "tied", "encoder", "lstm", "batch_norm"])
def test_a_gpu_gives_what_the_cpu_gives(name):
    case, runs = CASES[name], []
    first, data, probes = case.model(), case.data(8), case.data(3)
    for device in ("cpu", "cuda"):
        model = case.model().to(device)
        model.load_state_dict(first.state_dict())
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            elif hasattr(module, "dropout") and isinstance(module.dropout, float):
                module.dropout = 0.0
        optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-4)
        with lpk.Tracker(model, optimizer, case.loss_fn, probes, quadrature="trapezoid") as tracker:
            for _ in range(3):
                tracker.observe(data, range(8))
                optimizer.zero_grad()
                case.loss_fn(model, [column.to(device) for column in data]).mean().backward()
                optimizer.step()
        runs.append(tracker.result())
    assert reference.relative_error(runs[1].contributions, runs[0].contributions) < 1e-7
