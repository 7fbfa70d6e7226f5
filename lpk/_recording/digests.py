"""A few numbers that stand for large tensors, so that a recording can say how a step came out without holding it."""

import functools
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from lpk._weights import Weights

DIGEST_LENGTH, _SIGNS = 32, 2**12


@functools.cache
def _signs(device: torch.device) -> Tensor:
    """Fixed signs, from a formula, since a generator's numbers may change with torch's version."""
    return ((torch.arange(_SIGNS, device="cpu") ** 2 * 2654435761 >> 17 & 1) * 2 - 1).to(device, torch.float32)


def _sums(vector: Tensor) -> Tensor:
    rows = F.pad(vector.float(), (0, -len(vector) % DIGEST_LENGTH)).view(-1, DIGEST_LENGTH)
    signs, whole = _signs(vector.device), len(rows) - len(rows) % _SIGNS
    repeated = signs @ rows[:whole].view(-1, _SIGNS, DIGEST_LENGTH)
    return repeated.sum(0) + signs[: len(rows) - whole] @ rows[whole:]


def digest(tensors: Iterable[Tensor]) -> Tensor:
    """Sums of the elements under fixed signs. It is linear, and two digests differ about as much as the tensors do."""
    return _sums(torch.cat([tensor.detach().to_dense().flatten() for tensor in tensors])).cpu()


def buffer_digests(buffers: Weights) -> dict[str, Tensor]:
    """A digest of each buffer's finite values. Infinities are usual there, as in masks and running extremes."""

    def values(buffer: Tensor) -> Tensor:
        dense = buffer if buffer.layout is torch.strided else buffer.to_sparse_coo().coalesce().values()
        return dense.detach().real.flatten().float().nan_to_num(0.0, 0.0, 0.0)

    sums = [_sums(values(buffer)) for buffer in buffers.values()]
    return dict(zip(buffers, torch.stack([own.to(sums[0].device) for own in sums]).cpu(), strict=True)) if sums else {}


def digests_without_caches(buffers: Weights, earlier: Weights) -> dict[str, Tensor]:
    """`buffer_digests` of those that were there `earlier` in one shape: any pass may make or grow a cache."""
    return buffer_digests({n: own for n, own in buffers.items() if n in earlier and own.shape == earlier[n].shape})
