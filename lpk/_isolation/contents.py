"""Telling, without a walk through the model, whether anything in it has been set, added or removed."""

import math
import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from itertools import chain
from typing import Any

DICTS = frozenset({dict, OrderedDict, defaultdict, Counter})
CONTAINERS = DICTS | {list, deque, set}


class Contents:
    """The `items` that some dicts, lists and sets held when last noted. They are compared by identity."""

    def __init__(self, containers: Iterable[Any]) -> None:
        self._containers = list(containers)
        filled = [container for container in self._containers if container]  # the others can change only in length
        self._views = filled + [container.values() for container in filled if isinstance(container, dict)]
        self._lengths = [*map(len, self._containers)]
        self.note_items()

    def note_items(self) -> None:
        """Take the present items for the ones to compare with, where each container is as long as it was."""
        self.items = [*chain(*self._views)]

    def differences(self) -> float:
        """How many items are others now. It is infinite if a container's length has changed."""
        is_as_long = [*map(len, self._containers)] == self._lengths
        return sum(map(operator.is_not, chain(*self._views), self.items)) if is_as_long else math.inf
