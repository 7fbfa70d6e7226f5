"""The norms of a step's shares and a sketch of their sum, gathered so that they leave the device together."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lpk._gradients.gradients import Metric, Weights
from lpk._gradients.products import squared_norms
from lpk._path.step import Shares


@dataclass(frozen=True)
class ShareNorms:
    """Squared norms, plain and under a metric, each of shape (parameters, samples); and the sketch of their sum."""

    plain: np.ndarray
    weighted: np.ndarray
    sketch: np.ndarray


def to_host(tensors: Iterable[Tensor]) -> np.ndarray:
    return torch.cat(list(tensors)).cpu().double().numpy()


class Sketcher:
    """A sketch is each gradient, as a matrix, times a fixed random vector.

    It shows whether two gradients are the same for far less than it costs to sum the shares.
    """

    def __init__(self, max_elements: int) -> None:
        self._max_elements = max_elements
        self._signs: Weights = {}

    def _vector(self, name: str, weight: Tensor) -> Tensor:
        if name not in self._signs:
            generator = torch.Generator("cpu").manual_seed(0)
            draws = 2 * torch.rand(math.prod(weight.shape[1:]), generator=generator, device="cpu") - 1
            self._signs[name] = (draws + 0.5 * draws.sign()).to(weight)  # of many lengths, so that no pattern cancels
        return self._signs[name]

    def sketch(self, gradient: Weights, weights: Weights) -> list[Tensor]:
        vectors = {name: self._vector(name, weights[name]) for name in gradient}
        return [torch.mv(gradient[name].view(-1, vector.shape[0]), vector) for name, vector in vectors.items()]

    def measure(self, batches: Iterable[Shares], metric: Metric, weights: Weights) -> ShareNorms:
        """For the parameters in `metric`, in its order."""
        norms, sketch = [], 0.0
        for shares in batches:
            rows: list[Tensor] = []
            pieces, size = [], shares.gradients.size
            for name, diagonal in metric.items():
                vector, terms = self._vector(name, weights[name]), shares.gradients.terms.get(name)
                if terms is None:
                    rows += [vector.new_zeros(size)] * 2
                    pieces.append(vector.new_zeros(weights[name].numel() // vector.shape[0]))
                else:
                    rows += squared_norms(terms, diagonal if isinstance(diagonal, Tensor) else None, self._max_elements)
                    pieces.append(sum((term.sketch(vector) for term in terms[1:]), terms[0].sketch(vector)))
            found = to_host([*rows, *pieces])
            norms.append(found[: len(rows) * size].reshape(-1, size))
            sketch = sketch + found[len(rows) * size :]
        both = np.concatenate(norms, 1)
        scalars = np.array([1.0 if isinstance(diagonal, Tensor) else diagonal for diagonal in metric.values()])
        return ShareNorms(both[0::2], both[1::2] * scalars[:, None], np.asarray(sketch))
