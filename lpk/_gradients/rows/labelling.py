"""Asking autograd which sample each row of a tensor belongs to.

With a weight on each sample's loss, a row's gradient is scaled by its owner's weight, so the ratio to the plain
gradient names the owner. The weights are powers of two, which scale without rounding, and each pass gives one digit.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lpk._gradients.rows.layouts import NO_OWNER, Blocks, Labelled, Rows
from lpk._weights import rounding_tolerance, working_dtype


def labelled_rows(
    plain: Sequence[Tensor], weighted: Callable[[Tensor], Sequence[Tensor]], size: int, narrow_range: bool
) -> list[Rows | None]:
    """Return the `Rows` of each of some tensors, or None for a tensor in which a row has several owners.

    `plain` are the tensors' gradients, and `weighted(weights)` gives those under weights for `size` > 1 losses.
    `narrow_range` says that float16 is on the way, where large weights would overflow.
    """
    base = 4 if narrow_range else 32
    samples, place_value = torch.arange(size, device="cpu"), 1
    owners = {number: grad.new_zeros((), dtype=torch.long) for number, grad in enumerate(plain)}  # unless mixed
    while place_value < size:
        grads = weighted(2.0 ** (samples // place_value % base))
        for number, lower in list(owners.items()):
            if (digits := _digits(plain[number], grads[number], base)) is None:
                del owners[number]
            else:
                unowned = (lower == NO_OWNER) | (digits == NO_OWNER)
                owners[number] = (lower + place_value * digits).masked_fill(unowned, NO_OWNER)
        place_value *= base
    return [_simplest_rows(owners[n], grad.shape, size) if n in owners else None for n, grad in enumerate(plain)]


def _digits(plain: Tensor, weighted: Tensor, base: int) -> Tensor | None:
    """Return the exponent that scaled each row, or NO_OWNER where it has no gradient; broadcastable to `plain`.

    A row is a line along the last axis or, where samples share those, one element. If neither fits, return None.
    """
    limits = torch.finfo(plain.dtype)
    tolerance, underflow = 4 * rounding_tolerance(limits.eps), limits.tiny * limits.eps
    widened = (grad.to(working_dtype(grad.dtype)) for grad in (plain, weighted))
    plain, weighted = (grad if grad.sum().isfinite() else grad.nan_to_num(0, 0, 0) for grad in widened)
    for largest in (_largest_in_row, Tensor.abs):
        plain_size, weighted_size = largest(plain), largest(weighted)
        owned = plain_size > 16 * underflow
        exponents = torch.where(owned, weighted_size / plain_size, 1.0).log2().round().clamp(0, base - 1)
        factors = exponents.exp2()
        misfit = largest(torch.addcmul(weighted, plain, factors, value=-1))
        # A row whose plain gradient cancels exactly, and whose weighted one does not, has several owners too.
        allowed = torch.where(owned, tolerance * weighted_size + 4 * underflow * factors, underflow * 2.0 ** (base + 5))
        if (misfit <= allowed).all():
            return exponents.long().masked_fill(~owned, NO_OWNER)
    return None


def _largest_in_row(grad: Tensor) -> Tensor:
    """Return the largest absolute value along the last axis, without a temporary of the gradient's size."""
    return torch.maximum(grad.amax(-1, keepdim=True), -grad.amin(-1, keepdim=True))


def _simplest_rows(owners: Tensor, shape: torch.Size, size: int) -> Rows | None:
    """Return `owners` as `Rows`, with as few axes as tell the samples apart, and as blocks if that is what they are."""
    if owners.max() >= size:
        return None
    while owners.ndim:
        owner = owners.amax(-1, keepdim=True)
        same = owners == owner
        if not (same | (owners == NO_OWNER) if owners.ndim > 1 else same).all():
            break
        owners = owner[..., 0]
    flat = owners.flatten()
    run = int((flat != 0).long().argmax()) or 1
    if torch.equal(flat, torch.arange(len(flat), device=flat.device) // run % size):
        stride = run * math.prod(shape[owners.ndim :])
        if (blocks := Blocks.at(shape, stride, size)) is not None:
            return blocks
    return Labelled(owners, size)
