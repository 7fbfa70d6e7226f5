"""Tensors that depend on parameters and on no sample, and the way from their gradients back to the parameters."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from lpk import _torch
from lpk._gradients.forms.terms import CACHE_ELEMENTS, Dense, Factors, Stack, Term
from lpk._gradients.general import all_at_once, one_by_one
from lpk._gradients.layers.scaling import Scaling
from lpk._interrupts import interruptible
from lpk._isolation.borrowing import borrowed
from lpk._isolation.model import TrackedModel


@dataclass(frozen=True)
class ParameterSource:
    """A parameter, or a tensor computed from the parameters `names` alone: a transpose, a position table, a norm."""

    tensor: Tensor
    names: tuple[str, ...]
    is_parameter: bool = False  # it also holds for a cast or a copy
    index: Tensor | None = None  # set if the tensor is these rows, looked up in an embedding
    scaling: Scaling | None = None  # set if the tensor is another one times a factor
    scaled: "ParameterSource | None" = None  # set if that other tensor is a source too


def parameter_terms(source: ParameterSource, term: Term, model: TrackedModel) -> Iterator[tuple[str, Term, bool]]:
    """Take a source's `term` to its parameters. Yield each one's name, its term, and whether a closed form gave it."""
    if (direct := closed_form(source, term, model)) is not None:
        yield source.names[0], direct, True
    elif source.scaling and (parts := source.scaling.split(term, source.names, model)):
        if source.scaled is not None and source.scaled.tensor.requires_grad:
            yield from parameter_terms(source.scaled, parts[0], model)
        yield from ((name, own, True) for name, own in parts[1].items())
    else:
        yield from ((name, own, False) for name, own in _pull_back(source, term, model).items())


def closed_form(source: ParameterSource, term: Term, model: TrackedModel) -> Term | None:
    """Return a source's `term` as a term of its one parameter, or None where that needs autograd."""
    if source.is_parameter:
        return term
    tensor, parameter = source.tensor, model.parameters[source.names[0]]
    if source.index is not None:
        index = source.index.reshape(1, -1).long().expand(len(term), -1).contiguous()
        return Factors(index, term.dense().reshape(len(term), -1, parameter.shape[1]), parameter.shape[0])
    if isinstance(term, Factors) and (factored := factored_form(source, term, model)) is not None:
        return factored
    if (offset := offset_in(source, model)) is None:
        return None
    if isinstance(term, Stack) and tensor.mT.shape == parameter.shape and tensor.mT.is_contiguous():
        return term.each(Factors.transposed)
    if not tensor.is_contiguous():
        return None
    return Dense(F.pad(term.dense(), (offset, parameter.numel() - offset - tensor.numel())))


def factored_form(source: ParameterSource, term: Factors, model: TrackedModel) -> Term | None:
    """Return `closed_form` for what can stay factored: a matrix's transpose, some of its rows, or one of a stack."""
    tensor, parameter, offset = source.tensor, model.parameters[source.names[0]], offset_in(source, model)
    if offset is None or term.one_hot or tensor.ndim != 2:
        return None
    if parameter.ndim == 3 and offset % tensor.numel() == 0:
        for matrix, own in ((tensor, term), (tensor.T, term.transposed())):
            if matrix.shape == parameter.shape[1:] and matrix.is_contiguous():
                return Stack([[own] if number * tensor.numel() == offset else [] for number in range(len(parameter))])
    if parameter.ndim != 2:
        return None
    height, columns = parameter.shape
    if tensor.shape == (columns, height) and tensor.stride() == (1, columns):
        return term.transposed()
    if tensor.is_contiguous() and term.columns == columns and offset % columns == 0:
        above = offset // columns
        return Factors(F.pad(term.left, (above, height - above - term.height)), term.right, height)
    return None


def offset_in(source: ParameterSource, model: TrackedModel) -> int | None:
    """Return the element of its parameter at which a source begins, or None if it is no view of it."""
    parameter = model.parameters[source.names[0]]
    if _torch.view_base(source.tensor) is not parameter or not parameter.is_contiguous():
        return None
    return int(source.tensor.storage_offset() - parameter.storage_offset())


def _pull_back(source: ParameterSource, term: Term, model: TrackedModel) -> dict[str, Term]:
    """Take a source's `term` to its parameters by autograd: for many samples at once, or else a sample at a time."""
    tensor, parameters = source.tensor, {name: model.parameters[name] for name in source.names}

    def grads(rows: slice) -> Tensor:
        return term.take(rows).dense().view(-1, *tensor.shape).to(tensor.dtype)

    with borrowed(model), interruptible():
        with suppress(RuntimeError):  # not every operation can be batched; a real fault comes up again
            if len(term) * max(t.numel() for t in (tensor, *parameters.values())) <= CACHE_ELEMENTS:
                return all_at_once(parameters, tensor, grads(slice(None)))
        return one_by_one(parameters, lambda sample: (tensor, grads(slice(sample, sample + 1))[0]), len(term))
