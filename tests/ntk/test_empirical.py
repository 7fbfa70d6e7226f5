import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader

import lpk
from lpk import LPKError, bounds, ntk


class Tagger(nn.Module):
    """Takes a dict and returns two tensors, one of which grows with the length of the input."""

    def __init__(self):
        super().__init__()
        self.embed, self.gru, self.head = nn.Embedding(7, 3), nn.GRU(3, 2, batch_first=True), nn.Linear(2, 2)
        self.gain = nn.Parameter(torch.randn(2))

    def forward(self, x):
        hidden = self.gru(self.embed(x["tokens"]))[0] * x["scale"] * self.gain.exp()
        return self.head(hidden), hidden.sum((1, 2))


class Squeezed(nn.Sequential):
    def forward(self, x):
        return super().forward(x).squeeze()


def tokens(n, length):
    return {"tokens": torch.randint(7, (n, length)), "scale": torch.tensor(0.7)}


def jacobian(model, x, n):
    model = copy.deepcopy(model).eval()
    found = model(x)
    outputs = torch.cat([part.reshape(n, -1) for part in (found if isinstance(found, tuple) else [found])], 1)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    grads = (torch.autograd.grad(entry, weights, retain_graph=True) for entry in outputs.flatten())
    return torch.stack([torch.cat([g.flatten() for g in grad]) for grad in grads]).view(*outputs.shape, -1)


def convolutional():
    layers = [nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.Dropout(), nn.Tanh(), nn.Conv1d(3, 2, 2).requires_grad_(False)]
    return nn.Sequential(*layers)


CASES = {
    "dense": (lambda: nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 3)), lambda n: torch.randn(n, 3).double()),
    "squeezed": (lambda: Squeezed(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 1)), lambda n: torch.randn(n, 3).double()),
    "two output axes, frozen layer": (convolutional, lambda n: torch.randn(n, 2, 4).double()),
    "nested": (Tagger, lambda n: tokens(n, 2)),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_the_product_of_jacobians(case):
    build, draw = CASES[case]
    model, x1, x2 = build().double(), draw(4), draw(1)
    left, right = jacobian(model, x1, 4), jacobian(model, x2, 1)
    assert_close(ntk.empirical(model, x1), torch.einsum("iap,jbp->ijab", left, left))
    assert_close(ntk.empirical(model, x1, x2), torch.einsum("iap,jbp->ijab", left, right))
    assert_close(ntk.empirical(model, x1, x2, trace=True), torch.einsum("iap,jap->ij", left, right))
    assert model.training and all(weight.grad is None for weight in model.parameters())


def test_sets_may_differ_in_their_number_of_outputs():
    model, x1, x2 = Tagger().double(), tokens(4, 1), tokens(3, 2)
    expected = torch.einsum("iap,jbp->ijab", jacobian(model, x1, 4), jacobian(model, x2, 3))
    assert_close(ntk.empirical(model, x1, x2), expected)
    with pytest.raises(LPKError, match="3 outputs on x1 and 5 on x2"):
        ntk.empirical(model, x1, x2, trace=True)


def test_the_budget_limits_each_pass_and_changes_nothing():
    model, x, sizes = nn.Sequential(nn.Linear(3, 50), nn.Tanh(), nn.Linear(50, 4)), np.random.rand(15, 3), []
    whole = ntk.empirical(model, x)
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    assert_close(ntk.empirical(model, x, memory_budget=100_000), whole)
    assert max(sizes) < 30 and whole.dtype == torch.float32


def test_refusals():
    model, x = nn.Linear(3, 2), torch.randn(5, 3)
    with pytest.raises(LPKError, match="one batch"):
        ntk.empirical(model, DataLoader(x))
    with pytest.raises(LPKError, match="x2 holds no samples"):
        ntk.empirical(model, x, x[:0])
    with pytest.raises(LPKError, match="along its first axis"):
        ntk.empirical(nn.Sequential(model, nn.Flatten(0)), x)
    with pytest.raises(LPKError, match="trace=True"):
        ntk.empirical(nn.Linear(3, 10_000), torch.randn(1000, 3))


LAYERS = {"depth": 1, "activation": "erf", "w_std": 1.5, "b_std": 0.1}


def logistic(model, batch):
    return F.softplus(-batch[1] * model(batch[0])[:, 0])


def test_only_a_wide_networks_path_kernel_is_the_integral_under_the_ntk():
    x, y = torch.randn(8, 4).double(), torch.randn(8).sign().double()
    limit = ntk.mlp(x, **LAYERS).ntk

    def distances(width):
        model = ntk.finite_mlp(4, width=width, **LAYERS).double()
        outputs, own = model(x)[:, 0].detach(), ntk.empirical(model, x, trace=True)
        kernel = lpk.gradient_flow(model, logistic, (x, y), times=[0, 30], rtol=1e-3).kernel
        for theta in (own, limit):
            f, integral, step = outputs, 0, 0.02
            for _ in range(1500):  # the kernel machine's own flow, from the same outputs
                slope = -y * torch.sigmoid(-y * f)
                f, integral = f - step * theta @ slope / len(x), integral + step * slope[:, None] * theta * slope
            yield float((kernel - integral).norm() / integral.norm())

    narrow, wide = list(distances(4)), list(distances(8192))
    assert min(narrow) > 0.1
    assert wide[0] < 0.005 and wide[1] < 0.05


def test_bounds_on_a_wide_networks_kernel_approach_those_on_the_limit():
    x, y = torch.randn(8, 6).double(), torch.randn(8).sign().double()
    model = ntk.finite_mlp(6, width=8192, **LAYERS).double()
    kernels = ntk.empirical(model, x, trace=True), ntk.mlp(x, **LAYERS).ntk
    run = lpk.gradient_flow(model, logistic, (x, y), times=[0, 5], rtol=1e-3)
    path = {"rkhs_norm": run.history.rkhs_norm[-1], "time": run.history.time[-1]}
    for bound in (
        lambda kernel: bounds.infinite_width(kernel, **path).complexity,
        lambda kernel: bounds.arora(kernel, y).value,
        lambda kernel: bounds.cao_gu(kernel, y, layers=2).value,
    ):
        assert bound(kernels[0]) == pytest.approx(bound(kernels[1]), rel=0.05)
    # The infinite-width bound relaxes this one, by |K_T| <= T |NTK|.
    tighter = path["rkhs_norm"] * math.sqrt(run.kernel.abs().sum()) / len(x)
    assert tighter < bounds.infinite_width(kernels[1], **path).complexity < 5 * tighter
