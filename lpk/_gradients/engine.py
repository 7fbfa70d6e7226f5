"""Losses and per-sample gradients of batches that lpk runs itself: probes, the flow, the tangent kernels."""

import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from lpk._errors import LPKError, require_module
from lpk._gradients.batches import Batch, LossFn, possible_sizes, require_losses
from lpk._gradients.general import by_loop, by_vmap
from lpk._gradients.gradients import Gradients, Weights, flat_gradients
from lpk._gradients.isolation import Sandbox
from lpk._gradients.plan import Plan, make_plan, recorded_losses, tap_gradients, weighted_check
from lpk._gradients.recorder import Recorder
from lpk._gradients.terms import Term, merge


def trainable_parameters(model: nn.Module) -> dict[str, Tensor]:
    require_module(model)
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


class Engine:
    """Call the methods inside `sandbox.isolated()`. `room` is the number of elements that a temporary may have."""

    def __init__(self, sandbox: Sandbox, loss_fn: LossFn, budget: int) -> None:
        if not callable(loss_fn):
            raise LPKError(f"loss_fn is a {type(loss_fn).__name__}; it must be a function of (model, batch).")
        self.sandbox, self.loss_fn, self.budget = sandbox, loss_fn, budget
        self.room = max(1, budget // 64)
        self.reset()

    def reset(self) -> None:
        """Forget the self-check, after the set of parameters has changed."""
        self._plans: dict[bool, Plan] = {}
        self._checked: set[Any] = set()
        self._vmap_works: dict[frozenset[str], bool] = {}

    def batch(self, data: Any, what: str) -> Batch:
        """`data` on the model's device, with its size; `loss_fn` settles which axis runs over samples."""
        sizes = possible_sizes(data)
        if not sizes:
            raise LPKError(f"{what} is a {type(data).__name__} with no tensor in it; pass a batch or a DataLoader.")
        if sizes[0] == 0:
            raise LPKError(f"{what} is empty; it needs at least one sample.")
        batch = Batch(data, sizes[0]).to(self.sandbox.device)
        if len(set(sizes)) == 1:
            return batch
        with torch.no_grad():
            try:
                losses = self.loss_fn(self.sandbox.model, batch.data)
            except (RuntimeError, ValueError) as error:
                raise LPKError(f"loss_fn failed on {what}, whose tensors have lengths {sizes}: {error}") from error
        fits = isinstance(losses, Tensor) and losses.ndim == 1 and len(losses) in sizes
        return Batch(batch.data, len(losses if fits else require_losses(losses, batch.size)))

    def plan(self, batch: Batch) -> Plan:
        """One sample shows nothing of layouts, so single samples have a plan of their own."""
        single = batch.size == 1
        if single not in self._plans:
            self._plans[single] = make_plan(self.sandbox, self.loss_fn, batch)
        return self._plans[single]

    def losses(self, batch: Batch) -> Tensor:
        """With its graph: under `no_grad`, attention takes a fused path that treats padding differently."""
        return require_losses(self.loss_fn(self.sandbox.model, batch.data), batch.size)

    def summed_gradient(self, batch: Batch, weight: float) -> tuple[Tensor, Weights]:
        """The losses, and the flattened gradient of `weight` times their sum."""
        losses, parameters = self.losses(batch), self.sandbox.parameters
        grads = torch.autograd.grad(losses, [*parameters.values()], torch.full_like(losses, weight), allow_unused=True)
        return losses.detach(), flat_gradients(parameters, grads)

    def gradients(self, batch: Batch) -> tuple[Tensor, Gradients]:
        plan = self.plan(batch)
        recorder = Recorder(self.sandbox, plan.shared)
        losses = recorded_losses(recorder, self.loss_fn, batch)
        pairs = [(call, tap) for call, taps in recorder.calls for tap in taps]
        grads = tap_gradients(losses, [tap for _, tap in pairs], torch.ones_like(losses))
        arrived = [(call, tap, grad) for (call, tap), grad in zip(pairs, grads, strict=True) if grad is not None]
        unknown = {tap.site for _, tap, _ in arrived if plan.rows(tap, batch.size) is None}
        if not unknown <= self._checked:
            self._checked |= unknown
            make_plan(self.sandbox, self.loss_fn, batch, plan)
            return self.gradients(batch)
        general = plan.general | plan.rerun | {name for site in unknown for name in site.parameters}
        general |= {name for call, tap, _ in arrived if call.random_state for name in tap.site.parameters}
        with torch.no_grad():
            terms = plan.shares(arrived, batch.size, self.sandbox, general, {})
        if general:
            terms |= self._general(batch, [name for name in self.sandbox.parameters if name in general], plan, losses)
        return losses.detach(), Gradients(batch.size, {name: merge(found) for name, found in terms.items()})

    def _general(self, batch: Batch, names: Collection[str], plan: Plan, losses: Tensor) -> dict[str, list[Term]]:
        key = frozenset(names)
        if batch.size > 1 and batch.stacked_form() is not None and self._vmap_works.get(key, True):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # about batching rules that torch lacks
                    terms = by_vmap(self.sandbox, self.loss_fn, batch, names)
            except Exception:  # vmap's refusals have no type of their own; a real fault comes up again in the loop
                self._vmap_works[key] = False
            else:
                if key not in self._vmap_works:  # a parameter that is reached by a closure silently gets zeros
                    weights = torch.linspace(0.5, 1.5, batch.size).to(losses)
                    failures = weighted_check(self.sandbox, losses, weights, plan.epsilon)
                    self._vmap_works[key] = not failures(Gradients(batch.size, terms)) & key
                if self._vmap_works[key]:
                    return terms
        return by_loop(self.sandbox, self.loss_fn, batch, names)
