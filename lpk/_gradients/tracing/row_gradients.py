"""A call's parameter gradients for each row of its output, where other modules give them for each sample."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lpk._gradients.forms.terms import Dense, Factors, Term
from lpk._gradients.layers.registry import KINDS
from lpk._gradients.rows.layouts import Blocks
from lpk._gradients.tracing.calls import LayerCall
from lpk._gradients.tracing.sources import ParameterSource, closed_form, factored_form, offset_in
from lpk._isolation.model import TrackedModel


@dataclass(frozen=True)
class _EachRow(Blocks):
    """Rows that make the rules take each line along the last axis for a sample. `axis` is the last but one."""

    def before(self, axis: int) -> bool:
        return self.axis == axis - 1

    def positions(self, tensor: Tensor, width: int) -> Tensor:
        return tensor.reshape(self.size, 1, width)

    def sums(self, tensor: Tensor, shape: Sequence[int]) -> Term:
        """Sum each row to `shape`. A tensor with a row for each position gets the gradient in that row alone."""
        rows = tensor.sum_to_size(*tensor.shape[:-1], shape[-1]).reshape(self.size, -1)
        if (height := torch.Size(shape[:-1]).numel()) == 1:
            return Dense(rows)
        own_row = torch.arange(height, device=tensor.device).view(shape[:-1]).expand(tensor.shape[:-1])
        return Factors(own_row.reshape(-1, 1), rows[:, None], height)


def row_gradients(
    call: LayerCall, grad: Tensor, model: TrackedModel, names: Collection[str]
) -> Iterator[tuple[str, Term]]:
    """Yield each of the parameters `names` that has a closed form, with its term. `grad` is at the call's output."""
    if call.function not in KINDS or grad.ndim < 2:
        return
    keys = [key for key, source in call.sources.items() if len(source.names) == 1 and source.names[0] in names]
    for key, term in call.by_rules(keys, grad, _EachRow(grad.shape[:-1].numel(), grad.ndim - 2)).items():
        if (own := _of_parameter(call.sources[key], term, model)) is not None:
            yield call.sources[key].names[0], own


def _of_parameter(source: ParameterSource, term: Term, model: TrackedModel) -> Term | None:
    """Return `closed_form`, except that a matrix stays factored: there are too many rows to form one for each."""
    if source.is_parameter or not isinstance(term, Factors):
        return closed_form(source, term, model)
    if not term.one_hot:
        return factored_form(source, term, model)
    parameter, offset = model.parameters[source.names[0]], offset_in(source, model)
    if term.columns != parameter.shape[-1:].numel():
        return None
    height = parameter.numel() // term.columns
    if source.index is not None:
        return Factors(source.index.flatten().long()[term.left], term.right, height)
    if offset is None or offset % term.columns or not source.tensor.is_contiguous():
        return None
    return Factors(term.left + offset // term.columns, term.right, height)
