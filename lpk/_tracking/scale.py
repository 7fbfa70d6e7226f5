"""Measuring the weight that the loop's loss gives each sample.

A share is s_i times the gradient of sample i's loss. The bound needs s_i, and a sum taken for a mean would inflate
it while the ledger still added up. So `loss_fn` is run with the model's live outputs in place of the model: the
gradient it sends to them, beside the one that the loop sent, gives s_i for the cost of the loss alone.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lpk._gradients.batches import Batch, leaves, map_tensors
from lpk._gradients.engine import Engine
from lpk._gradients.gradients import Gradients, add_gradients, rounding_tolerance, working_dtype
from lpk._gradients.isolation import Sandbox
from lpk._tracking.outputs import Output


@dataclass(frozen=True)
class Scale:
    """Norms of the loop's gradient and of `loss_fn`'s for each sample, and their inner product.

    `at_output` says that they were taken at the model's output, and not at its parameters.
    """

    live: np.ndarray
    own: np.ndarray
    product: np.ndarray
    losses: np.ndarray
    at_output: bool

    @staticmethod
    def joined(scales: list["Scale"]) -> "Scale":
        if len(scales) == 1:
            return scales[0]
        live, own, product, losses = np.concatenate([[s.live, s.own, s.product, s.losses] for s in scales], 1)
        return Scale(live, own, product, losses, all(scale.at_output for scale in scales))

    def weights(self) -> tuple[np.ndarray, int, float]:
        """1 / |s_i| or else 0, the number of samples whose gradient is known, and the sum of their |s_i|."""
        inverse = np.divide(self.own, self.live, out=np.zeros_like(self.own), where=self.live > 0)
        count = int(((self.live > 0) | (self.own == 0)).sum())  # a sample of weight 0 shows nothing of its gradient
        return inverse, count, float((1 / inverse[inverse > 0]).mean()) * count if inverse.any() else 0.0

    def parallel(self, epsilon: float) -> bool:
        """Whether the loop's loss is `loss_fn` up to a weight for each sample."""
        trained = self.live > 0
        across = float((self.own[trained] ** 2 - (self.product[trained] / self.live[trained]) ** 2).sum())
        tolerance = max(1e-2, 4 * rounding_tolerance(epsilon))
        rounding = len(trained) * (8 * epsilon) ** 2  # the gradient of a saturated loss is mostly rounding
        return across <= tolerance**2 * float(self.own @ self.own) + rounding


def measure_scale(engine: Engine, batch: Batch, outputs: list[Output], shares: Gradients) -> Scale:
    """Call it in an isolated sandbox."""
    return _at_outputs(engine, batch, outputs) or _at_parameters(engine, batch, shares)


@contextmanager
def _answering(sandbox: Sandbox, answers: dict[str, deque[Any]]) -> Iterator[None]:
    """Make modules return their `answers` in turn, without running."""

    def replace(name: str) -> Any:
        module = sandbox.modules[name]
        earlier, forward = vars(module).get("forward"), module.forward
        vars(module)["forward"] = lambda *a, **k: answers[name].popleft() if answers[name] else forward(*a, **k)
        return module, earlier

    replaced = [replace(name) for name in answers]
    try:
        yield
    finally:
        for module, earlier in replaced:
            if earlier is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = earlier


def _at_outputs(engine: Engine, batch: Batch, outputs: list[Output]) -> Scale | None:
    answers: dict[str, deque[Any]] = {}
    candidates = []
    for output in sorted(outputs, key=lambda output: output.serial):
        value = map_tensors(_differentiable, output.value)
        answers.setdefault(output.module, deque()).append(map_tensors(torch.clone, value))  # loss_fn may edit it
        candidates += [(leaf, *output.gradients[path]) for path, leaf in leaves(value) if path in output.gradients]
    if not candidates:
        return None
    with _answering(engine.sandbox, answers):
        losses = engine.losses(batch)
    if not losses.requires_grad:
        return None
    # Only at the last output is the loop's gradient sure to have come straight from the loss.
    candidates.sort(key=lambda candidate: -candidate[3])
    grads = torch.autograd.grad(losses, [leaf for leaf, *_ in candidates], torch.ones_like(losses), allow_unused=True)
    for own, (_, live, rows, _) in zip(grads, candidates, strict=True):
        if own is not None:
            own, live = rows.positions(own, 1)[..., 0], rows.positions(live, 1)[..., 0].to(own.dtype)
            figures = [
                *(torch.linalg.vector_norm(grad, dim=1) for grad in (live, own)),
                torch.linalg.vecdot(live, own),
                losses.detach().to(own),
            ]
            live_norm, own_norm, product, losses = torch.stack(figures).cpu().double().numpy()
            return Scale(live_norm, own_norm, product, losses, at_output=True)
    return None


def _differentiable(tensor: Tensor) -> Tensor:
    return tensor.detach().to(working_dtype(tensor.dtype)).requires_grad_() if tensor.is_floating_point() else tensor


def _at_parameters(engine: Engine, batch: Batch, shares: Gradients) -> Scale:
    """A whole pass, for a loop whose outputs `loss_fn` does not reach through the same modules."""
    losses, gradients = engine.gradients(batch)
    live, own = shares.norms(engine.room), gradients.norms(engine.room)
    both = add_gradients([shares.scaled(torch.where(live > 0, own / live, 0.0)), gradients]).norms(engine.room)
    cosine = torch.where(own > 0, (both / own).square() / 2 - 1, 0.0)
    return Scale(live.numpy(), own.numpy(), (cosine * live * own).numpy(), losses.cpu().double().numpy(), False)
