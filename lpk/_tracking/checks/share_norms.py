"""The norms of a step's shares and a sketch of their sum, gathered so that they leave the device together."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lpk._gradients.forms.gradients import Gradients
from lpk._gradients.forms.norms import squared_norms
from lpk._isolation.model import TrackedModel
from lpk._path.step_record import Shares
from lpk._ranks import Ranks
from lpk._weights import Metric, Weights, working_dtype


@dataclass(frozen=True)
class ShareNorms:
    """Squared norms, plain and under a metric, each of shape (parameters, samples); and the sketch of their sum.

    `others` came along from the device.
    """

    plain: np.ndarray
    weighted: np.ndarray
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

    def _vector(self, name: str) -> Tensor:
        if name not in self._signs:
            weight, generator = self._model.parameters[name], torch.Generator("cpu").manual_seed(0)
            draws = 2 * torch.rand(math.prod(weight.shape[1:]), generator=generator, device="cpu") - 1
            draws += 0.5 * draws.sign()  # of many lengths, so that no pattern cancels
            self._signs[name] = draws.to(weight.device, working_dtype(weight.dtype))
        return self._signs[name]

    def sketch(self, gradient: Weights) -> list[Tensor]:
        vectors = {name: self._vector(name) for name in gradient}
        return [torch.mv(gradient[name].view(-1, vector.shape[0]), vector) for name, vector in vectors.items()]

    def measure(self, batches: Iterable[Shares], metric: Metric, others: Sequence[Tensor] = ()) -> ShareNorms:
        """The norms and the sketch of the shares in `batches`, for the parameters of `metric` in its order."""
        measured = [self._measure(shares.gradients, metric) for shares in batches]
        norms = torch.cat([norms for norms, _ in measured], 1)
        sketch = sum((sketch for _, sketch in measured[1:]), measured[0][1])
        found = to_host([norms.flatten(), sketch, *others])
        both, summed, rest = np.split(found, np.cumsum([norms.numel(), len(sketch)]))
        both = both.reshape(norms.shape)
        return ShareNorms(both[0::2], both[1::2] * scalars_of(metric)[:, None], summed, rest)

    def _measure(self, gradients: Gradients, metric: Metric) -> tuple[Tensor, Tensor]:
        rows: list[Tensor] = []
        pieces = []
        for name, diagonal in metric.items():
            vector, terms = self._vector(name), gradients.terms.get(name)
            if terms is None:
                rows += [vector.new_zeros(gradients.size)] * 2
                pieces.append(vector.new_zeros(self._model.parameters[name].numel() // vector.shape[0]))
            else:
                rows += squared_norms(terms, diagonal if isinstance(diagonal, Tensor) else None, self._max_elements)
                pieces.append(sum((term.sketch(vector) for term in terms[1:]), terms[0].sketch(vector)))
        return torch.stack(rows), torch.cat(pieces)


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


def scalars_of(metric: Metric) -> np.ndarray:
    """Each parameter's weight in `metric` if it is a number, and else 1. Tensors are applied on the device."""
    return np.array([1.0 if isinstance(diagonal, Tensor) else diagonal for diagonal in metric.values()])
