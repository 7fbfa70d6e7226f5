"""The ledger: for each probe, the change in its loss and the amounts that explain it."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lpk._path.ledger.credits import Credits
from lpk._path.ledger.split import NO_SPLIT, PartSplit
from lpk._path.ledger.table import appended, zeros
from lpk._path.quadrature.rules import NODE_RESERVE
from lpk._run.early_credit import EarlyCredit
from lpk._run.figures import OTHER_TERMS
from lpk._storage.plain import stored_as


@stored_as("Ledger")
@dataclass(frozen=True)
class Ledger:
    """Each probe's measured loss, and the amounts that explain its change. A step makes a new ledger."""

    initial: Tensor  # the measured losses at the start
    current: Tensor  # and now
    predicted: Tensor  # what the explained amounts make of the initial losses
    credits: Credits  # the contributions
    terms: dict[str, Tensor]  # the other entries
    rows: Tensor  # the measured and the predicted losses after each step
    steps: int
    nodes_left: list[int]  # each block's ration of quadrature nodes
    early_credit: EarlyCredit | None = None  # of this rank's samples, once those steps are over

    @staticmethod
    def opened(initial: Tensor, blocks: int, split: PartSplit = NO_SPLIT, tokens: bool = False) -> "Ledger":
        terms = {name: torch.zeros_like(initial) for name in (*OTHER_TERMS, "unattributed", "quadrature")}
        credits, rows = Credits.opened(len(initial), split, tokens), zeros(0, 2, len(initial))
        return Ledger(initial, initial, initial, credits, terms, rows, 0, [NODE_RESERVE] * blocks)

    def after_jump(self, cause: str, losses: Tensor) -> "Ledger":
        """The ledger whose last step ended at `losses` after all, for this `cause`. It writes over that step's row."""
        amount = losses - self.current
        explained = torch.zeros_like(amount) if cause in ("unattributed", "quadrature") else amount
        return replace(self, steps=self.steps - 1).after(losses, explained, {cause: amount})

    def after(self, losses: Tensor, explained: Tensor, amounts: dict[str, Tensor]) -> "Ledger":
        """The ledger with a row for a step that ended at `losses`, and with the step's `amounts` in its terms."""
        predicted = self.predicted + explained
        return replace(
            self,
            current=losses,
            predicted=predicted,
            terms=self.terms | {cause: self.terms.get(cause, 0.0) + amount for cause, amount in amounts.items()},
            rows=appended(self.rows, self.steps, np.stack([losses.numpy(), predicted.numpy()])),
            steps=self.steps + 1,
        )
