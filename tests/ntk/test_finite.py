import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from lpk import LPKError, ntk


def autograd_kernel(model, x):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    rows = torch.stack([torch.cat([g.flatten() for g in torch.autograd.grad(model(a[None]), weights)]) for a in x])
    return rows @ rows.T


CASES = {
    "relu": ((5,), {}),
    "gelu, frozen": ((5,), {"activation": "gelu", "frozen_readout": True}),
    "tanh, no biases": ((5,), {"activation": torch.tanh, "b_std": 0.0}),
    "flatten, even filter": ((2, 4), {"filter_size": 2, "head": "flatten"}),
    "pool, frozen": ((2, 4), {"filter_size": 3, "head": "pool", "frozen_readout": True}),
    "one axis, then flatten": ((2, 3, 4), {"filter_size": (3, 2), "head": "flatten", "pool_after": {1: [0]}}),
    "one axis, then pool": ((2, 3, 4), {"filter_size": (2, 3), "head": "pool", "pool_after": {1: -1}}),
    "four axes, then dense": ((2, 2, 2, 2, 2), {"filter_size": 2, "head": "pool", "pool_after": {1: range(4)}}),
}


@pytest.mark.parametrize("case", CASES)
def test_empirical_kernel_approaches_the_limit_at_one_over_root_width(case):
    shape, options = CASES[case]
    options = {"depth": 2, "w_std": 1.5, "b_std": 0.3, **options}
    x = torch.randn(4, *shape)
    limit = (ntk.mlp if len(shape) == 1 else ntk.conv)(x, **options).ntk

    def error(width):
        build, size = (ntk.finite_mlp, shape[0]) if len(shape) == 1 else (ntk.finite_conv, shape)
        kernels = torch.stack([autograd_kernel(build(size, width=width, **options), x) for _ in range(16)])
        return (kernels - limit).norm(dim=(1, 2)).mean() / limit.norm()

    # 1/√width predicts 4. The band allows for the noise of sixteen draws.
    narrow, wide = error(16), error(256)
    assert 2 < narrow / wide < 8
    assert wide < 0.25


def test_output_covariance_approaches_the_nngp():
    x, options = torch.randn(4, 2, 5), {"depth": 1, "filter_size": 3, "head": "pool", "w_std": 1.5, "b_std": 0.5}
    outputs = ntk.finite_conv((2, 5), width=1000, outputs=4000, **options)(x)
    limit = ntk.conv(x, **options).nngp
    assert (outputs @ outputs.T / 4000 - limit).norm() < 0.1 * limit.norm()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolution_is_torchs_with_same_padding():
    x = torch.randn(3, 2, 5, 4)
    model = ntk.finite_conv(x.shape[1:], width=6, depth=1, filter_size=(3, 2), head="pool", w_std=2, b_std=0.5)
    weight, bias, readout, offset = model.parameters()
    hidden = F.conv2d(x, 2 * weight.reshape(6, 2, 3, 2) / 12**0.5, 0.5 * bias, padding="same").relu()
    assert_close(model(x), F.linear(hidden.mean((2, 3)), 2 * readout / 6**0.5, 0.5 * offset))


def test_refusals():
    with pytest.raises(LPKError, match="Lower the width"):
        ntk.finite_mlp(3, width=10**7, depth=2)
    with pytest.raises(LPKError, match=r"samples of shape \(3,\)"):
        ntk.finite_mlp(3, width=4, depth=1)(torch.ones(2, 4))
    with pytest.raises(LPKError, match="channels"):
        ntk.finite_conv((3,), width=4, depth=1, filter_size=3, head="pool")
