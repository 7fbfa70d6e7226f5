"""The losses that a kernel machine and its wide network share."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from lpk._errors import LPKError, require_choice
from lpk.ntk._inputs import Array, as_tensor, require_non_negative

Loss = Callable[[Tensor, Tensor], Tensor]

_FORMULAS: dict[str, Callable[[float, Tensor, Tensor], Tensor]] = {
    "square": lambda epsilon, f, y: (f - y).square() / 2,
    "hinge": lambda epsilon, f, y: F.relu(1 - y * f),
    "squared_hinge": lambda epsilon, f, y: F.relu(1 - y * f).square(),
    "epsilon_insensitive": lambda epsilon, f, y: F.relu((f - y).abs() - epsilon),
    "logistic": lambda epsilon, f, y: -F.logsigmoid(y * f),
}
_MARGIN_LOSSES = ("hinge", "squared_hinge", "logistic")


def named_loss(name: str, epsilon: float) -> Loss:
    require_choice("loss", name, _FORMULAS)
    require_non_negative("epsilon", epsilon)
    return partial(_FORMULAS[name], epsilon)


def as_targets(y: Array, loss: str | Loss, samples: int, like: Tensor) -> Tensor:
    """Targets, shape (samples,) or (samples, outputs), on the device and in the dtype of `like`.

    Integer targets of the user's own loss stay integers, as they may be class indices.
    """
    targets = as_tensor("y", y)
    if targets.ndim not in (1, 2) or len(targets) != samples:
        raise LPKError(
            f"y has shape {tuple(targets.shape)} for {samples} training samples; "
            f"pass shape ({samples},) or ({samples}, outputs)."
        )
    if callable(loss) and not targets.is_floating_point():
        return targets.to(like.device)
    targets = targets.to(like.dtype).to(like.device)
    if loss in _MARGIN_LOSSES and not (targets.abs() == 1).all():
        raise LPKError(
            f"y holds {targets[targets.abs() != 1][0].item():g}, and loss={loss!r} needs labels -1 and +1. "
            "Pass 2 * y - 1 for labels 0 and 1, or one column of signs for each class."
        )
    return targets


def mean_loss(loss: Loss, outputs: Tensor, targets: Tensor) -> Tensor:
    """The mean over samples of the loss summed over outputs."""
    values = loss(outputs, targets)
    if not isinstance(values, Tensor) or values.shape not in (outputs.shape, outputs.shape[:1]):
        seen = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise LPKError(
            f"loss returned {seen} for outputs of shape {tuple(outputs.shape)}; it must return one loss per sample "
            'or per output. Pass reduction="none".'
        )
    if not values.requires_grad:
        raise LPKError(
            "loss returned values with no gradient; compute it from its first argument with torch functions."
        )
    if not torch.isfinite(values).all():
        raise LPKError("The loss is no longer finite; lower learning_rate.")
    return values.sum() / len(outputs)
