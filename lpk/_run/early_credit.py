"""What was credited in the first steps of an optimizer that divides by a second moment.

That moment has then seen only a few gradients, so a step divides by about the size of its own. Where the samples'
shares cancel, each is magnified without limit: the step's total is right, and its split among the samples is noise.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lpk._storage.plain import stored_as

# A second moment that has seen no more steps than this is young.
YOUNG_STEPS = 4


@stored_as("EarlyCredit")
@dataclass(frozen=True, eq=False)
class EarlyCredit:
    """The contributions after the first `steps`, and their `parts` but the rest, for the `samples` that had any.

    The tables have a column for each entry of `samples`. Columns of the same sample add up.
    """

    steps: int
    samples: Tensor
    total: Tensor
    parts: dict[str, Tensor]

    @staticmethod
    def of(steps: int, total: Tensor, parts: Mapping[str, Tensor]) -> "EarlyCredit":
        """From tables of shape (probes, all samples), which are not kept."""
        samples = total.any(0).nonzero()[:, 0]
        return EarlyCredit(steps, samples, total[:, samples], {name: part[:, samples] for name, part in parts.items()})

    @staticmethod
    def joined(summands: Sequence["EarlyCredit"]) -> "EarlyCredit":
        """The sum of `summands`, with the steps and the parts of the first."""
        samples, total = torch.cat([own.samples for own in summands]), torch.cat([own.total for own in summands], 1)
        parts = {name: torch.cat([own.part(name) for own in summands], 1) for name in summands[0].parts}
        return EarlyCredit(summands[0].steps, samples, total, parts)

    def part(self, name: str) -> Tensor:
        """A part's table: zeros if its parameters began to train only later."""
        return self.parts[name] if name in self.parts else torch.zeros_like(self.total)

    def negated(self) -> "EarlyCredit":
        return EarlyCredit(self.steps, self.samples, -self.total, {name: -part for name, part in self.parts.items()})

    def fits(self, probes: int, samples: int) -> bool:
        tables, shape = (self.total, *self.parts.values()), (probes, self.samples.numel())
        are_ids = self.samples.dtype == torch.long and bool(((self.samples >= 0) & (self.samples < samples)).all())
        are_tables = all(table.shape == shape and table.dtype == torch.float64 for table in tables)
        return isinstance(self.steps, int) and self.samples.ndim == 1 and are_ids and are_tables
