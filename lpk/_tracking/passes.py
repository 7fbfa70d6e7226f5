"""The backward passes whose gradients wait for the next optimizer step."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from lpk._errors import LPKError, NotFinite
from lpk._files import PathLike
from lpk._gradients.batches import Batch, map_tensors, possible_sizes
from lpk._gradients.engine import Engine
from lpk._gradients.gradients import Gradients, Weights, add_gradients, flat_gradients
from lpk._gradients.plan import Plan, make_plan
from lpk._gradients.terms import merge
from lpk._path.shelf import Shelf
from lpk._path.step import Shares
from lpk._tracking.capture import Arrival, Capture
from lpk._tracking.identity import Offer
from lpk._tracking.scale import Scale, measure_scale


class Passes:
    """`shares`, `scales` and `offers` have an entry for each batch since gradients were last cleared.

    With `keep_raw`, `raw` is the gradient as the last backward pass left it, before any clipping.
    """

    def __init__(self, engine: Engine, spill_dir: PathLike | None, keep_raw: bool) -> None:
        self._engine, self._sandbox, self._keep_raw = engine, engine.sandbox, keep_raw
        self.capture = Capture(self._sandbox, self._drop_if_cleared, self._add)
        self.shares = Shelf[Shares](engine.budget, spill_dir, self._sandbox.device)
        self.clear()
        self.forget_plans()

    def clear(self) -> None:
        self.shares.clear()
        self.scales: list[Scale] = []
        self.offers: list[Offer] = []
        self.raw: Weights = {}

    def forget_plans(self) -> None:
        self._plans: dict[bool, Plan] = {}
        self._examined = 0
        self.capture.unknown.clear()
        self.capture.forget_graphs()

    def offer(self, data: object, ids: Tensor) -> Offer:
        """Run the self-check if this batch calls for it."""
        batch = Batch(map_tensors(Tensor.detach, data), len(ids))  # aliases, so that the user's tensors can be freed
        try:
            if len(sizes := set(possible_sizes(data))) == 1 and batch.size not in sizes:
                raise LPKError(
                    f"The batch has {min(sizes)} samples, and there are {batch.size} ids for it. "
                    "Pass one id for each sample to tracker.observe(batch, ids)."
                )
            offer = Offer(batch, ids, self._plan(batch))
        except NotFinite:  # nothing can be checked on it; if it is trained on, its step ends tracking
            offer = Offer(batch, ids, Plan())
        except LPKError as error:
            offer = Offer(batch, ids, Plan(), error)
        except Exception as error:
            offer = Offer(batch, ids, Plan(), _unusable_batch(error))
        self.capture.expect(offer)
        return offer

    def _plan(self, batch: Batch) -> Plan:
        single, capture = batch.size == 1, self.capture
        plan = self._plans.get(single)
        if plan is not None and (single or len(capture.unknown) == self._examined):
            return plan
        training = self._sandbox.training_modules() if plan is None else capture.training_when_unknown
        # Dropout stays on, so that the calls are those of training. Batch statistics would mix the samples.
        with self._sandbox.isolated(m for m in training if not isinstance(m, nn.modules.batchnorm._BatchNorm)):
            plan = plan or Plan(shared=next((known.shared for known in self._plans.values()), set()))
            self._plans[single] = make_plan(self._sandbox, self._engine.loss_fn, batch.to(self._sandbox.device), plan)
        self._examined = len(capture.unknown)
        return plan

    def _gradients(self) -> Weights:
        parameters = self._sandbox.parameters
        return flat_gradients(parameters, [parameter.grad for parameter in parameters.values()])

    def _drop_if_cleared(self) -> None:
        """Cleared gradients were never used: a GradScaler skipped its step, or the loop threw the batch away."""
        if self.offers:
            grads = list(self._gradients().values())
            pushed = any(scale.live.any() for scale in self.scales)  # a satisfied hinge loss leaves zeros too
            if not grads or pushed and not torch.stack(torch._foreach_norm(grads, 1)).any():
                self.clear()

    def _add(self, arrivals: dict[Offer, Arrival]) -> None:
        for offer, arrival in arrivals.items():
            gradients = Gradients(offer.batch.size, {name: merge(terms) for name, terms in arrival.terms.items()})
            with self._sandbox.isolated():
                scale = measure_scale(self._engine, offer.batch.to(self._sandbox.device), arrival.outputs, gradients)
            if self.offers and self.offers[-1] is offer:  # a second loss on the same batch
                gradients, earlier = add_gradients([self.shares.pop().gradients, gradients]), self.scales.pop()
                scale = replace(scale, live=scale.live + earlier.live, product=scale.product + earlier.product)
                self.offers.pop()
            self.shares.append(Shares(offer.ids, gradients))
            self.scales.append(scale)
            self.offers.append(offer)
        if self._keep_raw:
            self.raw = {name: grad.clone() for name, grad in self._gradients().items()}


def _unusable_batch(error: Exception) -> LPKError:
    fault = LPKError(
        f"loss_fn failed on a training batch with {type(error).__name__}: {error}. It must take batches as the loader "
        "yields them; if the loop reshapes them first, pass the result to tracker.observe(batch, ids)."
    )
    fault.__cause__ = error
    return fault
