"""Losses and per-sample gradients of batches that lpk runs itself: probes, the flow, the tangent kernels."""

import warnings
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lpk._errors import LPKError
from lpk._gradients.batches import Batch, LossFn, possible_sizes, require_losses
from lpk._gradients.calls import OutputKey
from lpk._gradients.general import by_loop, by_vmap
from lpk._gradients.gradients import Gradients
from lpk._gradients.model import TrackedModel
from lpk._gradients.plan import Plan, make_plan, output_gradients, traced_losses, weighted_check
from lpk._gradients.randomness import without_drawing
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

    def each_batch(self, function: Callable[[Batch], _T], data: Any, what: str, at: Values = PRESENT) -> list[_T]:
        """`function` of a batch, or of each that a DataLoader yields."""
        if isinstance(data, Dataset):
            raise LPKError(f"{what} is a Dataset; wrap it in a DataLoader.")
        items = data if isinstance(data, DataLoader) else [data]
        found = without_drawing(lambda: [function(self.batch(item, what, at)) for item in items], self.model.device)
        if not found:
            raise LPKError(f"{what} is empty; it needs at least one sample.")
        return found

    def batch(self, data: Any, what: str, at: Values = PRESENT) -> Batch:
        """`data` on the model's device, with its size; `loss_fn` settles which axis runs over samples."""
        sizes = possible_sizes(data)
        if not sizes:
            raise LPKError(f"{what} is a {type(data).__name__} with no tensor in it; pass a batch or a DataLoader.")
        if sizes[0] == 0:
            raise LPKError(f"{what} is empty; it needs at least one sample.")
        batch = Batch(data, sizes[0]).to(self.model.device)
        if len(set(sizes)) == 1:
            return batch
        try:
            losses = self.sandbox.run(torch.no_grad()(lambda model: model.loss_fn(model.module, batch.data)), at)
        except (RuntimeError, ValueError) as error:
            raise LPKError(f"loss_fn failed on {what}, whose tensors have lengths {sizes}: {error}") from error
        fits = isinstance(losses, Tensor) and losses.ndim == 1 and len(losses) in sizes
        return Batch(batch.data, len(losses if fits else require_losses(losses, batch.size)))

    def plan(
        self,
        batch: Batch,
        at: Values = PRESENT,
        training: Callable[[], Collection[nn.Module]] | None = None,
        unknown: Collection[OutputKey] = (),
    ) -> Plan:
        """The self-check's findings for batches like this one. It runs again if any of `unknown` is new to it.

        Training passes have plans of their own; `training()` lists their modules in training mode. So do single
        samples, which show nothing of layouts.
        """
        in_training, single = training is not None, batch.size == 1
        known = self._plans.get((in_training, single))
        if known is not None and known.examined.issuperset(unknown):
            return known
        other = self._plans.get((in_training, not single))
        earlier = known or Plan(shared=other.shared if other and in_training else set())
        modules = training() if training else ()
        plan = self.sandbox.run(lambda model: make_plan(model, batch.to(model.device), earlier), at, modules)
        plan.examined.update(unknown)
        self._plans[in_training, single] = plan
        return plan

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
        tracer = CallTracer(model, plan.shared)
        losses = traced_losses(tracer, model, batch)
        pairs = [(call, output) for call, outputs in tracer.calls for output in outputs]
        grads = output_gradients(losses, [output for _, output in pairs], torch.ones_like(losses))
        arrived = [(call, output, grad) for (call, output), grad in zip(pairs, grads, strict=True) if grad is not None]
        unknown = {output.key for _, output, _ in arrived if plan.rows(output, batch.size) is None}
        if not unknown <= plan.examined:
            return unknown
        general = plan.general | plan.rerun | {name for key in unknown for name in key.parameters}
        general |= {name for call, output, _ in arrived if call.random_state for name in output.key.parameters}
        with torch.no_grad():
            terms = plan.shares(arrived, batch.size, model, general).terms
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
                    weights = torch.linspace(0.5, 1.5, batch.size, device="cpu").to(losses)
                    failures = weighted_check(model, losses, weights, plan.epsilon)
                    self._vmap_works[key] = not failures(Gradients(batch.size, terms)) & key
                if self._vmap_works[key]:
                    return terms
        return by_loop(model, batch, names)


def _measured(losses: Tensor) -> Tensor:
    return losses.detach().to("cpu", torch.float64, copy=True)
