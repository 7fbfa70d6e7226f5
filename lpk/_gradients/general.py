"""The general path for a batch that lpk runs itself: each sample's gradient from its own pass."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from lpk._gradients.batches import Batch, LossFn, map_tensors, tensors
from lpk._gradients.gradients import working_dtype
from lpk._gradients.isolation import Sandbox
from lpk._gradients.sources import stack_samples
from lpk._gradients.terms import Dense, Term


class _Loss(nn.Module):
    """`functional_call` takes a module."""

    def __init__(self, model: nn.Module, loss_fn: LossFn) -> None:
        super().__init__()
        self.model, self._loss_fn = model, loss_fn

    def forward(self, data: Any) -> Tensor:
        return self._loss_fn(self.model, data)


def by_vmap(sandbox: Sandbox, loss_fn: LossFn, batch: Batch, names: Collection[str]) -> dict[str, list[Term]]:
    """Raises for the many models that `vmap` refuses."""
    module = _Loss(sandbox.model, loss_fn)

    def loss(weights: dict[str, Tensor], sample: list[Tensor]) -> Tensor:
        columns = iter(sample)
        data = map_tensors(lambda _: next(columns)[None], batch.data)
        return torch.func.functional_call(module, weights, (data,))[0]

    weights = {f"model.{name}": sandbox.parameters[name].detach() for name in names}
    with torch.no_grad():
        grads = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(weights, tensors(batch.data))
    return {
        name: [Dense(grad.reshape(batch.size, -1).to(working_dtype(grad.dtype)))]
        for name, grad in zip(names, grads.values(), strict=True)
    }


def by_loop(sandbox: Sandbox, loss_fn: LossFn, batch: Batch, names: Collection[str]) -> dict[str, list[Term]]:
    parameters = [sandbox.parameters[name] for name in names]
    samples = []
    for sample in range(batch.size):
        loss = loss_fn(sandbox.model, batch.take([sample]).data).sum()
        samples.append(torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True))
    return {name: [stack_samples(grads)] for name, grads in zip(names, zip(*samples, strict=True), strict=True)}
