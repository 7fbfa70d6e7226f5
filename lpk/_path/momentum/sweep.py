"""Crediting each batch for all that it does later through the momentum, by a sweep backward in time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from lpk._gradients.forms.gradients import Gradients
from lpk._gradients.forms.terms import spans
from lpk._optimizers.adjoint import Adjoint
from lpk._optimizers.preconditioner import Diagonal, Preconditioner
from lpk._path.ledger.credits import Credits
from lpk._path.spill import size_of
from lpk._path.step_record import Shares
from lpk._samples.sample_set import SampleSet
from lpk._storage.plain import stored_as


@stored_as("WaitingStep", "preconditioner", "factors", "blocks")
@dataclass(frozen=True)
class WaitingStep:
    """What the sweep needs of a step, without the weights, so that many steps can wait for it."""

    preconditioner: Preconditioner
    factors: dict[str, Diagonal]
    blocks: int  # of probes. The fields below are large, and the window stores them apart, one item at a time.
    means: Sequence[Gradients] = ()  # each block's mean gradients along the step
    shares: Sequence[Shares] = ()

    @property
    def nbytes(self) -> int:
        """The size without the means and the shares."""
        updates = self.preconditioner.updates.values()
        diagonals = [*self.factors.values(), *[u.lr for u in updates], *[u.gain for u in updates]]
        return sum([own.nbytes for own in diagonals if isinstance(own, Tensor)]) + size_of(self.preconditioner.matrix)


def sweep(steps: Callable[[], Iterable[WaitingStep]], probes: SampleSet, credits: Credits) -> None:
    """Credit the shares of `steps()`, which come latest first, for their effect up to the end of the latest."""
    max_elements, latest = probes.engine.max_elements, next(iter(steps())).preconditioner
    sizes = {name: p.numel() if name in latest.carries else 0 for name, p in probes.engine.model.parameters.items()}
    for block, places in enumerate(probes.blocks):
        count = places.stop - places.start
        for names, rows in _rounds(sizes, count, 2 * max_elements, together=latest.matrix is not None):
            adjoint, columns = Adjoint(names), slice(places.start + rows.start, places.start + rows.stop)
            for step in steps():
                mean = step.means[block]
                adjoint.enter(step.preconditioner, mean if rows == slice(0, count) else mean.take(rows))
                if step.shares:
                    directions, metric = adjoint.directions(step.factors)
                    for shares in step.shares:
                        credits.add(shares, columns, directions, metric, max_elements)


def _rounds(sizes: dict[str, int], count: int, most: int, together: bool) -> Iterator[tuple[dict[str, int], slice]]:
    """Yield the parameters and the rows of probes for each time that the sweep goes through the steps.

    The adjoint holds `sizes[name]` elements for each of `count` rows, and may hold `most` at a time. A round takes all
    rows of some parameters where it can, since it then reads only those parameters' shares. The parameters that are
    too large for that, or all if they must stay `together`, are taken a few rows at a time.
    """
    large = {name: size for name, size in sizes.items() if together or count * size > most}
    group, held = dict[str, int](), 0
    for name, size in sizes.items():
        if name not in large:
            if held + count * size > most:
                yield group, slice(0, count)
                group, held = {}, 0
            group[name], held = size, held + count * size
    if group:
        yield group, slice(0, count)
    if large:
        yield from ((large, rows) for rows in spans(count, sum(large.values()), most))
