"""Taking from the samples what low precision has put into a step's gradient, and booking it as rounding.

Shares that nearly cancel leave a gradient that is far from their sum, or exactly 0. A second moment that has seen
little else then divides by it, and the shares would be credited with a move that never took place. A *rate* is what
the optimizer multiplies each coordinate's gradient by, up to a factor for each parameter.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from lpk._gradients.forms.terms import CACHE_ELEMENTS
from lpk._optimizers.preconditioner import product
from lpk._ranks import Ranks
from lpk._tracking.capture.accumulation import Accumulation
from lpk._tracking.checks.gradient_check import Reconciliation
from lpk._tracking.checks.share_norms import Sketcher, share_sums, to_host
from lpk._weights import Metric, Weights, summed_by_name

# A coordinate is set aside if its error exceeds this part of its gradient, and in its move this part of a typical one.
_MUCH = 1 / 8
# A parameter is left as it is if those errors stay below this part of its whole move, as all its other rounding does.
_MATTERS = 0.01
# The sketch of a parameter with fewer rows is too short to go by.
_FEWEST_ROWS = 16


@dataclass(frozen=True)
class StepRounding:
    """The rounding in the gradient of some `batches`. All ranks must call its methods together.

    `sum_errors` is what torch's running sums added to the gradient, averaged over ranks as that is.
    """

    batches: Accumulation
    sketcher: Sketcher
    ranks: Ranks
    sum_errors: Weights

    @staticmethod
    def of(batches: Accumulation, gradient: Weights, sketcher: Sketcher, ranks: Ranks) -> "StepRounding | None":
        """None if the batches ran in float32 or better."""
        if batches.epsilon <= torch.finfo(torch.float32).eps:
            return None
        everyone = ranks.gather(batches.sum_errors) if next(iter(gradient.values())).is_cpu else []
        errors = ((name, error / ranks.size) for own in everyone for name, error in own.items() if name in gradient)
        return StepRounding(batches, sketcher, ranks, summed_by_name(errors))

    def sketch_of_sum_errors(self, names: Collection[str], lengths: np.ndarray) -> np.ndarray:
        """The sketch of the `sum_errors`, in pieces of these `lengths` for the parameters `names`."""
        found = dict(zip(self.sum_errors, self.sketcher.sketch(self.sum_errors), strict=True))
        pieces = [to_host([found[n]]) if n in found else np.zeros(k) for n, k in zip(names, lengths, strict=True)]
        return np.concatenate(pieces)

    def set_aside(self, outcome: Reconciliation, rates: Metric, sketches: Weights) -> Weights:
        """Book the rounded coordinates and the `sum_errors` in `outcome`. `sketches` are those of the shares' sums.

        Returns, for each parameter that has such coordinates, 0 there and 1 at those that the samples keep.
        """
        factors, kept = outcome.factors, Weights()
        diagonals = {name: rate for name, rate in rates.items() if isinstance(rate, Tensor) and name in factors}
        suspects = self._suspects(outcome, diagonals, sketches) if diagonals else {}
        # Shares may be rounded themselves, as a bias's or an embedding's are. They then cancel exactly, with no error.
        with_zeros = {name: gradient for name, gradient in suspects.items() if not gradient.all()}
        sizes = share_sums(self.batches.shares, with_zeros, self.ranks, at_random=True)
        for name, total in share_sums(self.batches.shares, suspects, self.ranks).items():
            error = total.mul_(factors[name]).sub_(gradient := suspects[name]).abs_()
            if name in sizes:
                error += (gradient == 0) * self.batches.epsilon * (sizes[name] * factors[name]).abs()
            if (mask := _rounded_coordinates(diagonals[name], gradient, error)) is not None:
                outcome.book_as_rounding(name, gradient * mask)
                kept[name] = mask.logical_not().to(gradient.dtype)
        for name in filter(factors.__contains__, self.sum_errors):
            outcome.book_as_rounding(name, self.sum_errors[name] * product(factors[name], kept.get(name, 1.0)))
        return kept

    def _suspects(self, outcome: Reconciliation, rates: Weights, sketches: Weights) -> Weights:
        """The gradients of the parameters that may have rounded coordinates, going by one random sum for each row.

        That spares most parameters the sum of their shares, once the second moments have seen a few steps.
        """
        gradients, answers = {name: outcome.gradients["samples"][name] for name in rates}, []
        for (name, gradient), found in zip(gradients.items(), self.sketcher.sketch(gradients), strict=True):
            factor, expected = outcome.factors[name], sketches[name].to(found)
            if isinstance(factor, Tensor) or math.frexp(factor)[0] != 0.5:  # fitted, and blurred by other parameters
                factor = (expected @ found / (expected @ expected)).nan_to_num()
            answers.append(_may_be_rounded(rates[name], gradient, found - factor * expected))
        return dict(compress(gradients.items(), self.ranks.sum(torch.stack(answers).cpu().double()).tolist()))


def _may_be_rounded(rate: Tensor, gradient: Tensor, row_errors: Tensor) -> Tensor:
    """Whether errors whose sketch is `row_errors` may matter, if each is spread over its row."""
    rows = rate.view(len(row_errors), -1)
    estimate = (row_errors * rows.norm(dim=1)).norm() / rows.shape[1] ** 0.5
    pieces = zip(rate.split(CACHE_ELEMENTS), gradient.split(CACHE_ELEMENTS), strict=True)
    move = torch.stack([(own_rate * own).norm() for own_rate, own in pieces]).norm()
    may_matter = (estimate > _MATTERS * move) | (len(rows) < _FEWEST_ROWS)
    is_zero = gradient.view(rows.shape) == 0
    if rows.shape[1] > 1:  # a first gradient of exactly 0, in a row that has one, as that of a word that was seen
        is_zero = (is_zero & (rows == rate.max())).any(1) & ~is_zero.all(1)
    return may_matter | is_zero.any()


def _rounded_coordinates(rate: Tensor, gradient: Tensor, error: Tensor) -> Tensor | None:
    """A mask of the coordinates to set aside, or None if they do not matter. It writes over `error`, which is >= 0."""
    move, error = (rate * gradient).abs_(), error.mul_(rate)
    whole = move.norm()
    typical = whole / move.count_nonzero().clamp(min=1).sqrt()
    mask = error > move.clamp_(min=typical).mul_(_MUCH)
    return mask if error.mul_(mask).norm() > _MATTERS * whole else None
