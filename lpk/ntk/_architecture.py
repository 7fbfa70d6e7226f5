"""One checked description of a network, shared by its finite form and its infinite-width limit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral

from lpk._errors import LPKError, require_choice, require_count, require_positive
from lpk.ntk._activations import Activation
from lpk.ntk._inputs import require_non_negative

Pooling = Mapping[int, int | Sequence[int]]


@dataclass(frozen=True)
class Layer:
    """A convolution, the activation, then the mean over the spatial axes in `pooled`.

    A pooled axis stays, with length 1 and filter size 1. With no spatial axes the layer is dense.
    """

    filter_size: tuple[int, ...]
    pooled: frozenset[int]


@dataclass(frozen=True)
class Architecture:
    """Hidden layers, then flattening and a dense readout. A pooling head is the last layer pooling every axis."""

    layers: tuple[Layer, ...]
    activation: Activation
    w_std: float
    b_std: float
    frozen_readout: bool

    def __post_init__(self) -> None:
        require_positive("w_std", self.w_std)
        require_non_negative("b_std", self.b_std)


def dense_layers(depth: int) -> tuple[Layer, ...]:
    require_count("depth", depth)
    return (Layer((), frozenset()),) * depth


def conv_layers(
    axes: int, depth: int, filter_size: int | Sequence[int], head: str, pool_after: Pooling | None
) -> tuple[Layer, ...]:
    require_count("depth", depth)
    require_choice("head", head, ("flatten", "pool"))
    sizes = list(filter_size) if isinstance(filter_size, Sequence) else [filter_size] * axes
    if len(sizes) != axes:
        raise LPKError(f"filter_size={filter_size!r} does not fit {axes} spatial axes; pass one size, or one an axis.")
    for size in sizes:
        require_count("filter_size", size)
    pooling = _pooled_axes(axes, depth, {} if pool_after is None else pool_after)
    if head == "pool":
        pooling[depth] = frozenset(range(axes))
    layers = []
    for number in range(1, depth + 1):
        pooled = pooling.get(number, frozenset())
        layers.append(Layer(tuple(map(int, sizes)), pooled))
        sizes = [1 if axis in pooled else size for axis, size in enumerate(sizes)]
    return tuple(layers)


def _pooled_axes(axes: int, depth: int, pool_after: Pooling) -> dict[int, frozenset[int]]:
    if not isinstance(pool_after, Mapping):
        raise LPKError(f"pool_after={pool_after!r} must map layers to spatial axes; pass, say, {{1: [0]}}.")
    pooling: dict[int, frozenset[int]] = {}
    for number, named in pool_after.items():
        if not isinstance(number, Integral) or not 1 <= number <= depth:
            raise LPKError(f"pool_after names layer {number!r}; choose hidden layers from 1 to {depth}.")
        chosen = list(named) if isinstance(named, Sequence) else [named]
        if not all(isinstance(axis, Integral) and -axes <= axis < axes for axis in chosen):
            raise LPKError(f"pool_after names axes {named!r}; choose spatial axes from 0 to {axes - 1}.")
        pooling[int(number)] = frozenset(int(axis) % axes for axis in chosen)
    return pooling
