import math

import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC, LinearSVC, LinearSVR
from torch.testing import assert_close

from lpk import LPKError, ntk


@pytest.fixture(params=["tangent", "rank 3"])
def problem(request):
    """Features of 30 training and 10 test samples, and noisy targets."""
    x = torch.randn(40, 3, dtype=torch.float64)
    features = torch.linalg.cholesky(ntk.mlp(x, depth=2).ntk) if request.param == "tangent" else x
    return features[:30].numpy(), features[30:].numpy(), (x[:30, 0] + 0.7 * torch.randn(30)).numpy()


@pytest.mark.parametrize("ridge", [1e-3, 0.3])
@pytest.mark.parametrize("loss", ["square", "hinge", "squared_hinge", "epsilon_insensitive", "logistic"])
def test_matches_scikit_learn_without_intercept(problem, loss, ridge):
    train, test, y = problem
    shared = {"C": 1 / (30 * ridge), "fit_intercept": False, "tol": 1e-10, "max_iter": 10**6, "random_state": 0}
    if loss in ("square", "epsilon_insensitive"):
        peer = KernelRidge(alpha=30 * ridge) if loss == "square" else LinearSVR(epsilon=0.2, **shared)
        expected = peer.fit(train, y).predict(test)
    else:
        y = np.sign(y)
        newton = {"solver": "newton-cg", "max_iter": 100}  # scikit-learn 1.3 can stall just above its tol
        peer = LogisticRegression(**shared | newton) if loss == "logistic" else LinearSVC(loss=loss, **shared)
        expected = peer.fit(train, y).decision_function(test)
    machine = ntk.fit_machine(train @ train.T, y, loss=loss, ridge=ridge, epsilon=0.2)
    assert_close(machine.predict(test @ train.T).numpy(), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e8])
@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
def test_hard_margin_matches_scikit_learn_at_any_scale(problem, loss, scale):
    train, test, _ = problem
    y = np.sign(train[:, 0])
    # Adding each sample's mirror image, with the other label, makes SVC's intercept zero.
    peer = SVC(kernel="linear", C=1e9, tol=1e-9).fit(np.vstack([train, -train]), np.r_[y, -y])
    machine = ntk.fit_machine(scale * train @ train.T, y, loss=loss)
    assert_close(machine.predict(scale * test @ train.T).numpy(), peer.decision_function(test), rtol=1e-4, atol=1e-4)
    assert set(np.flatnonzero(machine.coefficients)) == set(peer.support_ % 30)


@pytest.mark.parametrize("ridge", [1e-7, 1e-4, 1e3])
def test_soft_margin_closes_the_duality_gap(problem, ridge):
    train, _, y = problem
    kernel, y = torch.tensor(train @ train.T), torch.tensor(y).sign()
    alpha = ntk.fit_machine(kernel, y, loss="hinge", ridge=ridge).coefficients
    dual, penalty = 30 * ridge * alpha * y, ridge / 2 * alpha @ kernel @ alpha
    assert dual.min() >= 0 and dual.max() <= 1 + 1e-9
    assert_close((1 - y * (kernel @ alpha)).relu().mean() + penalty, dual.mean() - penalty)


def test_a_tube_of_no_width_interpolates():
    kernel, y = ntk.mlp(torch.randn(9, 3).double(), depth=2).ntk, torch.randn(9, 2).double()
    machine = ntk.fit_machine(kernel, y, loss="epsilon_insensitive", epsilon=0)
    assert_close(machine.coefficients, torch.linalg.solve(kernel, y))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 1e-4)])
def test_no_ridge_is_least_squares_of_least_norm(problem, dtype, tolerance):
    train, test, y = problem
    predicted = ntk.fit_machine((train @ train.T).astype(dtype), y).predict((test @ train.T).astype(dtype))
    assert_close(predicted.numpy(), (test @ np.linalg.pinv(train) @ y).astype(dtype), rtol=0, atol=tolerance)


@pytest.mark.parametrize("ridge", [0.0, 0.1])
def test_flow_is_the_matrix_exponential_in_weight_space(problem, ridge):
    train, test, _ = map(torch.tensor, problem)
    y, size = torch.randn(30, 2).double(), train.shape[1]
    generator = torch.zeros(size + 2, size + 2).double()
    generator[:size] = torch.cat([-train.T @ train / 30 - ridge * torch.eye(size).double(), train.T @ y / 30], 1)
    expected = [test @ torch.matrix_exp(time * generator)[:size, size:] for time in (0, 0.5, 40, 1e5)]
    machine = ntk.kernel_flow(train @ train.T, y, times=[0, 0.5, 40, math.inf], ridge=ridge)
    assert_close(machine.predict(test @ train.T), torch.stack(expected))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel": torch.ones(2, 2, 1, 1)}, "traced"),
        ({"kernel": ntk.Kernels(torch.eye(2), torch.eye(2))}, "pass its .ntk"),
        ({"kernel": [[1, 1], [0, 1]]}, "not symmetric"),
        ({"kernel": [[1, 2], [2, 1]]}, "semi-definite"),
        ({"kernel": torch.ones(2, 2), "loss": "hinge"}, "larger ridge"),
        ({"y": [1, 1, 1]}, "for 2 training samples"),
        ({"y": [0, 1], "loss": "hinge"}, "labels -1 and"),
        ({"loss": "logistic"}, "ridge above 0"),
        ({"loss": "huber"}, "not known"),
        ({"ridge": -1}, "at least 0"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(LPKError, match=message):
        ntk.fit_machine(**{"kernel": torch.eye(2), "y": [1, -1], **change})


def test_refuses_a_transposed_kernel_and_negative_times():
    with pytest.raises(LPKError, match="new samples first"):
        ntk.fit_machine(torch.eye(2), [1, -1]).predict(torch.ones(2, 3))
    with pytest.raises(LPKError, match="at least 0"):
        ntk.kernel_flow(torch.eye(2), [1, -1], times=[-1])
