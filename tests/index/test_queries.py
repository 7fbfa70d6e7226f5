"""Scores against the formulas, entry by entry."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import lpk
from lpk import influence
from lpk._index import inverse
from lpk._index.index import _extremes
from tests import reference
from tests.index.problems import SMALL_BUDGET, Problem, assert_within_float16, moved_states
from tests.models import Case, Net, cross_entropy, floats, head, mlp

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def shortfall(model, batch):
    logits = model(batch[0])
    return logits.mean(1) - logits.gather(1, batch[1][:, None])[:, 0]


@pytest.mark.parametrize("case", ["batch_norm", "tied", "lora", "gpt2", "fused_experts", "prelu", "packed"])
def test_alignment_is_the_formula_and_the_model_is_left_as_it_was(case):
    problem = Problem.of(case, samples=7)
    before, state = copy.deepcopy(problem.model.state_dict()), torch.get_rng_state()
    scores = problem.index().query(problem.probes)
    torch.testing.assert_close(problem.model.state_dict(), before, rtol=0, atol=0)
    assert problem.model.training and torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in problem.model.parameters())
    assert_within_float16(scores.values, problem.alignment())
    assert scores.samples.tolist() == [list(range(7))] * 3 and scores.values.dtype == torch.float64


def test_a_model_that_fits_the_width_is_exact_and_one_checkpoint_gives_the_cosines():
    problem = Problem.of()
    assert_within_float16(problem.values(), problem.alignment(exact=True))
    cosines = influence.alignment(problem.model, cross_entropy, problem.probes, problem.train)
    index = problem.index(checkpoints=None)
    problem.model.load_state_dict(problem.states[0])  # training goes on, and the index has its copy
    assert_within_float16(index.query(problem.probes).values, cosines)


def hinge(model, batch):
    return (shortfall(model, batch) + 0.1).relu()


@pytest.mark.parametrize("loss_fn", [cross_entropy, hinge, shortfall], ids=["positive", "often 0", "negative too"])
def test_removal_is_the_formula(loss_fn):
    problem = Problem.of(samples=240)
    problem.loss_fn = loss_fn
    scores = problem.index(memory_budget=4 * SMALL_BUDGET).query(problem.probes, by="removal", measure=shortfall)
    assert reference.worst_entry(scores.values, problem.removal(shortfall)) < 3e-3


def test_a_form_of_lower_rank_is_the_nystrom_form_with_its_least_eigenvalue_added(monkeypatch):
    monkeypatch.setattr(inverse, "RANK", 10)
    drawn, draw = [], inverse._drawn
    monkeypatch.setattr(inverse, "_drawn", lambda *args: drawn.append((draw(*args), args[1])) or drawn[0][0])
    problem = Problem.of(samples=60)
    found = problem.index(memory_budget=SMALL_BUDGET).query(problem.probes, by="removal").values
    [(rows, weights)], (f, _, norms) = drawn, problem.features(problem.train)
    matches = (rows.double() @ f.T).max(1)
    assert (matches.values > 0.999).all() and len(matches.indices.unique()) == 10
    basis = f[matches.indices].T
    product = f.T @ (weights[:, None] * (f @ basis))
    form = product @ torch.linalg.solve(basis.T @ product, product.T)
    damped = form + (2 + torch.linalg.eigvalsh(form)[-10]) * torch.eye(len(form))
    expected = problem.features(problem.probes)[0] @ torch.linalg.solve(damped, f.T) * norms.mean(1)
    assert reference.worst_entry(found, expected) < 3e-3


@pytest.mark.parametrize("by", ["alignment", "removal"])
def test_groups_top_and_a_small_budget_change_no_score(by):
    problem = Problem.of()
    probes, groups = floats(4)(25), torch.tensor([7, -2, 7, 3, 3] * 5)
    whole, small = problem.index().query(probes, by=by).values, problem.index(memory_budget=SMALL_BUDGET)
    assert reference.worst_entry(small.query(probes, by=by).values, whole) < 1e-4
    means = torch.stack([whole[groups == group].mean(0) for group in (-2, 3, 7)])
    assert reference.worst_entry(small.query(probes, by=by, probe_groups=groups).values, means) < 1e-4
    for top, columns in ((2, [0, 1, 28, 29]), (16, list(range(30)))):
        scores, (values, samples) = small.query(probes, by=by, top=top), whole.sort(descending=True)
        assert torch.equal(scores.samples, samples[:, columns])
        assert reference.worst_entry(scores.values, values[:, columns]) < 1e-4


@given(st.lists(st.integers(-2, 2), min_size=1, max_size=20), st.integers(1, 6), st.integers(1, 7))
def test_the_extremes_have_no_sample_twice_among_ties(row, top, length):
    values, spans = torch.tensor([row]).double(), [range(len(row))[i : i + length] for i in range(0, len(row), length)]
    found, samples = _extremes(((span, values[:, span.start : span.stop]) for span in spans), top)
    falling = sorted(row, reverse=True)
    assert found[0].tolist() == (falling if 2 * top >= len(row) else falling[:top] + falling[-top:])
    assert len(samples.unique()) == samples.shape[1] and torch.equal(values.gather(1, samples), found)


def test_parameters_are_chosen_by_pattern_frozen_or_not():
    problem = Problem.of()
    problem.model[2].requires_grad_(False)
    expected = problem.alignment()
    problem.model.requires_grad_(False)
    assert_within_float16(problem.values(parameters=["0.*"]), expected)
    assert not any(parameter.requires_grad for parameter in problem.model.parameters())
    with pytest.raises(lpk.LPKError, match="is_trainable=True"):
        problem.index()
    with pytest.raises(lpk.LPKError, match="'head.*' matches no parameter"):
        problem.index(parameters=["0.*", "head.*"])


def test_a_compiled_model_is_unwrapped_whole_or_in_part():
    warnings.filterwarnings("ignore", "Using `torch.compile")  # of lpk's hooks, in a part
    problem = Problem.of(Case(lambda: head(nn.Linear(50, 40), width=40), floats(50)))
    expected, whole = problem.values(), torch.compile(copy.deepcopy(problem.model), backend="eager")
    problem.model[0] = torch.compile(problem.model[0], backend="eager")
    for model in (whole, problem.model):
        torch.testing.assert_close(problem.values(model=model, parameters=["0.*", "3.*"]), expected)


def test_a_loss_fn_that_reaches_the_model_by_a_closure_gets_each_checkpoint():
    problem = Problem.of("batch_norm")
    before, found = (
        copy.deepcopy(problem.model.state_dict()),
        problem.values(loss_fn=lambda _, b: cross_entropy(problem.model, b)),
    )
    torch.testing.assert_close(problem.model.state_dict(), before, rtol=0, atol=0)
    assert_within_float16(found, problem.alignment())


def test_one_checkpoint_is_held_at_a_time():
    problem, held = Problem.of(Case(lambda: head(nn.Linear(200, 100), width=100), floats(200)), checkpoints=3), []

    def load(number):
        assert not any(storage() for storage in held)
        state = copy.deepcopy(problem.states[number])
        held.append(weakref.ref(state["0.weight"].untyped_storage()))
        return state

    gc.disable()
    try:
        found = problem.values(checkpoints=[lambda n=n: load(n) for n in range(3)], memory_budget=2 * SMALL_BUDGET)
    finally:
        gc.enable()
    assert len(held) > 9 and not any(storage() for storage in held)
    assert_within_float16(found, problem.alignment())


def rooted(model, batch):
    """A first feature of 0 gives a finite loss, and a gradient that is not."""
    return cross_entropy(model, batch) + (batch[0][:, 0] * model(batch[0])[:, 0]).abs().sqrt()


@pytest.mark.parametrize("case", ["mlp", "prelu", "experts"])
@pytest.mark.parametrize("value", [torch.nan, 0.0], ids=["loss", "gradient"])
def test_samples_that_are_not_finite_are_named_and_score_0_and_harm_no_other(case, value):
    problem, bad, good = Problem.of(case), [0, 17], [i for i in range(30) if i not in (0, 17)]
    problem.loss_fn, problem.train[0][bad, 0] = rooted, value
    problem.train[0][bad, 1] += value
    with pytest.warns(UserWarning, match="training sample 0, 17 is NaN"):
        index = problem.index(memory_budget=SMALL_BUDGET)
    clean = problem.index(train=reference.take(problem.train, good))
    for by in ("alignment", "removal"):
        values = index.query(problem.probes, by=by).values
        assert not values[:, bad].any()
        assert_within_float16(values[:, good], clean.query(problem.probes, by=by).values)
    assert "samples 0, 17" in repr(index) and not influence.label_errors(index)[bad].any()
    with pytest.raises(lpk.LPKError, match="probe 17 is NaN"):
        index.query(reference.take(problem.train, [*good[:17], 17]))


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_gradients_whose_squares_leave_float32_keep_their_direction(scale):
    problem = Problem.of()
    expected, problem.model = problem.alignment(), problem.model.float()
    found = problem.values(loss_fn=lambda model, batch: scale * cross_entropy(model, (batch[0].float(), batch[1])))
    assert_within_float16(found, expected)


def test_a_model_in_bfloat16_does_not_round_its_checkpoints():
    model, (x, y) = mlp(), floats(4)(20)
    data, states = (x.float(), y), moved_states(model)
    expected = Problem(model, cross_entropy, data, data, states).values()
    halved = Problem(copy.deepcopy(model).bfloat16(), cross_entropy, data, data, states)
    torch.testing.assert_close(halved.values(), expected)
    halved.train = halved.probes = x.bfloat16(), y
    with pytest.warns(UserWarning, match="checkpoints are rounded"):
        assert 1e-3 < reference.worst_entry(halved.values(), expected) < 0.1


def test_a_probe_without_a_gradient_is_warned_of():
    problem = Problem.of()
    with pytest.warns(UserWarning, match="probe 0, 1, 2 is 0 at every checkpoint"):
        assert not problem.index().query(problem.probes, measure=lambda m, b: 0 * cross_entropy(m, b)).values.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 1000}, "square number"),
        ({"width": 256}, "square number"),
        ({"width": 4096.0}, "square number"),
        ({"seed": -1}, "seed=-1"),
        ({"folder": 3}, "folder is a int"),
        ({"folder": __file__}, "is a file"),
        ({"checkpoints": []}, "checkpoints is empty"),
        ({"checkpoints": [3]}, r"checkpoints\[0\] is a int"),
        ({"checkpoints": [lambda: None]}, "gave a NoneType"),
        ({"parameters": []}, "list of patterns"),
        ({"model": "gpt2"}, "must be a torch.nn.Module"),
        ({"model": Net(None, weight=torch.zeros(2, device="meta"))}, "meta device"),
        ({"train": (torch.zeros(0, 4), torch.zeros(0))}, "train is empty"),
        ({"loss_fn": lambda model, batch: cross_entropy(model, batch).mean()}, "one loss per sample"),
        ({"loss_fn": lambda model, batch: cross_entropy(model, batch) * torch.nan}, "No training sample has a finite"),
    ],
)
def test_a_bad_argument_of_a_build_is_refused(options, message):
    with pytest.raises(lpk.LPKError, match=message):
        Problem.of().index(**options)


def test_a_bad_argument_of_a_query_is_refused():
    index = (problem := Problem.of()).index()
    refusals = {"by": ("loss", "choose one of"), "top": (0, "top=0"), "probe_groups": ([0], "each of the 3 probes")}
    for name, (value, message) in (refusals | {"measure": (1, "measure is a int"), "probes": (None, "needs")}).items():
        with pytest.raises(lpk.LPKError, match=message):
            index.query(**{"probes": problem.probes, name: value})
