"""Asking autograd which sample each row of a tensor belongs to.

With a weight on each sample's loss, a row's gradient is scaled by its owner's weight, so the ratio to the plain
gradient names the owner. The weights are powers of two, which scale without rounding, and each pass gives one digit.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lpk._gradients.rows.graph import Graph
from lpk._gradients.rows.layouts import NO_OWNER, Blocks, Labelled, Rows
from lpk._gradients.rows.outputs import TracedOutput
from lpk._weights import rounding_tolerance, working_dtype


def followers(graph: Graph, outputs: Sequence[TracedOutput]) -> dict[TracedOutput, TracedOutput]:
    """Pair each of the `outputs` with a later one, if `graph` proves that each row leads only to the same row there.

    Rows are counted along the first axis. Labels of the later output then serve both, and autograd can stop there.
    Only the latest output with each number of rows is tried, since each try walks the graph.
    """
    order = {node: number for number, node in enumerate(graph.inputs)}
    by_count: dict[int, list[TracedOutput]] = {}
    for output in sorted(outputs, key=lambda output: order[output.edge.node]):
        by_count.setdefault(output.shape[0] if output.shape else 1, []).append(output)
    found: dict[TracedOutput, TracedOutput] = {}
    for count, (leader, *others) in by_count.items():
        if others and count > 1:
            behind = Graph([leader.edge.node])
            ways_in = [edge for node, edges in graph.inputs.items() if node not in behind.inputs for edge in edges]
            strides = behind.strides(dict.fromkeys(ways_in) | {leader.edge[:2]: leader.shape[1:].numel()}, count)
            found |= {other: leader for other in others if strides.get(other.edge[:2]) == other.shape[1:].numel()}
    return found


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
    measured = [_Sizes.of(grad) for grad in plain]
    while place_value < size:
        grads = weighted(2.0 ** (samples // place_value % base))
        for number, lower in list(owners.items()):
            if (digits := _digits(measured[number], _Sizes.of(grads[number]), base)) is None:
                del owners[number]
            else:
                unowned = (lower == NO_OWNER) | (digits == NO_OWNER)
                owners[number] = (lower + place_value * digits).masked_fill(unowned, NO_OWNER)
        place_value *= base
    return [_simplest_rows(owners[n], grad.shape, size) if n in owners else None for n, grad in enumerate(plain)]


class _Sizes(NamedTuple):
    """A gradient with 0 for what is not finite, and the largest absolute value in each line along its last axis."""

    grad: Tensor
    largest: Tensor

    @staticmethod
    def of(grad: Tensor) -> "_Sizes":
        if not (largest := _largest_in_row(grad)).isfinite().all():
            largest = _largest_in_row(grad := grad.nan_to_num(0, 0, 0))
        return _Sizes(grad, largest)


def _digits(plain: _Sizes, weighted: _Sizes, base: int) -> Tensor | None:
    """Return the exponent that scaled each row, or NO_OWNER where it has no gradient; broadcastable to `plain`.

    A row is a line along the last axis or, where samples share those, one element. If neither fits, return None.
    """
    limits, dtype = torch.finfo(plain.grad.dtype), working_dtype(plain.grad.dtype)
    tolerance, underflow = 4 * rounding_tolerance(limits.eps), limits.tiny * limits.eps
    for by_line in (True, False):
        plain_size, weighted_size = (
            (own.largest if by_line else own.grad.abs()).to(dtype) for own in (plain, weighted)
        )
        owned = plain_size > 16 * underflow
        exponents = torch.where(owned, weighted_size / plain_size, 1.0).log2().round().clamp(0, base - 1)
        factors = exponents.exp2()
        misfit = torch.addcmul(weighted.grad.to(dtype), plain.grad.to(dtype), factors, value=-1).abs_()
        misfit = misfit.amax(-1, keepdim=True) if by_line else misfit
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
