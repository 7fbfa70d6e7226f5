"""Closed forms for each sample's gradient with respect to one argument of one torch function.

A rule takes the call's arguments, the gradient of its output and the samples' place in that output. It returns
None for a call outside its reach, which then takes the general path.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lpk import _torch
from lpk._gradients.forms.terms import Factors, Stack, Term
from lpk._gradients.layers.convolution import convolution_weight, transposed_convolution_weight
from lpk._gradients.layers.lookups import bag_weight, embedding_weight, indexed_table
from lpk._gradients.rows.layouts import Rows, by_sample

Arguments = Mapping[str, Any]
Rule = Callable[[Arguments, Tensor, Rows], Term | None]


def _outer(left: Tensor, right: Tensor, rows: Rows) -> Term | None:
    if left.ndim != right.ndim or not rows.before(left.ndim - 1):
        return None
    left, right = (rows.positions(factor.to_dense(), factor.shape[-1]) for factor in (left, right))
    return Factors(left, right, left.shape[-1])


def _linear_weight(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
    return _outer(grad, arguments["input"], rows)


def _right_matrix(data: str, matrix: str) -> Rule:
    def rule(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
        if arguments[matrix].ndim == 1:
            return _outer(arguments[data], grad[..., None], rows)
        if arguments[matrix].ndim == 2:
            return _outer(arguments[data], grad if "alpha" not in arguments else grad * arguments["alpha"], rows)
        if not arguments[data].shape[:-2] == arguments[matrix].shape[:-2] == grad.shape[:1]:
            return None
        ends = [grad.shape[1] * (number + 1) for number in range(len(grad))]
        return _stacked_outer(arguments[data], grad, rows, ends)

    return rule


def _stacked_outer(left: Tensor, right: Tensor, rows: Rows, ends: list[int]) -> Term | None:
    """For a stack of matrices, each of which got the rows up to its entry of `ends`."""
    if not rows.before(right.ndim - 1) or not ends[-1]:
        return None
    places, left, right = rows.places(right.shape[:-1]).flatten(), left.flatten(0, -2), right.flatten(0, -2)
    slices: list[list[Term]] = []
    for own in itertools.starmap(slice, itertools.pairwise([0, *ends])):
        factors = by_sample(places[own], rows.size, left[own], right[own]) if own.stop > own.start else None
        slices.append([] if factors is None else [Factors(factors[0], factors[1], left.shape[1])])
    return Stack(slices)


def _grouped_matrices(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
    if (arguments["input"].ndim, arguments["mat2"].ndim) != (2, 3) or arguments.get("offs") is None:
        return None
    return _stacked_outer(arguments["input"], grad, rows, arguments["offs"].tolist())


def _reduce(grad: Tensor, shape: tuple[int, ...], rows: Rows) -> Term | None:
    """Sum `grad` over the axes along which a tensor of `shape` was broadcast, keeping samples apart."""
    return rows.sums(grad, (1,) * (grad.ndim - len(shape)) + tuple(shape))


def _added(name: str, coefficient: str = "", sign: int = 1) -> Rule:
    def rule(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
        term, factor = _reduce(grad, arguments[name].shape, rows), sign * arguments.get(coefficient, 1)
        return term if term is None or factor == 1 else term.scaled(grad.new_full((len(term),), factor))

    return rule


def _multiplied(name: str, by: str) -> Rule:
    return lambda arguments, grad, rows: _reduce(grad * arguments[by], arguments[name].shape, rows)


def _per_channel(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
    if grad.shape[1:2] != (arguments["bias"] if arguments.get("bias") is not None else arguments["weight"]).shape:
        return None
    return _reduce(grad, (grad.shape[1],) + (1,) * (grad.ndim - 2), rows)


def _layer_norm_weight(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
    shape = arguments["weight"].shape
    return _reduce(F.layer_norm(arguments["input"], shape, eps=arguments.get("eps", 1e-5)).mul_(grad), shape, rows)


def _rms_norm_weight(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
    shape = arguments["weight"].shape
    return _reduce(F.rms_norm(arguments["input"], shape, eps=arguments.get("eps")) * grad, shape, rows)


def _group_norm_weight(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
    normal = F.group_norm(arguments["input"], arguments["num_groups"], eps=arguments.get("eps", 1e-5))
    return _per_channel(arguments, normal.mul_(grad), rows)


def _statistics_norm_weight(normalize: Callable[..., Tensor], own_statistics: str) -> Rule:
    def rule(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
        own = arguments[own_statistics]
        mean, variance = (None if own else arguments[name] for name in ("running_mean", "running_var"))
        normal = normalize(arguments["input"], mean, variance, None, None, own, 0.0, arguments["eps"])
        return _per_channel(arguments, normal.mul_(grad), rows)

    return rule


def _repeated(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
    shape = arguments["input"].shape
    tiled = any(length not in (1, full) for length, full in zip(reversed(shape), reversed(grad.shape), strict=False))
    return None if tiled or math.prod(shape) == 0 else _reduce(grad, shape, rows)


@dataclass(frozen=True)
class Rules:
    """The names of a function's positional arguments, and a rule for each that may be a parameter."""

    positional: tuple[str, ...]
    by_argument: Mapping[str, Rule]


RULES: dict[Any, Rules] = {}


def _register(functions: list[Any], positional: str, **by_argument: Rule) -> None:
    RULES.update(dict.fromkeys(functions, Rules(tuple(positional.split()), by_argument)))


def spellings(*names: str) -> list[Any]:
    return [getattr(owner, name) for name in names for owner in (torch, Tensor) if hasattr(owner, name)]


# Functions that can put a parameter on every row of a batch without touching any data.
BROADCASTS = spellings("expand", "expand_as", "broadcast_to", "repeat", "tile")

_register([F.linear], "input weight bias", weight=_linear_weight, bias=_added("bias"))
_register(spellings("addmm"), "input mat1 mat2", mat2=_right_matrix("mat1", "mat2"), input=_added("input", "beta"))
_register(spellings("matmul", "__matmul__", "mm", "mv"), "input other", other=_right_matrix("input", "other"))
_register(spellings("bmm"), "input mat2", mat2=_right_matrix("input", "mat2"))
_register(_torch.GROUPED_PRODUCTS, "input mat2 offs", mat2=_grouped_matrices)
_register(
    [F.conv1d, F.conv2d, F.conv3d],
    "input weight bias stride padding dilation groups",
    weight=convolution_weight,
    bias=_per_channel,
)
_register(
    [F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d],
    "input weight bias stride padding output_padding groups dilation",
    weight=transposed_convolution_weight,
    bias=_per_channel,
)
_register([F.embedding], "input weight padding_idx max_norm norm_type scale_grad_by_freq", weight=embedding_weight)
_register(
    [F.embedding_bag],
    "input weight offsets max_norm norm_type scale_grad_by_freq mode sparse per_sample_weights include_last_offset "
    "padding_idx",
    weight=bag_weight,
)
_register([Tensor.__getitem__], "input index", input=indexed_table)
_register([F.layer_norm], "input normalized_shape weight bias eps", weight=_layer_norm_weight, bias=_added("bias"))
_register([F.rms_norm], "input normalized_shape weight eps", weight=_rms_norm_weight)
_register([F.group_norm], "input num_groups weight bias eps", weight=_group_norm_weight, bias=_per_channel)
_register(
    [F.batch_norm],
    "input running_mean running_var weight bias training momentum eps",
    weight=_statistics_norm_weight(F.batch_norm, "training"),
    bias=_per_channel,
)
_register(
    [F.instance_norm],
    "input running_mean running_var weight bias use_input_stats momentum eps",
    weight=_statistics_norm_weight(F.instance_norm, "use_input_stats"),
    bias=_per_channel,
)
_register(
    spellings("add", "add_", "__add__", "__radd__", "__iadd__"),
    "input other",
    input=_added("input"),
    other=_added("other", "alpha"),
)
_register(
    spellings("sub", "sub_", "__sub__", "__isub__"),
    "input other",
    input=_added("input"),
    other=_added("other", "alpha", sign=-1),
)
_register(
    spellings("mul", "__mul__", "__rmul__"),
    "input other",
    input=_multiplied("input", "other"),
    other=_multiplied("other", "input"),
)
_register(BROADCASTS, "input", input=_repeated)

MATRIX_PRODUCTS = frozenset([F.linear, *spellings("addmm", "matmul", "__matmul__", "mm", "mv")])
ELEMENTWISE = frozenset(
    [
        *spellings("add", "add_", "__add__", "__radd__", "__iadd__", "sub", "sub_", "__sub__", "__isub__"),
        *spellings("mul", "__mul__", "__rmul__", "div", "__truediv__"),
        *BROADCASTS,
    ]
)
# Functions for which a line along the last axis of the output is one token's.
FEATURES_LAST = MATRIX_PRODUCTS | ELEMENTWISE | {F.embedding, F.layer_norm, F.rms_norm}
