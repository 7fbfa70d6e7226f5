"""Reading the optimizer: its gradient before a step, and its update after."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lpk._errors import LPKError, NotFinite
from lpk._gradients.gradients import Weights, flat_gradients, rounding_tolerance, working_dtype
from lpk._gradients.isolation import Sandbox
from lpk._path.step import Matrix
from lpk._path.updates import Update, learning_rates, registration_for

Penalty = Callable[[nn.Module], Tensor]


@dataclass(frozen=True)
class Reading:
    """What has to be read before the update; all flattened. `fresh` names the parameters with no momentum yet."""

    gradient: Weights
    penalty: Weights
    earlier_momentum: Weights
    fresh: set[str]


class OptimizerReader:
    """`started` names the parameters that have had a tracked step."""

    def __init__(self, sandbox: Sandbox, optimizer: Optimizer, penalty: Penalty | None) -> None:
        self._sandbox, self.optimizer, self._penalty = sandbox, optimizer, penalty
        self.registration = registration_for(optimizer)
        self.started: set[str] = set()

    def read(self) -> Reading | None:
        """None for a step that will change nothing."""
        optimizer, parameters = self.optimizer, self._sandbox.parameters
        # A GradScaler leaves unscaling and skipping to a fused optimizer.
        scale, overflow = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
        gradient = flat_gradients(parameters, [parameter.grad for parameter in parameters.values()])
        if not gradient or overflow is not None and bool(overflow):
            return None
        if scale is not None:
            gradient = {name: grad / scale for name, grad in gradient.items()}
        elif type(optimizer) is not torch.optim.SGD or any(group["nesterov"] for group in optimizer.param_groups):
            gradient = {name: grad.clone() for name, grad in gradient.items()}  # the step may write over it
        key = self.registration.momentum_key if self.registration else None
        momenta = {name: optimizer.state.get(parameters[name], {}).get(key) for name in gradient}
        earlier = {
            name: momentum.detach().to_dense().flatten().to(gradient[name].dtype, copy=True)
            for name, momentum in momenta.items()
            if momentum is not None and name not in self.started
        }
        fresh = {name for name, momentum in momenta.items() if momentum is None}
        return Reading(gradient, self._penalty_gradient(), earlier, fresh)

    def _penalty_gradient(self) -> Weights:
        if self._penalty is None:
            return {}
        with self._sandbox.isolated():
            value, parameters = self._penalty(self._sandbox.model), self._sandbox.parameters
            if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
                raise LPKError("penalty(model) must return a tensor of one number that depends on the parameters.")
            return flat_gradients(parameters, torch.autograd.grad(value, [*parameters.values()], allow_unused=True))

    def updates(self, reading: Reading) -> tuple[dict[str, Update], Matrix | None]:
        """The step just taken. Without a rule, only its learning rates mean anything."""
        self.started.update(reading.gradient)
        names = {id(parameter): name for name, parameter in self._sandbox.parameters.items()}
        if self.registration is None:
            rates = learning_rates(self.optimizer)
            return {names[id(p)]: Update(lr=lr) for p, lr in rates.items() if id(p) in names}, None
        found = self.registration.rule(self.optimizer)
        if isinstance(found, Tensor):
            ordered = [p for group in self.optimizer.param_groups for p in group["params"] if id(p) in names]
            sizes = {names[id(parameter)]: parameter.numel() for parameter in ordered}
            values = found.detach().to(self._sandbox.device, working_dtype(ordered[0].dtype), copy=True)
            return dict.fromkeys(sizes, Update(lr=1.0)), _checked_matrix(values, sizes)
        if not isinstance(found, Mapping) or not all(isinstance(update, Update) for update in found.values()):
            raise LPKError("An update rule must return a dict from parameters to lpk.Update, or one matrix.")
        updates = {names[id(parameter)]: update for parameter, update in found.items() if id(parameter) in names}
        if isinstance(self.optimizer, torch.optim.SGD):  # its first momentum is the gradient, without dampening
            first = [name for name in reading.fresh if name in updates and updates[name].carry]
            updates |= {name: dataclasses.replace(updates[name], gain=1.0) for name in first}
        return updates, None


def _checked_matrix(values: Tensor, sizes: dict[str, int]) -> Matrix:
    size = sum(sizes.values())
    if values.shape != (size, size):
        raise LPKError(f"The update rule returned shape {tuple(values.shape)}; {size} weights need ({size}, {size}).")
    if not values.isfinite().all():
        raise NotFinite
    if (values - values.T).norm() > rounding_tolerance(torch.finfo(values.dtype).eps) * values.norm():
        raise LPKError("The update rule returned a matrix that is not symmetric; lpk takes only symmetric ones.")
    return Matrix(values, sizes)
