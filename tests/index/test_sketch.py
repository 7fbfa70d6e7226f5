"""Sketches from the factors, entry by entry against the same map on the slow reference's gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lpk._data.batches import Batch
from lpk._gradients.engine import Engine
from lpk._gradients.forms.terms import Dense, Factors, RowScaled, Stack
from lpk._index.sketch import Sketch
from tests import reference
from tests.index.problems import WIDTH, Problem, assert_within_float16, sketched
from tests.models import CASES, Case, Net, floats, head, tokens

WIDE = {
    "linear": Case(lambda: head(nn.Linear(50, 70), width=140), floats(2, 50)),
    "thin": Case(lambda: head(nn.Linear(700, 2), nn.Linear(2, 1500), width=1500), floats(700)),
    "lookup": Case(lambda: head(nn.Embedding(90, 40), width=120), tokens(3)),
    "weight_norm": Case(lambda: head(nn.utils.parametrizations.weight_norm(nn.Linear(60, 40)), width=40), floats(60)),
    "conv_shaped_like_experts": Case(lambda: head(nn.Conv1d(40, 3, 30), width=3), floats(40, 30)),
}


@pytest.mark.parametrize("width", [16, WIDTH], ids=["all folded", "as in use"])
@pytest.mark.parametrize("case", [*CASES.values(), *WIDE.values()], ids=[*CASES, *WIDE])
def test_every_model_is_sketched_as_its_gradients_would_be(case, width):
    model, batch = case.model().eval(), case.data(5)
    engine = Engine.of(model, case.loss_fn, None)

    gradients = engine.gradients(Batch(batch, 5), merged=False)[1]
    found = Sketch(engine.model.parameters, width, 7, 1, 2)(gradients, 100)
    expected = sketched(model, reference.jacobian(model, case.loss_fn, batch), 1, 2, width, 7)
    assert reference.worst_entry(found, expected) < 1e-10


def test_no_gradient_of_a_large_layer_is_formed(monkeypatch):
    def forward(m, x):
        hidden = m.normed(m.wide(m.embed(x)).tanh()).flatten(0, 1)
        return m.out((F.linear(hidden, m.experts[0]) + F.linear(hidden, m.experts[1])).view(len(x), 300, -1).mean(1))

    parts = {"embed": nn.Embedding(300, 200), "wide": nn.Linear(200, 200), "experts": torch.randn(2, 200, 200) / 14}
    parts |= {"normed": nn.utils.parametrizations.weight_norm(nn.Linear(200, 200)), "out": nn.Linear(200, 3)}
    problem = Problem.of(Case(lambda: Net(forward, **parts), tokens(300)), samples=2, checkpoints=1)
    index, sizes, forms, call = problem.index(), [], set(), Sketch.__call__

    def watched(sketch, gradients, max_elements):
        terms = [term for terms in gradients.terms.values() for term in terms]
        forms.update(map(type, terms))
        sizes.extend(term.elements for term in terms if isinstance(term, Dense))
        with monkeypatch.context() as patch:
            for form in (Factors, RowScaled, Stack):
                patch.setattr(form, "dense", lambda term, f=form.dense: (sizes.append(term.elements), f(term))[1])
            return call(sketch, gradients, max_elements)

    monkeypatch.setattr(Sketch, "__call__", watched)
    assert_within_float16(index.query(problem.probes).values, problem.alignment())
    assert forms == {Dense, Factors, RowScaled, Stack} and max(sizes) <= WIDTH


@pytest.mark.parametrize("shape", [(200, 300), (1, 60_000), (60_000,), (8, 7500), (4, 100, 150)], ids=str)
def test_inner_products_are_kept_without_bias_and_a_thin_matrix_uses_the_whole_width(shape):
    model = Net(None, weight=torch.zeros(shape, dtype=torch.float64))
    shared, own = torch.randn(2, 60_000, dtype=torch.float64).abs()  # no signs of their own to hide a bias
    pair = F.normalize(torch.stack([shared, shared + 2 * own]))
    found = (sketched(model, pair, 0, 1, seed=seed) for seed in range(20))
    errors = torch.stack([a @ b - pair[0] @ pair[1] for a, b in found])
    assert errors.mean().abs() < 3 * errors.std() / 20**0.5
    assert errors.std() < (0.07 if 1 in shape or len(shape) == 1 else 0.35)


def test_maps_are_balanced_and_differ_by_parameter_checkpoint_and_seed():
    parameters = {"a": torch.zeros(70, 100), "b": torch.zeros(70, 100)}
    sketches = [Sketch(parameters, WIDTH, seed, number, 2) for seed, number in ((0, 0), (0, 1), (1, 0))]
    folds = [matrix.columns for sketch in sketches for [matrix] in sketch.matrices.values()]
    assert all(set(fold.slots.bincount().tolist()) == {3, 4} and fold.size == 32 for fold in folds)
    assert len({tuple(fold.slots.tolist()) for fold in folds}) == len({tuple(f.signs.tolist()) for f in folds}) == 6
