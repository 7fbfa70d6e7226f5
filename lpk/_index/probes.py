"""The probes of one query: their features, a block at a time, and their measure under any model."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lpk._data.batches import Batch, LossFn, map_leaves, taken_from
from lpk._data.loaders import LoaderListener
from lpk._errors import LPKError, NotFinite, some_of
from lpk._gradients.engine import Engine
from lpk._index.features import FeatureMaker, are_finite
from lpk._index.unwrapping import unwrapped
from lpk._isolation.model import TrackedModel
from lpk._isolation.sandbox import Sandbox
from lpk._memory import Budget
from lpk._samples.cutting import BATCH_SIZE, Cutter, blaming_loss_fn
from lpk._samples.loading import batch_or_loader, each_batch
from lpk._samples.numbering import numbered_batches
from lpk._samples.sample_set import group_labels, own_copy


class Probes:
    """`count` probes under a `measure`, which make `rows` rows of scores: one each, or one for each group.

    Probes are numbered in the order of their data set, whatever a sampler or a collator makes of it.
    """

    def __init__(self, data: Any, groups: Any, measure: LossFn, maker: FeatureMaker) -> None:
        self._measure = measure
        ids, self._batches = _read(batch_or_loader(maker.engine.sandbox, data), maker)
        self.count, self._numbers = len(ids), ids.argsort(stable=True).argsort()  # of each row of the batches
        labels = np.arange(self.count) if groups is None else group_labels(groups, self.count)
        self._row_of = torch.from_numpy(np.unique(labels, return_inverse=True)[1])[self._numbers]
        self._sizes = self._row_of.bincount()
        self.rows = len(self._sizes)

    def features(self, maker: FeatureMaker, rows: slice, length: int, advance: Callable[[int], object]) -> list[Tensor]:
        """The mean feature of each of these `rows`, and its mean measure at the last checkpoint.

        The features of `length` probes are held at a time.
        """
        members = ((self._row_of >= rows.start) & (self._row_of < rows.stop)).nonzero()[:, 0]
        sums: list[Tensor] = []
        for ids in members.split(length):
            found = maker(taken_from(self._batches, ids.numpy()), advance)
            if len(faulty := self._numbers[ids][~are_finite(found.losses, found.norms)]):
                raise NotFinite(f"The loss or gradient of probe {some_of(faulty.tolist())} is NaN or infinite.")
            if len(idle := self._numbers[ids][~found.norms.any(1)]):
                warnings.warn(
                    f"The gradient of probe {some_of(idle.tolist())} is 0 at every checkpoint, so it scores every "
                    "sample 0. Pass a measure that does not level off, such as a negated margin.",
                    stacklevel=4,
                )
            parts = found.vectors, found.losses[:, -1:]
            sums = sums or [part.new_zeros(rows.stop - rows.start, part.shape[1]) for part in parts]
            for total, part in zip(sums, parts, strict=True):
                total.index_add_(0, self._row_of[ids] - rows.start, part)
        return [total.div_(self._sizes[rows, None]) for total in sums]

    def measure_under(self, model: nn.Module) -> Tensor:
        """Each row's mean measure under another `model`, in eval mode: float64 on the CPU."""
        module = unwrapped(model)
        first = dict([pair for pair in module.named_parameters() if pair[1].is_floating_point()][:1])
        engine = Engine(Sandbox(TrackedModel.of(module, first), self._measure), Budget())
        cutter = Cutter(engine, "probes")
        pieces = (piece for batch in self._batches for _, piece in cutter.pieces(batch, BATCH_SIZE))
        with blaming_loss_fn("the probes, with the model that retrain returned,"):
            losses = torch.cat([engine.losses(piece) for piece in pieces])
        return losses.new_zeros(self.rows).index_add_(0, self._row_of, losses) / self._sizes


def _read(data: Any, maker: FeatureMaker) -> tuple[Tensor, list[Batch]]:
    """Copies of the batches of `data`, and the id of each of their rows."""
    if isinstance(data, DataLoader) and LoaderListener(data).has_samples:
        if not (found := list(numbered_batches(maker.cutter, data, "probes"))):
            raise LPKError("probes is empty; it needs at least one sample.")
        ids, batches = torch.cat([own for own, _ in found]), [batch for _, batch in found]
    else:
        batches = each_batch(maker.engine.sandbox, maker.cutter.sized, data, "probes")
        ids = torch.arange(sum(batch.size for batch in batches), device="cpu")
    return ids, [replace(batch, data=map_leaves(own_copy, batch.data)) for batch in batches]
