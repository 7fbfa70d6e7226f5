"""Reading the optimizers: copies of the gradient before an update, and the update as a linear map after it."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lpk import _torch
from lpk._errors import LPKError, NotFinite, is_out_of_memory
from lpk._isolation.model import IsolatedModel, TrackedModel
from lpk._isolation.sandbox import Sandbox
from lpk._optimizers.matrices import Matrix, Sides
from lpk._optimizers.preconditioner import Preconditioner, Update
from lpk._optimizers.registry import Before, learning_rates, parameters_of, registration_for, stepped_by
from lpk._weights import Weights, flat_gradients, rounding_tolerance, working_dtype

Penalty = Callable[[nn.Module], Tensor]


@dataclass
class OptimizerUpdate:
    """One optimizer's part of a step, kept until all optimizers have stepped and the step's record can be built.

    The flattened `gradient` is empty if the update changes nothing. `penalty` is the gradient of a declared penalty,
    and `momentum_found` is as in a `StepRecord`. The other fields are read after the update: `time` is its largest
    learning rate, and `is_partial` says that it was interrupted with some weights yet to move. `moved_before`
    has the weights that the update found, if a wrapper of the optimizer had moved them.
    """

    optimizer: Optimizer
    gradient: Weights
    penalty: Weights
    momentum_found: dict[str, Tensor | None]
    preconditioner: Preconditioner = field(default_factory=lambda: Preconditioner({}, {}, None))
    time: float = 0.0
    is_partial: bool = False
    moved_before: Weights = field(default_factory=dict)


class OptimizerReader:
    """Reads each step of the `optimizers` by their rules. With `needs_rule`, one that has no rule is refused."""

    def __init__(
        self, model: TrackedModel, optimizers: Sequence[Optimizer], penalty: Penalty | None, needs_rule: bool
    ) -> None:
        self._model, self.optimizers, self.penalty = model, optimizers, penalty
        self._registrations = {optimizer: registration_for(optimizer, needs_rule) for optimizer in optimizers}
        for optimizer, registration in self._registrations.items():
            if registration is None and needs_rule:
                raise LPKError(
                    f"lpk has no update rule for {type(optimizer).__name__}, and probes and record need one. Give it "
                    "one with lpk.register_update_rule, or pass probes=None for the bound and self_influence alone."
                )
        self._penalty_sandbox = None if penalty is None else Sandbox(model, lambda module, _: penalty(module))
        # Each parameter's momentum as the last step left it: the tensor, and its version.
        self._momenta_left: dict[str, tuple[weakref.ref[Tensor], int]] = {}
        self._has_worked: set[str] = set()

    @property
    def may_stray(self) -> bool:
        """Whether an optimizer is a subclass, which may do more than the rule for its base class says."""
        return any(found and found.optimizer_class is not type(own) for own, found in self._registrations.items())

    def before_update(self, optimizer: Optimizer, earlier: Sequence[OptimizerUpdate]) -> OptimizerUpdate:
        """Copy what `optimizer` is about to step on. `earlier` are the updates of other optimizers in the same step."""
        others = {id(p) for own in self.optimizers if own is not optimizer for p in parameters_of(own)}
        grads = {name: p.grad for name, p in self._model.parameters.items() if not others or id(p) not in others}
        scale = getattr(optimizer, "grad_scale", None)
        if skips_the_step(optimizer) or not (gradient := flat_gradients(grads, grads.values(), copy=scale is None)):
            return OptimizerUpdate(optimizer, {}, {}, {})
        if scale is not None:
            gradient = {name: grad / scale for name, grad in gradient.items()}
        penalty = next((update.penalty for update in earlier if update.gradient), {})  # some weights have moved since
        if self._penalty_sandbox is not None and not penalty:
            with self._calling_users("penalty"):
                penalty = self._penalty_sandbox.run(_gradient_of)
        return OptimizerUpdate(optimizer, gradient, penalty, self._momentum_found(optimizer, gradient))

    @contextmanager
    def _calling_users(self, what: str) -> Iterator[None]:
        """A block that calls a function of the user's. A failure is a mistake in use until it has worked once."""
        try:
            yield
        except Exception as error:
            if what in self._has_worked or isinstance(error, LPKError) or is_out_of_memory(error):
                raise
            raise LPKError(f"The {what} failed with {type(error).__name__}: {error}") from error
        self._has_worked.add(what)

    def _names(self) -> dict[int, str]:
        """Each tracked parameter's name, by its `id`."""
        parameters = self._model.parameters
        return dict(zip(map(id, parameters.values()), parameters, strict=True))

    def _momenta(self, optimizer: Optimizer, key: str | None, names: dict[int, str]) -> Weights:
        """The momentum of each parameter in `names` that has one under `key` in its state."""
        states = zip(map(id, optimizer.state), optimizer.state.values(), strict=True)
        return {names[own]: m for own, state in states if own in names and (m := state.get(key)) is not None}

    def _momentum_found(self, optimizer: Optimizer, gradient: Weights) -> dict[str, Tensor | None]:
        """Copies of the momenta that are not what the last step left; None for a parameter that has none."""
        if (registration := self._registrations[optimizer]) is None or registration.momentum_key is None:
            return {}
        momenta, left = self._momenta(optimizer, registration.momentum_key, self._names()), self._momenta_left
        found: dict[str, Tensor | None] = {}
        for name in gradient:
            if name not in momenta:
                found[name] = None
            elif name not in left or left[name][0]() is not (m := momenta[name]) or left[name][1] != _torch.version(m):
                found[name] = momenta[name].detach().to_dense().flatten().to(gradient[name], copy=True)
        return found

    def forget_momenta(self) -> None:
        """Have the optimizers' momenta copied before the next step, as they are at the first."""
        self._momenta_left = {}

    def read(self, update: OptimizerUpdate, weights: Weights, was_interrupted: bool) -> bool:
        """Complete `update` from its optimizer, which has stepped from `weights`. False if no weight had yet moved."""
        weights, parameters = weights | update.moved_before, self._model.parameters
        moved = [
            name
            for name in update.gradient
            # The optimizer may have cleared or dropped gradients, and then only the weights tell.
            if (not was_interrupted and parameters[name].grad is not None)
            or not torch.equal(parameters[name].to(weights[name].dtype), weights[name])
        ]
        if was_interrupted and not moved:
            return False
        update.is_partial = was_interrupted and any(update.gradient[n].any() for n in update.gradient.keys() - moved)
        stepped = {id(parameters[name]): (update.gradient[name], weights[name]) for name in moved}
        rates = learning_rates(update.optimizer, stepped)
        update.preconditioner = self._preconditioner(update, stepped, rates)
        update.time = max(rates.values(), default=0.0)
        return True

    def has_young_moments(self, update: OptimizerUpdate, steps: int) -> bool:
        """Whether the `update` divided by a second moment, in one of the optimizer's own first so many `steps`."""
        state, parameters = update.optimizer.state, self._model.parameters
        return any(
            state.get(parameters[name], {}).get("step", 0) <= steps
            for name, own in update.preconditioner.updates.items()
            if isinstance(own.lr, Tensor) or isinstance(own.gain, Tensor)
        )

    def later_rates(self, update: OptimizerUpdate, weights: Weights) -> Weights:
        """Each parameter's `later_rate`, flattened, where the `update` that was read from `weights` hides it."""
        registration, parameters = self._registrations[update.optimizer], self._model.parameters
        if registration is None or registration.later_rate is None:
            return {}
        names = {id(parameters[name]): name for name in update.preconditioner.carries}
        before = {key: (update.gradient[name], weights[name]) for key, name in names.items()}
        rates = {}
        for p in stepped_by(update.optimizer, before):
            own = update.preconditioner.updates[name := names[id(p.parameter)]]
            if p.state and not (p.lr and (isinstance(own.lr, Tensor) or isinstance(own.gain, Tensor))):
                rates[name] = registration.later_rate(p).flatten()
        return rates

    def _preconditioner(self, update: OptimizerUpdate, stepped: Before, rates: dict[int, float]) -> Preconditioner:
        """The update as its optimizer's rule gives it. Without a rule, only the learning `rates` are known."""
        optimizer, names = update.optimizer, self._names()
        if (registration := self._registrations[optimizer]) is None:
            return Preconditioner({names[key]: Update(lr=lr) for key, lr in rates.items()}, {}, None)
        with self._calling_users("update rule") if registration.is_users else nullcontext():
            found = registration.rule(optimizer, stepped)
        if isinstance(found, Tensor):
            ordered = [parameter for parameter in parameters_of(optimizer) if id(parameter) in names]
            sizes = {names[id(parameter)]: parameter.numel() for parameter in ordered}
            matrix = _checked_matrix(found.to(self._model.device, working_dtype(ordered[0].dtype)), sizes)
            return Preconditioner(dict.fromkeys(sizes, Update(lr=1.0)), {}, matrix)
        updates = {names[key]: own for key, own in found.items() if key in names}
        carries = {name: float(u.carry) for name, u in updates.items() if u.carry or registration.always_remembers}
        if carries:
            if isinstance(optimizer, torch.optim.SGD):  # its first momentum is the gradient, without dampening
                first = [name for name, momentum in update.momentum_found.items() if momentum is None]
                updates |= {name: replace(updates[name], gain=1.0) for name in first if name in carries}
            for name, momentum in self._momenta(optimizer, registration.momentum_key, names).items():
                if name in carries:
                    self._momenta_left[name] = weakref.ref(momentum), _torch.version(momentum)
        sides = {names[key]: side for key, side in registration.sides(optimizer, stepped).items()}
        return Preconditioner(updates, carries, Sides(sides) if sides else None)


def skips_the_step(optimizer: Optimizer) -> bool:
    """Whether a GradScaler has told a fused optimizer to skip this step, as it leaves unscaling to it too."""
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
