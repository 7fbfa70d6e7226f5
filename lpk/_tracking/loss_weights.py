"""Measuring the weight that the loop's loss gives each sample.

A share is s_i times the gradient of sample i's loss. The bound needs s_i, and a sum taken for a mean would inflate
it while the ledger still added up. So `loss_fn` is run with the model's live outputs in place of the model: the
gradient it sends to them, beside the one that the loop sent, gives s_i for the cost of the loss alone.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lpk._gradients.batches import Batch, leaves, map_tensors
from lpk._gradients.engine import Engine
from lpk._gradients.gradients import Gradients, add_gradients, rounding_tolerance, working_dtype
from lpk._gradients.sandbox import StandIn
from lpk._tracking.backward_pass import OutputGradient


@dataclass(frozen=True)
class LossWeights:
    """Norms of the loop's gradient and of `loss_fn`'s for each sample, and their inner product.

    `at_output` says that they were taken at the model's output, and not at its parameters.
    """

    live: np.ndarray
    own: np.ndarray
    product: np.ndarray
    losses: np.ndarray
    at_output: bool

    @staticmethod
    def joined(batches: list["LossWeights"]) -> "LossWeights":
        if len(batches) == 1:
            return batches[0]
        live, own, product, losses = np.concatenate([[s.live, s.own, s.product, s.losses] for s in batches], 1)
        return LossWeights(live, own, product, losses, all(batch.at_output for batch in batches))

    def inverse(self) -> np.ndarray:
        """1 / |s_i|, or 0 for a sample that was not trained on."""
        return np.divide(self.own, self.live, out=np.zeros_like(self.own), where=self.live > 0)

    def known(self) -> int:
        """The number of samples whose gradient is known: one of weight 0 shows nothing of it."""
        return int(((self.live > 0) | (self.own == 0)).sum())

    def total(self) -> float:
        """The sum of |s_i| over those."""
        inverse = self.inverse()
        return float((1 / inverse[inverse > 0]).mean()) * self.known() if inverse.any() else 0.0

    def same_loss(self, epsilon: float) -> bool:
        """Whether the loop's loss is `loss_fn` up to a weight for each sample."""
        trained = self.live > 0
        along = self.product[trained] / self.live[trained]
        across = float((self.own[trained] ** 2 - along**2).sum())
        tolerance = max(1e-2, 4 * rounding_tolerance(epsilon))
        rounding = len(trained) * (8 * epsilon) ** 2  # the gradient of a saturated loss is mostly rounding
        return across <= tolerance**2 * float(self.own @ self.own) + rounding


def measure_loss_weights(engine: Engine, batch: Batch, found: list[OutputGradient], shares: Gradients) -> LossWeights:
    batch = batch.to(engine.model.device)
    at_outputs = engine.sandbox.run(lambda model: _at_outputs(model, batch, found)) if found else None
    return at_outputs or _at_parameters(engine, batch, shares)


def _answer(module: nn.Module, answers: deque[Any]) -> None:
    """Make a stand-in's module return `answers` in turn, without running."""
    forward = module.forward
    vars(module)["forward"] = lambda *args, **kwargs: answers.popleft() if answers else forward(*args, **kwargs)


def _at_outputs(model: StandIn, batch: Batch, found: list[OutputGradient]) -> LossWeights | None:
    outputs = sorted({gradient.output for gradient in found}, key=lambda output: output.number)
    values = {output: map_tensors(_differentiable, output.value) for output in outputs}
    answers: dict[str, deque[Any]] = {}
    for output, value in values.items():
        answers.setdefault(output.module, deque()).append(map_tensors(torch.clone, value))  # loss_fn may edit it
    for name, queue in answers.items():
        _answer(model.module.get_submodule(name), queue)
    losses = model.losses(batch)
    if not losses.requires_grad:
        return None
    # Only at the last output is the loop's gradient sure to have come straight from the loss.
    found = sorted(found, key=lambda gradient: -gradient.order)
    inputs = [dict(leaves(values[gradient.output]))[gradient.path] for gradient in found]
    grads = torch.autograd.grad(losses, inputs, torch.ones_like(losses), allow_unused=True)
    for own, gradient in zip(grads, found, strict=True):
        if own is not None:
            own, live = (gradient.rows.positions(grad, 1)[..., 0].to(own.dtype) for grad in (own, gradient.grad))
            norms = (torch.linalg.vector_norm(grad, dim=1) for grad in (live, own))
            figures = torch.stack([*norms, torch.linalg.vecdot(live, own), losses.detach().to(own)])
            live_norm, own_norm, product, measured = figures.cpu().double().numpy()
            return LossWeights(live_norm, own_norm, product, measured, at_output=True)
    return None


def _differentiable(tensor: Tensor) -> Tensor:
    return tensor.detach().to(working_dtype(tensor.dtype)).requires_grad_() if tensor.is_floating_point() else tensor


def _at_parameters(engine: Engine, batch: Batch, shares: Gradients) -> LossWeights:
    """A whole pass, for a loop whose outputs `loss_fn` does not reach through the same modules."""
    losses, gradients = engine.gradients(batch)
    live, own = shares.norms(engine.max_elements), gradients.norms(engine.max_elements)
    both = add_gradients([shares.scaled(torch.where(live > 0, own / live, 0.0)), gradients]).norms(engine.max_elements)
    cosine = torch.where(own > 0, (both / own).square() / 2 - 1, 0.0)
    return LossWeights(live.numpy(), own.numpy(), (cosine * live * own).numpy(), losses.numpy(), False)
