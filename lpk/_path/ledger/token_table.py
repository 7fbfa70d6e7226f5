"""The credit for each position of each sample, which a step can add to without changing it for earlier holders."""

import copy

import torch
from torch import Tensor

from lpk._path.ledger.table import zeros
from lpk._path.step_record import Shares
from lpk._run.tokens import SampleTokens, Tokens
from lpk._storage.plain import stored_as


@stored_as("TokenTable", "packed")
class TokenTable:
    """The credits by token. A `draft` holds its new entries apart until a draft is made of it in turn."""

    def __init__(self, packed: Tokens) -> None:
        self._probes, self._parameters = packed.credit.shape[1], frozenset(packed.parameters)
        self._entries = packed.by_sample()
        self._draft: dict[int, SampleTokens] = {}

    @staticmethod
    def opened(probes: int) -> "TokenTable":
        return TokenTable(Tokens.of({}, 0, probes, ()))

    @property
    def packed(self) -> Tokens:
        entries = self._entries | self._draft
        return Tokens.of(entries, max(entries, default=-1) + 1, self._probes, self._parameters)

    def draft(self) -> "TokenTable":
        self._entries.update(self._draft)
        table = copy.copy(self)
        table._draft = {}
        return table

    def add(self, shares: Shares, probes: slice, amounts: Tensor) -> None:
        """Add `amounts`, which has a row for each of the `shares` and a column for each of these `probes`."""
        if shares.positions is None:
            self._parameters = self._parameters.union(shares.gradients.terms)
        ids, order = shares.ids.cpu().sort(stable=True)
        samples, counts = ids.unique_consecutive(return_counts=True)
        for sample, rows in zip(samples.tolist(), order.split(counts.tolist()), strict=True):
            new = self._entry(shares, rows, probes, amounts[rows])
            earlier = self._draft.get(sample) or self._entries.get(sample)
            self._draft[sample] = new if earlier is None else earlier.plus(new)

    def _entry(self, shares: Shares, rows: Tensor, probes: slice, amounts: Tensor) -> SampleTokens:
        unplaced = zeros(self._probes)
        if shares.positions is None or shares.marks is None:
            unplaced[probes] = amounts.sum(0)
            return SampleTokens(zeros(0, self._probes), zeros(0), unplaced)
        positions = shares.positions.cpu()[rows]
        credit, marks = zeros(length := int(torch.max(positions)) + 1, self._probes), zeros(length)
        credit[:, probes].index_add_(0, positions, amounts)
        marks[positions] = shares.marks.cpu()[rows]
        return SampleTokens(credit, marks, unplaced)
