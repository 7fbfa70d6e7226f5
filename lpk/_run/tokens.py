"""Contributions by position, for samples of any length, and how to add up those that were padded differently."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lpk._data.sequences import PADDING
from lpk._storage.plain import stored_as


@dataclass(frozen=True)
class SampleTokens:
    """One sample's `credit`, shape (positions, probes), and the credit that has no position, shape (probes,).

    `marks`, shape (positions,), stand for its data, and show where two views of the sample belong together.
    """

    credit: Tensor
    marks: Tensor
    unplaced: Tensor

    def plus(self, other: "SampleTokens") -> "SampleTokens":
        """The sum of two views. The shorter goes at the longer's start, or at its end if the marks agree there."""
        longer, shorter = (self, other) if len(self.marks) >= len(other.marks) else (other, self)
        length, padding = len(shorter.marks), len(longer.marks) - len(shorter.marks)
        at_start, at_end = (_agreement(part, shorter.marks) for part in (longer.marks[:length], longer.marks[padding:]))
        sides = (padding, 0) if at_end > at_start else (0, padding)
        credit = longer.credit + F.pad(shorter.credit, (0, 0, *sides))
        return SampleTokens(credit, longer.marks, self.unplaced + other.unplaced)

    def by_position(self) -> Tensor:
        """All credit, shape (probes, positions). Unplaced credit is spread evenly over the positions with any."""
        credit = self.credit if len(self.credit) else torch.zeros_like(self.unplaced)[None]
        used = credit.any(1)
        used = used if used.any() else ~used
        return credit.T + self.unplaced[:, None] * used / used.sum()


def _agreement(a: Tensor, b: Tensor) -> tuple[int, int, float]:
    """A key for how well marks agree: by where padding is, then by equal marks, then (noisy vectors) by near ones."""
    return (
        int(((a == PADDING) == (b == PADDING)).sum()),
        int((a == b).sum()),
        -float((a - b).nan_to_num(0, 0, 0).abs().sum()),
    )


@stored_as("Tokens")
@dataclass(frozen=True, eq=False)
class Tokens:
    """The `SampleTokens` of samples 0, 1, ... one after the other. Sample i has `lengths[i]` positions.

    `parameters` are those that have had shares without a position.
    """

    credit: Tensor
    marks: Tensor
    unplaced: Tensor
    lengths: Tensor
    parameters: list[str]

    @staticmethod
    def of(found: Mapping[int, SampleTokens], samples: int, probes: int, parameters: Iterable[str]) -> "Tokens":
        nothing = torch.zeros(0, probes, dtype=torch.float64, device="cpu")
        unplaced, lengths = nothing.new_zeros(samples, probes), nothing.new_zeros(samples, dtype=torch.long)
        ids = sorted(found)
        if ordered := [found[sample] for sample in ids]:
            unplaced[ids] = torch.stack([own.unplaced for own in ordered])
            lengths[ids] = lengths.new_tensor([len(own.marks) for own in ordered])
        credit = torch.cat([nothing, *(own.credit for own in ordered)])
        marks = torch.cat([nothing.flatten(), *(own.marks for own in ordered)])
        return Tokens(credit, marks, unplaced, lengths, sorted(parameters))

    def sample(self, number: int) -> SampleTokens:
        start = int(self.lengths[:number].sum())
        own = slice(start, start + int(self.lengths[number]))
        return SampleTokens(self.credit[own], self.marks[own], self.unplaced[number])

    def by_sample(self) -> dict[int, SampleTokens]:
        lengths = self.lengths.tolist()
        pieces = zip(self.credit.split(lengths), self.marks.split(lengths), self.unplaced, strict=False)
        return {number: SampleTokens(*own) for number, own in enumerate(pieces)} if lengths else {}

    def pads_left(self) -> bool | None:
        """Whether the samples were padded on the left, or None if no mask has shown any padding."""
        firsts = (self.lengths.cumsum(0) - self.lengths)[self.lengths > 0]
        return bool((self.marks[firsts] == PADDING).any()) if (self.marks == PADDING).any() else None

    def negated(self) -> "Tokens":
        return Tokens(-self.credit, self.marks, -self.unplaced, self.lengths, self.parameters)

    def fits(self, probes: int, samples: int) -> bool:
        positions = int(self.lengths.sum())
        shapes = [tensor.shape for tensor in (self.credit, self.marks, self.unplaced, self.lengths)]
        return shapes == [(positions, probes), (positions,), (samples, probes), (samples,)]


def joined(summands: Sequence[Tokens], samples: int) -> Tokens:
    """The sum of `summands`, sample by sample, as a table of so many `samples`."""
    if len(summands) == 1 and len(summands[0].lengths) == samples:
        return summands[0]
    found: dict[int, SampleTokens] = {}
    for tokens in summands:
        for number, own in tokens.by_sample().items():
            found[number] = found[number].plus(own) if number in found else own
    parameters = {name for tokens in summands for name in tokens.parameters}
    return Tokens.of(found, samples, summands[0].credit.shape[1], parameters)
