"""Rules for normalization layers. A weight's gradient is the output's gradient times the normalized input."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from lpk._gradients.forms.terms import Term
from lpk._gradients.layers.registry import Arguments, added, per_channel, register, summed_to
from lpk._gradients.rows.layouts import Rows


def _layer_norm(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
    shape = arguments["weight"].shape
    return summed_to(F.layer_norm(arguments["input"], shape, eps=arguments.get("eps", 1e-5)).mul_(grad), shape, rows)


def _rms_norm(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
    shape = arguments["weight"].shape
    return summed_to(F.rms_norm(arguments["input"], shape, eps=arguments.get("eps")) * grad, shape, rows)


def _group_norm(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
    normal = F.group_norm(arguments["input"], arguments["num_groups"], eps=arguments.get("eps", 1e-5))
    return per_channel(arguments, normal.mul_(grad), rows)


def _register_with_statistics(normalize: Callable[..., Tensor], switch: str) -> None:
    """Register a norm that uses its running statistics, unless its argument `switch` asks for the input's own."""

    def weight(arguments: Arguments, grad: Tensor, rows: Rows) -> Term | None:
        mean, variance = (None if arguments[switch] else arguments[name] for name in ("running_mean", "running_var"))
        normal = normalize(arguments["input"], mean, variance, None, None, arguments[switch], 0.0, arguments["eps"])
        return per_channel(arguments, normal.mul_(grad), rows)

    positional = f"input running_mean running_var weight bias {switch} momentum eps"
    register([normalize], positional, weight=weight, bias=per_channel)


register([F.layer_norm], "input normalized_shape weight bias eps", "by_token", weight=_layer_norm, bias=added("bias"))
register([F.rms_norm], "input normalized_shape weight eps", "by_token", weight=_rms_norm)
register([F.group_norm], "input num_groups weight bias eps", weight=_group_norm, bias=per_channel)
_register_with_statistics(F.batch_norm, "training")
_register_with_statistics(F.instance_norm, "use_input_stats")
