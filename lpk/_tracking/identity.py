"""Telling which batch a forward pass belongs to.

The last batch fetched need not be the one: a loop may fetch ahead, or skip batches. So a batch's tensors are
marked, the mark passes to whatever is computed from them, and the forward pass is known by the marks on its inputs.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lpk._errors import LPKError
from lpk._gradients.batches import Batch, tensors
from lpk._gradients.plan import Plan


@dataclass(eq=False)
class Offer:
    """A batch that the loop may train on. `general` names the parameters that its calls cannot account for.

    `fault` is raised only if it is trained on: the loop may yet replace it, with `observe`. `epsilon` is the coarsest
    rounding met in its backward pass, which autocast can make coarser than the plan's.
    """

    batch: Batch
    ids: Tensor
    plan: Plan
    fault: Exception | None = None
    general: set[str] = field(default_factory=set)
    epsilon: float = 0.0
    serial: int = 0
    claimed: bool = False
    stepped: bool = False


class Identity:
    def __init__(self) -> None:
        self.current: Offer | None = None
        self.marks: dict[int, tuple[Any, Offer]] = {}
        self._latest: Offer | None = None
        self._seen: Offer | None = None
        self._serial = self._unclaimed = 0
        self._fresh = self._lasting = False

    def __bool__(self) -> bool:
        """Whether a training pass could come."""
        return self.current is not None or self._unclaimed > 0

    def fetched(self, offer: Offer, data: Any) -> None:
        self._serial += 1
        self._unclaimed += 1
        offer.serial, self._latest, self._seen, self._fresh, self._lasting = self._serial, offer, None, True, True
        self.mark(data, offer)

    def named(self, offer: Offer) -> None:
        """The user has said what comes next."""
        self.marks.clear()
        self.current, self._latest, self._seen, self._unclaimed = offer, None, None, 0
        self._fresh = self._lasting = False

    def pass_ended(self, finished: bool) -> None:
        """The loader is used up or, if not `finished`, was left by a `break`."""
        self._lasting = False
        if self.current is not None and self.current.stepped:
            self.current = None
        if not finished:
            self._unclaimed = min(self._unclaimed, 1)

    def pass_began(self) -> None:
        if self._unclaimed == 1 and not any(offer is self._latest for _, offer in self.marks.values()):
            self._unclaimed = 0

    def stepped(self) -> None:
        """A watched batch may be stepped on again; one that was named must be named again."""
        if not self._lasting:
            self.current = None

    def mark(self, data: Any, offer: Offer) -> None:
        for tensor in tensors(data):
            key = id(tensor)
            self.marks[key] = (weakref.ref(tensor, lambda _, key=key: self.marks.pop(key, None)), offer)  # type: ignore[misc]

    def marked(self, arguments: list[Tensor]) -> Offer | None:
        """The newest batch that went into `arguments`."""
        newest = None
        for tensor in arguments:
            if (entry := self.marks.get(id(tensor))) and not entry[1].stepped:
                newest = entry[1] if newest is None or entry[1].serial > newest.serial else newest
        return newest

    def saw(self, offer: Offer) -> None:
        if self._seen is None or offer.serial > self._seen.serial:
            self._seen = offer

    def claim(self) -> Offer | LPKError:
        """The batch of the calls made since the last claim."""
        offer, self._seen = self._seen, None
        if offer is None and self._fresh:
            if self._unclaimed > 1:
                return LPKError(
                    f"{self._unclaimed} batches were fetched, and the model's input does not show which it came from. "
                    "Call tracker.observe(batch, ids) before the forward pass."
                )
            offer = self._latest
        if offer is not None:
            self._unclaimed = 0 if offer is self._latest else max(0, self._unclaimed - (not offer.claimed))
            self.current, self._fresh, offer.claimed = offer, False, True
        return self.current or LPKError("A training pass ran on no known batch; use tracker.watch or tracker.observe.")
