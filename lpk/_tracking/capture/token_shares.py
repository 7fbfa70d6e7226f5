"""Splitting a batch's shares by position: from the rows of each call to the tokens that they stand for."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from lpk._data.sequences import sequence_marks
from lpk._gradients.forms.gradients import Gradients
from lpk._gradients.forms.terms import Term, merge
from lpk._gradients.rows.layouts import NO_OWNER, Rows, places_within
from lpk._gradients.tracing.calls import LayerCall
from lpk._gradients.tracing.row_gradients import row_gradients
from lpk._isolation.model import TrackedModel
from lpk._path.step_record import Shares
from lpk._tracking.batches.matcher import TrainingBatch

# A parameter's name, and a term of its gradients.
Named = tuple[str, Term]


@dataclass(frozen=True)
class _CallShares:
    """The same gradients for each sample and for each row. `owners` has each row's sample, or NO_OWNER."""

    owners: Tensor
    by_sample: list[Named]
    by_row: list[Named]


@dataclass
class _Layout:
    """Calls whose rows are the same tokens in the same order."""

    owners: Tensor
    calls: list[_CallShares] = field(default_factory=list)


class TokenShares:
    """Collects the shares that one backward pass brings for one batch, with a share for each row where a rule can."""

    def __init__(self, model: TrackedModel) -> None:
        self._model = model
        self._calls: list[_CallShares] = []
        self._unplaced: list[Named] = []

    def add_unplaced(self, name: str, term: Term) -> None:
        self._unplaced.append((name, term))

    def add_call(
        self, call: LayerCall, grad: Tensor, rows: Rows, by_sample: list[Named], owned: Callable[[Tensor], Tensor]
    ) -> None:
        """Split by row the shares `by_sample` that rules gave for a call. `owned` copies what training may change."""
        needed = Counter(name for name, _ in by_sample)
        has_rows = rows.before(grad.ndim - 1) and not rows.leaves_out(grad)
        by_row = list(row_gradients(call, grad, self._model, needed)) if has_rows else []
        whole = {name for name, count in Counter(name for name, _ in by_row).items() if count == needed[name]}
        self._unplaced += [(name, term) for name, term in by_sample if name not in whole]
        if whole:
            by_row = [(name, term.map(owned)) for name, term in by_row if name in whole]
            owners = rows.owners(grad.shape[:-1]).flatten().cpu()
            self._calls.append(_CallShares(owners, [named for named in by_sample if named[0] in whole], by_row))

    def shares(self, batch: TrainingBatch) -> Iterator[Shares]:
        """The batch's shares by position. A sample has as many positions as most calls have rows for it."""
        size, unplaced = batch.batch.size, list(self._unplaced)
        layouts = _layouts(self._calls, size)
        counts = [tuple(layout.owners.bincount(minlength=size).tolist()) for layout in layouts]
        # One row for each sample is what pooling leaves, however many calls come after it.
        main = max(range(len(layouts)), key=lambda n: (max(counts[n]) > 1, len(layouts[n].calls)), default=None)
        for number, layout in enumerate(layouts):
            if number == main or counts[number] == counts[main or 0] and _is_regular(layout.owners, size):
                yield _placed(layout, batch)
            else:
                unplaced += [named for call in layout.calls for named in call.by_sample]
        if unplaced:
            terms = {name: merge(own) for name, own in _by_name(unplaced).items()}
            yield Shares(batch.ids, Gradients(size, terms))


def _layouts(calls: Sequence[_CallShares], size: int) -> list[_Layout]:
    """The calls, grouped by the owners of their rows. A row of padding may have no owner in one and one in another."""
    layouts: list[_Layout] = []
    for call in sorted(calls, key=lambda call: int((call.owners == NO_OWNER).sum())):
        if (layout := next((known for known in layouts if _agree(known.owners, call.owners)), None)) is None:
            layouts.append(layout := _Layout(call.owners))
        layout.owners = torch.maximum(layout.owners, call.owners)
        layout.calls.append(call)
    return [_Layout(_completed(layout.owners, size), layout.calls) for layout in layouts]


def _agree(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a == NO_OWNER) | (b == NO_OWNER)).all())


def _regular_owners(rows: int, size: int) -> list[Tensor]:
    """The owners of so many `rows` with the samples' axis before the positions', and with it after."""
    numbers = torch.arange(rows, device="cpu")
    return [] if rows % size else [numbers // (rows // size), numbers % size]


def _is_regular(owners: Tensor, size: int) -> bool:
    return any(torch.equal(owners, regular) for regular in _regular_owners(len(owners), size))


def _completed(owners: Tensor, size: int) -> Tensor:
    """`owners` with a sample for every row. In packed sequences, a row without one goes with the row before it."""
    for regular in _regular_owners(len(owners), size):
        if _agree(owners, regular):
            return regular
    owned = (owners != NO_OWNER).nonzero()[:, 0]
    return owners[owned[((owners != NO_OWNER).cumsum(0) - 1).clamp(min=0)]]


def _placed(layout: _Layout, batch: TrainingBatch) -> Shares:
    """A share for each row of a layout's calls. A row's position is the number of its sample's rows before it."""
    owners, counts = layout.owners, layout.owners.bincount()
    positions = places_within(owners)
    marks = sequence_marks(batch.batch)
    marks = F.pad(marks, (0, max(0, int(counts.max()) - marks.shape[1])))
    terms = _by_name([named for call in layout.calls for named in call.by_row])
    return Shares(batch.ids[owners], Gradients(len(owners), terms), positions, marks[owners, positions])


def _by_name(found: list[Named]) -> dict[str, list[Term]]:
    terms: dict[str, list[Term]] = {}
    for name, term in found:
        terms.setdefault(name, []).append(term)
    return terms
