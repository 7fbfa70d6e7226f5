import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from lpk import LPKError, ntk


def sphere(samples, features):
    return F.normalize(torch.randn(samples, features, dtype=torch.float64))


def semicircle(points):
    return (4 - points**2).clamp(min=0).sqrt() / (2 * math.pi)


def test_orthonormal_samples_give_the_semicircle():
    points = torch.linspace(-3, 3, 200, dtype=torch.float64)
    assert_close(ntk.deformed_semicircle(points, torch.eye(5)), semicircle(points))


@pytest.mark.parametrize(("activation", "share"), [("relu", math.pi / (2 * math.pi - 2)), (lambda u: 3 * u, 1.0)])
def test_density_has_the_moments_of_a_free_product(activation, share):
    x, points = sphere(20, 20), torch.linspace(-8, 8, 4000, dtype=torch.float64)
    x = F.normalize(torch.eye(20) + x / 2)
    atoms = 1 - share + share * torch.linalg.eigvalsh(x @ x.T)
    density = ntk.deformed_semicircle(points, x, activation=activation)
    moments = torch.stack([torch.trapezoid(points**power * density, points) for power in (0, 2, 4)])
    assert_close(moments, torch.tensor([1, 1, 2 * atoms.square().mean()]).double(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("kind", ["nngp", "ntk"])
def test_spectrum_fits_the_deformed_law_better_than_the_semicircle(kind):
    x, points = sphere(200, 100), torch.linspace(-6, 6, 240, dtype=torch.float64)
    kernel, expected = (getattr(ntk.two_layer_kernels(x, width=w, activation="erf"), kind) for w in (10_000, None))
    observed = torch.searchsorted(ntk.scaled_spectrum(kernel, expected, width=10_000), points[1:]) / 200
    deformed, plain = (
        (torch.cumulative_trapezoid(density, points) - observed).abs().max()
        for density in (ntk.deformed_semicircle(points, x, activation="erf"), semicircle(points))
    )
    assert deformed < plain / 2


@pytest.mark.parametrize("activation", ["relu", "gelu", torch.sigmoid])
def test_kernels_concentrate_as_root_n_over_width(activation):
    for samples, width in [(20, 500), (80, 500), (20, 50_000)]:
        x = sphere(samples, samples)
        kernels, limit = (ntk.two_layer_kernels(x, width=w, activation=activation) for w in (width, None))
        assert_close(limit.nngp.diag(), torch.ones(samples).double())
        for difference in (kernels.nngp - limit.nngp, kernels.ntk - limit.ntk):
            assert 1 < torch.linalg.matrix_norm(difference, 2) / math.sqrt(samples / width) < 8


def test_relu_bounds_have_their_closed_forms_and_hold():
    variance, bounds = 0.5 - 0.5 / math.pi, ntk.eigenvalue_bounds("relu")
    assert bounds.nngp == pytest.approx(1 - (0.25 + 0.25 / math.pi) / variance, abs=1e-7)
    assert bounds.ntk == pytest.approx((0.25 - 0.5 / math.pi) / variance, abs=1e-7)
    kernels = ntk.two_layer_kernels(sphere(100, 30), width=5000)
    assert torch.linalg.eigvalsh(kernels.nngp)[0] > bounds.nngp
    assert torch.linalg.eigvalsh(kernels.ntk)[0] > bounds.ntk


def test_bounds_of_a_hermite_polynomial():
    bounds = ntk.eigenvalue_bounds(lambda u: (u**3 - 3 * u) / 6**0.5 + (u**4 - 6 * u**2) / 24**0.5)
    assert (bounds.nngp, bounds.ntk) == pytest.approx((0.5, 2.0))


def test_random_feature_errors_approach_kernel_regression():
    x = sphere(100, 10)
    y = 3 * x[:, 0] + 0.1 * torch.randn(100)
    kernel = ntk.two_layer_kernels(x, x[:40], width=None).nngp
    limit = kernel @ torch.linalg.solve(kernel[:40] + 0.04 * torch.eye(40), y[:40])
    assert_close(ntk.random_feature_regression(x[:40], y[:40], x, width=None, ridge=1e-3), limit)

    def errors(predicted):
        return torch.stack([part.mean() for part in (predicted - y).square().split([40, 60])])

    narrow, wide = (
        (errors(ntk.random_feature_regression(x[:40], y[:40], x, width=width, ridge=1e-3)) / errors(limit) - 1).abs()
        for width in (50, 100_000)
    )
    assert (wide < 0.05).all() and (wide < narrow / 4).all()


def test_a_seed_fixes_the_weights_and_leaves_the_global_generator():
    x = sphere(5, 3)
    state, whole = torch.get_rng_state(), ntk.two_layer_kernels(x, width=600, seed=1).ntk
    assert_close(ntk.two_layer_kernels(x[:2], x, width=600, seed=1).ntk, whole[:2])
    assert not torch.allclose(ntk.two_layer_kernels(x, width=600, seed=2).ntk, whole)
    assert torch.equal(torch.get_rng_state(), state)


def test_weights_are_independent_of_data_drawn_from_the_same_seed():
    for data in (torch.randn(1, 800), torch.tensor(np.random.default_rng(0).standard_normal((1, 800)))):
        kernels = ntk.two_layer_kernels(F.normalize(data), width=200, activation=lambda u: u, seed=0)
        assert kernels.nngp.item() == pytest.approx(1, abs=0.4)  # a weight equal to the sample would add 4


def test_refusals():
    with pytest.raises(LPKError, match="Divide each"):
        ntk.deformed_semicircle([0.0], torch.randn(5, 30))
    with pytest.raises(LPKError, match="same samples"):
        ntk.scaled_spectrum(torch.eye(2), torch.eye(3), width=10)
    with pytest.raises(LPKError, match="constant"):
        ntk.eigenvalue_bounds(lambda u: 0 * u + 1)
