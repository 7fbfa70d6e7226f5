"""Rules for convolutions and transposed convolutions, in one to three dimensions."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import grad as gradient_functions

from lpk._gradients.forms.terms import CACHE_ELEMENTS, Dense, Factors, Term, is_better_factored, spans
from lpk._gradients.layers.registry import Arguments, per_channel, register
from lpk._gradients.rows.layouts import Rows

# Samples are taken a piece at a time, so that their patches and their gradients stay in the cache together.
_PIECE_ELEMENTS = CACHE_ELEMENTS // 4
# With this many input channels, the CPU's own kernels for float32 beat a product with unfolded patches.
_CHANNELS_FOR_GROUPS = 8


def _per_axis(value: Any, axes: int) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * axes if len(values) == 1 else values


def _pad(image: Tensor, padding: Any, reach: list[int]) -> Tensor:
    if padding == "valid":
        return image
    if padding == "same":
        sides = [((length - 1) // 2, length // 2) for length in reach]
    else:
        sides = [(amount, amount) for amount in _per_axis(padding, len(reach))]
    return F.pad(image, [amount for pair in reversed(sides) for amount in pair])


def _weight(arguments: Arguments, grad: Tensor, rows: Rows, transposed: bool = False) -> Term | None:
    """Return the gradients of the weight, which pairs each position of `response` with a patch of `image`."""
    image, response = (grad, arguments["input"]) if transposed else (arguments["input"], grad)
    shape = arguments["weight"].shape
    axes, groups = len(shape) - 2, arguments.get("groups", 1)
    if image.ndim != axes + 2 or not rows.before(1):
        return None
    stride, dilation = _per_axis(arguments.get("stride", 1), axes), _per_axis(arguments.get("dilation", 1), axes)
    reach = [spacing * (length - 1) + 1 for spacing, length in zip(dilation, shape[2:], strict=True)]
    height, columns = shape[0], math.prod(shape[1:])
    positions = response.numel() // (height * rows.size)
    factored = groups == 1 and is_better_factored(rows.size, positions * (height + columns), height * columns)
    padding = arguments.get("padding", 0)
    suits_groups = image.is_cpu and image.dtype == torch.float32 and shape[1] >= _CHANNELS_FOR_GROUPS
    if suits_groups and not factored and not isinstance(padding, str) and not transposed:
        return _as_groups(rows.split(image), rows.split(response), shape, (stride, padding, dilation), groups)
    patches = _pad(image, padding, reach)
    for axis in range(axes):
        patches = patches.unfold(2 + axis, reach[axis], stride[axis])[..., :: dilation[axis]]
        patches = patches.narrow(2 + axis, 0, response.shape[2 + axis])
    # From (sample, image, channel, *position, *offset) to (sample, channel, *offset, image, *position).
    patches = rows.split(patches).permute(0, 2, *range(3 + axes, 3 + 2 * axes), 1, *range(3, 3 + axes))
    responses = rows.split(response).transpose(1, 2).reshape(rows.size, height, -1)
    positions = responses.shape[2]
    if factored:
        return Factors(responses.mT.contiguous(), patches.reshape(rows.size, columns, -1).mT.contiguous(), height)
    values = response.new_empty(rows.size, groups, height // groups, columns)
    for part in spans(rows.size, groups * columns * positions, _PIECE_ELEMENTS):
        by_group = responses[part].reshape(-1, height // groups, positions)
        torch.bmm(by_group, patches[part].reshape(-1, columns, positions).mT, out=values[part].flatten(0, 1))
    return Dense(values.view(rows.size, -1))


def _as_groups(images: Tensor, responses: Tensor, shape: torch.Size, layout: tuple[Any, ...], groups: int) -> Dense:
    """Return the weight's gradients with each sample as groups of its own. `layout` is (stride, padding, dilation)."""
    weight_gradient = getattr(gradient_functions, f"conv{len(shape) - 2}d_weight")
    values = images.new_empty(len(images), shape.numel())
    for part in spans(len(images), shape.numel() + images[0].numel() + responses[0].numel(), _PIECE_ELEMENTS):
        image, response = (tensor[part].transpose(0, 1).flatten(1, 2) for tensor in (images, responses))
        count = part.stop - part.start
        found = weight_gradient(image, (count * shape[0], *shape[1:]), response, *layout, count * groups)
        values[part] = found.reshape(count, -1)
    return Dense(values)


_PLAIN = "input weight bias stride padding dilation groups"
_TRANSPOSED = "input weight bias stride padding output_padding groups dilation"
register([F.conv1d, F.conv2d, F.conv3d], _PLAIN, weight=_weight, bias=per_channel)
for _function in (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d):
    register([_function], _TRANSPOSED, weight=partial(_weight, transposed=True), bias=per_channel)
