"""The layer-by-layer recursion of the infinite-width kernels, on one block of samples.

A kernel has shape (pairs of samples..., *p, *q), with a p and a q axis for each spatial axis. Only an axis that will be
pooled needs all pairs of positions. Any other keeps p = q alone, along its p axis, and its q axis has length 1.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lpk.ntk._architecture import Architecture, Layer

# Upper counts of the float64 tensors alive at once: of a kernel's size, and of a quadrature table's.
_LIVE_KERNELS = 14
_LIVE_TABLES = 10


def _pooled_by(layers: Iterable[Layer]) -> frozenset[int]:
    return frozenset().union(*(layer.pooled for layer in layers))


def entries_per_pair(positions: Sequence[int], layers: Sequence[Layer]) -> int:
    return math.prod(positions) * math.prod(positions[axis] for axis in _pooled_by(layers))


def block_bytes(net: Architecture, sample_shape: Sequence[int], rows: int, columns: int) -> int:
    """An upper estimate of the working memory of `block_kernels`."""
    channels, *positions = sample_shape
    per_sample = math.prod(positions) * (3 * channels + len(net.layers) + _LIVE_TABLES * net.activation.nodes)
    per_pair = _LIVE_KERNELS * entries_per_pair(positions, net.layers)
    return 8 * (rows * columns * per_pair + (rows + columns) * per_sample)


def _as_q(values: Tensor, axes: int, paired: frozenset[int]) -> Tensor:
    """Turn values by position, (..., *p, *ones), into values by the second position of a kernel."""
    for axis in paired:
        values = values.transpose(axis - 2 * axes, axis - axes)
    return values


def _input_kernel(x1: Tensor, x2: Tensor, axes: int, paired: frozenset[int]) -> Tensor:
    """Mean products over channels, from inputs (i, j, channels, *positions) whose axes i and j broadcast."""
    left, right = (x.reshape(*x.shape, *[1] * axes) for x in (x1, x2))
    return torch.einsum("ijc...,ijc...->ij...", left, _as_q(right, axes, paired)) / x1.shape[2]


def _filter_mean(kernel: Tensor, filter_size: tuple[int, ...], paired: frozenset[int]) -> Tensor:
    """The mean over offsets a of K[p + a, q + a] with zero padding. A box filter separates, so go axis by axis."""
    axes = len(filter_size)
    for axis, size in enumerate(filter_size):
        dims = (axis - 2 * axes, axis - axes) if axis in paired else (axis - 2 * axes,)
        total = torch.zeros_like(kernel)
        for offset in range(-((size - 1) // 2), size // 2 + 1):
            overlap = kernel.shape[dims[0]] - abs(offset)
            if overlap <= 0:
                continue
            source, target = kernel, total
            for dim in dims:
                source = source.narrow(dim, max(offset, 0), overlap)
                target = target.narrow(dim, max(-offset, 0), overlap)
            target += source
        kernel = total.div_(size)
    return kernel


def _pool(kernel: Tensor, layer: Layer) -> Tensor:
    axes = len(layer.filter_size)
    dims = [axis - shift for axis in layer.pooled for shift in (2 * axes, axes)]
    return kernel.mean(dims, keepdim=True) if dims else kernel


def _variances(net: Architecture, x: Tensor) -> list[Tensor]:
    """The variance entering each activation, shape (samples, 1, *p, *ones)."""
    axes = x.ndim - 2
    paired = _pooled_by(net.layers[:-1])  # pooling after the last activation changes no variance that is used
    cov = _input_kernel(x[:, None], x[:, None], axes, paired)
    variances = []
    for layer in net.layers:
        var = cov = net.w_std**2 * _filter_mean(cov, layer.filter_size, paired) + net.b_std**2
        for axis in paired:
            var = var.diagonal(0, axis - 2 * axes, axis - axes).unsqueeze(-1)
            var = var.movedim((-2, -1), (axis - 2 * axes, axis - axes))
        var = var.clamp(min=0)
        variances.append(var)
        if len(variances) < len(net.layers):
            cov = _pool(net.activation.moments(var, _as_q(var, axes, paired), cov)[0], layer)
    return variances


def block_kernels(net: Architecture, x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    """The NNGP and NTK, each (n1, n2), of float64 inputs (n, channels, *positions)."""
    axes = x1.ndim - 2
    paired = _pooled_by(net.layers)
    variances = zip(_variances(net, x1), _variances(net, x2), strict=True)
    nngp = _input_kernel(x1[:, None], x2[None], axes, paired)
    ntk = torch.zeros_like(nngp)
    for layer, (var1, var2) in zip(net.layers, variances, strict=True):
        nngp = net.w_std**2 * _filter_mean(nngp, layer.filter_size, paired) + net.b_std**2
        ntk = net.w_std**2 * _filter_mean(ntk, layer.filter_size, paired) + nngp
        nngp, slopes = net.activation.moments(var1, _as_q(var2.transpose(0, 1), axes, paired), nngp)
        nngp, ntk = _pool(nngp, layer), _pool(ntk.mul_(slopes), layer)
    nngp, ntk = (net.w_std**2 * kernel.reshape(len(x1), len(x2), -1).mean(-1) for kernel in (nngp, ntk))
    nngp += net.b_std**2
    return nngp, ntk if net.frozen_readout else ntk + nngp
