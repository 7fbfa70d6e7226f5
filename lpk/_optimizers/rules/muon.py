"""The update rule of Muon: a step with momentum, which a symmetric matrix then orthogonalizes."""

import torch

from lpk import _torch
from lpk._optimizers.matrices import Side
from lpk._optimizers.preconditioner import Update
from lpk._optimizers.registry import SteppedParameter, rule_for

_MUON = getattr(torch.optim, "Muon", "torch.optim.Muon")  # from torch 2.9


def _orthogonalizer(p: SteppedParameter) -> Side:
    """Return the symmetric P that the Newton-Schulz steps amount to: each multiplies X by a polynomial in X X^T."""
    direction = p.state["momentum_buffer"].clone()
    if p.group["nesterov"]:
        direction = torch.empty_like(direction).copy_(p.gradient).lerp(direction, p.group["momentum"])
    on_left, (a, b, c) = direction.shape[0] <= direction.shape[1], p.group["ns_coefficients"]
    start = (direction if on_left else direction.T).to(p.gradient.dtype)
    identity = torch.eye(len(start), dtype=start.dtype, device=start.device)
    factor = identity / start.norm().clamp(min=p.group["eps"])
    for _ in range(p.group["ns_steps"]):
        iterate = factor @ start
        gram = iterate @ iterate.T
        factor = torch.addmm(a * identity + b * gram, gram, gram, alpha=c) @ factor
    factor = (factor + factor.T) / 2
    exact = factor @ start
    rounding = _torch.orthogonalized(direction, p.group).to(exact) - (exact if on_left else exact.T)
    return Side(factor, on_left, -_torch.muon_rate(p.group, p.parameter.shape) * rounding.flatten())


@rule_for(_MUON, momentum_key="momentum_buffer", always_remembers=True, only_if_needed=True, side=_orthogonalizer)
def muon(p: SteppedParameter) -> Update:
    momentum = float(p.group["momentum"])
    of_momentum, of_gradient = (momentum, 1 - momentum) if p.group["nesterov"] else (1.0, 0.0)
    lr = _torch.muon_rate(p.group, p.parameter.shape)
    return p.update(True, lr=lr, carry=momentum, gain=1 - momentum, of_momentum=of_momentum, of_gradient=of_gradient)
