"""Reading the optimizer: copies of its gradient before an update, and the update as a linear map after it."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lpk import _torch
from lpk._errors import LPKError, NotFinite, is_out_of_memory
from lpk._gradients.gradients import Weights, flat_gradients, rounding_tolerance, working_dtype
from lpk._gradients.model import TrackedModel
from lpk._gradients.sandbox import Sandbox, StandIn
from lpk._path.preconditioner import Matrix, Preconditioner, Update
from lpk._tracking.accumulation import present_gradient
from lpk._tracking.update_rules import learning_rates, registration_for

Penalty = Callable[[nn.Module], Tensor]
_T = TypeVar("_T")


@dataclass(frozen=True)
class BeforeUpdate:
    """All flattened. `momentum_found` is as in a `StepRecord`."""

    gradient: Weights
    penalty: Weights
    momentum_found: dict[str, Tensor | None]


@dataclass(frozen=True)
class AfterUpdate:
    """Without an update rule, only the preconditioner's learning rates mean anything. `time` is the largest of them."""

    preconditioner: Preconditioner
    time: float


class OptimizerReader:
    def __init__(self, model: TrackedModel, optimizer: Optimizer, penalty: Penalty | None, needs_rule: bool) -> None:
        self._model, self.optimizer, self.registration = model, optimizer, registration_for(optimizer, needs_rule)
        self._penalty = None if penalty is None else Sandbox(model, lambda module, _: penalty(module))
        # Each parameter's momentum as the last step left it: the tensor, and its version.
        self._momenta_left: dict[str, tuple[weakref.ref[Tensor], int]] = {}
        self._has_worked: set[str] = set()

    @property
    def has_penalty(self) -> bool:
        return self._penalty is not None

    @property
    def may_stray(self) -> bool:
        """Whether it is a subclass, which may do more than the rule for its base class says."""
        return self.registration is not None and self.registration.optimizer_class is not type(self.optimizer)

    def skips_the_step(self) -> bool:
        """A GradScaler leaves skipping, and unscaling, to a fused optimizer."""
        overflow = getattr(self.optimizer, "found_inf", None)
        return overflow is not None and bool(overflow)

    def before_update(self) -> BeforeUpdate | None:
        """None for a step that will change nothing."""
        scale = getattr(self.optimizer, "grad_scale", None)
        if self.skips_the_step() or not (gradient := present_gradient(self._model, copy=scale is None)):
            return None
        if scale is not None:
            gradient = {name: grad / scale for name, grad in gradient.items()}
        penalty = (
            {} if (sandbox := self._penalty) is None else self._users("penalty", lambda: sandbox.run(_gradient_of))
        )
        return BeforeUpdate(gradient, penalty, self._momentum_found(gradient))

    def _users(self, what: str, function: Callable[[], _T]) -> _T:
        """A function of the user's that has never worked is a mistake in use. A later failure is a mishap."""
        try:
            result = function()
        except Exception as error:
            if what in self._has_worked or isinstance(error, LPKError) or is_out_of_memory(error):
                raise
            raise LPKError(f"The {what} failed with {type(error).__name__}: {error}") from error
        self._has_worked.add(what)
        return result

    def _momentum(self, name: str) -> Tensor | None:
        key = self.registration and self.registration.momentum_key
        return self.optimizer.state.get(self._model.parameters[name], {}).get(key)

    def _momentum_found(self, gradient: Weights) -> dict[str, Tensor | None]:
        found: dict[str, Tensor | None] = {}
        for name in gradient if self.registration and self.registration.momentum_key else ():
            momentum, left = self._momentum(name), self._momenta_left.get(name)
            if momentum is None:
                found[name] = None
            elif left is None or left[0]() is not momentum or left[1] != _torch.version(momentum):
                found[name] = momentum.detach().to_dense().flatten().to(gradient[name], copy=True)
        return found

    def forget_momenta(self) -> None:
        """They will be read again before the next step."""
        self._momenta_left = {}

    def moved(self, before: BeforeUpdate, weights: Weights, surely_whole: bool) -> list[str]:
        """The parameters that the optimizer has stepped, from `weights`. It may have cleared or dropped gradients."""

        def was_stepped(parameter: Tensor, earlier: Tensor) -> bool:
            return surely_whole and parameter.grad is not None or not torch.equal(parameter.to(earlier.dtype), earlier)

        return [name for name in before.gradient if was_stepped(self._model.parameters[name], weights[name])]

    def after_update(self, before: BeforeUpdate, weights: Weights, moved: list[str]) -> AfterUpdate:
        names = {id(parameter): name for name, parameter in self._model.parameters.items()}
        stepped = {id(self._model.parameters[name]): (before.gradient[name], weights[name]) for name in moved}
        rates, registration = learning_rates(self.optimizer, stepped), self.registration
        time = max(rates.values(), default=0.0)
        if registration is None:
            return AfterUpdate(Preconditioner({names[id(p)]: Update(lr=lr) for p, lr in rates.items()}, {}, None), time)

        def rule() -> Any:
            return registration.rule(self.optimizer, stepped)

        found = self._users("update rule", rule) if registration.is_users else rule()
        if isinstance(found, Tensor):
            ordered = [p for group in self.optimizer.param_groups for p in group["params"] if id(p) in names]
            sizes = {names[id(parameter)]: parameter.numel() for parameter in ordered}
            matrix = _checked_matrix(found.to(self._model.device, working_dtype(ordered[0].dtype)), sizes)
            return AfterUpdate(Preconditioner(dict.fromkeys(sizes, Update(lr=1.0)), {}, matrix), time)
        updates = {names[id(parameter)]: update for parameter, update in found.items() if id(parameter) in names}
        carries = {name: float(u.carry) for name, u in updates.items() if u.carry or registration.always_remembers}
        if isinstance(self.optimizer, torch.optim.SGD):  # its first momentum is the gradient, without dampening
            first = [name for name in carries if before.momentum_found.get(name, True) is None]
            updates |= {name: replace(updates[name], gain=1.0) for name in first}
        for name in carries:
            if (momentum := self._momentum(name)) is not None:
                self._momenta_left[name] = weakref.ref(momentum), _torch.version(momentum)
        return AfterUpdate(Preconditioner(updates, carries, None), time)


def _gradient_of(model: StandIn) -> Weights:
    value = model.loss_fn(model.module, None)
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
        raise LPKError("penalty(model) must return a tensor of one number that depends on the parameters.")
    return flat_gradients(model.parameters, torch.autograd.grad(value, [*model.parameters.values()], allow_unused=True))


def _checked_matrix(values: Tensor, sizes: dict[str, int]) -> Matrix:
    size = sum(sizes.values())
    if values.shape != (size, size):
        raise LPKError(f"The update rule returned shape {tuple(values.shape)}; {size} weights need ({size}, {size}).")
    if not values.isfinite().all():
        raise NotFinite
    if (values - values.T).norm() > rounding_tolerance(torch.finfo(values.dtype).eps) * values.norm():
        raise LPKError("The update rule returned a matrix that is not symmetric; lpk takes only symmetric ones.")
    return Matrix(values, sizes)
