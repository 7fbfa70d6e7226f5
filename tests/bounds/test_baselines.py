import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lpk import LPKError, bounds, ntk


def test_values_that_can_be_worked_out_on_paper():
    assert bounds.vc(layers=2, parameters=50, samples=100).value == pytest.approx(math.sqrt(math.log(100)))
    # Spectral norms 5 and 2. The rows' norms sum to 5 and 4, and the columns' to 7 and 4.
    matrices = [np.array([[3.0, 4, 0], [0, 0, 0]]), 2 * torch.eye(2)]
    expected = 10 * (1 + 2 ** (2 / 3)) ** 1.5 * math.log(3) / 4
    assert bounds.spectral(matrices, samples=16).value == pytest.approx(expected)
    found = bounds.infinite_width([[3, -1], [-1, 4]], rkhs_norm=0.5, time=16, lipschitz=2, delta=0.1)
    assert (found.complexity, found.value) == pytest.approx((6, 12 + 1.5 * math.sqrt(math.log(20))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_kernel_bounds_match_their_formulas_and_count_copies_once(dtype):
    x, y = nn.functional.normalize(torch.randn(12, 5).double()), torch.randn(12).sign().double()
    cosines = (x @ x.T).fill_diagonal_(1)
    quadratic = float(y @ torch.linalg.solve(cosines * (math.pi - cosines.acos()) / (2 * math.pi), y)) / 12
    rows = [0, 1, 1, *range(2, 12), 0, 1]
    kernel = ntk.mlp(x[rows] * math.sqrt(5), depth=1, frozen_readout=True).ntk.to(dtype)
    assert bounds.arora(kernel, y[rows]).value == pytest.approx(math.sqrt(2 * quadratic), rel=1e-5)
    assert bounds.cao_gu(kernel, y[rows], layers=3).value == pytest.approx(3 * math.sqrt(quadratic), rel=1e-5)


def square(model, batch):
    return (model(batch[0])[:, 0] - batch[1]).square()


def test_gap_has_students_interval_and_is_measured_in_eval_mode():
    model = nn.Sequential(nn.Dropout(), nn.Linear(3, 1))
    train, held_out = ((torch.randn(n, 3), torch.randn(n)) for n in (7, 11))
    gap = bounds.held_out_gap(model, square, train, DataLoader(TensorDataset(*held_out), 4), delta=0.05)
    assert model.training
    differences = (square(model.eval(), held_out) - square(model, train).mean()).detach().double().numpy()
    expected = (differences.mean(), *stats.ttest_1samp(differences, 0).confidence_interval(0.95))
    assert (gap.value, gap.low, gap.high) == pytest.approx(expected, abs=1e-5)


def test_table_says_what_each_value_is():
    small, large = bounds.vc(layers=1, parameters=1, samples=100), bounds.infinite_width([[4]], rkhs_norm=1, time=1)
    _, gap, baseline, bound = bounds.table(bounds.Gap(0.25, 0.1, 0.4, 0.05), small, large).splitlines()
    assert "0.25  measured; 95% interval 0.1 to 0.4" in gap
    assert baseline.endswith("0.2146  omits constants")
    assert f"{large.value:.4g}  estimate" in bound and bound.endswith("vacuous")


def test_refusals():
    x, model = torch.randn(5, 2).double(), nn.Linear(2, 1).double()
    for call, message in [
        (lambda: bounds.arora(torch.eye(2), [0, 1]), r"2 \* y - 1"),
        (lambda: bounds.arora(torch.eye(3), [-1, 1]), "each of 3"),
        (lambda: bounds.arora(torch.ones(2, 2), [-1, 1]), "differ in label"),
        (lambda: bounds.cao_gu(x @ x.T, torch.ones(5), layers=2), "positive definite"),
        (lambda: bounds.spectral(model.parameters(), samples=5), "Leave out biases"),
        (lambda: bounds.spectral(model, samples=5), "matrix for each layer"),
        (lambda: bounds.infinite_width(torch.eye(2), rkhs_norm=-1, time=1), "rkhs_norm"),
        (lambda: bounds.held_out_gap(model, square, (x, x[:, 0]), (x[:1], x[:1, 0])), "at least two"),
        (lambda: bounds.held_out_gap(model, square, (x, x[:, 0]), (x, x[:, 0] / 0)), "NaN or infinite"),
        (lambda: bounds.table([bounds.Gap(0, 0, 0, 0.1)]), "separate arguments"),
    ]:
        with pytest.raises(LPKError, match=message):
            call()
