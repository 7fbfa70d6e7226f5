"""Losses and per-sample gradients of batches that lpk runs itself: probes, the flow, the tangent kernels."""

import warnings
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lpk._gradients.batches import Batch, LossFn
from lpk._gradients.calls import OutputKey
from lpk._gradients.cutting import sized
from lpk._gradients.general import by_loop, by_vmap
from lpk._gradients.gradients import Gradients
from lpk._gradients.model import TrackedModel
from lpk._gradients.plan import Plan, TracedPass, make_plan, weighted_check
from lpk._gradients.sandbox import PRESENT, Sandbox, StandIn, Values
from lpk._gradients.terms import Term
from lpk._gradients.tracer import CallTracer
from lpk._memory import Budget

_T = TypeVar("_T")


class Engine:
    """Its passes run in `sandbox`, at the values that are given. Losses come back in float64 on the CPU."""

    def __init__(self, sandbox: Sandbox, budget: Budget) -> None:
        self.sandbox, self.model, self.budget, self.max_elements = sandbox, sandbox.model, budget, budget.max_elements
        self.forget_plans()

    @staticmethod
    def of(model: nn.Module, loss_fn: LossFn, budget: Budget = Budget()) -> "Engine":  # noqa: B008  (it is frozen)
        """For the trainable parameters of a model that nothing else changes meanwhile."""
        return Engine(Sandbox(TrackedModel.of(model), loss_fn, fixed=True), budget)

    def forget_plans(self) -> None:
        """Call it when the set of parameters changes."""
        self._plans: dict[tuple[bool, bool], Plan] = {}
        self._vmap_works: dict[frozenset[str], bool] = {}

    def batch(self, data: Any, what: str, at: Values = PRESENT) -> Batch:
        """`data` on the model's device, with as many samples as `loss_fn` gives it losses."""
        return sized(self.sandbox, data, what, at)

    def plan(
        self,
        batch: Batch,
        at: Values = PRESENT,
        training: Callable[[], Collection[nn.Module]] | None = None,
        unknown: Collection[OutputKey] = (),
    ) -> Plan:
        """The self-check's findings for batches like this one. It runs again if any of `unknown` is new to it.

        Training passes have plans of their own; `training()` lists their modules in training mode. So do single
        samples, which show nothing of what is shared.
        """
        in_training, single = training is not None, batch.size == 1
        known = self._plans.get((in_training, single))
        if known is not None and known.examined.issuperset(unknown):
            return known
        other = self._plans.get((in_training, not single))
        earlier = known or Plan(shared=other.shared if other else set())
        modules = training() if training else ()
        plan = self.sandbox.run(
            lambda model: make_plan(model, batch.to(model.device), earlier, in_training), at, modules
        )
        plan.examined.update(unknown)
        self._plans[in_training, single] = plan
        return plan

    def bytes_per_sample(self, batch: Batch, at: Values = PRESENT) -> int:
        """What the gradients of batches like this one take, with the pass that gives them."""
        plan = self.plan(batch, at)
        dense = sum(2 * self.model.parameters[name].nbytes for name in plan.general | plan.rerun)
        return max(1, plan.bytes_per_sample + dense)

    def losses(self, batch: Batch, at: Values = PRESENT) -> Tensor:
        return self.sandbox.run(lambda model: _measured(model.losses(batch)), at)

    def gradients(self, batch: Batch, at: Values = PRESENT) -> tuple[Tensor, Gradients]:
        plan = self.plan(batch, at)
        found = self.sandbox.run(lambda model: self._gradients(model, batch, plan), at)
        if isinstance(found, tuple):
            return found
        self.plan(batch, at, unknown=found)
        return self.gradients(batch, at)

    def _gradients(self, model: StandIn, batch: Batch, plan: Plan) -> tuple[Tensor, Gradients] | set[OutputKey]:
        """Or else the outputs that the self-check has yet to look at."""
        traced = TracedPass(CallTracer(model, plan.shared), model, batch)
        losses, keys = traced.losses, {output.key for output in traced.ownership.gradients}
        if not keys <= plan.examined:
            return keys
        unruled = {o.key for o, call in traced.calls.items() if not call.has_rules} & keys
        general = plan.general | plan.rerun | {name for key in traced.mixed() | unruled for name in key.parameters}
        with torch.no_grad():
            terms = plan.shares(traced.arrived(), batch.size, model, general).terms
        if general:
            terms |= self._general(model, batch, [name for name in model.parameters if name in general], plan, losses)
        return _measured(losses), Gradients(batch.size, terms)

    def _general(
        self, model: StandIn, batch: Batch, names: Collection[str], plan: Plan, losses: Tensor
    ) -> dict[str, list[Term]]:
        key = frozenset(names)
        if batch.size > 1 and batch.stacked_form() is not None and self._vmap_works.get(key, True):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # about batching rules that torch lacks
                    terms = by_vmap(model, batch, names)
            except Exception:  # vmap's refusals have no type of their own; a real fault comes up again in the loop
                self._vmap_works[key] = False
            else:
                if key not in self._vmap_works:  # a parameter that is reached by a closure silently gets zeros
                    failures = weighted_check(model, losses, plan.epsilon)
                    self._vmap_works[key] = not failures(Gradients(batch.size, terms)) & key
                if self._vmap_works[key]:
                    return terms
        return by_loop(model, batch, names)


def _measured(losses: Tensor) -> Tensor:
    return losses.detach().cpu().to(torch.float64, copy=True)
