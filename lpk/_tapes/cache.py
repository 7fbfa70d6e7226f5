"""Running a function of tensors the long way until it recurs, and from then on as a tape of its operations."""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from lpk import _torch
from lpk._data.batches import tensors
from lpk._interrupts import uninterrupted
from lpk._tapes.recorder import EscapeWatch, Recorder, Untapeable
from lpk._tapes.tape import Tape, tape_of
from lpk._weights import rounding_tolerance

_T = TypeVar("_T")
# Recording costs about as much as this many runs, so a function is run as often before it is thought to recur.
RUNS_BEFORE_TAPING = 3
_MOST_ENTRIES = 4096
_MOST_MISSES = 3
# A tape takes about a kilobyte for each of its operations.
_MOST_OPERATIONS = 2**15
_FORM = operator.attrgetter("shape", "dtype", "device", "__class__")


@dataclass
class _Entry:
    """What is known of one key and one form of inputs. `misses` counts replays that failed, less those that did not."""

    runs: int = 0
    tape: Tape | None = None
    is_checked: bool = False
    misses: int = 0


class Tapes:
    """The tapes of some functions on `device`. `replays` counts the results that have come from them."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.replays = device, 0
        self.clear()

    def clear(self) -> None:
        self._entries, self._operations = dict[Hashable, _Entry](), 0

    def run(self, key: Hashable, function: Callable[[], _T], inputs: Sequence[Tensor]) -> _T:
        """Return `function()`, perhaps without calling it. Call this without gradients.

        `function` must change nothing, and depend only on `key` and on the tensors `inputs`, which it may reach by any
        view. It may go by their values; a replay notices when those would take it another way, and then calls it. Its
        result is tensors and plain values in tuples, lists, dicts and dataclasses, and is not None.
        """
        with _torch.NoFunctionModes():
            try:
                key = key, *map(_FORM, inputs), *map(Tensor.stride, inputs)
                entry = self._entries.get(key)
            except (RuntimeError, TypeError):  # a sparse or nested tensor, or a key with a slice in it
                key = entry = None
            replayed = None if entry is None or entry.tape is None else _replayed(entry.tape, inputs)
        if entry is not None and replayed is not None and entry.is_checked:
            entry.misses -= entry.misses > 0
            self.replays += 1
            return replayed
        if key is None:
            return function()
        if entry is None:
            if len(self._entries) >= _MOST_ENTRIES:  # shapes that never recur
                self.clear()
            entry = self._entries[key] = _Entry()
        entry.runs += 1
        if entry.runs == RUNS_BEFORE_TAPING + 1 and self._operations < _MOST_OPERATIONS:
            result, entry.tape = self._recorded(function, inputs)
            return result
        result = function()
        if replayed is not None:  # the first replay: code that is not torch's may have had a part in the result
            entry.is_checked = agree(tensors(replayed), tensors(result))
            entry.tape = entry.tape if entry.is_checked else None
        elif entry.tape is not None:
            entry.misses += 1
            entry.tape = entry.tape if entry.misses < _MOST_MISSES else None
        return result

    def _recorded(self, function: Callable[[], _T], inputs: Sequence[Tensor]) -> tuple[_T, Tape | None]:
        """Call `function`, and return its result and its tape, if it can have one."""
        try:
            with _torch.NoFunctionModes():
                recorder = Recorder(inputs, self._device)
        except Untapeable:
            return function(), None
        with uninterrupted(), recorder, EscapeWatch(recorder):
            result = function()
        self._operations += len(recorder.recording.operations)
        try:
            with _torch.NoFunctionModes():
                return result, None if recorder.refusal else tape_of(recorder.recording, result, recorder.view_of)
        except Untapeable:
            return result, None


def _replayed(tape: Tape, inputs: Sequence[Tensor]) -> Any:
    try:
        return tape(*inputs)
    except (RuntimeError, IndexError):  # if the inputs are at fault, the function itself will say so
        return None


def agree(found: Sequence[Tensor], expected: Sequence[Tensor], epsilon: float = 0.0) -> bool:
    """Whether two runs of the same operations gave the same tensors, if rounding is `epsilon` or that of their dtype.

    Some kernels add in another order each time. A tensor that is nothing but rounding is judged against the others.
    """
    if [(a.shape, a.dtype) for a in found] != [(b.shape, b.dtype) for b in expected]:
        return False
    differing = [(a, b) for a, b in zip(found, expected, strict=True) if not torch.equal(a, b)]
    if not differing or not all(a.is_floating_point() for a, _ in differing):
        return not differing
    floats = [b for b in expected if b.is_floating_point()]
    epsilon = max(epsilon, *(torch.finfo(b.dtype).eps for b in floats))
    floor = 1e-3 * max(float(b.norm()) for b in floats)
    return all(torch.dist(a, b) <= rounding_tolerance(epsilon) * (b.norm() + floor) for a, b in differing)
