"""Rules for convolutions and transposed convolutions, in one to three dimensions."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import grad as gradient_functions

from lpk._gradients.forms.terms import CACHE_ELEMENTS, Dense, Factors, Term, is_better_factored, spans
from lpk._gradients.layers.registry import Arguments, per_channel, register
from lpk._gradients.rows.layouts import Rows

# Samples are taken a piece at a time, so that their patches and their gradients stay in the cache together.
_PIECE_ELEMENTS = CACHE_ELEMENTS // 4
# With this many input channels, and this many positions for each output channel of a group, the CPU's own kernels
# for float32 beat a product with patches.
_CHANNELS_FOR_GROUPS, _POSITIONS_FOR_GROUPS = 8, 6
# The CPU copies patches a line of positions at a time. For lines up to this long, looking up each element is faster.
_SHORT_LINE = 14
_MOST_NUMBERS = 2**16  # in a table for that, since the tables are kept
# The CPU's products are slow if the result has fewer columns than its vector registers hold.
_FEW_COLUMNS = 16


class _Window(NamedTuple):
    """How a kernel slides over an image. Each field has an entry for each axis; `padding` has both sides' amounts."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    positions: tuple[int, ...]

    @staticmethod
    def of(arguments: Arguments, positions: Sequence[int]) -> "_Window":
        kernel, padding = tuple(arguments["weight"].shape[2:]), arguments.get("padding", 0)
        stride, dilation = (_per_axis(arguments.get(name, 1), len(kernel)) for name in ("stride", "dilation"))
        if padding == "same":
            totals = [spacing * (length - 1) for spacing, length in zip(dilation, kernel, strict=True)]
            sides = [(total // 2, total - total // 2) for total in totals]
        else:
            sides = [(amount, amount) for amount in _per_axis(0 if padding == "valid" else padding, len(kernel))]
        return _Window(kernel, stride, dilation, tuple(sides), tuple(positions))

    def patches(self, images: Tensor) -> Tensor:
        """View (sample, image, channel, *pixel), padded with zeros, as (sample, channel, *offset, image, *position)."""
        amounts, axes = [amount for sides in reversed(self.padding) for amount in sides], len(self.kernel)
        patches = F.pad(images, amounts) if any(amounts) else images
        for axis, (length, stride, dilation, _, count) in enumerate(zip(*self, strict=True), 3):
            patches = patches.unfold(axis, dilation * (length - 1) + 1, stride)[..., ::dilation].narrow(axis, 0, count)
        return patches.permute(0, 2, *range(3 + axes, 3 + 2 * axes), 1, *range(3, 3 + axes))


def _per_axis(value: Any, axes: int) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * axes if len(values) == 1 else values


@lru_cache(maxsize=32)
def _pixel_numbers(window: _Window, shape: torch.Size, groups: int) -> Tensor:
    """Number a sample's pixels from 1, and return the numbers in its patches, in the order of `_patch_rows`."""
    numbers = torch.arange(1, shape.numel() + 1, device="cpu").view(1, *shape)
    return window.patches(numbers).reshape(groups, -1, shape[0] * math.prod(window.positions)).mT.flatten()


def _patch_rows(images: Tensor, window: _Window, groups: int) -> Tensor:
    """Return the patches of `images`, which are split by sample: shape (samples * groups, positions, columns)."""
    matrices, positions = images.shape[0] * groups, images.shape[1] * math.prod(window.positions)
    numbers = positions * images.shape[2] * math.prod(window.kernel)
    if images.is_cpu and window.positions[-1] <= _SHORT_LINE and numbers <= _MOST_NUMBERS:
        pixels = F.pad(images.flatten(1), (1, 0))  # number 0 is the padding
        return pixels.gather(1, _pixel_numbers(window, images.shape[1:], groups).expand(len(pixels), -1)).view(
            matrices, positions, -1
        )
    return window.patches(images).reshape(matrices, -1, positions).mT


def _weight(arguments: Arguments, grad: Tensor, rows: Rows, transposed: bool = False) -> Term | None:
    """Return the gradients of the weight, which pairs each position of `response` with a patch of `image`."""
    image, response = (grad, arguments["input"]) if transposed else (arguments["input"], grad)
    shape, groups = arguments["weight"].shape, arguments.get("groups", 1)
    if image.ndim != len(shape) or not rows.before(1):
        return None
    window, images, responses = _Window.of(arguments, response.shape[2:]), rows.split(image), rows.split(response)
    height, columns, positions = shape[0], math.prod(shape[1:]), responses.shape[1] * math.prod(window.positions)
    is_factored = groups == 1 and is_better_factored(rows.size, positions * (height + columns), height * columns)
    padding = arguments.get("padding", 0)
    has_kernel = image.is_cpu and image.dtype == torch.float32 and not transposed and not isinstance(padding, str)
    suits_groups = shape[1] >= _CHANNELS_FOR_GROUPS and positions >= _POSITIONS_FOR_GROUPS * height // groups
    if has_kernel and suits_groups and not is_factored:
        return _as_groups(images, responses, shape, (window.stride, padding, window.dilation), groups)
    responses = responses.transpose(1, 2).reshape(rows.size * groups, height // groups, positions)
    if is_factored:
        return Factors(responses.mT.contiguous(), _patch_rows(images, window, 1).contiguous(), height)
    values = response.new_empty(rows.size * groups, height // groups, columns)
    for part in spans(rows.size, groups * columns * positions, _PIECE_ELEMENTS):
        patches, matrices = _patch_rows(images[part], window, groups), slice(part.start * groups, part.stop * groups)
        if columns < _FEW_COLUMNS <= height // groups and not patches.is_contiguous():
            values[matrices] = torch.bmm(patches.mT, responses[matrices].mT).mT
        else:
            torch.bmm(responses[matrices], patches, out=values[matrices])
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
