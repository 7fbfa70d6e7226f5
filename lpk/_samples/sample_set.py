"""A fixed set of samples, split into blocks that fit the memory budget."""

import copy
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lpk._data.batches import Batch, leaves, map_leaves, taken_from, tensors
from lpk._errors import LPKError
from lpk._gradients.engine import Engine
from lpk._gradients.forms.gradients import Gradients
from lpk._gradients.forms.terms import Dense, Term
from lpk._isolation.model import IsolatedModel
from lpk._isolation.values import PRESENT, ModelValues
from lpk._samples.cutting import Cutter, guessed
from lpk._samples.loading import each_batch
from lpk._samples.taped_passes import TapedPasses
from lpk._storage.fingerprint import fingerprint
from lpk._storage.plain import stored_as
from lpk._weights import Weights, add_named, flat_gradients

# With fewer samples a rank, a pass is mostly fixed overhead, which sharing it would only add to.
_WORTH_SHARING = 32


@stored_as("Evaluation")
@dataclass(frozen=True)
class Evaluation:
    """The `losses` and `gradients` of some samples at one set of weights. The losses are float64 on the CPU."""

    losses: Tensor
    gradients: Gradients

    def take(self, rows: np.ndarray) -> "Evaluation":
        index = torch.from_numpy(rows)
        return Evaluation(self.losses[index], self.gradients.take(index))


class SampleSet:
    """Samples that are held and run again and again, such as probes. They are checked with the model at `at`.

    It has `size` rows: one for each sample, or one for each of the `groups`, standing for its mean loss. `blocks` are
    slices of up to `most_rows` rows, and `shared` says that they are to be dealt out among `ranks`. No gradients take
    over `most_bytes`. If it is `taped`, a block's gradients come from its `tapes` once they have recurred.
    """

    def __init__(
        self,
        engine: Engine,
        data: Any,
        what: str,
        groups: Any = None,
        ranks: int = 1,
        at: ModelValues = PRESENT,
        most_rows: float = math.inf,
        taped: bool = False,
    ) -> None:
        self.engine, self.tapes = engine, TapedPasses(engine) if taped else None
        cutter = Cutter(engine, what, at, tries_each=True)
        guesses = each_batch(engine.sandbox, lambda b: guessed(b, what), data, what)
        batches = [cutter.sized(guess.data) for guess in cutter.joined(guesses, in_pieces=False)]
        largest = max(batches, key=lambda batch: batch.size)
        self.epsilon, each = engine.rule_choices(largest, at).epsilon, engine.bytes_per_sample(largest, at)
        count = sum(batch.size for batch in batches)
        self.shared = ranks > 1 and count >= ranks * _WORTH_SHARING
        parts = ranks if self.shared else 1
        length = max(1, int(min(engine.budget.work // each, math.ceil(count / parts), most_rows)))
        pieces = [piece for batch in batches for _, piece in cutter.pieces(batch, length)]
        self._arrange([replace(piece, data=map_leaves(own_copy, piece.data)) for piece in pieces])
        self._groups: list[list[Batch]] | None = None
        self._labels = None if groups is None else group_labels(groups, count)
        if self._labels is not None:
            self._groups = [self.take(np.flatnonzero(self._labels == label)) for label in np.unique(self._labels)]
            self.size = len(self._groups)
            each = sum(parameter.nbytes for parameter in engine.model.parameters.values())
            length = max(1, int(min(engine.budget.work // 2 // each, math.ceil(self.size / parts), most_rows)))
            self.blocks = [slice(start, min(start + length, self.size)) for start in range(0, self.size, length)]
        self.most_bytes = each * self.size

    def take(self, samples: np.ndarray) -> list[Batch]:
        """The given samples, in increasing order, as batches that fit the budget."""
        return taken_from(self.batches, samples)

    def row(self, number: int) -> list[Batch]:
        """The samples whose mean loss a row stands for."""
        return self.take(np.array([number])) if self._groups is None else self._groups[number]

    def subset(self, samples: np.ndarray) -> "SampleSet":
        """The given samples of an ungrouped set, in increasing order."""
        subset = self.untaped()
        subset._arrange(self.take(samples))
        return subset

    def untaped(self) -> "SampleSet":
        """The same samples, for which the model is always run."""
        same = copy.copy(self)
        same.tapes = None
        return same

    def _arrange(self, batches: list[Batch]) -> None:
        self.batches = batches
        starts = np.cumsum([0, *(batch.size for batch in batches)])
        self.size = int(starts[-1])
        self._forms = [(*form,) if (form := batch.stacked_form()) else None for batch in batches]
        self.blocks = [slice(int(start), int(stop)) for start, stop in itertools.pairwise(starts)]

    def fingerprint(self) -> str:
        """A digest of the samples and their groups, which is the same however they were batched."""
        return fingerprint(columns_of(self.batches) | {"groups": [self._labels]})

    def losses(self, at: ModelValues = PRESENT) -> Tensor:
        def of(batches: list[Batch]) -> Tensor:
            return torch.cat([self.engine.losses(batch, at) for batch in batches])

        return of(self.batches) if self._groups is None else torch.stack([of(group).mean() for group in self._groups])

    def evaluate(self, at: ModelValues, block: int, rows: np.ndarray | None = None) -> Evaluation:
        """Losses and gradients of a block, or of the given `rows` within it."""
        if self._groups is not None:
            numbers = range(self.size)[self.blocks[block]]
            chosen = (*numbers,) if rows is None else (*(numbers[row] for row in rows),)
            passes = partial(self._of_groups, [self._groups[number] for number in chosen], at)
            return self.tapes.run(chosen, passes, at) if self.tapes and rows is None else passes()
        batch = self.batches[block] if rows is None else self.batches[block].take(rows)

        def one_pass() -> Evaluation:
            return Evaluation(*self.engine.gradients(batch, at))

        if self.tapes and (form := self._forms[block]):  # any samples of this form and number can use one tape
            return self.tapes.run(form, one_pass, at, tensors(batch.data))
        return self.tapes.run(block, one_pass, at) if self.tapes and rows is None else one_pass()

    def _of_groups(self, groups: list[list[Batch]], at: ModelValues) -> Evaluation:
        means = self.engine.sandbox.run(lambda model: [_mean(model, group) for group in groups], at)
        terms: dict[str, list[Term]] = {}
        for name in self.engine.model.parameters:
            grads = [gradient.get(name) for _, gradient in means]
            if (known := next((grad for grad in grads if grad is not None), None)) is not None:
                filled = [torch.zeros_like(known) if grad is None else grad for grad in grads]
                terms[name] = [Dense(known[None] if len(grads) == 1 else torch.stack(filled))]
        return Evaluation(torch.stack([loss for loss, _ in means]), Gradients(len(means), terms))

    def mean(self, at: ModelValues) -> tuple[float, Weights]:
        """The mean loss of all samples, and its flattened gradient."""
        loss, gradient = self.engine.sandbox.run(lambda model: _mean(model, self.batches), at)
        return float(loss), gradient


def _mean(model: IsolatedModel, batches: Sequence[Batch]) -> tuple[Tensor, Weights]:
    count = sum(batch.size for batch in batches)
    loss, total = torch.zeros((), dtype=torch.float64, device="cpu"), Weights()
    for batch in batches:
        losses = model.losses(batch)
        weights = torch.full_like(losses, 1 / count)
        grads = torch.autograd.grad(losses, [*model.parameters.values()], weights, allow_unused=True)
        loss += losses.detach().cpu().double().sum() / count
        for name, grad in flat_gradients(model.parameters, grads).items():
            add_named(total, name, grad)
    return loss, total


def columns_of(batches: Sequence[Batch]) -> dict[str, list[Any]]:
    """The values of each leaf of `batches`, sample after sample, for a `fingerprint`."""
    columns: dict[str, list[Any]] = {}
    for batch in batches:
        for path, leaf in leaves(batch.data):
            columns.setdefault(str(path), []).extend(batch.samples_first(leaf))
    return columns


def own_copy(leaf: Any) -> Any:
    """A leaf of a batch, safe from the user's later edits."""
    if isinstance(leaf, Tensor):
        return leaf.detach().clone()
    return copy.copy(leaf) if isinstance(leaf, np.ndarray | list) else leaf


def group_labels(groups: Any, count: int) -> np.ndarray:
    labels = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups)
    if labels.shape != (count,) or labels.dtype.kind not in "iub":
        raise LPKError(
            f"probe_groups has shape {labels.shape} and dtype {labels.dtype}; "
            f"it must hold one integer for each of the {count} probes."
        )
    return labels.astype(np.int64)
