"""A fixed set of samples, split into blocks that fit the memory budget."""

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lpk._errors import LPKError
from lpk._fingerprint import fingerprint
from lpk._gradients.batches import Batch, concatenate, leaves
from lpk._gradients.engine import Engine
from lpk._gradients.gradients import Gradients, rounding_tolerance
from lpk._gradients.terms import Dense, Term
from lpk._plain import stored

# With fewer samples a rank, a pass is mostly fixed overhead, which sharing it would only add to.
_WORTH_SHARING = 32


@stored
@dataclass(frozen=True)
class Evaluation:
    """`losses` is float64 on the CPU, with one entry for each row of `gradients`."""

    losses: Tensor
    gradients: Gradients

    def take(self, rows: np.ndarray) -> "Evaluation":
        index = torch.from_numpy(rows)
        return Evaluation(self.losses[index], self.gradients.take(index))


def _measured(losses: Tensor) -> Tensor:
    return losses.detach().cpu().double()


class Samples:
    """Has `size` rows: one for each sample, or one for each group, standing for its mean loss.

    `blocks` are slices of rows; `shared` says that they are cut to be dealt out among `ranks`.
    Use it inside `engine.sandbox.isolated()`.
    """

    def __init__(self, engine: Engine, data: Any, what: str, groups: Any = None, ranks: int = 1) -> None:
        self.engine = engine
        if isinstance(data, Dataset):
            raise LPKError(f"{what} is a Dataset; wrap it in a DataLoader.")
        batches = [engine.batch(item, what) for item in (data if isinstance(data, DataLoader) else [data])]
        if not batches:
            raise LPKError(f"{what} is empty; it needs at least one sample.")
        largest = max(batches, key=lambda batch: batch.size)
        plan = engine.plan(largest)
        self.epsilon = plan.epsilon
        parameters = engine.sandbox.parameters
        each = plan.bytes_per_sample + sum(2 * parameters[name].nbytes for name in plan.general | plan.rerun)
        count = sum(batch.size for batch in batches)
        self.shared = ranks > 1 and count >= ranks * _WORTH_SHARING
        parts = ranks if self.shared else 1
        length = max(1, min(engine.budget // 4 // max(1, each), math.ceil(count / parts)))
        self._arrange(list(_regrouped(batches, length)))
        self._require_independence(largest, what)
        self._groups: list[list[Batch]] | None = None
        self._labels = None if groups is None else _group_labels(groups, count)
        if self._labels is not None:
            self._groups = [self.take(np.flatnonzero(self._labels == label)) for label in np.unique(self._labels)]
            self.size = len(self._groups)
            each = sum(parameter.nbytes for parameter in parameters.values())
            length = max(1, min(engine.budget // 8 // each, math.ceil(self.size / parts)))
            self.blocks = [slice(start, min(start + length, self.size)) for start in range(0, self.size, length)]

    def _require_independence(self, batch: Batch, what: str) -> None:
        if batch.stacked_form() is not None:
            batch = batch.take(range(min(batch.size, 8)))
        half = (batch.size + 1) // 2
        whole, part = self.engine.losses(batch).detach(), self.engine.losses(batch.take(range(half))).detach()
        if (whole[:half] - part).norm() > 10 * rounding_tolerance(self.epsilon) * (whole.norm() + 1):
            raise LPKError(
                f"A loss in {what} changed when it was computed again beside other samples. In eval mode, loss_fn "
                "must not be random, and must give each sample a loss of its own: no statistics of the batch."
            )

    def take(self, samples: np.ndarray) -> list[Batch]:
        """The given samples, in increasing order, as batches that fit the budget."""
        parts = np.split(samples, np.searchsorted(samples, self._starts[1:-1]))
        found = zip(self.batches, parts, self._starts, strict=False)
        return [batch.take(part - start) for batch, part, start in found if len(part)]

    def subset(self, samples: np.ndarray) -> "Samples":
        """The given samples of an ungrouped set, in increasing order."""
        subset = copy.copy(self)
        subset._arrange(self.take(samples))
        return subset

    def _arrange(self, batches: list[Batch]) -> None:
        self.batches = batches
        self._starts = np.cumsum([0, *(batch.size for batch in batches)])
        self.size = int(self._starts[-1])
        self.blocks = [slice(int(start), int(stop)) for start, stop in itertools.pairwise(self._starts)]

    def fingerprint(self) -> str:
        """The same however the samples were batched."""
        columns: dict[str, list[Any]] = {"groups": [self._labels]}
        for batch in self.batches:
            for path, leaf in leaves(batch.data):
                columns.setdefault(str(path), []).extend(batch.samples_first(leaf))
        return fingerprint(columns)

    def losses(self) -> Tensor:
        if self._groups is None:
            return self._losses(self.batches)
        return torch.stack([self._losses(group).mean() for group in self._groups])

    def _losses(self, batches: Sequence[Batch]) -> Tensor:
        return torch.cat([_measured(self.engine.losses(batch)) for batch in batches])

    def evaluate(self, block: int, rows: np.ndarray | None = None) -> Evaluation:
        """Losses and gradients of a block, or of the given `rows` within it."""
        if self._groups is None:
            batch = self.batches[block]
            losses, gradients = self.engine.gradients(batch if rows is None else batch.take(rows))
            return Evaluation(_measured(losses), gradients)
        groups = self._groups[self.blocks[block]]
        means = [self.mean(groups[row]) for row in (range(len(groups)) if rows is None else rows)]
        terms: dict[str, list[Term]] = {}
        for name in self.engine.sandbox.parameters:
            grads = [gradient.get(name) for _, gradient in means]
            if (known := next((grad for grad in grads if grad is not None), None)) is not None:
                filled = [torch.zeros_like(known) if grad is None else grad for grad in grads]
                terms[name] = [Dense(known[None] if len(grads) == 1 else torch.stack(filled))]
        return Evaluation(torch.tensor([loss for loss, _ in means], dtype=torch.float64), Gradients(len(means), terms))

    def mean(self, batches: Sequence[Batch]) -> tuple[float, dict[str, Tensor]]:
        """The mean loss over `batches`, and its flattened gradient."""
        count = sum(batch.size for batch in batches)
        loss, total = 0.0, dict[str, Tensor]()
        for batch in batches:
            losses, gradient = self.engine.summed_gradient(batch, 1 / count)
            loss += float(_measured(losses).sum()) / count
            total |= {name: total[name] + grad if name in total else grad for name, grad in gradient.items()}
        return loss, total


def _regrouped(batches: list[Batch], length: int) -> Iterator[Batch]:
    """The same samples in batches of at most `length`; small batches of one form are joined."""
    for form, alike in itertools.groupby(batches, Batch.stacked_form):
        for batch in alike if form is None else [concatenate(list(alike))]:
            for start in range(0, batch.size, length):
                yield batch.take(range(start, min(start + length, batch.size)))  # a copy, safe from the user's edits


def _group_labels(groups: Any, count: int) -> np.ndarray:
    labels = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups)
    if labels.shape != (count,) or labels.dtype.kind not in "iub":
        raise LPKError(
            f"probe_groups has shape {labels.shape} and dtype {labels.dtype}; "
            f"it must hold one integer for each of the {count} probes."
        )
    return labels.astype(np.int64)
