"""The flow's velocity, and the stretches of path that the solvers make of it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lpk._gradients.gradients import Weights, working_dtype
from lpk._gradients.isolation import weights_set
from lpk._gradients.point import Point
from lpk._gradients.samples import Samples


@dataclass(frozen=True)
class Node:
    """Gradients that stand for a time of `weight`. `power` is the rate at which the training loss falls."""

    weight: float
    speed: float
    power: float
    probes: Point
    batch: Point


@dataclass(frozen=True)
class Panel:
    """A stretch of the path: its nodes, and the time, weights and probe losses at its end.

    `drift` is the error of the probes' ledger up to there.
    """

    nodes: list[Node]
    time: float
    weights: Tensor
    losses: Tensor
    drift: Tensor


class Field:
    """Weights are one flat float64 vector, whatever the model computes in. `batch` is what the flow follows."""

    def __init__(self, training: Samples, probes: Samples) -> None:
        self.training, self.probes, self.batch = training, probes, training
        self.room = training.engine.room
        self._parameters = training.engine.sandbox.parameters

    def start(self) -> Panel:
        weights = torch.cat([parameter.detach().flatten().double() for parameter in self._parameters.values()])
        losses = self.probes.losses()
        return Panel([], 0.0, weights, losses, torch.zeros_like(losses))

    def follow(self, ids: np.ndarray) -> None:
        self.batch = self.training if len(ids) == self.training.size else self.training.subset(ids)

    def unflatten(self, weights: Tensor) -> Weights:
        pieces = weights.split([parameter.numel() for parameter in self._parameters.values()])
        found = zip(self._parameters.items(), pieces, strict=True)
        return {name: piece.view(p.shape).to(working_dtype(p.dtype)) for (name, p), piece in found}

    def descent(self, weights: Tensor) -> tuple[float, Tensor]:
        """The batch's mean loss, and the velocity."""
        with weights_set(self._parameters, self.unflatten(weights)):
            loss, gradient = self.batch.mean(self.batch.batches)
        pieces = [gradient[n] if n in gradient else weights.new_zeros(p.numel()) for n, p in self._parameters.items()]
        return loss, -torch.cat(pieces).double()

    def velocity(self, weights: Tensor) -> Tensor:
        return self.descent(weights)[1]

    def probes_at(self, weights: Tensor) -> Point:
        return Point(self.probes, self.unflatten(weights), {})

    def losses_at(self, weights: Tensor) -> Tensor:
        with self.probes_at(weights).entered():
            return self.probes.losses()

    def batch_at(self, probes: Point) -> Point:
        return probes if self.batch is self.probes else Point(self.batch, probes.weights, {})
