"""From how a measure depends on the weights after an update, to how it depends on that update's gradient.

With y the measure's gradient at the weights after step t, and the coefficients of `Update`:

    u = carry' u' - lr of_momentum y                  its gradient at the momentum; a prime marks the next step's
    s = beta2' s' + y dmove/dv                        and at Adam's second moment v
    gamma = gain u - lr of_gradient y + 2 (1 - beta2) g s

Everything has a first axis that runs over the probes.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from lpk._errors import LPKError
from lpk._optimizers.preconditioner import Update
from lpk._optimizers.registry import SteppedParameter
from lpk._optimizers.rules.adam import adam, adamw
from lpk._optimizers.rules.sgd import sgd
from lpk._recording.batch_step import Clip
from lpk._weights import Weights

_RULES = {optim.SGD: sgd, optim.Adam: adam, optim.AdamW: adamw}


def require_differentiable(kinds: list[str]) -> None:
    supported = [f"torch.optim.{kind.__name__}" for kind in _RULES]
    if others := [kind for kind in kinds if kind not in supported]:
        raise LPKError(
            f"lpk cannot predict removals under {others[0]}, only under torch's SGD, Adam and AdamW. "
            "removal.retrain works with any optimizer."
        )


@dataclass(frozen=True)
class SecondMoment:
    """Adam's v to first order: `slope` is dmove/dv, and `growth` dv/dg. `is_largest` is where amsgrad took it."""

    decay: float
    slope: Tensor
    growth: Tensor
    is_largest: Tensor | None


def linearized(optimizer: Optimizer, p: SteppedParameter, had_state: bool) -> tuple[Update, SecondMoment | None]:
    """Return one parameter's update in one step, to first order. Only Adam's has a second moment."""
    update = _RULES[type(optimizer)](p)
    if isinstance(optimizer, optim.SGD):  # its first momentum is the gradient, without dampening
        return update if had_state else replace(update, gain=1.0), None
    beta2, amsgrad = p.betas[1], p.group.get("amsgrad")
    root = p.moment("max_exp_avg_sq" if amsgrad else "exp_avg_sq").sqrt()
    denominator = 2 * root * (root + p.group["eps"] * (1 - beta2**p.step) ** 0.5)
    slope = torch.where(denominator > 0, update.of_momentum * update.lr * p.moment("exp_avg") / denominator, 0)
    gradient = (-p.gradient if update.maximize else p.gradient).add(p.weight, alpha=update.weight_decay)
    is_largest = p.state["exp_avg_sq"] >= p.state["max_exp_avg_sq"] if amsgrad else None
    return update, SecondMoment(beta2, slope, gradient.mul_(2 * (1 - beta2)), is_largest)


class UpdateAdjoint:
    """Takes one parameter's y, which is `weight` and changes in place, back through its updates."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self._moments: Weights = defaultdict(lambda: torch.zeros_like(weight))

    def back_through(self, update: Update, moment: SecondMoment | None) -> Tensor:
        """Go back through one update, and return gamma. The caller adds what the gradient owes to the weights."""
        y = self.weight
        if not update.carry and moment is None:
            gamma = y * (-update.lr * update.gain)
        else:
            u = self._moments["first"]
            if isinstance(update.lr, Tensor):
                u.addcmul_(y, update.lr, value=-update.of_momentum)
            else:
                u.add_(y, alpha=-update.lr * update.of_momentum)
            gamma = u * update.gain
            u.mul_(update.carry)
            if update.of_gradient:
                gamma.sub_(y * (update.lr * update.of_gradient))
        if moment is not None:
            s = self._moments["second"]
            if moment.is_largest is None:
                s.addcmul_(y, moment.slope)
            else:
                largest = self._moments["largest"].addcmul_(y, moment.slope)
                s.addcmul_(largest, moment.is_largest.to(s))
                largest.masked_fill_(moment.is_largest, 0)
            gamma.addcmul_(s, moment.growth)
            s.mul_(moment.decay)
        if update.shrink:
            y.mul_(1 - update.shrink)
        if update.weight_decay:
            y.add_(gamma, alpha=update.weight_decay)
        return gamma.neg_() if update.maximize else gamma


def back_through_clip(clip: Clip, gradient: Weights, gammas: Weights) -> None:
    """Changes `gammas` from after the clip to before it. `gradient` is as the clip found it."""
    if clip.order is None:
        for name in gradient.keys() & gammas.keys():
            gammas[name].mul_(gradient[name].abs() <= clip.limit)
        return
    leaves = {name: grad.detach().requires_grad_() for name, grad in gradient.items()}
    with torch.enable_grad():
        norms = [torch.linalg.vector_norm(grad, clip.order) for grad in leaves.values()]
        factor = clip.limit / (torch.linalg.vector_norm(torch.stack(norms), clip.order) + 1e-6)
    if factor >= 1 or not (names := [name for name in gradient if name in gammas]):
        return
    along = sum(gammas[name].flatten(1) @ gradient[name].flatten() for name in names)
    for name, slope in zip(leaves, torch.autograd.grad(factor, list(leaves.values())), strict=True):
        through_norm = torch.outer(along, slope.flatten()).view(-1, *slope.shape)  # type: ignore[arg-type]
        gammas[name] = through_norm.add_(gammas[name], alpha=float(factor.detach())) if name in names else through_norm
