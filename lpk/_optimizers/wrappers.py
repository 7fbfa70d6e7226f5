"""Finding the optimizers that make the updates inside a wrapper, such as Lookahead, SAM or a trainer's."""

import inspect
from typing import Any

from torch.optim import Optimizer

from lpk import _torch
from lpk._class_names import class_names
from lpk._errors import LPKError
from lpk._optimizers.registry import parameters_of, registration_for


def _without_trainers_wrapper(optimizer: Any) -> Any:
    """These wrappers only pass calls on, so they move no weight."""
    while class_names(optimizer) & {"AcceleratedOptimizer", "LightningOptimizer"}:
        optimizer = optimizer.optimizer
    return optimizer


def _listed(given: Any) -> list[Any]:
    return list(map(_without_trainers_wrapper, given if isinstance(given, list | tuple) else [given]))


def followed_optimizers(given: Any, needs_rule: bool) -> list[Optimizer]:
    """The optimizers whose steps are to be followed, for the optimizer or list of them that the user has `given`."""
    followed = []
    for own in _listed(given):
        if not (found := _innermost(own, needs_rule, ())):
            raise LPKError(
                f"{type(own).__name__} does not call Optimizer.__init__, so its steps cannot be seen. Call "
                "super().__init__ in it, or pass the optimizer that it steps."
                if isinstance(own, Optimizer)
                else f"optimizer is a {type(own).__name__}; it must be a torch.optim.Optimizer, or a list."
            )
        followed += found
    if not followed:
        raise LPKError("The list of optimizers is empty; pass those that train the model.")
    return followed


def has_wrapper(given: Any, followed: list[Optimizer]) -> bool:
    """Whether the user has `given` a wrapper, which may move the weights between the steps that are `followed`."""
    return followed != _listed(given)


def _innermost(optimizer: Any, needs_rule: bool, around: tuple[int, ...]) -> list[Optimizer]:
    """The optimizers to follow for this one: itself, or those in its attributes. `around` are its wrappers' `id`s."""
    if "ZeroRedundancyOptimizer" in class_names(optimizer):  # its inner one has only this rank's parameters
        return [optimizer]
    around = (*around, id(optimizer))
    attributes = getattr(optimizer, "__dict__", {}).values()
    held = [own for value in attributes for own in _listed([*value.values()] if type(value) is dict else value)]
    steppers = [own for own in held if id(own) not in around and callable(getattr(type(own), "step", None))]
    inner = list(dict.fromkeys(found for own in steppers for found in _innermost(own, needs_rule, around)))
    if not isinstance(optimizer, Optimizer):
        return inner
    tables = [_torch.step_hooks(own) for own in inner]
    if (table := _torch.step_hooks(optimizer)) is None or any(table is other for other in tables):
        return inner
    inner_parameters = sorted(id(parameter) for own in inner for parameter in parameters_of(own))
    is_wrapper = inner and inner_parameters == sorted(map(id, parameters_of(optimizer)))
    can_be_followed = registration_for(optimizer, needed=True) or not needs_rule and _steps_only_by_step(optimizer)
    return inner if is_wrapper and not can_be_followed else [optimizer]


def _steps_only_by_step(wrapper: Optimizer) -> bool:
    """Whether hooks on `wrapper` will see every step. SAM has another method that calls the inner `step`."""
    classes = [cls for cls in type(wrapper).__mro__ if cls not in Optimizer.__mro__]
    methods = [inspect.unwrap(own) for cls in classes for name, own in vars(cls).items() if name != "step"]
    has_other = any(inspect.isfunction(own) and "step" in own.__code__.co_names for own in methods)
    return _torch.calls_step_hooks(wrapper) and not has_other
