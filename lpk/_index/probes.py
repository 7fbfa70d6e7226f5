"""The probes of one query: their features, a block at a time, and their measure under any model."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lpk._data.batches import Batch, LossFn, map_leaves
from lpk._errors import NotFinite, some_of
from lpk._gradients.engine import Engine
from lpk._index.checkpointed_model import unwrapped
from lpk._index.features import FeatureMaker, are_finite
from lpk._isolation.model import TrackedModel
from lpk._isolation.sandbox import Sandbox
from lpk._memory import Budget
from lpk._samples.cutting import BATCH_SIZE, blaming_loss_fn
from lpk._samples.loading import each_batch
from lpk._samples.sample_set import group_labels, own_copy


class Probes:
    """`count` probes under a `measure`, which make `rows` rows of scores: one each, or one for each group."""

    def __init__(self, data: Any, groups: Any, measure: LossFn, maker: FeatureMaker) -> None:
        self._measure, self._budget = measure, maker.engine.budget
        sandbox = maker.engine.sandbox
        self._batches = each_batch(sandbox, lambda own: maker.cutter.sized(map_leaves(own_copy, own)), data, "probes")
        self.count = sum(batch.size for batch in self._batches)
        labels = np.arange(self.count) if groups is None else group_labels(groups, self.count)
        self._row_of = torch.from_numpy(np.unique(labels, return_inverse=True)[1])
        self._sizes = self._row_of.bincount()
        self.rows = len(self._sizes)

    def features(self, maker: FeatureMaker, rows: slice, length: int, advance: Callable[[int], object]) -> list[Tensor]:
        """The mean feature of each of these `rows`, and its mean measure at the last checkpoint.

        The features of `length` probes are held at a time.
        """
        members = ((self._row_of >= rows.start) & (self._row_of < rows.stop)).nonzero()[:, 0]
        sums: list[Tensor] = []
        for ids in members.split(length):
            found = maker(list(self._taken(ids.numpy())), advance)
            if len(faulty := ids[~are_finite(found.losses, found.norms)]):
                raise NotFinite(f"The loss or gradient of probe {some_of(faulty.tolist())} is NaN or infinite.")
            if len(idle := ids[~found.norms.any(1)]):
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

    def _taken(self, ids: np.ndarray) -> Iterator[Batch]:
        start = 0
        for batch in self._batches:
            own, start = ids[(ids >= start) & (ids < start + batch.size)] - start, start + batch.size
            if len(own):
                yield batch if len(own) == batch.size else batch.take(own)

    def measure_under(self, model: nn.Module) -> Tensor:
        """Each row's mean measure under another `model`, in eval mode: float64 on the CPU."""
        module = unwrapped(model)
        first = dict([pair for pair in module.named_parameters() if pair[1].is_floating_point()][:1])
        engine = Engine(Sandbox(TrackedModel.of(module, first), self._measure, fixed=True), Budget())
        pieces = (
            own for ids in torch.arange(self.count, device="cpu").split(BATCH_SIZE) for own in self._taken(ids.numpy())
        )
        with blaming_loss_fn("the probes, with the model that retrain returned,"):
            losses = torch.cat([engine.losses(piece.to(engine.model.device)) for piece in pieces])
        return losses.new_zeros(self.rows).index_add_(0, self._row_of, losses) / self._sizes
