"""What one of the user's backward passes brings for each batch: its shares, and the gradients at the model's output."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from lpk import _torch
from lpk._errors import LPKError, is_out_of_memory
from lpk._gradients.calls import Call
from lpk._gradients.general import one_by_one
from lpk._gradients.model import TrackedModel
from lpk._gradients.plan import rounding_of
from lpk._gradients.rows import Rows
from lpk._gradients.terms import Term
from lpk._tracking.batch_matcher import TrainingBatch


@dataclass(frozen=True, eq=False)
class ModelOutput:
    """A copy of what an outermost module returned. `number` counts them."""

    module: str
    value: Any
    number: int


@dataclass(frozen=True)
class OutputGradient:
    """The gradient at the tensor that `path` leads to in `output`. `order` is its place in the forward pass."""

    output: ModelOutput
    path: Any
    grad: Tensor
    rows: Rows
    order: int


@dataclass(eq=False)
class GeneralOutput:
    """An output from which the general path pulls rows back to the parameters.

    `position` is its place among its node's outputs. `pulled_back` is the part of its gradient that came through later
    outputs, and so has been dealt with.
    """

    position: int
    pulled_back: Tensor | None = None


@dataclass
class BatchGradients:
    """`paths` says how each parameter's `terms` were got. `epsilon` is the coarsest rounding met, as under autocast."""

    batch: TrainingBatch
    model: TrackedModel
    inputs: set[int] | None
    terms: dict[str, list[Term]] = field(default_factory=dict)
    paths: dict[str, str] = field(default_factory=dict)
    at_outputs: list[OutputGradient] = field(default_factory=list)
    epsilon: float = 0.0

    def _add(self, name: str, term: Term, by_rule: bool) -> None:
        if self.inputs is not None and id(self.model.parameters[name]) not in self.inputs:
            return
        self.terms.setdefault(name, []).append(term)
        self.paths[name] = "fast" if by_rule and self.paths.get(name, "fast") == "fast" else "general"

    def add_call(self, call: Call, place: int, rows: Rows, grad: Tensor) -> None:
        self.epsilon = max(self.epsilon, rounding_of(grad.dtype, grad.device))
        if grad.numel():
            found = call.shares(place, grad, rows, self.model, self.batch.general, self.batch.plan.rerun)
            for name, term, by_rule in found:
                self._add(name, _owned(term, [grad, *call.borrowed]), by_rule)

    def add_output(self, output: ModelOutput, path: Any, rows: Rows, order: int, grad: Tensor) -> None:
        self.at_outputs.append(OutputGradient(output, path, grad.clone(), rows, order))

    def add_general(
        self, output: GeneralOutput, earlier: dict[GeneralOutput, GradientEdge], rows: Rows, grad: Tensor
    ) -> None:
        """One backward pass through the live graph for each sample."""
        if output.pulled_back is not None:
            grad, output.pulled_back = grad - output.pulled_back.reshape(grad.shape), None
        general, edge = self.batch.general, _torch.running_edge(output.position)
        inputs: dict[Any, Any] = {
            name: p for name, p in self.model.parameters.items() if name in general and p.requires_grad
        }
        inputs |= earlier

        def part(sample: int) -> tuple[GradientEdge, Tensor]:
            return edge, rows.only(grad, sample).reshape(_torch.edge_shape(edge))

        try:
            found = self.model.undoing(lambda: one_by_one(inputs, part, rows.size))
        except RuntimeError as error:  # a graph that allows one pass only; these gradients will show as unattributed
            if is_out_of_memory(error):
                raise
            return
        for key, term in found.items():
            if isinstance(key, str):
                self._add(key, term, by_rule=False)
            else:
                key.pulled_back = term.total() if key.pulled_back is None else key.pulled_back + term.total()


def _owned(term: Term, borrowed: Iterable[Tensor]) -> Term:
    """A gradient may become a parameter's `.grad`, and an input may be a view of a weight or be changed later."""
    memory = {tensor.untyped_storage().data_ptr() for tensor in borrowed if tensor.layout is torch.strided}
    return term.map(lambda tensor: tensor.clone() if tensor.untyped_storage().data_ptr() in memory else tensor)


@dataclass(eq=False)
class BackwardPass:
    """`inputs` has the `id`s of the tensors that the pass was limited to, if it was.

    `last` is the batch that the pass has most recently reached.
    """

    retain_graph: bool
    inputs: set[int] | None
    batches: dict[TrainingBatch, BatchGradients] = field(default_factory=dict)
    last: TrainingBatch | None = None
    mistake: LPKError | None = None

    def reaching(self, batch: TrainingBatch, model: TrackedModel) -> BatchGradients:
        self.last = batch
        return self.batches.get(batch) or self.batches.setdefault(batch, BatchGradients(batch, model, self.inputs))
