"""Running `loss_fn` with the live pass's module outputs in place of the model, for the cost of the loss alone.

That shows which rows of those outputs belong to which sample, and what gradient each sample's own loss sends there.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from lpk import _torch
from lpk._data.batches import leaves, map_tensors
from lpk._gradients.rows.layouts import Blocks, Rows
from lpk._gradients.rows.outputs import TracedOutput
from lpk._gradients.rows.ownership import RowOwners
from lpk._interrupts import interruptible
from lpk._isolation.model import IsolatedModel
from lpk._isolation.own_work import autocast
from lpk._isolation.randomness import set_random_state
from lpk._isolation.replaced_calls import replaced_calls
from lpk._isolation.sandbox import Sandbox
from lpk._tracking.batches.matcher import TrainingBatch
from lpk._tracking.capture.tags import ModuleCall
from lpk._weights import working_dtype

_T = TypeVar("_T")
# A live call, and the arguments that `loss_fn` passed in its place.
Asked = tuple[ModuleCall, Any, Any]


@dataclass(frozen=True)
class OwnLoss:
    """The `losses` that `loss_fn` gives the live pass, and their `gradients` and `rows` at each of its outputs.

    `is_doubtful` says that `loss_fn` moves rows, and did not pass the modules what the loop did: it may have moved them
    in another way. `under_autocast` says that it ran a head under the loop's autocast.
    """

    losses: Tensor | None = None
    gradients: dict[TracedOutput, Tensor] = field(default_factory=dict)
    rows: dict[TracedOutput, Rows | None] = field(default_factory=dict)
    is_doubtful: bool = False
    asked: Sequence[Asked] = ()
    under_autocast: bool = False

    def had_live_inputs(self) -> bool:
        """Whether `loss_fn` passed each module that it `asked` for a result what the loop did."""
        return all(call.had(args, kwargs) for call, args, kwargs in self.asked)


@dataclass(frozen=True)
class LiveOutputs:
    """What the outermost modules returned in the live pass on `batch`, which ran under any `autocast`."""

    sandbox: Sandbox
    batch: TrainingBatch
    outputs: Mapping[TracedOutput, ModuleCall]
    autocast: torch.dtype | None

    @property
    def lacks_head(self) -> bool:
        """Whether `loss_fn` goes on to a module's output that the live pass did not make."""
        return self.batch.choices.final.isdisjoint(output.key for output in self.outputs)

    @property
    def autocasts_head(self) -> bool:
        """Large logits are far apart in two precisions, so a head has to be rounded as it was in the loop."""
        return self.autocast is not None and self.lacks_head

    def run(self, work: Callable[[IsolatedModel], _T]) -> _T:
        model = self.sandbox.model.module  # loss_fn may ask whether it is training
        return self.sandbox.run(work, training=[model] if model.training else [], true_derivatives=False)

    @contextmanager
    def standing_in(self, model: IsolatedModel) -> Iterator[tuple[dict[ModuleCall, Any], list[Asked]]]:
        """A block in which each of the modules returns what it returned live, without running.

        It gives those results, and a list that gets each call with its arguments.
        """
        calls = sorted({call for call in self.outputs.values() if call.unchanged}, key=lambda call: call.number)
        results = {call: map_tensors(_differentiable, call.result, objects=False) for call in calls}
        asked: list[Asked] = []

        def answer(call: ModuleCall, forward: Any, args: Any, kwargs: Any) -> Any:
            with _torch.NoFunctionModes():
                asked.append((call, args, kwargs))
                set_random_state(call.random_after, model.device)
                return map_tensors(torch.clone, results[call], objects=False)  # loss_fn may edit it

        set_random_state(self.batch.random_state, model.device)
        with (
            replaced_calls(model.module, [(call.module, functools.partial(answer, call)) for call in calls]),
            autocast(model.device, self.autocast) if self.autocasts_head else nullcontext(),
        ):
            yield results, asked


def own_loss(live: LiveOutputs) -> OwnLoss:
    """Run `loss_fn` on the batch, with the `live` outputs in place of their modules."""
    return live.run(functools.partial(_own_loss, live=live)) if live.outputs else OwnLoss()


def _own_loss(model: IsolatedModel, live: LiveOutputs) -> OwnLoss:
    with live.standing_in(model) as (results, asked), interruptible():
        losses = model.losses(live.batch.batch.to(model.device))
    if not losses.requires_grad:
        return OwnLoss()
    stand_ins = {
        TracedOutput.of(dict(leaves(results[call], objects=False))[output.key.place], output.key, ()): output
        for output, call in live.outputs.items()
        if call in results
    }
    ownership = RowOwners(losses, list(stand_ins), for_other_losses=True)
    gradients = {stand_ins[output]: grad for output, grad in ownership.gradients.items()}
    rows = {stand_ins[output]: own for output, own in ownership.rows.items()}
    labelled = {output: own for output, own in ownership.rows.items() if output not in ownership.proved}
    cuts = live.batch.choices.cuts
    moves_rows = bool(labelled) and cuts or not all(map(_has_one_row_each, labelled, labelled.values()))
    found = OwnLoss(losses.detach(), gradients, rows, asked=asked, under_autocast=live.autocasts_head)
    return replace(found, is_doubtful=not found.had_live_inputs()) if moves_rows else found


def _has_one_row_each(output: TracedOutput, rows: Rows | None) -> bool:
    return isinstance(rows, Blocks) and output.shape[rows.axis or 0] == rows.size


def _differentiable(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    return tensor.detach().to(working_dtype(tensor.dtype)).requires_grad_().view_as(tensor)  # a view has a node
