"""The finite networks whose kernels tend to those of `mlp` and `conv`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lpk._errors import LPKError, require_count
from lpk._memory import require_memory
from lpk.ntk._activations import Elementwise, resolve_activation
from lpk.ntk._architecture import Architecture, Layer, Pooling, conv_layers, dense_layers


class ScaledLinear(nn.Module):
    """The layer w_std·Wx/√fan_in + b_std·b, with standard Gaussian W and b."""

    def __init__(self, fan_in: int, fan_out: int, w_std: float, b_std: float) -> None:
        super().__init__()
        self.linear = nn.Linear(fan_in, fan_out, bias=b_std > 0)
        for parameter in self.linear.parameters():
            nn.init.normal_(parameter)
        # Scaling around the layer, not its parameters, keeps it a plain nn.Linear for per-sample gradient rules.
        self.output_scale = b_std or 1.0
        self.input_scale = w_std / math.sqrt(fan_in) / self.output_scale

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x * self.input_scale) * self.output_scale


def _patches(x: Tensor, layer: Layer) -> Tensor:
    """Each position's zero-padded neighbourhood: (n, *positions, channels) to (n, *positions, fan_in).

    torch's own convolutions stop at three spatial axes.
    """
    padding = [amount for size in reversed(layer.filter_size) for amount in ((size - 1) // 2, size // 2)]
    x = F.pad(x, [0, 0, *padding])
    for axis, size in enumerate(layer.filter_size):
        x = x.unfold(1 + axis, size, 1)
    return x.flatten(1 + len(layer.filter_size))


class WideNetwork(nn.Module):
    """The finite network of an `Architecture`, from (n, *sample_shape) to (n, outputs)."""

    def __init__(self, net: Architecture, sample_shape: tuple[int, ...], width: int, outputs: int) -> None:
        super().__init__()
        require_count("width", width)
        require_count("outputs", outputs)
        channels, *positions = sample_shape
        fan_ins = []
        for layer in net.layers:
            fan_ins.append(channels * math.prod(layer.filter_size))
            channels, positions = width, [1 if axis in layer.pooled else size for axis, size in enumerate(positions)]
        features = width * math.prod(positions)
        size = (width * sum(fan_ins) + features * outputs) * torch.get_default_dtype().itemsize
        require_memory(size, f"A network of width {width}", "Lower the width.")
        self.sample_shape, self.layers, self.activation = sample_shape, net.layers, net.activation.function
        self.hidden = nn.ModuleList(ScaledLinear(fan_in, width, net.w_std, net.b_std) for fan_in in fan_ins)
        self.readout = ScaledLinear(features, outputs, net.w_std, net.b_std).requires_grad_(not net.frozen_readout)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:] != self.sample_shape:
            raise LPKError(
                f"The network got shape {tuple(x.shape)}; pass a batch of samples of shape {self.sample_shape}."
            )
        x = x.movedim(1, -1)
        for layer, linear in zip(self.layers, self.hidden, strict=True):
            x = self.activation(linear(_patches(x, layer) if layer.filter_size else x))
            if layer.pooled:
                x = x.mean([1 + axis for axis in layer.pooled], keepdim=True)
        return self.readout(x.flatten(1))


def finite_mlp(
    features: int,
    *,
    width: int,
    depth: int,
    activation: str | Elementwise = "relu",
    w_std: float = 1.0,
    b_std: float = 0.0,
    frozen_readout: bool = False,
    outputs: int = 1,
) -> nn.Module:
    """A random network from (n, features) to (n, outputs), whose kernels tend to `mlp`'s as `width` grows."""
    require_count("features", features)
    net = Architecture(dense_layers(depth), resolve_activation(activation), w_std, b_std, frozen_readout)
    return WideNetwork(net, (features,), width, outputs)


def finite_conv(
    sample_shape: Sequence[int],
    *,
    width: int,
    depth: int,
    filter_size: int | Sequence[int],
    head: str,
    activation: str | Elementwise = "relu",
    w_std: float = 1.0,
    b_std: float = 0.0,
    pool_after: Pooling | None = None,
    frozen_readout: bool = False,
    outputs: int = 1,
) -> nn.Module:
    """A random network from (n, *sample_shape) to (n, outputs), whose kernels tend to `conv`'s as `width` grows.

    `sample_shape` is (channels, *positions), and `width` the number of channels in each hidden layer.
    """
    if not isinstance(sample_shape, Sequence) or len(sample_shape) < 2:
        raise LPKError(f"sample_shape={sample_shape!r} must be (channels, *positions); pass x.shape[1:].")
    for size in sample_shape:
        require_count("An entry of sample_shape", size)
    layers = conv_layers(len(sample_shape) - 1, depth, filter_size, head, pool_after)
    net = Architecture(layers, resolve_activation(activation), w_std, b_std, frozen_readout)
    return WideNetwork(net, tuple(sample_shape), width, outputs)
