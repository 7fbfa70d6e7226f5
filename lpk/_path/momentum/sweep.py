"""Crediting each batch for all that it does later through the momentum, by a sweep backward in time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from lpk._gradients.forms.gradients import Gradients
from lpk._gradients.forms.terms import spans
from lpk._optimizers.adjoint import Adjoint
from lpk._optimizers.preconditioner import Diagonal, Preconditioner
from lpk._path.ledger.credits import Credits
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


def sweep(steps: Callable[[], Iterable[WaitingStep]], probes: SampleSet, credits: Credits) -> None:
    """Credit the shares of `steps()`, which come latest first, for their effect up to the end of the latest."""
    max_elements = probes.engine.max_elements
    for block, places in enumerate(probes.blocks):
        count, latest = places.stop - places.start, next(iter(steps()))
        carried = (terms for name, terms in latest.means[block].terms.items() if name in latest.preconditioner.carries)
        row_elements = sum(terms[0].elements for terms in carried)  # the adjoint holds such a vector for each row
        for rows in spans(count, row_elements, 2 * max_elements):
            adjoint, columns = Adjoint(), slice(places.start + rows.start, places.start + rows.stop)
            for step in steps():
                mean = step.means[block]
                adjoint.enter(step.preconditioner, mean if rows == slice(0, count) else mean.take(rows))
                if step.shares:
                    directions, metric = adjoint.directions(step.factors)
                    for shares in step.shares:
                        credits.add(shares, columns, directions, metric, max_elements)
