"""Each sample's feature: the sum over checkpoints of its sketched gradient's direction, scaled to length 1."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lpk._data.batches import Batch, LossFn
from lpk._errors import NotFinite
from lpk._index.checkpointed_model import CheckpointedModel
from lpk._index.sketch import Sketch
from lpk._index.training_set import data_bytes
from lpk._memory import Budget
from lpk._samples.cutting import Cutter, blaming_loss_fn

# What a piece of samples takes while it is sketched, for each number of a sketch: the ring, a table and their copies.
_BYTES_PER_NUMBER = 16
# The samples in a piece whose memory is not known, and the most in any: a larger one would fall out of the cache.
_FEW, _MANY = 8, 256


@dataclass(frozen=True)
class Features:
    """`vectors`, shape (samples, width), and the `losses` and gradients' `norms`, float64 (samples, checkpoints).

    A sample for which any of those is not finite has the vector 0.
    """

    vectors: Tensor
    losses: Tensor
    norms: Tensor


def are_finite(losses: Tensor, norms: Tensor) -> Tensor:
    """For each sample, whether its loss and gradient are finite at every checkpoint."""
    return (losses.isfinite() & norms.isfinite()).all(1)


class FeatureMaker:
    """Gives the features of batches under `loss_fn`, within `model.in_use()`. `what` names them in a refusal.

    Its `cutter` sizes batches at whichever checkpoint the model has gone to.
    """

    def __init__(
        self, model: CheckpointedModel, loss_fn: LossFn, what: str, width: int, seed: int, budget: Budget
    ) -> None:
        self._model, self._what, self.width, self.seed = model, what, width, seed
        self.engine = model.engine(loss_fn, budget)
        self.cutter = Cutter(self.engine, what, model.values)
        # The size of a sample of the first batch; and of the largest so far, with what a pass over that one takes.
        self._first_bytes, self._saved = 0, (0, 0)

    def __call__(self, batches: Sequence[Batch], advance: Callable[[int], object]) -> Features:
        """The features of the samples of `batches`, on the CPU. `advance` hears how many gradients were just taken."""
        model, size, count = self._model, sum(batch.size for batch in batches), len(self._model.checkpoints)
        vectors = torch.zeros(size, self.width, dtype=torch.float32, device="cpu")
        losses, norms = (torch.empty(size, count, dtype=torch.float64, device="cpu") for _ in range(2))
        model.go_to(0)
        with blaming_loss_fn(self._what):
            joined = [(batch, self._length(batch)) for batch in self.cutter.joined(batches, in_pieces=False)]
        for number in range(count):
            model.go_to(number)
            sketch, start = Sketch(model.tracked.parameters, self.width, self.seed, number, count), 0
            for piece in (piece for batch, length in joined for _, piece in self.cutter.pieces(batch, length)):
                rows = slice(start, start := start + piece.size)
                with blaming_loss_fn(self._what):
                    losses[rows, number], norms[rows, number], directions = self._directions(piece, sketch)
                vectors[rows] += directions.cpu()
                advance(piece.size)
        vectors[~are_finite(losses, norms)] = 0
        _normalize(vectors)
        return Features(vectors, losses, norms)

    def last_losses(self, batches: Sequence[Batch]) -> Tensor:
        """The losses of a few samples at the last checkpoint."""
        model, engine = self._model, self.engine
        model.go_to(len(model.checkpoints) - 1)
        with blaming_loss_fn(self._what):
            joined = self.cutter.joined(batches, in_pieces=False)
            return torch.cat([engine.losses(batch.to(engine.model.device), model.values) for batch in joined])

    def _length(self, batch: Batch) -> int:
        """How many samples of `batch` make a piece. They are measured if they are larger than any before."""
        own = max(1, data_bytes(batch) // batch.size)
        try:
            each = self.engine.bytes_per_sample(batch, self._model.values)  # as the first batch showed
        except NotFinite:  # from the self-check
            return _FEW
        self._first_bytes = self._first_bytes or own
        if own > self._saved[0] and batch.size > 2 and batch.cuttable:
            self._saved = own, 2 * self.engine.saved_bytes(batch, self._model.values)  # a gradient for each
        each = max(
            each * max(own, self._first_bytes) // self._first_bytes, self._saved[1] * own // max(own, self._saved[0])
        )
        return max(1, min(self.engine.budget.work // (each + _BYTES_PER_NUMBER * self.width), _MANY))

    def _directions(self, batch: Batch, sketch: Sketch) -> tuple[Tensor, Tensor, Tensor]:
        """Each sample's loss, the length of its gradient's sketch, and that sketch scaled to length 1."""
        engine, at = self.engine, self._model.values
        try:
            losses, gradients = engine.gradients(batch, at, merged=False)
        except NotFinite:  # from the self-check
            if (losses := engine.losses(batch, at)).isfinite().all():
                raise
            directions = torch.zeros(batch.size, self.width, dtype=torch.float32, device=engine.model.device)
            norms = torch.full_like(losses, math.nan)
        else:
            norms = _normalize(directions := sketch(gradients, engine.max_elements))
            del gradients
        for rows in _to_run_again(batch, losses, norms):
            _, norms[rows], again = self._directions(batch.take(rows), sketch)
            directions[torch.from_numpy(rows).to(directions.device)] = again.to(directions.dtype)
        return losses, norms, directions


def _to_run_again(batch: Batch, losses: Tensor, norms: Tensor) -> list[np.ndarray]:
    """Sets of samples to run apart, since a NaN can spread from one sample's gradient to those beside it."""
    if not (finite := losses.isfinite().numpy()).all():
        return [np.flatnonzero(finite)] if finite.any() else []
    if batch.size == 1 or not batch.cuttable or norms.isfinite().all():
        return []
    return [half for half in np.array_split(np.flatnonzero(~norms.isfinite().numpy()), 2) if len(half)]


def _normalize(rows: Tensor) -> Tensor:
    """Scale each of the `rows` that is not 0 to length 1, in place. Returns their lengths, in float64 on the CPU."""
    limits, lengths = torch.finfo(rows.dtype), torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    scales = torch.ones_like(lengths)
    if not ((lengths > (limits.tiny / limits.eps) ** 0.5) & lengths.isfinite()).all():  # the squares are out of range
        scales = rows.abs().amax(1, keepdim=True).clamp_(min=limits.tiny)
        lengths = torch.linalg.vector_norm(rows.div_(scales), dim=1, keepdim=True)
    rows.div_(lengths.clamp(min=limits.tiny))
    return (lengths.cpu().double() * scales.cpu().double())[:, 0]
