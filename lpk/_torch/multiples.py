"""Sums of multiples of tensors by parameter name, in a few calls for all parameters together."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def multiples(vectors: Mapping[str, Tensor], factors: Mapping[str, float | Tensor]) -> dict[str, Tensor]:
    """Return each of the `vectors` that has one of the `factors` times that factor, in memory of its own."""
    found: dict[str, Tensor] = {}
    by_tensor = {name: own for name, own in factors.items() if name in vectors and isinstance(own, Tensor)}
    by_number: dict[str, Any] = {name: factors[name] for name in factors if name in vectors and name not in by_tensor}
    for kind in (by_tensor, by_number):
        if kind:
            found.update(zip(kind, torch._foreach_mul([vectors[name] for name in kind], [*kind.values()]), strict=True))
    return found


def add_multiples(
    sums: dict[str, Tensor],
    vectors: Mapping[str, Tensor],
    factors: Mapping[str, float],
    diagonals: Mapping[str, Tensor] | None = None,
) -> None:
    """Add to `sums`, in place, each of the `vectors` that has one of the `factors`, times that and any diagonal."""
    diagonals, new = diagonals or {}, {name: factors[name] for name in factors if name in vectors and name not in sums}
    alike: dict[tuple[float, bool], list[str]] = defaultdict(list)
    for name in factors:
        if name in vectors and name in sums:
            alike[factors[name], name in diagonals] += [name]
    for (factor, has_diagonal), names in alike.items():
        targets, sources = [sums[name] for name in names], [vectors[name] for name in names]
        if has_diagonal:
            torch._foreach_addcmul_(targets, sources, [diagonals[name] for name in names], factor)
        else:
            torch._foreach_add_(targets, sources, alpha=factor)
    if new:
        sums |= multiples(vectors, new)
        if names := [name for name in new if name in diagonals]:
            torch._foreach_mul_([sums[name] for name in names], [diagonals[name] for name in names])


def interpolated(start: Mapping[str, Tensor], end: Mapping[str, Tensor], fraction: float) -> dict[str, Tensor]:
    """Return the tensors at a `fraction` of the straight line from `start` to `end`, for each name in `end`."""
    return dict(zip(end, torch._foreach_lerp([start[name] for name in end], [*end.values()], fraction), strict=True))
