"""Proving from an autograd graph that samples lie in equal blocks, whatever the data.

A *stride* s says that element number e of a tensor belongs to sample (e // s) % size. The losses have stride 1. Each
kind of node that is known to keep samples apart gives its inputs' strides from its output's. At any other node, or one
that works along the samples' axis, the proof ends, and the rows beyond it have to be labelled.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lpk import _torch
from lpk._gradients.rows.layouts import Blocks

Edge = tuple[Any, int]  # a node, and the number of one of its outputs
Shape = Sequence[int]
# From a node, the samples' axis in its output, that output's shape, and an input's shape and number: the samples' axis
# in that input, or None.
AxisRule = Callable[["_Node", int, Shape, Shape, int], int | None]

# Kinds of node that move nothing, and may set an element's gradient to zero or make two of them cancel.
GATES = "Relu|Threshold|Clamp.*|Hardtanh|Maximum|Minimum|Abs|Pow|Softplus|(Log)?Sigmoid|Tanh|Sub|Multi.*MarginLoss"
LAYERS = "Mm|Addmm|Bmm|Baddbmm|Mv|Addmv|Linear|GroupedMm|Convolution"
# After these the elements keep their numbers, so the stride stays, even where no one axis shows it.
_RESHAPES = frozenset({"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Alias"})
# The arguments of a node's function that rules may go by.
_SETTINGS = "dim", "dim0", "dim1", "dims", "pad", "normalized_shape", "batch_first"
blocks_at = functools.lru_cache(2**12)(Blocks.at)


class Graph:
    """The autograd nodes that `roots` lead to. `inputs` has each with its input edges, before those edges' nodes."""

    def __init__(self, roots: Iterable[Any]) -> None:
        found = {root: root.next_functions for root in roots if root is not None}
        nodes, users = [*found], dict.fromkeys(found, 0)
        for node in nodes:  # the list grows meanwhile
            for earlier, _ in found[node]:
                if earlier in found:
                    users[earlier] += 1
                elif earlier is not None:
                    found[earlier], users[earlier] = earlier.next_functions, 1
                    nodes += [earlier]
        ready = [node for node in nodes if not users[node]]
        for node in ready:
            for earlier, _ in found[node]:
                if earlier is not None:
                    users[earlier] -= 1
                    ready += [] if users[earlier] else [earlier]
        self.inputs: dict[Any, tuple[Edge, ...]] = {node: found[node] for node in ready}

    def strides(self, known: Mapping[Edge, int | None], size: int) -> dict[Edge, int | None]:
        """Return the stride of each edge that the `known` ones lead to, or None where it is not proved."""
        found, outputs_used = dict(known), defaultdict[Any, set[int]](set)
        for node, output in known:
            outputs_used[node] |= {output}
        for node, inputs in self.inputs.items():
            for output in outputs_used[node]:
                stride, read = found[node, output], _settings_reader(node.__class__)
                own = (read(node), output, (*_torch.outputs_of(node)[output].shape,)) if read and stride else None
                for number, edge in enumerate(inputs):
                    if (earlier := edge[0]) is None or not self.inputs[earlier]:  # a parameter has no rows
                        continue
                    passed = stride if _kind(node.__class__) in _RESHAPES else None
                    if own is not None:
                        input_shape = (*_torch.outputs_of(earlier)[edge[1]].shape,)
                        passed = _input_stride(own, stride, size, input_shape, number)
                    outputs_used[earlier] |= {edge[1]}
                    found[edge] = passed if edge not in found or found[edge] == passed else None
        return found

    def dtypes(self) -> set[torch.dtype]:
        return {dtype for node in self.inputs for dtype in _torch.output_dtypes(node)}

    def nodes(self, kinds: str) -> list[Any]:
        """Return the nodes whose kind, such as "Mul" for `MulBackward0`, matches the pattern `kinds`."""
        return [node for node in self.inputs if re.fullmatch(kinds, _kind(node.__class__))]


@dataclass(frozen=True)
class _Node:
    """All that a rule may know of a node: its `kind`, and the `_SETTINGS` of its function that it has `saved`."""

    kind: str
    saved: dict[str, Any]

    def axes(self, setting: str, count: int) -> list[int]:
        return _torch.axes_named(self.saved.get(setting), count)


@functools.lru_cache(2**14)
def _input_stride(own: tuple[Any, int, Shape], stride: int, size: int, input_shape: Shape, number: int) -> int | None:
    """Return the stride of a node's input. `own` has the node's settings, and the number and the shape of its output.

    Nothing else goes into a proof, so one that has been made before is looked up.
    """
    (node_type, _, *settings), output, shape = own
    names, rule = _torch.saved_arguments(node_type, _SETTINGS)[0], _rule(node_type)
    node = _Node(_kind(node_type), dict(zip(names, settings, strict=True)))
    assert rule is not None
    if rule is _broadcast and shape == input_shape:
        return stride
    if (blocks := Blocks.at(shape, stride, size)) is None or blocks.axis is None:
        return None
    own_axis = blocks.axis
    if rule is _recurrent_stack and output and node.saved.get("batch_first"):
        own_axis = {0: 1, 1: 0}.get(own_axis, own_axis)  # a last state always has the sequences second
    axis = rule(node, own_axis, shape, input_shape, number)
    if axis is None or not 0 <= axis < len(input_shape) or input_shape[axis] != shape[blocks.axis]:
        return None
    return Blocks(size, axis, blocks.run).stride(input_shape) or None


def _broadcast(node: _Node, axis: int, shape: Shape, input_shape: Shape, number: int) -> int | None:
    return axis - len(shape) + len(input_shape)


def _transposed(node: _Node, axis: int, shape: Shape, input_shape: Shape, number: int) -> int | None:
    first, second = (node.axes(name, len(shape))[0] for name in ("dim0", "dim1"))
    return {first: second, second: first}.get(axis, axis)


def _along_axes(node: _Node, axis: int, shape: Shape, input_shape: Shape, number: int) -> int | None:
    """Follow the axis through a function of other axes, which it may drop, as `sum` does, or add, as `stack` does."""
    most = max(len(shape), len(input_shape))
    if not (worked_on := node.axes("dim", most) or node.axes("dims", most)):
        return None
    others = [other for other in range(most) if other not in worked_on]
    if len(input_shape) > len(shape):
        return others[axis]
    if axis in worked_on:
        return None
    return axis if len(input_shape) == len(shape) else others.index(axis)


def _padded(node: _Node, axis: int, shape: Shape, input_shape: Shape, number: int) -> int | None:
    first = 2 * (len(shape) - 1 - axis)
    return None if any(node.saved["pad"][first : first + 2]) else axis


def _first_axis(node: _Node, axis: int, shape: Shape, input_shape: Shape, number: int) -> int | None:
    return 0 if axis == 0 and number == 0 else None


def _layer_norm(node: _Node, axis: int, shape: Shape, input_shape: Shape, number: int) -> int | None:
    return axis if number == 0 and axis < len(shape) - len(node.saved["normalized_shape"]) else None


def _attention(node: _Node, axis: int, shape: Shape, input_shape: Shape, number: int) -> int | None:
    return 0 if axis == 0 and len(shape) == len(input_shape) == 4 else None


def _recurrent(node: _Node, axis: int, shape: Shape, input_shape: Shape, number: int) -> int | None:
    is_weight = 1 <= number <= 4  # the data comes before them, and the state after
    return len(input_shape) - 2 if axis == len(shape) - 2 and not is_weight else None


def _recurrent_stack(node: _Node, axis: int, shape: Shape, input_shape: Shape, number: int) -> int | None:
    """Follow the axis through all layers of a recurrent module. Inputs after the first are states, or weights."""
    if len(shape) != 3 or len(input_shape) != 3:  # a packed sequence, or a weight
        return None
    of_data = 0 if node.saved["batch_first"] else 1
    return None if axis != of_data else 1 if number else of_data


def _linear(node: _Node, axis: int, shape: Shape, input_shape: Shape, number: int) -> int | None:
    return axis if number == 0 and axis < len(shape) - 1 else None


def _image_wise(node: _Node, axis: int, shape: Shape, input_shape: Shape, number: int) -> int | None:
    image_axes = int(re.findall(r"(\d)D", node.kind)[0])
    return _first_axis(node, axis, shape, input_shape, number) if len(shape) > image_axes else None


def _product(node: _Node, axis: int, shape: Shape, input_shape: Shape, number: int, left: int = 0) -> int | None:
    """Follow the axis through a matrix product whose left factor is input number `left`; an earlier input is added."""
    if number < left:
        return _broadcast(node, axis, shape, input_shape, number)
    summed_over = len(input_shape) - (1 if number == left else 2)
    return axis if axis != summed_over and len(input_shape) > 1 else None


# By the pattern of a node's `_kind`. Nodes that torch tags as pointwise need no entry.
_RULES: dict[str, AxisRule] = {
    # BatchNorm's statistics count as constant: a sample's share is that of its rows.
    "Expand|ToCopy|Clone|.*Dropout|MaskedFill|PreluKernel|.*BatchNorm.*|LogSigmoid|Hardswish|Rrelu.*": _broadcast,
    "ThnnFused(Lstm|Gru)Cell": _broadcast,
    "MseLoss|SmoothL1Loss|HuberLoss|BinaryCrossEntropy.*": _broadcast,
    "Transpose": _transposed,
    "T": lambda node, axis, shape, *_: len(shape) - 1 - axis,
    "Permute": lambda node, axis, shape, *_: node.axes("dims", len(shape))[axis],
    "Slice": lambda node, axis, *_: axis,  # a slice that leaves the axis as long as it was leaves it alone
    "(Log|Safe)?Softmax|Cum(sum|prod)|(Unsafe)?Split.*|Cat|Stack|Select|Unbind|Flip|Roll|Glu|Sort|Topk": _along_axes,
    "Gather|IndexSelect|Sum|Mean|Prod|Amax|Amin|Max|Min|Logsumexp|Var|Std|Norm|LinalgVectorNorm": _along_axes,
    "ConstantPadNd": _padded,
    "Convolution|NativeGroupNorm|NllLoss(2D)?|Multi.*MarginLoss": _first_axis,
    r".*(Pool|Upsample\w+?|(Reflection|Replication)Pad)\dD.*": _image_wise,
    "NativeLayerNorm|FusedRmsNorm": _layer_norm,
    "ScaledDotProduct.*": _attention,
    "MkldnnRnnLayer": _recurrent,
    "CudnnRnn|MiopenRnn|LstmMps": _recurrent_stack,
    "Linear": _linear,
    "Mm|Bmm|Mv": _product,
    "Addmm|Baddbmm": functools.partial(_product, left=1),
}


@functools.cache
def _kind(node_type: type) -> str:
    """Return "Mul" for `MulBackward0`, and "" for a function written in Python, which may do anything."""
    name = node_type.__name__
    if issubclass(node_type, torch.autograd.function.BackwardCFunction) and name != "SyncBatchNormBackward":
        return ""
    return re.sub(r"Backward\d*$", "", name)


@functools.cache
def _settings_reader(node_type: type) -> Callable[[Any], Any] | None:
    """Return what reads the class and the `_SETTINGS` of such a node, or None if no rule needs them."""
    return _rule(node_type) and _torch.saved_arguments(node_type, _SETTINGS)[1]


@functools.cache
def _rule(node_type: type) -> AxisRule | None:
    kind = _kind(node_type)
    for pattern, rule in _RULES.items():
        if re.fullmatch(pattern, kind):
            return rule
    operator = getattr(torch.ops.aten, re.sub(r"(?<!^)(?=[A-Z])", "_", kind).lower(), None) if kind else None
    pointwise = operator and any(torch.Tag.pointwise in getattr(operator, name).tags for name in operator.overloads())
    return _broadcast if pointwise else None
