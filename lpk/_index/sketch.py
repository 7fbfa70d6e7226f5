"""The seeded linear map from a gradient to `width` numbers. Stored indexes depend on every draw that is made here.

Each matrix G becomes a small table R^T G C, where R and C are `Fold`s. The tables are added along a ring of `width`
numbers: end to end if those of all checkpoints fit, which makes the map exact, and otherwise at random places.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lpk._checkpoints.keys import plain_name
from lpk._gradients.forms.folds import Fold
from lpk._gradients.forms.gradients import Gradients
from lpk._gradients.forms.terms import Dense, Factors, RowScaled, Stack, Term
from lpk._weights import working_dtype


@dataclass(frozen=True)
class MatrixSketch:
    """How one matrix is folded, and the place on the ring where its table starts."""

    rows: Fold
    columns: Fold
    start: int


class Sketch:
    """The map for checkpoint `number` of `count`. `matrices` has each parameter's, several for a stack of experts."""

    def __init__(self, parameters: Mapping[str, Tensor], width: int, seed: int, number: int, count: int) -> None:
        self._width, self._device = width, next(iter(parameters.values())).device
        self._dtype = max((working_dtype(p.dtype) for p in parameters.values()), key=lambda dtype: dtype.itemsize)
        draws = np.random.RandomState([seed, number])  # NumPy promises never to change this generator
        total = sum(parameter.numel() for parameter in parameters.values())
        is_exact, end = total * count <= width, total * number
        self.matrices: dict[str, list[MatrixSketch]] = {}
        for name in sorted(parameters, key=plain_name):
            for height, length in _matrix_shapes(parameters[name].shape):
                slots = (height, length) if is_exact else _slots(height, length, width)
                rows, columns = (self._fold(*axis, draws) for axis in zip((height, length), slots, strict=True))
                start, end = end if is_exact else int(draws.randint(width)), end + height * length
                self.matrices.setdefault(name, []).append(MatrixSketch(rows, columns, start))

    def _fold(self, length: int, slots: int, draws: np.random.RandomState) -> Fold:
        signs = torch.from_numpy(2 * draws.randint(2, size=length, dtype=np.int8) - 1).to(self._device, self._dtype)
        if length <= slots:
            return Fold(signs, None, length)
        return Fold(signs, torch.from_numpy(draws.permutation(length) % slots).to(self._device, torch.long), slots)

    def __call__(self, gradients: Gradients, max_elements: int) -> Tensor:
        """The sketches of `gradients`, shape (samples, width), on their device."""
        ring = torch.zeros(gradients.size, self._width, dtype=self._dtype, device=self._device)
        for name, terms in gradients.terms.items():
            for term in terms if name in self.matrices else ():  # a parameter may have no elements
                for matrix, own in _by_matrix(term, self.matrices[name]):
                    table = own.folded(matrix.rows, matrix.columns, max_elements).flatten(1)
                    before_end = min(table.shape[1], self._width - matrix.start)
                    ring[:, matrix.start : matrix.start + before_end].add_(table[:, :before_end])
                    if before_end < table.shape[1]:
                        ring[:, : table.shape[1] - before_end].add_(table[:, before_end:])
        return ring


def _matrix_shapes(shape: Sequence[int]) -> list[tuple[int, int]]:
    """A parameter as matrices: its first axis by the others or, if it is shaped like fused experts, one for each."""
    if 0 in shape:
        return []
    if len(shape) == 3 and 1 < shape[0] <= min(shape[1:]):
        return [(shape[1], shape[2])] * shape[0]
    return [(shape[0] if shape else 1, math.prod(shape[1:]))]


def _slots(height: int, length: int, width: int) -> tuple[int, int]:
    """The most rows and columns of a matrix's table. It is square, but a short side leaves its room to the other."""
    short = min(height, length, math.isqrt(width))
    return (short, width // short) if height <= length else (width // short, short)


def _by_matrix(term: Term, matrices: list[MatrixSketch]) -> list[tuple[MatrixSketch, Dense | Factors | RowScaled]]:
    """`term` as terms of single matrices. It is formed only if it is held in another layout than the sketch's."""
    if len(matrices) == 1:
        return [(matrices[0], Dense(term.dense()) if isinstance(term, Stack) else term)]
    if isinstance(term, Stack):
        pairs = zip(matrices, term.slices, strict=True)
        return [pair for matrix, terms in pairs for own in terms for pair in _by_matrix(own, [matrix])]
    return list(zip(matrices, map(Dense, term.dense().chunk(len(matrices), 1)), strict=True))
