"""The bound along the straight line from the first weights to the last, which needs no tracking."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lpk._data.batches import LossFn
from lpk._errors import LPKError, require_count, require_fraction, require_module
from lpk._gradients.engine import Engine
from lpk._interrupts import interruptible
from lpk._isolation.own_work import own_work
from lpk._isolation.randomness import without_drawing
from lpk._progress import progress_bar
from lpk._run.bound import Bound, confidence_term, outside_unit_interval
from lpk._samples.cutting import Cutter
from lpk.bounds._drawing import drawn
from lpk.bounds._line import FIRST_NODES, MOST_NODES, Line
from lpk.bounds._spread import GradientSpread, standard_error
from lpk.bounds._start import has_changed_buffers, moved_parameters, without_wrapper

_UNMOVED = "start equals the present weights; if the model was trained, start was copied too late"


@dataclass(frozen=True, repr=False, eq=False)
class ChordBound(Bound):
    """The bound that `chord` gives, which rests on `samples` of the training samples.

    `sampling_error` is the standard error of `value` from that, and `relative_error` that of the identity.
    """

    training_loss: float
    samples: int
    sampling_error: float
    relative_error: float
    _size: int
    _loss_error: float
    _has_changed_buffers: bool

    @property
    def loss_bound(self) -> float:
        """The training loss plus the bound: the most that the loss on new data is estimated to be."""
        return self.training_loss + self.value

    def _parts(self) -> list[str]:
        errors = f"standard error {self.sampling_error:.2g}, and {self._loss_error:.2g} for the training loss"
        at_most = f"at most {self.loss_bound:.4g}{'' if self.loss_bound < 1 else ' (vacuous for a loss in [0, 1])'}"
        return [
            *super()._parts(),
            f"loss on new data: {at_most}, the training loss {self.training_loss:.4g} + this bound",
            f"from all {self._size} samples"
            if self.samples >= self._size
            else f"from {self.samples} of {self._size} samples: {errors}",
            f"the identity holds to a relative error of {self.relative_error:.1e}",
            *(["buffers are held at their final values; what they learned is not counted"] * self._has_changed_buffers),
        ]


def chord(
    model: nn.Module,
    start: Mapping[str, Tensor],
    loss_fn: LossFn,
    train: Any,
    *,
    delta: float = 0.01,
    samples: int = 1024,
    memory_budget: int | None = None,
    progress: bool = True,
) -> ChordBound:
    """Estimate a bound on the gap of a trained `model`, whatever optimizer and loss trained it.

    `start` is a copy of its `state_dict` before training, and `train` a batch, Dataset or DataLoader of the n training
    samples. With D_l the move of parameter l, and phi(z) the mean gradient of z's loss along the line, in eval mode,

        complexity = sum over l of |D_l| sqrt(trace of the covariance of phi_l(z_i) / n).

    The covariance is taken over at most `samples` of the z_i. Use a `loss_fn` in [0, 1], such as `miss_probability`.
    """
    require_fraction("delta", delta)
    require_count("samples", samples)
    if samples < 2:
        raise LPKError("samples=1 shows no spread of the gradients; pass at least 2.")
    require_module(model)
    model, start = without_wrapper(model, start)
    moved = moved_parameters(model, start)
    initial = moved or {name: parameter.detach() for name, parameter in model.named_parameters()}
    engine = Engine.of(model, loss_fn, memory_budget, only=initial)
    line = Line(engine, initial)
    with own_work(engine.model.device), without_drawing(engine.model.device), interruptible():
        size, spread, (first, last, residual) = _measured(engine, line, train, samples, progress)
    relative_error = float(residual.norm() / (last - first).norm()) if residual.any() else 0.0
    losses = torch.cat([first, last])
    broken = outside_unit_interval(float(losses.min()), float(losses.max()))
    if residual.norm() > line.allowed_error(first, last):
        broken.append(
            f"the gradients miss the change in loss by {relative_error:.0%}, even with {MOST_NODES} nodes: the "
            "loss jumps along the line, or its gradient is not its derivative, as after detach or rounding"
        )
    total, error_of_total = spread.estimate(size)
    return ChordBound(
        method="chord",
        complexity=total / math.sqrt(size),
        confidence=confidence_term(delta, size),
        delta=delta,
        assumptions_not_met=(*broken, *([] if moved else [_UNMOVED])),
        training_loss=float(last.mean()),
        samples=len(last),
        sampling_error=2 * error_of_total / math.sqrt(size),
        relative_error=relative_error,
        _size=size,
        _loss_error=standard_error(last, size),
        _has_changed_buffers=has_changed_buffers(model, start),
    )


def _measured(engine: Engine, line: Line, train: Any, count: int, progress: bool) -> tuple[int, GradientSpread, Tensor]:
    """The size of `train` and, for up to `count` of its samples, the spread and the table of `Line.integrated`."""
    cutter, spread, tables = Cutter(engine, "train"), GradientSpread(line.delta, engine.max_elements), []
    size, batches = drawn(engine, cutter, train, count)
    pieces = (piece for batch in batches for _, piece in cutter.pieces(batch, cutter.length(batch, FIRST_NODES)))
    with progress_bar(progress, "chord", total=min(size, count), unit="sample") as bar:
        for piece in pieces:
            for mean, table in line.integrated(piece):
                spread.add(mean)
                tables.append(table)
            bar.update(piece.size)
    table = torch.cat(tables, 1)
    return table.shape[1] if count >= size else size, spread, table
