"""The batches whose gradients wait for the next optimizer step."""

from dataclasses import dataclass, field, replace

import torch

from lpk import _torch
from lpk._errors import LPKError
from lpk._gradients.engine import Engine
from lpk._gradients.forms.gradients import Gradients, add_gradients
from lpk._gradients.forms.terms import merge
from lpk._isolation.model import TrackedModel
from lpk._memory import ResourceUse
from lpk._path.spill import SpillList
from lpk._path.step_record import Shares
from lpk._recording.batch_step import RecordedPass
from lpk._tracking.batches.matcher import TrainingBatch
from lpk._tracking.capture.backward_pass import BackwardPass, BatchGradients
from lpk._tracking.capture.seen_pass import seen_pass
from lpk._tracking.checks.loss_weights import LossWeights, measure_loss_weights
from lpk._tracking.faults import LOST_ROWS
from lpk._weights import Weights, flat_gradients, summed_by_name

_MOST_DISCARDED = 256
# The output that stands in for the model, what a softmax keeps of it, and the gradient there.
_COPIES_OF_OUTPUT = 3


def present_gradient(model: TrackedModel, copy: bool) -> Weights:
    return flat_gradients(model.parameters, [parameter.grad for parameter in model.parameters.values()], copy)


@dataclass(frozen=True)
class Accumulation:
    """The batches that have run backward since the last step. Several may come before an optimizer sees their sum.

    `shares`, `weights` and `batches` have an entry for each. `by_token` has the same shares split by position, and
    `passes` what a recording of batches keeps of each; they are None if not wanted. `unclipped` is the gradient as the
    last pass left it, if it is kept. `epsilon` is the coarsest rounding met. `audit` has the parameters that failed
    one, and is None if no batch was audited. `notes` are keys of `lpk._run.notes`. `discarded` are the last passes
    before these whose gradient was never used, which may still have moved buffers.
    """

    shares: SpillList[Shares]
    by_token: SpillList[Shares] | None = None
    passes: tuple[RecordedPass | str, ...] | None = None
    weights: tuple[LossWeights, ...] = ()
    batches: tuple[TrainingBatch, ...] = ()
    unclipped: Weights = field(default_factory=dict)
    epsilon: float = 0.0
    audit: tuple[str, ...] | None = None
    notes: frozenset[str] = frozenset()
    discarded: tuple[RecordedPass, ...] = ()
    sum_errors: Weights = field(default_factory=dict)  # what torch's sums in half precision added to the gradient

    def emptied(self) -> "Accumulation":
        by_token = None if self.by_token is None else self.by_token.emptied()
        return Accumulation(self.shares.emptied(), by_token, None if self.passes is None else ())

    def thrown_away(self) -> "Accumulation":
        """What is left once the gradient of these batches is gone unused."""
        unused = (*self.discarded, *(one for one in self.passes or () if not isinstance(one, str)))
        return replace(self.emptied(), discarded=unused[-_MOST_DISCARDED:])

    def trim(self) -> None:
        for shares in (self.shares, self.by_token):
            if shares is not None:
                shares.trim()

    def use(self) -> ResourceUse:
        """The memory that such batches take: their shares, and the copies of the model's output for `loss_fn`."""
        outputs = max((batch.batch.size * batch.choices.output_bytes for batch in self.batches), default=0)
        what, remedy = "a batch's shares and outputs", "use smaller batches, and accumulate their gradients"
        on_disk = self.shares.nbytes - self.shares.bytes_in_memory
        return ResourceUse(what, remedy, self.shares.bytes_in_memory + _COPIES_OF_OUTPUT * outputs, on_disk)

    def noting(self, *keys: str) -> "Accumulation":
        return replace(self, notes=self.notes.union(keys)) if keys else self

    def audit_result(self) -> list[str] | None:
        """The parameters that failed the step's audit. None if it had none, or one that raised and found nothing."""
        return None if self.audit is None or not self.audit and "audit_raised" in self.notes else list(self.audit)

    def was_cleared(self, model: TrackedModel) -> bool:
        """Whether their gradient is gone unused: a GradScaler skipped its step, or the loop threw the batch away."""
        if not self.batches:
            return False
        grads = list(present_gradient(model, copy=False).values())
        pushed = any(weights.live.any() for weights in self.weights)  # a satisfied hinge loss leaves zeros too
        return not grads or pushed and not torch.stack(_torch.norms(grads, 1)).any()

    def plus(self, backward: BackwardPass, engine: Engine, keep_unclipped: bool) -> "Accumulation":
        """These batches and those of `backward`, whose loss weights are measured here, and which may be audited."""
        result = self
        for found in backward.batches.values():
            measured, was_stale = backward.loss_weights(found)
            result = result.noting("stale_loss") if was_stale else result
            if found.in_head and measured is not None:
                if measured.same_loss(found.epsilon):
                    found.add_head(torch.from_numpy(measured.signed()))
                else:
                    result = result.noting("head")
            if found.lost_rows:
                result = result.noting("coupled" if found.batch.choices.coupled else "rows")
            if found.terms:
                result = result._plus_batch(engine, found, measured)
        return replace(result, unclipped=present_gradient(engine.model, copy=True)) if keep_unclipped else result

    def _plus_batch(self, engine: Engine, found: BatchGradients, measured: LossWeights | None) -> "Accumulation":
        batch, shares, all_weights, batches = found.batch, self.shares, self.weights, self.batches
        gradients = Gradients(batch.batch.size, {name: merge(terms) for name, terms in found.terms.items()})
        weights = measure_loss_weights(engine, batch.batch, measured, gradients)
        # Pooling after augmentation leaves the same loss. So may another order of rows, if their labels agree.
        if found.finder.own_loss.is_doubtful and (batch.choices.cuts or not weights.same_loss(found.epsilon)):
            raise LPKError(LOST_ROWS)
        if batches and batches[-1].is_same(batch):  # a second loss on the same batch
            gradients, earlier = add_gradients([shares[-1].gradients, gradients]), all_weights[-1]
            weights = replace(weights, live=weights.live + earlier.live, product=weights.product + earlier.product)
            shares, all_weights, batches = shares.without_last(), all_weights[:-1], batches[:-1]
        by_token, notes = self.by_token, self.notes.union(batch.notes)
        try:
            failed = found.audit(engine.budget.work)
        except Exception:  # also for lack of memory: the step itself is whole
            failed, notes = None, notes | {"audit_raised"}
        if by_token is not None and found.tokens is not None:
            for own in found.tokens.shares(batch):
                by_token = by_token.plus(own, in_memory=not self.batches)
        return replace(
            self,
            audit=self.audit if failed is None else (*(self.audit or ()), *failed),
            notes=notes,
            shares=shares.plus(Shares(batch.ids, gradients), in_memory=not shares),
            by_token=by_token,
            passes=None if self.passes is None else (*self.passes[: len(batches)], seen_pass(found)),
            weights=(*all_weights, weights),
            batches=(*batches, batch),
            sum_errors=summed_by_name([*self.sum_errors.items(), *found.sum_errors]),
            epsilon=max(self.epsilon, found.epsilon, batch.choices.epsilon),
        )
