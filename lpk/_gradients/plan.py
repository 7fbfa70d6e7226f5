"""The self-check: where samples lie in each call's output, and which parameters the rules get right."""

import copy
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lpk._errors import LPKError, NotFinite
from lpk._gradients.batches import Batch
from lpk._gradients.calls import Call, Output, OutputKey
from lpk._gradients.gradients import Gradients, flat_gradients, rounding_tolerance
from lpk._gradients.interception import Interceptor
from lpk._gradients.model import TrackedModel
from lpk._gradients.rows import Layout, Rows, find_layout
from lpk._gradients.sandbox import StandIn
from lpk._gradients.terms import Term, merge, squared_norms
from lpk._gradients.tracer import CallTracer

_CHECK_SAMPLES = 13
_MOST_ROUNDS = 5

# A call, one of its outputs, and the gradient there.
CallGradient = tuple[Call, Output, Tensor]


@dataclass
class Plan:
    """`rerun` and `general` name the parameters that failed the check with rules, and with calls run again.

    `shared` outputs belong to no one sample. `examined` are those that the check has been repeated for.
    """

    layouts: dict[OutputKey, Layout] = field(default_factory=dict)
    shared: set[OutputKey] = field(default_factory=set)
    examined: set[OutputKey] = field(default_factory=set)
    rerun: set[str] = field(default_factory=set)
    general: set[str] = field(default_factory=set)
    epsilon: float = 0.0
    bytes_per_sample: int = 0

    def copy(self) -> "Plan":
        return Plan(**{name: copy.copy(value) for name, value in vars(self).items()})

    def rows(self, output: Output, size: int) -> Rows | None:
        layout = self.layouts.get(output.key)
        return Rows(layout, size) if layout is not None and layout.fits(output.shape, size) else None

    def shares(
        self, arrived: Iterable[CallGradient], size: int, model: TrackedModel, skip: Collection[str]
    ) -> Gradients:
        terms: dict[str, list[Term]] = {}
        for call, output, grad in arrived:
            if grad.numel() and (rows := self.rows(output, size)) is not None:
                for name, term, _ in call.shares(output.key.place, grad, rows, model, skip, self.rerun):
                    terms.setdefault(name, []).append(term)
        return Gradients(size, {name: merge(found) for name, found in terms.items()})


def rounding_of(dtype: torch.dtype, device: torch.device) -> float:
    reduced = device.type == "cuda" and dtype == torch.float32  # TensorFloat-32, on by default for convolutions
    return 2.0**-10 if reduced and torch.backends.cudnn.allow_tf32 else torch.finfo(dtype).eps


class _ModuleTracer(CallTracer):
    """Also notes what each module returns."""

    def __init__(self, model: TrackedModel, shared: Collection[OutputKey]) -> None:
        super().__init__(model, shared)
        self.returned: list[Output] = []
        self._names = model.module_names()

    def leave_module(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if (name := self._names.get(id(module))) is not None:
            self.returned += [Output.of(leaf, key, self.sources) for leaf, key in self.module_outputs(name, output)]


def traced_losses(tracer: CallTracer, model: StandIn, batch: Batch) -> Tensor:
    losses = Interceptor(tracer).during(lambda: model.losses(batch))
    if not losses.requires_grad:
        raise LPKError(
            "loss_fn's result does not depend on any trained parameter. "
            "Call the model that it is given, without torch.no_grad() or .detach()."
        )
    return losses


def output_gradients(losses: Tensor, outputs: list[Output], weights: Tensor) -> list[Tensor | None]:
    """Gradients at the outputs alone: autograd skips those of the weights, a third of its work."""
    if not outputs:
        return []
    grads = torch.autograd.grad(losses, [o.edge for o in outputs], weights, retain_graph=True, allow_unused=True)
    return [None if grad is None else grad.reshape(o.shape) for o, grad in zip(outputs, grads, strict=True)]


def _check_batch(batch: Batch) -> Batch:
    """A few samples from all over the batch, where it is plain how to take them."""
    if batch.size <= _CHECK_SAMPLES or batch.stacked_form() is None:
        return batch
    return batch.take(np.linspace(0, batch.size - 1, _CHECK_SAMPLES).astype(int))


def _shake(model: StandIn, generator: torch.Generator) -> None:
    """Replace all-zero tensors, behind which (LoRA's B, say) gradients vanish and any rule would pass."""
    for parameter in model.parameters.values():
        if not parameter.any():
            parameter.data = 0.02 * torch.randn(parameter.shape, generator=generator, device="cpu").to(parameter)


def make_plan(model: StandIn, batch: Batch, earlier: Plan) -> Plan:
    """`earlier`, extended by checking the fast path against autograd under random per-sample weights.

    A plain sum would miss rows that are credited to the wrong sample.
    """
    plan, small = earlier.copy(), _check_batch(batch)
    generator = torch.Generator("cpu").manual_seed(0)
    _shake(model, generator)
    for rounds_left in reversed(range(_MOST_ROUNDS)):
        tracer = _ModuleTracer(model, plan.shared)
        try:
            losses = traced_losses(tracer, model, small)
        except Exception:
            if small is not batch:  # report it, if at all, for the batch that the user knows
                small = batch
                continue
            raise
        if not losses.isfinite().all():
            raise NotFinite(
                "loss_fn gave NaN or infinite losses before any training; look for such values in the data."
            )
        weights = (0.5 + torch.randperm(small.size, generator=generator, device="cpu") / small.size).to(losses)
        arrived, mixed = _learn_layouts(plan, tracer, losses, weights)
        if not mixed or not rounds_left:
            break
        plan.shared |= mixed
    _demote_failures(plan, model, arrived, losses, weights)
    return plan


def _learn_layouts(
    plan: Plan, tracer: _ModuleTracer, losses: Tensor, weights: Tensor
) -> tuple[list[CallGradient], set[OutputKey]]:
    """Returns the gradients that arrived at calls, and the keys of the calls' outputs that mix samples."""
    pairs = [(call, output) for call, outputs in tracer.calls for output in outputs]
    outputs = [output for _, output in pairs] + tracer.returned
    plain = output_gradients(losses, outputs, torch.ones_like(losses))
    weighted = output_gradients(losses, outputs, weights)
    found: dict[OutputKey, set[Layout | None]] = {}
    plan.epsilon = max(plan.epsilon, torch.finfo(losses.dtype).eps)
    for output, grad, weighted_grad in zip(outputs, plain, weighted, strict=True):
        if grad is not None and weighted_grad is not None:
            epsilon = rounding_of(grad.dtype, grad.device)
            plan.epsilon = max(plan.epsilon, epsilon)
            layout = find_layout(grad, weighted_grad, weights, 4 * rounding_tolerance(epsilon))
            if layout is not None or grad.isfinite().all() and grad.any():
                found.setdefault(output.key, set()).add(layout)
    for key, layouts in found.items():
        layout = next(iter(layouts))
        if len(layouts) == 1 and layout is not None:
            plan.layouts[key] = layout
    activations = sum(grad.nbytes for grad in plain if grad is not None)
    plan.bytes_per_sample = max(plan.bytes_per_sample, 2 * activations // len(losses))
    arrived = [(call, output, grad) for (call, output), grad in zip(pairs, plain, strict=False) if grad is not None]
    return arrived, {output.key for _, output in pairs if found.get(output.key) == {None}}


def _demote_failures(plan: Plan, model: StandIn, arrived: list[CallGradient], losses: Tensor, weights: Tensor) -> None:
    fails = weighted_check(model, losses, weights, plan.epsilon)
    unsettled = set(model.parameters) - plan.general
    for demoted in (plan.rerun, plan.general):
        with torch.no_grad():
            gradients = plan.shares(arrived, len(losses), model, set(model.parameters) - unsettled)
            plan.bytes_per_sample += gradients.nbytes // len(losses)
            unsettled &= fails(gradients)
        demoted |= unsettled


def weighted_check(model: StandIn, losses: Tensor, weights: Tensor, epsilon: float) -> Callable[[Gradients], set[str]]:
    """A function that names the parameters whose per-sample gradients do not add up to autograd's weighted sum."""
    grads = torch.autograd.grad(losses, list(model.parameters.values()), weights, True, allow_unused=True)
    expected = flat_gradients(model.parameters, grads)
    # Some gradients, such as a key bias's, are nothing but rounding; they are judged against the others.
    floor = 0.1 * sum(float(grad.norm()) ** 2 for grad in expected.values()) ** 0.5

    def failures(gradients: Gradients) -> set[str]:
        totals = gradients.scaled(weights).totals()
        failed = set()
        for name in expected.keys() | totals.keys():
            if name not in totals or name not in expected:
                failed.add(name)
                continue
            scale = float(squared_norms(gradients.terms[name], None, 2**20)[0].sum().sqrt() + expected[name].norm())
            if (totals[name] - expected[name]).norm() > rounding_tolerance(epsilon) * (scale + floor):
                failed.add(name)
        return failed

    return failures
