"""Comparing per-sample gradients with autograd's gradient of a sum in which each sample has a weight of its own."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from lpk._gradients.forms.gradients import Gradients
from lpk._gradients.forms.norms import squared_norms
from lpk._isolation.model import IsolatedModel
from lpk._weights import flat_gradients, rounding_tolerance


def weighted_check(
    model: IsolatedModel, losses: Tensor, epsilon: float, names: Collection[str] | None = None
) -> Callable[[Gradients], set[str]]:
    """A function that names the parameters whose per-sample gradients do not add up to autograd's weighted sums.

    A plain sum would miss rows credited to the wrong sample. Given `names`, only those parameters are checked.
    """
    checks = [_check(model, losses, own.to(losses), epsilon, names) for own in _weightings(len(losses), epsilon)]
    return lambda gradients: set().union(*(failures(gradients) for failures in checks))


def _weightings(size: int, epsilon: float) -> list[Tensor]:
    """Weights for `size` losses. Any two samples have different ones in some weighting.

    In low precision, a backward pass under other weights is rounded otherwise, and a deep model magnifies that beyond
    what a swap of two samples does. Powers of two change no rounding; it takes a weighting for each digit in base 4.
    """
    order = torch.randperm(size, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    if epsilon <= torch.finfo(torch.float32).eps:
        return [0.5 + order / size]
    exact = torch.tensor([1.0, -1.0, 2.0, -2.0], device="cpu")
    return [exact[order >> shift & 3] for shift in range(0, max(1, (size - 1).bit_length()), 2)]


def _check(
    model: IsolatedModel, losses: Tensor, weights: Tensor, epsilon: float, names: Collection[str] | None
) -> Callable[[Gradients], set[str]]:
    grads = torch.autograd.grad(losses, list(model.parameters.values()), weights, True, allow_unused=True)
    expected = flat_gradients(model.parameters, grads)
    # Some gradients, such as a key bias's, are nothing but rounding; they are judged against the others.
    floor = 0.1 * sum(float(grad.norm()) ** 2 for grad in expected.values()) ** 0.5
    expected = {name: grad for name, grad in expected.items() if names is None or name in names}

    def failures(gradients: Gradients) -> set[str]:
        failed = {name for name in expected.keys() - gradients.terms if expected[name].any()}  # or an idle expert's
        for name, terms in gradients.terms.items():
            weighted = [term.scaled(weights) for term in terms]
            total = sum((term.total() for term in weighted[1:]), weighted[0].total())
            wanted = expected.get(name, torch.zeros_like(total))
            scale = float(squared_norms(weighted, None, 2**20)[0].sum().sqrt() + wanted.norm())
            if (total - wanted).norm() > rounding_tolerance(epsilon) * (scale + floor):
                failed.add(name)
        return failed

    return failures
