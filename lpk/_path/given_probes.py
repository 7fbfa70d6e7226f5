"""The probes as the user gave them, and the precision and the blocks in which they are run."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

from lpk._gradients.engine import Engine
from lpk._isolation.values import ModelValues
from lpk._memory import format_bytes
from lpk._samples.sample_set import SampleSet


@dataclass(frozen=True)
class GivenProbes:
    """The user's `data` and `groups`. They are kept, since a state that is resumed may need them cut in its own way."""

    engine: Engine
    data: Any
    groups: Any
    ranks: int

    def for_new_run(self, at: ModelValues) -> SampleSet:
        """The probes, on float32 copies of any frozen half-precision weights if the budget has room for those."""
        needed, budget = self.engine.sandbox.bytes_to_widen(), self.engine.budget.total
        if needed > budget:
            warnings.warn(
                "The model's frozen weights are in half precision, which rounds the probes' losses. To run the probes "
                f"on a copy in float32, pass a memory_budget of at least {needed} ({format_bytes(needed)}).",
                stacklevel=2,
            )
        return self.sample_set(at, widened=0 < needed <= budget)

    def sample_set(self, at: ModelValues, widened: bool, most_rows: float = math.inf) -> SampleSet:
        """The probes in blocks of `most_rows`, on `widened` frozen weights if that is asked for and works."""
        engine = Engine(self.engine.sandbox.widened(), self.engine.budget) if widened else self.engine
        try:
            return SampleSet(engine, self.data, "probes", self.groups, self.ranks, at, most_rows, taped=True)
        except Exception:
            if not widened:
                raise
        return self.sample_set(at, False, most_rows)
