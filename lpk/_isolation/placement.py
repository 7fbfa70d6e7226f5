"""Leaving on the CPU those tensors of a batch that `loss_fn` needs there, such as the lengths of packed sequences.

lpk moves a whole batch to the model's device, and cannot see which parts of it the user's loop leaves behind.
"""

import itertools
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from lpk._data.batches import LossFn, leaves, map_leaves
from lpk._errors import is_out_of_memory

_MOST_CANDIDATES = 6
_FAILED_ON = "lpk_failed_on"  # the attribute in which an exception of `loss_fn` carries the batch


class Placement:
    """The paths of the tensors that one `loss_fn` has turned out to need on the CPU."""

    def __init__(self) -> None:
        self._on_cpu: set[Any] = set()

    def applied(self, data: Any) -> Any:
        return _with_on_cpu(data, self._on_cpu) if self._on_cpu else data

    def around(self, loss_fn: LossFn) -> LossFn:
        """`loss_fn` on batches that are placed so, with exceptions that `learns_from` can use."""

        def placed(model: Any, data: Any) -> Tensor:
            try:
                return loss_fn(model, data := self.applied(data))
            except (RuntimeError, TypeError, ValueError) as error:
                if "cpu" in str(error).lower() and not is_out_of_memory(error):
                    vars(error)[_FAILED_ON] = data
                raise

        return placed

    def learns_from(self, error: Exception, attempt: Callable[[Any], object]) -> bool:
        """Whether `error` goes away with more tensors on the CPU. The fewest that let `attempt(data)` pass are kept."""
        data = vars(error).pop(_FAILED_ON, None)
        found = {path: leaf for path, leaf in leaves(data) if isinstance(leaf, Tensor) and not leaf.is_cpu}
        likeliest = sorted(found, key=lambda path: (found[path].is_floating_point(), found[path].ndim))
        likeliest = [path for path in likeliest if path not in self._on_cpu][:_MOST_CANDIDATES]
        for count in range(1, len(likeliest) + 1):
            for paths in itertools.combinations(likeliest, count):
                try:
                    attempt(_with_on_cpu(data, paths))
                except Exception:  # if no choice serves, the first error is the one to report
                    continue
                self._on_cpu.update(paths)
                return True
        return False


def _with_on_cpu(data: Any, paths: Collection[Any]) -> Any:
    is_chosen = iter([path in paths for path, _ in leaves(data)])
    return map_leaves(lambda leaf: leaf.cpu() if next(is_chosen) and isinstance(leaf, Tensor) else leaf, data)
