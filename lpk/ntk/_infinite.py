"""Infinite-width kernels of dense and convolutional networks, assembled from blocks."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from lpk._errors import LPKError
from lpk._memory import Budget, format_bytes, require_memory
from lpk.ntk._activations import DEFAULT_NODES, Elementwise, resolve_activation
from lpk.ntk._architecture import Architecture, Pooling, conv_layers, dense_layers
from lpk.ntk._inputs import Array, as_sample_pair, result_dtype
from lpk.ntk._recursion import block_bytes, block_kernels, entries_per_pair

# The recursion is elementwise, so on a CPU it gains nothing from blocks that outgrow the cache.
_CPU_BLOCK_ENTRIES = 2**18
_PROGRESS_DELAY_SECONDS = 2.0


@dataclass(frozen=True)
class Kernels:
    """The kernels of one output, each (n1, n2): its covariance at initialization, and its tangent kernel."""

    nngp: Tensor
    ntk: Tensor


def mlp(
    x1: Array,
    x2: Array | None = None,
    *,
    depth: int,
    activation: str | Elementwise = "relu",
    w_std: float = 1.0,
    b_std: float = 0.0,
    frozen_readout: bool = False,
    nodes: int = DEFAULT_NODES,
    memory_budget: float | None = None,
    progress: bool = True,
) -> Kernels:
    """The kernels of an infinitely wide dense network whose layers are w_std·Wx/√fan_in + b_std·b.

    Args:
        x1, x2: shapes (n1, features) and (n2, features). Without `x2`, the kernels of `x1` with itself.
        depth: the number of hidden layers.
        activation: "relu", "erf" or "gelu" in closed form, or an elementwise torch function by quadrature.
        frozen_readout: leave the last layer's parameters out of the NTK.
        nodes: the size of the Gauss–Hermite rule. Raise it for kinks or large variances.
        memory_budget: bytes for working tensors, beside the result.
        progress: show a bar once the work has taken two seconds.
    """
    first, second = as_sample_pair(x1, x2)
    net = Architecture(dense_layers(depth), resolve_activation(activation, nodes), w_std, b_std, frozen_readout)
    return limit_kernels(net, first, second, memory_budget, progress)


def conv(
    x1: Array,
    x2: Array | None = None,
    *,
    depth: int,
    filter_size: int | Sequence[int],
    head: str,
    activation: str | Elementwise = "relu",
    w_std: float = 1.0,
    b_std: float = 0.0,
    pool_after: Pooling | None = None,
    frozen_readout: bool = False,
    nodes: int = DEFAULT_NODES,
    memory_budget: float | None = None,
    progress: bool = True,
) -> Kernels:
    """The kernels of a network of infinitely many channels, with stride 1 and zero "same" padding.

    Args:
        x1, x2: shapes (n1, channels, *positions) and (n2, channels, *positions), with any number of spatial axes.
        filter_size: one size, or one for each spatial axis.
        head: "flatten" or "pool" (the mean over positions), before the dense readout.
        pool_after: hidden layer, from 1, to the spatial axes averaged away after its activation. Axes keep their
            numbers in the input, from 0. Later layers convolve over the axes left, and are dense if none is.

    The other arguments are those of `mlp`. Time and memory grow with the square of each pooled axis's length.
    """
    first, second = as_sample_pair(x1, x2, spatial=True)
    layers = conv_layers(first.ndim - 2, depth, filter_size, head, pool_after)
    net = Architecture(layers, resolve_activation(activation, nodes), w_std, b_std, frozen_readout)
    return limit_kernels(net, first, second, memory_budget, progress)


def _samples_per_block(net: Architecture, x: Tensor, rows: int, columns: int, budget: int) -> int:
    """The side of the largest square block of the kernels that fits in `budget` bytes and, on a CPU, in its cache."""

    def cost(side: int) -> int:
        return block_bytes(net, x.shape[1:], min(side, rows), min(side, columns))

    remedy = "Use smaller samples, or pool over fewer axes."
    require_memory(cost(1), "The kernel of one pair of samples", remedy)
    if cost(1) > budget:
        raise LPKError(
            f"The kernel of one pair of samples needs {format_bytes(cost(1))}, and memory_budget is "
            f"{format_bytes(budget)}. Pass memory_budget={cost(1)} or more. Otherwise: {remedy.lower()}"
        )
    largest = max(rows, columns)
    if x.device.type == "cpu":
        largest = min(largest, max(1, math.isqrt(_CPU_BLOCK_ENTRIES // entries_per_pair(x.shape[2:], net.layers))))
    return bisect_right(range(1, largest + 1), budget, key=cost)


def limit_kernels(
    net: Architecture, x1: Tensor, x2: Tensor | None, memory_budget: float | None = None, progress: bool = True
) -> Kernels:
    """The kernels of checked inputs. Without `x2`, blocks below the diagonal are mirrored, not computed."""
    other = x1 if x2 is None else x2
    rows, columns, dtype = len(x1), len(other), result_dtype(x1, x2)
    require_memory(2 * rows * columns * dtype.itemsize, f"Two {rows} × {columns} kernels", "Pass fewer samples a call.")
    side = _samples_per_block(net, x1, rows, columns, Budget.of(memory_budget).total)
    kernels = torch.empty(2, rows, columns, dtype=dtype, device=x1.device)
    bar = tqdm(total=rows * columns, unit="pair", leave=False, delay=_PROGRESS_DELAY_SECONDS, disable=not progress)
    with bar:
        for row in range(0, rows, side):
            for column in range(row if x2 is None else 0, columns, side):
                down, across = slice(row, row + side), slice(column, column + side)
                # float64 throughout: near the diagonal ReLU's NTK has the square root of the rounding error.
                block = torch.stack(block_kernels(net, x1[down].double(), other[across].double()))
                if x2 is None and row == column:
                    block = (block + block.mT) / 2
                kernels[:, down, across] = block
                if not kernels[:, down, across].isfinite().all():
                    raise LPKError(f"The kernels are not finite in {dtype}; lower w_std, depth or the inputs' scale.")
                bar.update(block[0].numel())
                if x2 is None and row != column:
                    kernels[:, across, down] = block.mT
                    bar.update(block[0].numel())
    return Kernels(kernels[0], kernels[1])
