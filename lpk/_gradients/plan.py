"""The self-check: where samples lie in each call's output, and which parameters the rules get right."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lpk._errors import LPKError, NotFinite
from lpk._gradients.batches import Batch, LossFn, require_losses
from lpk._gradients.calls import Call, Result, Site, Tap
from lpk._gradients.gradients import Gradients, flat_gradients, rounding_tolerance
from lpk._gradients.isolation import Sandbox, weights_set
from lpk._gradients.recorder import Recorder
from lpk._gradients.rows import Layout, Rows, find_layout
from lpk._gradients.terms import Term, merge, squared_norms

_CHECK_SAMPLES = 13
_MOST_ROUNDS = 5


@dataclass
class Plan:
    """`rerun` and `general` name the parameters that failed the check with rules, and with calls run again."""

    layouts: dict[Site, Layout] = field(default_factory=dict)
    shared: set[Site] = field(default_factory=set)
    rerun: set[str] = field(default_factory=set)
    general: set[str] = field(default_factory=set)
    epsilon: float = 0.0
    bytes_per_sample: int = 0

    def rows(self, tap: Result, size: int) -> Rows | None:
        layout = self.layouts.get(tap.site)
        return Rows(layout, size) if layout is not None and layout.fits(tap.shape, size) else None

    def shares(
        self,
        arrived: Iterable[tuple[Call, Result, Tensor]],
        size: int,
        sandbox: Sandbox,
        skip: Collection[str],
        paths: dict[str, str],
    ) -> dict[str, list[Term]]:
        """Per-sample gradients from the gradients that `arrived` at taps; `paths` learns how each was got."""
        terms: dict[str, list[Term]] = {}
        for call, tap, grad in arrived:
            if grad.numel() and (rows := self.rows(tap, size)) is not None:
                for name, term, by_rule in call.shares(tap, grad, rows, sandbox, skip, self.rerun):
                    terms.setdefault(name, []).append(term)
                    paths[name] = "fast" if by_rule and paths.get(name, "fast") == "fast" else "general"
        return terms


def rounding_of(dtype: torch.dtype, device: torch.device) -> float:
    reduced = device.type == "cuda" and dtype == torch.float32  # TensorFloat-32, on by default for convolutions
    return 2.0**-10 if reduced and torch.backends.cudnn.allow_tf32 else torch.finfo(dtype).eps


class _ModuleRecorder(Recorder):
    """Also taps what each module returns."""

    def __init__(self, sandbox: Sandbox, shared: Collection[Site]) -> None:
        super().__init__(sandbox, shared)
        self.outputs: list[Tap] = []

    def leave_module(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self.outputs += [Tap.on(leaf, site, self.sources) for leaf, site in self.output_sites(module, output)]


def recorded_losses(recorder: Recorder, loss_fn: LossFn, batch: Batch) -> Tensor:
    recorder.attach()
    try:
        losses = loss_fn(recorder.sandbox.model, batch.data)
    finally:
        recorder.detach()
    if not require_losses(losses, batch.size).requires_grad:
        raise LPKError(
            "loss_fn's result does not depend on any trained parameter. "
            "Call the model that it is given, without torch.no_grad() or .detach()."
        )
    return losses


def tap_gradients(losses: Tensor, taps: list[Tap], weights: Tensor) -> list[Tensor | None]:
    """Gradients at the taps alone: autograd skips those of the weights, a third of its work."""
    if not taps:
        return []
    grads = torch.autograd.grad(losses, [tap.edge for tap in taps], weights, retain_graph=True, allow_unused=True)
    return [None if grad is None else grad.reshape(tap.shape) for tap, grad in zip(taps, grads, strict=True)]


def _check_batch(batch: Batch) -> Batch:
    """A few samples from all over the batch, where it is plain how to take them."""
    if batch.size <= _CHECK_SAMPLES or batch.stacked_form() is None:
        return batch
    return batch.take(np.linspace(0, batch.size - 1, _CHECK_SAMPLES).astype(int))


def _shaken(sandbox: Sandbox, generator: torch.Generator) -> dict[str, Tensor]:
    """Weights without all-zero tensors, behind which (LoRA's B, say) gradients vanish and any rule would pass."""
    return {
        name: 0.02 * torch.randn(parameter.shape, generator=generator).to(parameter)
        for name, parameter in sandbox.parameters.items()
        if not parameter.any()
    }


def make_plan(sandbox: Sandbox, loss_fn: LossFn, batch: Batch, plan: Plan | None = None) -> Plan:
    """Check the fast path against autograd under random per-sample weights. Call it in an isolated sandbox.

    A plain sum would miss rows that are credited to the wrong sample. An earlier `plan` is extended.
    """
    plan = plan or Plan()
    generator = torch.Generator().manual_seed(0)
    small = _check_batch(batch)
    with weights_set(sandbox.parameters, _shaken(sandbox, generator)):
        for rounds_left in reversed(range(_MOST_ROUNDS)):
            recorder = _ModuleRecorder(sandbox, plan.shared)
            try:
                losses = recorded_losses(recorder, loss_fn, small)
            except Exception:
                if small is not batch:  # report it, if at all, for the batch that the user knows
                    small = batch
                    continue
                raise
            if not losses.isfinite().all():
                raise NotFinite(
                    "loss_fn gave NaN or infinite losses before any training; look for such values in the data."
                )
            weights = (0.5 + torch.randperm(small.size, generator=generator) / small.size).to(losses)
            arrived, mixed = _learn_layouts(plan, recorder, losses, weights)
            if not mixed or not rounds_left:
                break
            plan.shared |= mixed
        _demote_failures(plan, sandbox, arrived, losses, weights)
    return plan


def _learn_layouts(
    plan: Plan, recorder: _ModuleRecorder, losses: Tensor, weights: Tensor
) -> tuple[list[tuple[Call, Tap, Tensor]], set[Site]]:
    """Returns the gradients that arrived at calls, and the sites of calls whose results mix samples."""
    pairs = [(call, tap) for call, taps in recorder.calls for tap in taps]
    taps = [tap for _, tap in pairs] + recorder.outputs
    plain, weighted = tap_gradients(losses, taps, torch.ones_like(losses)), tap_gradients(losses, taps, weights)
    found: dict[Site, set[Layout | None]] = {}
    plan.epsilon = max(plan.epsilon, torch.finfo(losses.dtype).eps)
    for tap, grad, weighted_grad in zip(taps, plain, weighted, strict=True):
        if grad is not None and weighted_grad is not None:
            epsilon = rounding_of(grad.dtype, grad.device)
            plan.epsilon = max(plan.epsilon, epsilon)
            layout = find_layout(grad, weighted_grad, weights, 4 * rounding_tolerance(epsilon))
            if layout is not None or grad.isfinite().all() and grad.any():
                found.setdefault(tap.site, set()).add(layout)
    for site, layouts in found.items():
        layout = next(iter(layouts))
        if len(layouts) == 1 and layout is not None:
            plan.layouts[site] = layout
    activations = sum(grad.nbytes for grad in plain if grad is not None)
    plan.bytes_per_sample = max(plan.bytes_per_sample, 2 * activations // len(losses))
    arrived = [(call, tap, grad) for (call, tap), grad in zip(pairs, plain, strict=False) if grad is not None]
    return arrived, {tap.site for _, tap in pairs if found.get(tap.site) == {None}}


def _demote_failures(
    plan: Plan, sandbox: Sandbox, arrived: list[tuple[Call, Tap, Tensor]], losses: Tensor, weights: Tensor
) -> None:
    fails = weighted_check(sandbox, losses, weights, plan.epsilon)
    unsettled = set(sandbox.parameters) - plan.general
    for demoted in (plan.rerun, plan.general):
        with torch.no_grad():
            terms = plan.shares(arrived, len(losses), sandbox, set(sandbox.parameters) - unsettled, {})
            gradients = Gradients(len(losses), {name: merge(found) for name, found in terms.items()})
            plan.bytes_per_sample += gradients.nbytes // len(losses)
            unsettled &= fails(gradients)
        demoted |= unsettled


def weighted_check(
    sandbox: Sandbox, losses: Tensor, weights: Tensor, epsilon: float
) -> Callable[[Gradients], set[str]]:
    """A function that names the parameters whose per-sample gradients do not add up to autograd's weighted sum."""
    grads = torch.autograd.grad(losses, list(sandbox.parameters.values()), weights, True, allow_unused=True)
    expected = flat_gradients(sandbox.parameters, grads)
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
