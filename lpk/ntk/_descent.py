"""Gradient descent on one objective in two forms: on a kernel machine, and on a network's weights."""

import copy

import torch
from torch import Tensor, nn

from lpk._errors import LPKError, require_count, require_positive
from lpk._memory import require_memory
from lpk.ntk._inputs import Array, as_gram, as_tensor, require_non_negative
from lpk.ntk._losses import Loss, as_targets, mean_loss, named_loss
from lpk.ntk._machines import Machine


def _learning_rates(learning_rate: float, steps: int, decay: bool) -> list[float]:
    require_positive("learning_rate", learning_rate)
    return [learning_rate * (1 - step / steps if decay else 1) for step in range(steps)]


@torch.inference_mode(False)
@torch.enable_grad()
def kernel_descent(
    kernel: Array,
    y: Array,
    *,
    learning_rate: float,
    steps: int,
    loss: str | Loss = "square",
    ridge: float = 0.0,
    epsilon: float = 0.1,
    decay: bool = False,
    initial: Array | None = None,
) -> Machine:
    """Kernel gradient descent, α ← α − learning_rate·(ℓ′/n + ridge·α), at α = 0 and after each step.

    Args:
        kernel, y, ridge, epsilon: as for `fit_machine`.
        loss: a name that `fit_machine` takes, or a function of (outputs, y) that returns one loss per sample.
        decay: lower the learning rate linearly toward 0, which losses with a kink need in order to settle.
        initial: the outputs f₀ on the training samples at the start, (n,) or (n, outputs); zeros like `y` if not
            given. The machine predicts the change f − f₀.
    """
    gram = as_gram("kernel", kernel).double()
    loss_fn = loss if callable(loss) else named_loss(loss, epsilon)
    require_non_negative("ridge", ridge)
    require_count("steps", steps)
    targets = as_targets(y, loss, len(gram), gram).clone()  # autograd refuses tensors made in inference mode
    start = gram.new_zeros(targets.shape) if initial is None else as_tensor("initial", initial).to(gram)
    own_shape = callable(loss) and start.ndim in (1, 2) and len(start) == len(gram)
    if start.shape != targets.shape and not own_shape:
        raise LPKError(
            f"initial has shape {tuple(start.shape)} and y has {tuple(targets.shape)}; pass the outputs on the "
            "training samples, in the shape that the loss takes."
        )
    require_memory(8 * (steps + 1) * start.numel(), f"Coefficients at {steps} steps", "Take fewer steps.")
    rates = _learning_rates(learning_rate, steps, decay)
    path = gram.new_zeros(steps + 1, *start.shape)
    for step, rate in enumerate(rates):
        outputs = (start + gram @ path[step]).requires_grad_()
        (slopes,) = torch.autograd.grad(mean_loss(loss_fn, outputs, targets), outputs)
        path[step + 1] = path[step] - rate * (slopes + ridge * path[step])
    return Machine(path, gram.new_tensor([0.0, *rates]).cumsum(0))


class CentredNetwork(nn.Module):
    """f − f₀: the network `trained`, less its frozen copy `initial`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.trained = copy.deepcopy(model)
        self.initial = copy.deepcopy(model).requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        return self.trained(x) - self.initial(x)


@torch.inference_mode(False)
@torch.enable_grad()
def train_network(
    model: nn.Module,
    x: Array,
    y: Array,
    *,
    learning_rate: float,
    steps: int,
    loss: str | Loss = "square",
    ridge: float = 0.0,
    epsilon: float = 0.1,
    decay: bool = False,
) -> nn.Module:
    """Train f − f₀ by full-batch gradient descent on the mean loss + (ridge/2)‖w − w₀‖², in eval mode.

    `model` is left as it was. The module returned computes f − f₀, and holds f and f₀ as `.trained` and `.initial`.
    As the width grows it follows `kernel_descent` on the NTK step for step, given the same options.
    """
    if not isinstance(model, nn.Module) or not any(weight.requires_grad for weight in model.parameters()):
        raise LPKError(f"model, a {type(model).__name__}, has nothing to train; pass an nn.Module with parameters.")
    loss_fn = loss if callable(loss) else named_loss(loss, epsilon)
    require_non_negative("ridge", ridge)
    require_count("steps", steps)
    rates = _learning_rates(learning_rate, steps, decay)
    network = CentredNetwork(model).eval()
    pairs = zip(network.trained.parameters(), network.initial.parameters(), strict=True)
    weights, origins = zip(*((weight, origin) for weight, origin in pairs if weight.requires_grad), strict=True)
    inputs = as_tensor("x", x)
    inputs = (inputs.to(weights[0].dtype) if inputs.is_floating_point() else inputs).to(weights[0].device, copy=True)
    start = network.initial(inputs)
    targets = as_targets(y, loss, len(start), start).clone()
    shape = targets.shape if start.numel() == targets.numel() else start.shape
    if shape != targets.shape and not callable(loss):
        raise LPKError(
            f"The model's outputs have shape {tuple(start.shape)} and y has {tuple(targets.shape)}; "
            "pass one target for each output."
        )
    for rate in rates:
        objective = mean_loss(loss_fn, (network.trained(inputs) - start).reshape(shape), targets)
        gradients = torch.autograd.grad(objective, weights, materialize_grads=True)
        with torch.no_grad():
            for weight, origin, gradient in zip(weights, origins, gradients, strict=True):
                weight.lerp_(origin, rate * ridge).sub_(gradient, alpha=rate)
    return network
