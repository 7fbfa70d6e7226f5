"""Each route to the norms of per-sample gradients, beside the norms of those gradients written out."""

import pytest
import torch
import torch.nn.functional as F

from lpk._gradients.forms.norms import squared_norms
from lpk._gradients.forms.terms import Dense, Factors

SAMPLES, HEIGHT, COLUMNS = 5, 70, 80


@pytest.mark.parametrize("max_elements", [700, 2**20])
@pytest.mark.parametrize(
    ("kind", "positions"),
    [("dense", 2), ("one_hot", 1), ("one_hot", 9), *(("factors", count) for count in (1, 3, 7, 15, 17, 30, 31, 50))],
)
def test_each_route_gives_both_norms_and_leaves_the_term_alone(kind, positions, max_elements):
    right = torch.randn(SAMPLES, positions, COLUMNS, dtype=torch.float64)
    rows = torch.randint(4, (SAMPLES, positions)) * 20
    left = F.one_hot(rows, HEIGHT).double() if kind == "one_hot" else right.new_empty(*rows.shape, HEIGHT).normal_()
    gradients, metric = (left.mT @ right).flatten(1), torch.rand(HEIGHT * COLUMNS, dtype=torch.float64)
    term = Dense(gradients.clone()) if kind == "dense" else Factors(rows if kind == "one_hot" else left, right, HEIGHT)
    plain, weighted = gradients.square().sum(1), gradients.square() @ metric
    torch.testing.assert_close(squared_norms([term], metric, max_elements), (plain, weighted))
    torch.testing.assert_close(squared_norms([term], None, max_elements), (plain, plain))
