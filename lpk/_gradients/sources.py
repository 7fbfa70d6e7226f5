"""Tensors that depend on parameters and on no sample, and the way from their gradients back to the parameters."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from lpk import _torch
from lpk._gradients.general import one_by_one
from lpk._gradients.model import TrackedModel
from lpk._gradients.terms import Dense, Factors, Term


@dataclass(frozen=True)
class Source:
    """A parameter, or a tensor computed from the parameters `names` alone: a transpose, a position table, a norm.

    `is_parameter` also holds for a cast or a copy. `index` is set for rows looked up in an embedding.
    """

    tensor: Tensor
    names: tuple[str, ...]
    is_parameter: bool = False
    index: Tensor | None = None


def closed_form(source: Source, term: Term, model: TrackedModel) -> Term | None:
    """Per-sample gradients of a source as those of its one parameter, where that needs no autograd."""
    if source.is_parameter:
        return term
    tensor, parameter = source.tensor, model.parameters[source.names[0]]
    if source.index is not None:
        index = source.index.reshape(1, -1).long().expand(len(term), -1).contiguous()
        return Factors(index, term.dense().reshape(len(term), -1, parameter.shape[1]), parameter.shape[0])
    if isinstance(term, Factors) and (factored := factored_form(source, term, model)) is not None:
        return factored
    if (offset := offset_in(source, model)) is None or not tensor.is_contiguous():
        return None
    return Dense(F.pad(term.dense(), (offset, parameter.numel() - offset - tensor.numel())))


def factored_form(source: Source, term: Factors, model: TrackedModel) -> Factors | None:
    """The same for a matrix's transpose or some of its rows, as in attention, which can stay factored."""
    tensor, parameter, offset = source.tensor, model.parameters[source.names[0]], offset_in(source, model)
    if offset is None or term.one_hot or not parameter.ndim == tensor.ndim == 2:
        return None
    height, columns = parameter.shape
    if tensor.shape == (columns, height) and tensor.stride() == (1, columns):
        return Factors(term.right, term.left, height)
    if tensor.is_contiguous() and term.columns == columns and offset % columns == 0:
        above = offset // columns
        return Factors(F.pad(term.left, (above, height - above - term.height)), term.right, height)
    return None


def offset_in(source: Source, model: TrackedModel) -> int | None:
    """Where the source begins in its parameter, if it is a view of it."""
    parameter = model.parameters[source.names[0]]
    if _torch.view_base(source.tensor) is not parameter or not parameter.is_contiguous():
        return None
    return int(source.tensor.storage_offset() - parameter.storage_offset())


def pull_back(source: Source, term: Term, model: TrackedModel) -> dict[str, Term]:
    """The same by autograd, a sample at a time."""
    tensor, parameters = source.tensor, {name: model.parameters[name] for name in source.names}

    def part(sample: int) -> tuple[Tensor, Tensor]:
        return tensor, term.take(slice(sample, sample + 1)).dense().view(tensor.shape).to(tensor.dtype)

    return dict(model.undoing(lambda: one_by_one(parameters, part, len(term))))
