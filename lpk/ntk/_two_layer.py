"""Random two-layer networks aᵀσ(Wx)/√width: their kernels, and regression on their features."""

import math
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from lpk._errors import LPKError, require_count
from lpk._memory import require_memory
from lpk.ntk._activations import Elementwise, resolve_activation, standardized, values_and_slopes
from lpk.ntk._architecture import Architecture, dense_layers
from lpk.ntk._infinite import Kernels, limit_kernels
from lpk.ntk._inputs import Array, as_sample_pair, as_samples, require_non_negative, result_dtype
from lpk.ntk._losses import as_targets
from lpk.ntk._machines import fit_machine

# Fixed, so that the weights of a seed do not depend on the number of samples.
_UNITS_PER_DRAW = 512


def two_layer_kernels(
    x1: Array, x2: Array | None = None, *, width: int | None, activation: str | Elementwise = "relu", seed: int = 0
) -> Kernels:
    """The conjugate kernel σ(Wx)ᵀσ(Wx′)/width, as `.nngp`, and the NTK of one random network aᵀσ(Wx)/√width.

    W and a are standard Gaussian, and σ is `activation` shifted and scaled to mean 0 and variance 1. Rows of `x1`
    (n1, features) and `x2` (n2, features) should have norm near 1. Calls with one `seed` and `width` share their
    weights. `width=None` gives the kernels' expectations, which are also their limits.
    """
    first, second = as_sample_pair(x1, x2)
    sigma = standardized(resolve_activation(activation))
    dtype, features = result_dtype(first, second), first.shape[1]
    left = first.double()
    right = left if second is None else second.double()
    require_memory(32 * len(left) * len(right), f"Two {len(left)} × {len(right)} kernels", "Pass fewer samples a call.")
    if width is None:
        net = Architecture(dense_layers(1), sigma, w_std=1.0, b_std=0.0, frozen_readout=False)
        scale = math.sqrt(features)  # undoes the dense layer's 1/√fan_in
        limit = limit_kernels(net, left * scale, None if second is None else right * scale)
        return Kernels(limit.nngp.to(dtype), limit.ntk.to(dtype))
    require_count("width", width)
    if not isinstance(seed, Integral) or seed < 0:
        raise LPKError(f"seed={seed!r} cannot seed a generator; pass a whole number of at least 0.")
    # A stream of its own: data drawn from the same seed would otherwise reappear as weights, and spike the spectrum.
    generator = np.random.default_rng(np.random.SeedSequence(int(seed), spawn_key=tuple(b"lpk")))
    conjugate, sensitivity = left.new_zeros(2, len(left), len(right))
    for done in range(0, width, _UNITS_PER_DRAW):
        units = min(_UNITS_PER_DRAW, width - done)
        draw = torch.from_numpy(generator.standard_normal((units, features + 1))).to(left)
        weights, readout = draw[:, :-1].T, draw[:, -1]
        values1, slopes1 = values_and_slopes(sigma.function, left @ weights)
        values2, slopes2 = (values1, slopes1) if second is None else values_and_slopes(sigma.function, right @ weights)
        conjugate.addmm_(values1, values2.T, alpha=1 / width)
        sensitivity.addmm_(slopes1 * readout.square(), slopes2.T, alpha=1 / width)
    return Kernels(conjugate.to(dtype), sensitivity.mul_(left @ right.T).add_(conjugate).to(dtype))


def random_feature_regression(
    x: Array,
    y: Array,
    x_test: Array,
    *,
    width: int | None,
    activation: str | Elementwise = "relu",
    ridge: float = 0.0,
    seed: int = 0,
) -> Tensor:
    """Predictions, (m,) or (m, outputs), at `x_test` (m, features) of ridge regression on σ(Wx)/√width.

    The features are those of `two_layer_kernels`, and the objective is that of `fit_machine`. `width=None` gives
    the kernel regression that is their limit.
    """
    train, test = as_samples("x", x), as_samples("x_test", x_test)
    require_non_negative("ridge", ridge)
    dtype = result_dtype(train, test)
    train, test = train.double(), test.double()
    targets = as_targets(y, "square", len(train), train)
    cross = two_layer_kernels(test, train, width=width, activation=activation, seed=seed).nngp
    gram = two_layer_kernels(train, width=width, activation=activation, seed=seed).nngp
    return fit_machine(gram, targets, ridge=ridge).predict(cross).to(dtype)
