"""The flow's velocity, and the stretches of path that the solvers make of it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lpk._isolation.values import ModelValues
from lpk._samples.at_weights import GradientsAtWeights
from lpk._samples.sample_set import SampleSet
from lpk._torch.devices import where_float64_works
from lpk._weights import Weights, working_dtype


@dataclass(frozen=True)
class Node:
    """A quadrature node, whose gradients stand for a time of `weight`. The training loss falls at the rate `power`."""

    weight: float
    speed: float
    power: float
    probes: GradientsAtWeights
    batch: GradientsAtWeights


@dataclass(frozen=True)
class Panel:
    """A stretch of the path: its nodes and, at its end, the time, weights, probe losses and ledger error `drift`."""

    nodes: list[Node]
    time: float
    weights: Tensor
    losses: Tensor
    drift: Tensor


class FlowField:
    """The flow's velocity on `batch`, at weights that are one flat float64 vector whatever the model computes in."""

    def __init__(self, training: SampleSet, probes: SampleSet) -> None:
        self.training, self.probes, self.batch = training, probes, training
        self.max_elements = training.engine.max_elements
        self._parameters = training.engine.model.parameters
        self._keep_bytes = training.engine.budget.point(points=4 if probes is training else 8)

    def start(self) -> Panel:
        weights = torch.cat([where_float64_works(p.detach().flatten()).double() for p in self._parameters.values()])
        losses = self.probes.losses()
        return Panel([], 0.0, weights, losses, torch.zeros_like(losses))

    def follow(self, ids: np.ndarray) -> None:
        self.batch = self.training if len(ids) == self.training.size else self.training.subset(ids)

    def unflatten(self, weights: Tensor) -> Weights:
        pieces = weights.split([parameter.numel() for parameter in self._parameters.values()])
        found = zip(self._parameters.items(), pieces, strict=True)
        return {name: piece.view(p.shape).to(working_dtype(p.dtype)).to(p.device) for (name, p), piece in found}

    def descent(self, weights: Tensor) -> tuple[float, Tensor]:
        """The batch's mean loss, and the velocity."""
        loss, gradient = self.batch.mean(ModelValues(self.unflatten(weights)))
        pieces = [gradient[n] if n in gradient else p.new_zeros(p.numel()) for n, p in self._parameters.items()]
        return loss, -where_float64_works(torch.cat(pieces)).double()

    def velocity(self, weights: Tensor) -> Tensor:
        return self.descent(weights)[1]

    def probes_at(self, weights: Tensor) -> GradientsAtWeights:
        return GradientsAtWeights(self.probes, ModelValues(self.unflatten(weights)), self._keep_bytes)

    def losses_at(self, weights: Tensor) -> Tensor:
        return self.probes.losses(ModelValues(self.unflatten(weights)))

    def batch_at(self, probes: GradientsAtWeights) -> GradientsAtWeights:
        return probes if self.batch is self.probes else GradientsAtWeights(self.batch, probes.values, self._keep_bytes)
