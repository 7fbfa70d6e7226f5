"""The tangent kernel of a finite network: the loss tangent kernel in which each output stands for a loss."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lpk._data.batches import Batch, leaves, map_tensors, possible_sizes, tensors
from lpk._errors import LPKError
from lpk._isolation.model import TrackedModel
from lpk._isolation.sandbox import Sandbox
from lpk._memory import require_memory
from lpk._samples.tangent_kernel import loss_tangent_kernel
from lpk._weights import working_dtype
from lpk.ntk._inputs import as_tensor


def empirical(
    model: nn.Module, x1: Any, x2: Any = None, *, trace: bool = False, memory_budget: int | None = None
) -> Tensor:
    """J(x1) J(x2)^T at the present weights, in eval mode: shape (n1, n2, outputs, outputs), or (n1, n2) with `trace`.

    J is the Jacobian of `model(x)` in the parameters that require gradients. `x1` and `x2` are what the model takes:
    any nesting of tensors, with samples first. `x2` defaults to `x1`. A sample's outputs are flattened, and joined if
    there are several tensors. The result is on the model's device, in float64 for such a model and else in float32.
    """
    tracked = TrackedModel.of(model)
    dtype = working_dtype(next(iter(tracked.parameters.values())).dtype)
    sides = {"x1": _InputSet(tracked, x1, "x1")} | ({} if x2 is None else {"x2": _InputSet(tracked, x2, "x2")})
    left, right = sides["x1"], sides.get("x2", sides["x1"])

    def output(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        [(name, entries)] = batch.items()
        return sides[name].entries(model, entries)

    def kernel(outputs: int | slice) -> Tensor:
        # Batches hold numbers of entries, so inputs are repeated for their outputs only one block at a time.
        batches = ({name: side.numbers(outputs)} for name, side in sides.items())
        return loss_tangent_kernel(model, output, *batches, memory_budget=memory_budget)

    if trace:
        if left.outputs != right.outputs:
            raise LPKError(
                f"The model has {left.outputs} outputs on x1 and {right.outputs} on x2, and a trace needs as many on "
                "both. Pad the inputs to one length, or pass trace=False."
            )
        total = kernel(0)
        for index in range(1, left.outputs):
            total += kernel(index)
        return total.to(tracked.device, dtype)
    shape = (left.batch.size, left.outputs, right.batch.size, right.outputs)
    what = f"A kernel of {shape[0]} x {shape[2]} samples and {shape[1]} x {shape[3]} outputs"
    require_memory(12 * float(np.prod(shape, dtype=float)), what, "Pass trace=True, or fewer samples at a time.")
    return kernel(slice(None)).view(shape).transpose(1, 2).to(tracked.device, dtype)


class _InputSet:
    """`x1` or `x2`, checked. Its entries are the model's outputs on its samples, numbered sample by sample."""

    def __init__(self, tracked: TrackedModel, data: Any, name: str) -> None:
        if isinstance(data, DataLoader | Dataset):
            raise LPKError(f"{name} is a {type(data).__name__}; pass one batch of the model's inputs.")
        if isinstance(data, np.ndarray):
            data = as_tensor(name, data)
            data = data.to(next(iter(tracked.parameters.values())).dtype) if data.is_floating_point() else data
        sizes = possible_sizes(data)
        if not tensors(data) or not sizes or not sizes[0]:
            raise LPKError(f"{name} holds no samples; pass tensors with at least one sample along their first axis.")
        self.batch = Batch(map_tensors(Tensor.detach, data), sizes[0])
        calling = Sandbox(tracked, lambda model, inputs: model(inputs))
        calling.placed(self.batch.few(3).data)
        self.batch = Batch(calling.placed(self.batch.data), sizes[0])
        self._stacked = self.batch.stacked_form() is not None
        first = torch.arange(min(3, sizes[0]), device=tracked.device)
        sandbox = Sandbox(tracked, self._outputs)
        self.outputs = sandbox.run(lambda model: model.loss_fn(model.module, first)).shape[1]

    def numbers(self, outputs: int | slice) -> Tensor:
        """The numbers of the entries that stand for the given outputs of every sample."""
        chosen = torch.arange(self.outputs, device="cpu")[outputs]
        return (torch.arange(self.batch.size, device="cpu")[:, None] * self.outputs + chosen).flatten()

    def entries(self, model: nn.Module, numbers: Tensor) -> Tensor:
        return self._outputs(model, numbers // self.outputs).gather(1, numbers[:, None] % self.outputs)[:, 0]

    def _outputs(self, model: nn.Module, rows: Tensor) -> Tensor:
        """The model's flattened outputs on the samples in `rows`, shape (rows, outputs)."""
        if self._stacked:  # plain indexing also works under vmap
            inputs = map_tensors(lambda tensor: tensor[rows.to(tensor.device)], self.batch.data)
        else:
            inputs = self.batch.take(rows.tolist()).data
        returned = (leaf for _, leaf in leaves(model(inputs), objects=False))
        found = [leaf for leaf in returned if isinstance(leaf, Tensor) and leaf.is_floating_point()]
        if len(rows) == 1:  # a model that ends in squeeze() drops this axis too
            found = [tensor[None] for tensor in found]
        if not found or any(tensor.shape[:1] != rows.shape for tensor in found):
            raise LPKError(
                f"For {len(rows)} samples the model returned floating-point tensors of shapes "
                f"{[tuple(tensor.shape) for tensor in found]}; each must have the samples along its first axis. "
                "Wrap the model in a module that returns the outputs of interest."
            )
        return torch.cat([tensor.reshape(len(rows), -1) for tensor in found], 1)
