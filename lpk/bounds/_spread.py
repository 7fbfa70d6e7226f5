"""How far samples' gradients spread about their mean, parameter by parameter, from a few samples at a time."""

import math

import torch
from torch import Tensor

from lpk._gradients.forms.gradients import Gradients
from lpk._torch.devices import where_float64_works
from lpk._weights import Weights


class GradientSpread:
    """The sum over parameters l of |delta_l| sqrt(tr Cov phi_l), for the gradients phi that are added."""

    def __init__(self, delta: Weights, max_elements: int) -> None:
        self._max_elements, self._count = max_elements, 0
        self._lengths = torch.stack([move.norm().cpu().double() for move in delta.values()])
        self._sums = {name: torch.zeros_like(move).flatten() for name, move in delta.items()}
        self._squares = torch.zeros_like(self._lengths)
        # For each sample and parameter, the squared distance from the mean so far. Only the standard error uses it.
        self._distances: list[Tensor] = []

    def add(self, phi: Gradients) -> None:
        self._count += phi.size
        distances = self._lengths.new_zeros(len(self._sums), phi.size)
        for place, (name, total) in enumerate(self._sums.items()):
            own = Gradients(phi.size, {name: phi.terms[name]} if name in phi.terms else {})
            total += own.totals().get(name, 0)
            squares, mean = own.norms(self._max_elements).square(), total / self._count
            self._squares[place] += squares.sum()
            distances[place] = squares - 2 * own.dot({name: mean}, self._max_elements) + float(mean @ mean)
        self._distances.append(distances)

    def estimate(self, size: int) -> tuple[float, float]:
        """The sum for all `size` samples, of which those added are a random part, and its standard error."""
        count, totals = self._count, map(where_float64_works, self._sums.values())
        squared_sums = torch.stack([total.double().square().sum().cpu() for total in totals])
        scatter = (self._squares - squared_sums / count).clamp(min=0)
        deviations = (scatter / max(1, count - 1) * (size - 1) / size).sqrt()  # unbiased, and exact if count = size
        slopes = torch.where(deviations > 0, self._lengths / (2 * deviations), 0)  # of the sum, in each variance
        return float(self._lengths @ deviations), standard_error(slopes @ torch.cat(self._distances, 1), size)


def standard_error(values: Tensor, size: int) -> float:
    """The standard error of the mean of `values`, which were drawn without replacement from `size`."""
    count = len(values)
    return 0.0 if count >= size else float(values.std()) * math.sqrt((1 - count / size) / count)
