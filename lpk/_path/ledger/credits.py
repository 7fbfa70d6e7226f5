"""What each sample has done to each probe's loss so far: in all, by part, and by token."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lpk._gradients.forms.gradients import Gradients
from lpk._path.ledger.split import PartSplit
from lpk._path.ledger.table import SampleTable, zeros
from lpk._path.ledger.token_table import TokenTable
from lpk._path.step_record import Shares
from lpk._ranks import Ranks
from lpk._run.early_credit import EarlyCredit
from lpk._run.figures import REST
from lpk._run.tokens import Tokens, joined
from lpk._storage.plain import stored_as
from lpk._weights import Metric


@dataclass(frozen=True)
class Contributions:
    """The credits of all ranks as plain tensors, which is how a Run has them and how a flow makes them."""

    total: Tensor  # shape (probes, samples)
    parts: dict[str, Tensor]  # of that shape too; the rest is the total less these
    part_of: dict[str, str]
    tokens: Tokens | None = None


@stored_as("Credits")
@dataclass(frozen=True)
class Credits:
    """The credits so far, in tables with a row for each sample and a column for each probe."""

    split: PartSplit
    total: SampleTable
    parts: dict[str, SampleTable]
    tokens: TokenTable | None

    @staticmethod
    def opened(probes: int, split: PartSplit, tokens: bool) -> "Credits":
        by_token = TokenTable.opened(probes) if tokens else None
        return Credits(split, SampleTable(zeros(0, probes)), {}, by_token).with_split(split)

    def with_split(self, split: PartSplit) -> "Credits":
        """The credits under a split of more parameters, with an empty table for any new part."""
        parts = {part: self.parts.get(part) or SampleTable(zeros(*self.total.values.shape)) for part in split.parts}
        return replace(self, split=split, parts=parts)

    def _with_tables(self, function: Callable[[SampleTable], SampleTable], tokens: TokenTable | None) -> "Credits":
        return Credits(self.split, function(self.total), {p: function(t) for p, t in self.parts.items()}, tokens)

    def grown(self, samples: int) -> "Credits":
        return self._with_tables(lambda table: table.grown(samples), self.tokens)

    def draft(self, ids: Tensor) -> "Credits":
        return self._with_tables(lambda table: table.draft(ids), self.tokens and self.tokens.draft())

    def copy(self, samples: int) -> "Credits":
        return self._with_tables(lambda table: table.copy(samples), self.tokens and self.tokens.draft())

    def add(self, shares: Shares, probes: slice, directions: Gradients, metric: Metric, max_elements: int) -> None:
        """Add the inner products of `shares` with some `probes`' `directions`. Only for a `draft` or a `copy`."""
        metrics = self.split.metrics(metric)
        amounts = torch.stack([shares.gradients.products(directions, m, max_elements) for m in metrics.values()])
        amounts = amounts.cpu().double()  # in one transfer
        for part, amount in zip(metrics, amounts, strict=True):
            if part != REST:
                self.parts[part].add(shares.ids, probes, amount)
        total = amounts.sum(0)
        self.total.add(shares.ids, probes, total)
        if self.tokens is not None:
            self.tokens.add(shares, probes, total)

    def as_early(self, steps: int) -> EarlyCredit:
        """These credits, as those of a run's first so many `steps`."""
        return EarlyCredit.of(steps, self.total.values.T, {part: table.values.T for part, table in self.parts.items()})

    def summed(self, ranks: Ranks) -> Contributions:
        """The sum over all ranks. Call it on a `copy`, whose tables it takes over."""
        total = ranks.sum(self.total.values.T)
        parts = {part: ranks.sum(table.values.T) for part, table in self.parts.items()}
        tokens = None if self.tokens is None else joined(ranks.gather(self.tokens.packed), total.shape[1])
        return Contributions(total, parts, dict(self.split.part_of), tokens)
