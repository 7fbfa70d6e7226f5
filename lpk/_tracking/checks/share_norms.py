"""The norms of a step's shares and a sketch of their sum, gathered so that they leave the device together."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lpk._gradients.forms.gradients import Gradients
from lpk._gradients.forms.norms import squared_norms
from lpk._gradients.forms.terms import Dense
from lpk._isolation.model import TrackedModel
from lpk._path.step_record import Shares
from lpk._ranks import Ranks
from lpk._weights import Metric, Weights, working_dtype

# A parameter's squared norms, plain and weighted, and its piece of the sketch.
_Figures = tuple[Tensor, Tensor, Tensor]
# Up to this size, copying a parameter's shares beside others costs less than operations of their own.
_SMALL_BYTES = 2**18


@dataclass(frozen=True)
class ShareNorms:
    """Squared norms, plain and under a metric, each of shape (parameters, samples); and the sketch of their sum.

    `scalars` has each parameter's weight in the metric if that is a number, and else 1. `others` came along from the
    device.
    """

    plain: np.ndarray
    weighted: np.ndarray
    scalars: np.ndarray
    sketch: np.ndarray
    others: np.ndarray


def to_host(tensors: Iterable[Tensor]) -> np.ndarray:
    return torch.cat(list(tensors)).cpu().double().numpy()


class Sketcher:
    """Measures shares. The sketch of a gradient is that gradient, as a matrix, times a fixed random vector.

    It shows whether two gradients are the same for far less than it costs to sum the shares.
    """

    def __init__(self, model: TrackedModel, max_elements: int) -> None:
        self._model, self._max_elements, self._signs = model, max_elements, Weights()

    def _vectors(self, names: Iterable[str]) -> Weights:
        """The random vector of each of the parameters `names`."""
        for name in [name for name in names if name not in self._signs]:
            weight, generator = self._model.parameters[name], torch.Generator("cpu").manual_seed(0)
            draws = 2 * torch.rand(math.prod(weight.shape[1:]), generator=generator, device="cpu") - 1
            draws += 0.5 * draws.sign()  # of many lengths, so that no pattern cancels
            self._signs[name] = draws.to(weight.device, working_dtype(weight.dtype))
        return self._signs

    def sketch(self, gradient: Weights) -> list[Tensor]:
        vectors = self._vectors(gradient)
        return [grad.view(-1, vectors[name].shape[0]) @ vectors[name] for name, grad in gradient.items()]

    def measure(self, batches: Iterable[Shares], metric: Metric, others: Sequence[Tensor] = ()) -> ShareNorms:
        """The norms and the sketch of the shares in `batches`, for the parameters of `metric` in its order."""
        diagonals = diagonals_of(metric)
        measured = [self._measure(shares.gradients, metric, diagonals) for shares in batches]
        norms, sketch = measured[0]
        if len(measured) > 1:
            norms, sketch = torch.cat([own for own, _ in measured], 1), torch.stack([own for _, own in measured]).sum(0)
        found, start = to_host([norms.flatten(), sketch, *others]), norms.numel()
        both, end = found[:start].reshape(norms.shape), start + sketch.shape[0]
        scalars = np.array([1.0 if name in diagonals else metric[name] for name in metric])
        return ShareNorms(both[0::2], both[1::2] * scalars[:, None], scalars, found[start:end], found[end:])

    def _measure(self, gradients: Gradients, names: Collection[str], diagonals: Weights) -> tuple[Tensor, Tensor]:
        """One batch's norms, with a plain and a weighted row for each of the parameters `names`, and its sketch."""
        vectors, found = self._vectors(names), dict[str, _Figures]()
        alike = defaultdict[Hashable, Weights](dict)
        for name in names:
            vector = vectors[name]
            match gradients.terms.get(name):
                case None:
                    zeros, height = (
                        vector.new_zeros(gradients.size),
                        self._model.parameters[name].numel() // len(vector),
                    )
                    found[name] = zeros, zeros, vector.new_zeros(height)
                case [Dense(values)] if vector.shape == (1,) and values.nbytes <= _SMALL_BYTES:
                    alike[values.shape, values.dtype, name in diagonals][name] = values
                case [first, *more] as terms:
                    sketch = first.sketch(vector)
                    for term in more:
                        sketch = sketch + term.sketch(vector)
                    found[name] = *squared_norms(terms, diagonals.get(name), self._max_elements), sketch
        for shares in alike.values():
            found |= _measure_together(shares, diagonals, vectors)
        norms = torch.stack([row for name in names for row in found[name][:2]])
        return norms, torch.cat([found[name][2] for name in names])


def _measure_together(shares: Weights, diagonals: Weights, vectors: Weights) -> dict[str, _Figures]:
    """Measure `shares` of one shape, for biases and the like, whose random `vectors` are all the same one number."""
    [first, *_], stacked = shares, torch.stack([*shares.values()])
    sketches = stacked.sum(1) * vectors[first]
    plain = weighted = stacked.square_().sum(2).unbind()
    if first in diagonals:
        weighted = stacked.mul_(torch.stack([diagonals[name] for name in shares])[:, None]).sum(2).unbind()
    return dict(zip(shares, zip(plain, weighted, sketches.unbind(), strict=True), strict=True))


def share_sums(batches: Iterable[Shares], like: Weights, ranks: Ranks, at_random: bool = False) -> Weights:
    """The sum of the shares of each parameter in `like`, averaged over ranks.

    With weights `at_random` nothing cancels, and the sum has about the size of the shares.
    """
    sums = {name: torch.zeros_like(gradient) for name, gradient in like.items()}
    generator = torch.Generator("cpu").manual_seed(ranks.rank) if at_random else None
    for shares in batches if sums else ():
        weights = torch.randn(shares.gradients.size, generator=generator, device="cpu") if at_random else None
        for name, terms in shares.gradients.terms.items():
            if name in sums:
                own = terms if weights is None else [term.scaled(weights) for term in terms]
                sums[name] += torch.stack([term.total() for term in own]).sum(0)
    return {name: ranks.sum(total) / ranks.size for name, total in sums.items()}


def diagonals_of(metric: Metric) -> Weights:
    """The entries of `metric` that are tensors. Those are applied on the device, and numbers on the host."""
    if set(map(type, metric.values())) <= {float}:  # far cheaper than asking `isinstance` of each
        return {}
    return {name: diagonal for name, diagonal in metric.items() if isinstance(diagonal, Tensor)}
