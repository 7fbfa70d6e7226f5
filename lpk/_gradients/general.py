"""The general path: per-sample gradients by autograd, for whatever no rule covers."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lpk._data.batches import Batch, map_tensors, tensors
from lpk._gradients.forms.terms import Dense, Term
from lpk._isolation.model import IsolatedModel
from lpk._weights import flat_gradients, working_dtype


def one_by_one(inputs: Mapping[Any, Any], part: Callable[[int], tuple[Any, Tensor]], samples: int) -> dict[Any, Term]:
    """Return each sample's gradient at those `inputs` that any reaches, by a backward pass each: exact, and slow.

    `part(sample)` gives a tensor or an edge of the graph, and that sample's part of the gradient there.
    """
    found: dict[Any, Tensor] = {}
    for sample in range(samples):
        output, grad = part(sample)
        grads = torch.autograd.grad([output], list(inputs.values()), [grad], retain_graph=True, allow_unused=True)
        for key, gradient in flat_gradients(inputs, grads).items():
            if key not in found:
                found[key] = gradient.new_zeros(samples, len(gradient))
            found[key][sample] = gradient
    return {key: Dense(found[key]) for key in inputs if key in found}


def all_at_once(inputs: Mapping[str, Tensor], output: Tensor, grads: Tensor) -> dict[str, Term]:
    """Return what `one_by_one` does, from a single batched pass. `grads` has each sample's gradient at `output`."""
    found = torch.autograd.grad(output, [*inputs.values()], grads, True, allow_unused=True, is_grads_batched=True)
    return {
        key: Dense(gradient.reshape(len(grads), -1).to(working_dtype(gradient.dtype), copy=True))
        for key, gradient in zip(inputs, found, strict=True)
        if gradient is not None
    }


def by_loop(model: IsolatedModel, batch: Batch, names: Collection[str]) -> dict[str, list[Term]]:
    """Return each sample's gradient from a pass of its own or, if the batch cannot be cut, from one that they share."""
    losses = None if batch.cuttable else model.losses(batch)

    def own_loss(sample: int) -> tuple[Tensor, Tensor]:
        loss = model.loss_fn(model.module, batch.take([sample]).data).sum() if losses is None else losses[sample]
        return loss, torch.ones_like(loss)

    found = one_by_one({name: model.parameters[name] for name in names}, own_loss, batch.size)
    return {name: [term] for name, term in found.items()}


class _Loss(nn.Module):
    """A model's `loss_fn` as a module, since `functional_call` takes only modules."""

    def __init__(self, model: IsolatedModel) -> None:
        super().__init__()
        self.model, self._loss_fn = model.module, model.loss_fn

    def forward(self, data: Any) -> Tensor:
        return self._loss_fn(self.model, data)


def by_vmap(model: IsolatedModel, batch: Batch, names: Collection[str]) -> dict[str, list[Term]]:
    """Return each sample's gradient from one pass under `vmap`, which raises for many models."""
    module = _Loss(model)

    def loss(weights: dict[str, Tensor], sample: list[Tensor]) -> Tensor:
        columns = iter(sample)
        data = map_tensors(lambda _: next(columns)[None], batch.data)
        return torch.func.functional_call(module, weights, (data,))[0]

    weights = {f"model.{name}": model.parameters[name].detach() for name in names}
    with torch.no_grad():
        grads = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(weights, tensors(batch.data))
    by_name = zip(names, grads.values(), strict=True)
    return {name: [Dense(grad.reshape(batch.size, -1).to(working_dtype(grad.dtype)))] for name, grad in by_name}
