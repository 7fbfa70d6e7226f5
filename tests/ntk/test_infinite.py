import itertools
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from lpk import LPKError, ntk
from lpk.ntk import _infinite

REFERENCE = dict(np.load(Path(__file__).parents[1] / "data" / "wide.npz"))
SCALES = {"w_std": 1.5, "b_std": 0.1}
CONV = {"depth": 2, "filter_size": 3, **SCALES}


@pytest.mark.parametrize("name", [name for name in REFERENCE if name.endswith(("_nngp", "_ntk"))])
def test_matches_neural_tangents(name):
    family, first, second, kind = name.split("_")
    if family == "mlp":
        kernels = ntk.mlp(REFERENCE["vectors"], depth=int(second), activation=first, **SCALES)
    else:
        kernels = ntk.conv(REFERENCE[f"grids_{first}"], head=second, **CONV)
    assert_close(getattr(kernels, kind), torch.from_numpy(REFERENCE[name]), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("name", "function"), [("erf", torch.erf), ("gelu", torch.nn.GELU())])
def test_quadrature_matches_neural_tangents_in_inference_mode(name, function):
    with torch.inference_mode():
        kernels = ntk.mlp(REFERENCE["vectors"], depth=3, activation=function, **SCALES)
    assert_close(kernels.ntk, torch.from_numpy(REFERENCE[f"mlp_{name}_3_ntk"]), rtol=0, atol=1e-9)


def test_quadrature_across_a_kink_improves_with_nodes():
    def error(nodes):
        kernels = ntk.conv(REFERENCE["grids_1d"], head="pool", activation=torch.nn.ReLU(True), nodes=nodes, **CONV)
        return np.abs(kernels.nngp.numpy() / REFERENCE["conv_1d_pool_nngp"] - 1).max()

    assert error(256) < error(32) / 4 < 0.05


def slow_conv(x, sizes, depth, pool_after, head, w_std, b_std):
    """The erf recursion on one matrix over all (sample, position) pairs, with shifts and means as matrices."""
    cells = list(itertools.product(range(len(x)), *map(range, x.shape[2:])))
    flat = x.movedim(1, -1).reshape(len(cells), -1)
    nngp, tangent, sizes = flat @ flat.T / x.shape[1], torch.zeros(len(cells), len(cells)).double(), list(sizes)

    def matrix(rows, keys):
        return torch.tensor([[row == key for key in keys] for row in rows]).double()

    for layer in range(1, depth + 1):
        offsets = itertools.product([0], *(range(-((size - 1) // 2), size // 2 + 1) for size in sizes))
        shifts = [matrix([tuple(np.add(cell, offset)) for cell in cells], cells) for offset in offsets]
        nngp = w_std**2 * sum(s @ nngp @ s.T for s in shifts) / len(shifts) + b_std**2
        tangent = w_std**2 * sum(s @ tangent @ s.T for s in shifts) / len(shifts) + nngp
        scale = torch.outer(1 + 2 * nngp.diag(), 1 + 2 * nngp.diag())
        tangent = tangent * 4 / math.pi / (scale - 4 * nngp**2).sqrt()
        nngp = 2 / math.pi * torch.asin(2 * nngp / scale.sqrt())
        axes = range(len(sizes)) if layer == depth and head == "pool" else pool_after.get(layer, [])
        keys = [tuple(0 if i - 1 in axes else value for i, value in enumerate(cell)) for cell in cells]
        cells, sizes = sorted(set(keys)), [1 if axis in axes else size for axis, size in enumerate(sizes)]
        mean = F.normalize(matrix(cells, keys), p=1)
        nngp, tangent = mean @ nngp @ mean.T, mean @ tangent @ mean.T
    nngp, tangent = (
        k.reshape(len(x), -1, len(x), len(k) // len(x)).diagonal(0, 1, 3).mean(-1) for k in (nngp, tangent)
    )
    return w_std**2 * nngp + b_std**2, w_std**2 * tangent


@pytest.mark.parametrize("axes", [1, 2, 3, 4])
@given(data=st.data())
def test_any_pooling_matches_the_slow_recursion(axes, data):
    lengths = data.draw(st.tuples(*[st.integers(1, 4 if axes < 3 else 2)] * axes))
    sizes = data.draw(st.tuples(*[st.integers(1, 6 if axes < 3 else 2)] * axes))
    pool_after = data.draw(st.dictionaries(st.integers(1, 3), st.lists(st.integers(0, axes - 1), max_size=2)))
    head = data.draw(st.sampled_from(["flatten", "pool"]))
    x = torch.randn(3, 2, *lengths, dtype=torch.float64)
    nngp, hidden = slow_conv(x, sizes, 3, pool_after, head, **SCALES)
    options = {"depth": 3, "filter_size": sizes, "head": head, "pool_after": pool_after, "activation": "erf", **SCALES}
    whole = ntk.conv(x, **options)
    assert_close(whole.nngp, nngp)
    assert_close(whole.ntk, hidden + nngp)
    assert_close(ntk.conv(x[:1], x[1:], frozen_readout=True, **options).ntk, hidden[:1, 1:])


@pytest.mark.parametrize("budget", [8_000, 30_000, 60_000])
def test_small_budgets_split_the_work_and_keep_the_result(budget, monkeypatch):
    blocks, compute = [], _infinite.block_kernels
    monkeypatch.setattr(_infinite, "block_kernels", lambda net, a, b: blocks.append(len(a)) or compute(net, a, b))
    x, expected = REFERENCE["grids_1d"], torch.from_numpy(REFERENCE["conv_1d_pool_ntk"])
    assert_close(ntk.conv(x, head="pool", memory_budget=budget, **CONV).ntk, expected)
    assert_close(ntk.conv(x[1:], x, head="pool", memory_budget=budget, **CONV).ntk, expected[1:])
    assert max(blocks) < 4


def test_flattening_fits_a_budget_that_pooling_exceeds():
    x = torch.randn(2, 1, 40, 40)
    assert ntk.conv(x, head="flatten", memory_budget=2**20, **CONV).ntk.shape == (2, 2)
    with pytest.raises(LPKError, match="memory_budget is 1.0 MiB"):
        ntk.conv(x, head="pool", memory_budget=2**20, **CONV)


@pytest.mark.parametrize("activation", ["relu", "erf", "gelu", torch.tanh])
def test_duplicate_and_zero_inputs(activation):
    x = torch.randn(4, 2, 3)
    x[1], x[2] = x[0], 0
    options = {"depth": 3, "activation": activation}
    for kernels in (ntk.mlp(x.flatten(1), **options), ntk.conv(x, filter_size=3, head="pool", **options)):
        assert kernels.ntk.isfinite().all() and kernels.nngp.isfinite().all()
        assert_close(kernels.ntk[0], kernels.ntk[1])
        assert_close(kernels.ntk[2], torch.zeros(4))


def test_float32_and_reversed_arrays_keep_their_digits():
    kernel = ntk.mlp(REFERENCE["vectors"].astype("float32")[::-1], depth=3, **SCALES).ntk
    assert_close(kernel, torch.from_numpy(REFERENCE["mlp_relu_3_ntk"]).float().flip(0, 1))


@pytest.mark.parametrize("progress", [True, False])
def test_progress(progress, monkeypatch, capsys):
    monkeypatch.setattr(_infinite, "_PROGRESS_DELAY_SECONDS", 0)
    ntk.mlp(torch.randn(3, 2), depth=1, progress=progress)
    assert ("/9" in capsys.readouterr().err) == progress


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x1": torch.ones(3, 2)}, "spatial axis"),
        ({"x1": torch.ones(0, 2, 4)}, "empty"),
        ({"x1": "images"}, "array of numbers"),
        ({"x1": torch.full((1, 2, 4), math.nan)}, "NaN"),
        ({"x1": torch.ones(3_000_000, 1, 1)}, "this machine has"),
        ({"x1": torch.ones(1, 1, 2000, 2000)}, "this machine has"),
        ({"x2": torch.ones(3, 2, 5)}, "cannot be paired"),
        ({"activation": "swish"}, "'relu', 'erf', 'gelu'"),
        ({"activation": np.tanh}, "differentiable torch function"),
        ({"activation": torch.nn.Softmax(-1)}, "elementwise"),
        ({"activation": torch.nn.PReLU()}, "has parameters"),
        ({"head": "max"}, "'flatten', 'pool'"),
        ({"depth": 0}, "depth=0"),
        ({"b_std": -1}, "b_std=-1"),
        ({"w_std": 1e30}, "not finite"),
        ({"filter_size": (3, 3)}, "1 spatial axes"),
        ({"pool_after": {3: [0]}}, "from 1 to 2"),
        ({"pool_after": {1: [1]}}, "from 0 to 0"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(LPKError, match=message):
        ntk.conv(**{"x1": torch.ones(3, 2, 4), "head": "pool", **CONV, **change})
