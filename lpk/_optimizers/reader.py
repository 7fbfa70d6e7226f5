"""Reading the optimizers: copies of the gradient before an update, and the update as a linear map after it."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lpk import _torch
from lpk._errors import LPKError, NotFinite, is_out_of_memory
from lpk._isolation.model import TrackedModel
from lpk._isolation.sandbox import IsolatedModel, Sandbox
from lpk._optimizers.matrices import Matrix, Sides
from lpk._optimizers.preconditioner import Preconditioner, Update
from lpk._optimizers.registry import learning_rates, parameters_of, registration_for
from lpk._weights import Weights, flat_gradients, rounding_tolerance, working_dtype

Penalty = Callable[[nn.Module], Tensor]
_T = TypeVar("_T")


@dataclass(frozen=True)
class BeforeUpdate:
    """All flattened. `momentum_found` is as in a `StepRecord`."""

    gradient: Weights
    penalty: Weights
    momentum_found: dict[str, Tensor | None]

    def beside(self, other: "BeforeUpdate") -> "BeforeUpdate":
        return BeforeUpdate(self.gradient | other.gradient, self.penalty, self.momentum_found | other.momentum_found)


@dataclass(frozen=True)
class AfterUpdate:
    """Without an update rule, only the preconditioner's learning rates mean anything. `time` is the largest of them."""

    preconditioner: Preconditioner
    time: float

    def beside(self, other: "AfterUpdate") -> "AfterUpdate":
        return AfterUpdate(self.preconditioner.beside(other.preconditioner), max(self.time, other.time))


class OptimizerReader:
    """With `needs_rule`, an optimizer that has none is refused."""

    def __init__(
        self, model: TrackedModel, optimizers: Sequence[Optimizer], penalty: Penalty | None, needs_rule: bool
    ) -> None:
        self._model, self.optimizers = model, optimizers
        self._registrations = {optimizer: registration_for(optimizer, needs_rule) for optimizer in optimizers}
        for optimizer, registration in self._registrations.items():
            if registration is None and needs_rule:
                raise LPKError(
                    f"lpk has no update rule for {type(optimizer).__name__}, and probes and record need one. Give it "
                    "one with lpk.register_update_rule, or pass probes=None for the bound and self_influence alone."
                )
        self._penalty = None if penalty is None else Sandbox(model, lambda module, _: penalty(module))
        # Each parameter's momentum as the last step left it: the tensor, and its version.
        self._momenta_left: dict[str, tuple[weakref.ref[Tensor], int]] = {}
        self._has_worked: set[str] = set()

    @property
    def has_penalty(self) -> bool:
        return self._penalty is not None

    @property
    def may_stray(self) -> bool:
        """Whether one is a subclass, which may do more than the rule for its base class says."""
        return any(found and found.optimizer_class is not type(own) for own, found in self._registrations.items())

    def before_update(self, optimizer: Optimizer, earlier: BeforeUpdate | None) -> BeforeUpdate | None:
        """None for an update that will change nothing. `earlier` is that of another optimizer in the same step."""
        others = {id(p) for own in self.optimizers if own is not optimizer for p in parameters_of(own)}
        grads = {name: p.grad for name, p in self._model.parameters.items() if id(p) not in others}
        scale = getattr(optimizer, "grad_scale", None)
        if skips_the_step(optimizer) or not (gradient := flat_gradients(grads, grads.values(), copy=scale is None)):
            return None
        if scale is not None:
            gradient = {name: grad / scale for name, grad in gradient.items()}
        penalty = self._penalty_gradient() if earlier is None else earlier.penalty  # some weights have moved since
        return BeforeUpdate(gradient, penalty, self._momentum_found(optimizer, gradient))

    def _penalty_gradient(self) -> Weights:
        if (sandbox := self._penalty) is None:
            return {}
        return self._users("penalty", lambda: sandbox.run(_gradient_of))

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

    def _momentum_key(self, optimizer: Optimizer) -> str | None:
        return None if (registration := self._registrations[optimizer]) is None else registration.momentum_key

    def _momentum(self, optimizer: Optimizer, name: str) -> Tensor | None:
        return optimizer.state.get(self._model.parameters[name], {}).get(self._momentum_key(optimizer))

    def _momentum_found(self, optimizer: Optimizer, gradient: Weights) -> dict[str, Tensor | None]:
        found: dict[str, Tensor | None] = {}
        for name in gradient if self._momentum_key(optimizer) else ():
            momentum, left = self._momentum(optimizer, name), self._momenta_left.get(name)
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

    def after_update(
        self, optimizer: Optimizer, before: BeforeUpdate, weights: Weights, moved: list[str]
    ) -> AfterUpdate:
        names = {id(parameter): name for name, parameter in self._model.parameters.items()}
        stepped = {id(self._model.parameters[name]): (before.gradient[name], weights[name]) for name in moved}
        rates, registration = learning_rates(optimizer, stepped), self._registrations[optimizer]
        time = max(rates.values(), default=0.0)
        if registration is None:
            return AfterUpdate(Preconditioner({names[id(p)]: Update(lr=lr) for p, lr in rates.items()}, {}, None), time)

        def rule() -> Any:
            return registration.rule(optimizer, stepped)

        found = self._users("update rule", rule) if registration.is_users else rule()
        if isinstance(found, Tensor):
            ordered = [parameter for parameter in parameters_of(optimizer) if id(parameter) in names]
            sizes = {names[id(parameter)]: parameter.numel() for parameter in ordered}
            matrix = _checked_matrix(found.to(self._model.device, working_dtype(ordered[0].dtype)), sizes)
            return AfterUpdate(Preconditioner(dict.fromkeys(sizes, Update(lr=1.0)), {}, matrix), time)
        updates = {names[id(parameter)]: update for parameter, update in found.items() if id(parameter) in names}
        carries = {name: float(u.carry) for name, u in updates.items() if u.carry or registration.always_remembers}
        if isinstance(optimizer, torch.optim.SGD):  # its first momentum is the gradient, without dampening
            first = [name for name in carries if before.momentum_found.get(name, True) is None]
            updates |= {name: replace(updates[name], gain=1.0) for name in first}
        for name in carries:
            if (momentum := self._momentum(optimizer, name)) is not None:
                self._momenta_left[name] = weakref.ref(momentum), _torch.version(momentum)
        sides = {names[id(parameter)]: side for parameter, side in registration.sides(optimizer, stepped).items()}
        return AfterUpdate(Preconditioner(updates, carries, Sides(sides) if sides else None), time)


def skips_the_step(optimizer: Optimizer) -> bool:
    """A GradScaler leaves skipping, and unscaling, to a fused optimizer."""
    overflow = getattr(optimizer, "found_inf", None)
    return overflow is not None and bool(overflow)


def _gradient_of(model: IsolatedModel) -> Weights:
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
