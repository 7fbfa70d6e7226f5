"""Products and sums of terms, each route against the same arithmetic on dense gradients."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from lpk._gradients.forms.gradients import Gradients, WeightedSum, dots
from lpk._gradients.forms.products import gram
from lpk._gradients.forms.terms import Dense, Factors, RowScaled, dense_sum, inner_products


def random(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def terms_with_values(samples, height, columns):
    """Each kind of term beside its gradients, which are formed here. Half of the positions of factors are padding."""
    for positions in (1, 6, 40):
        left, right = random(samples, positions, height), random(samples, positions, columns)
        left[:, 1::2] = 0
        yield Factors(left, right, height), torch.einsum("sph,spc->shc", left, right).flatten(1)
    rows, right = torch.randint(height, (samples, 5)), random(samples, 5, columns)
    yield Factors(rows, right, height), torch.einsum("sph,spc->shc", torch.eye(height).double()[rows], right).flatten(1)
    scales, matrix = random(samples, height), random(height, columns)
    yield RowScaled(scales, matrix), (scales[:, :, None] * matrix).flatten(1)
    yield Dense(values := random(samples, height * columns)), values.clone()


@pytest.mark.parametrize(("height", "columns"), [(4, 9), (70, 3)])
@pytest.mark.parametrize("max_elements", [60, 10**6])
@pytest.mark.parametrize("skips_padding", [False, True])
def test_products_of_every_pair_of_terms(height, columns, max_elements, skips_padding, monkeypatch):
    if skips_padding:
        monkeypatch.setattr("lpk._gradients.forms.terms._WORTH_SKIPPING", 0)
    some, others = (list(terms_with_values(samples, height, columns)) for samples in (5, 3))
    metric = random(height * columns)
    for (a, a_values), (b, b_values) in [*itertools.product(some, others), *zip(some, some, strict=True)]:
        assert_close(gram(a, b, None, max_elements), a_values @ b_values.T)
        assert_close(gram(a, b, metric, max_elements), a_values * metric @ b_values.T)


@pytest.mark.parametrize("counts", [(16, 16), (20, 4), (4, 20), (12, 20)])
def test_inner_products_in_any_order(counts):
    values, vectors = (random(count, 2100) for count in counts)
    assert_close(inner_products(values, vectors), values @ vectors.T)


@pytest.mark.parametrize("start", range(6))
def test_a_weighted_sum_with_some_rows_leaves_its_summands_alone(start):
    total, expected, summands = WeightedSum(5), torch.zeros(5, 12 * 9, dtype=torch.float64), []
    for number, rows in enumerate([None, torch.tensor([0, 3]), None, torch.tensor([1]), None, None]):
        size = 5 if rows is None else len(rows)
        term, values = list(terms_with_values(size, 12, 9))[min(start + number // 2, 5)]
        total.add(Gradients(size, {"weight": [term]}), weights := random(size), rows)
        expected[slice(None) if rows is None else rows] += weights[:, None] * values
        summands.append((term, values))
    found, direction = total.total(), random(12 * 9)
    assert_close(dense_sum(found.terms["weight"]), expected)
    along, elsewhere = dots([(found, {"weight": direction}), (found, {"bias": direction})], 10**6)
    assert_close(along, expected @ direction)
    assert elsewhere.tolist() == [0] * 5
    for term, values in summands:
        assert_close(term.dense(), values)
