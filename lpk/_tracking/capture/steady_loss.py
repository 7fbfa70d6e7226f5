"""The short path to a batch's `OwnLoss`: a tape of `loss_fn`, for as long as it predicts the loop's own gradient.

Most loops train the mean or the sum of `loss_fn`, so that their gradient at the model's outputs is that of `loss_fn`
times a number which stays the same. A tape that has gone stale would miss that number.
"""

import math
from typing import Any

from torch import Tensor

from lpk._data.batches import PLAIN_TYPES, leaves
from lpk._gradients.rows.outputs import TracedOutput
from lpk._isolation.sandbox import Sandbox
from lpk._isolation.values import PRESENT
from lpk._tapes.cache import agree
from lpk._tapes.passes import TapedPasses
from lpk._tracking.capture.own_loss import LiveOutputs, OwnLoss, own_loss
from lpk._tracking.checks.loss_weights import LossWeights, weights_at_outputs
from lpk._weights import rounding_tolerance

# A change that the loop's gradient does not show, such as an added constant, is looked for so often.
_REPLAYS_BETWEEN_CHECKS = 8


class SteadyLoss:
    """Gives each batch its `OwnLoss`, from a tape if the last two batches gave all their samples the same weight."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.tapes, self._weight, self._is_steady = TapedPasses(sandbox), math.nan, False

    def own_loss(self, live: LiveOutputs) -> OwnLoss:
        if not self._is_steady or not live.outputs or (described := _described(live)) is None:
            return own_loss(live)
        outputs, real = [*live.outputs], list[OwnLoss]()

        def figures() -> Any:
            real.append(found := own_loss(live))
            if found.moves_rows or found.rows.keys() != found.gradients.keys():
                return NotImplemented  # which has no tape
            return found.losses, [*map(found.gradients.get, outputs)], [*map(found.rows.get, outputs)]

        taped = self.tapes.run(described[0], figures, PRESENT, described[1])
        if real:
            return real[-1]
        losses, all_gradients, all_rows = taped
        gradients = {output: grad for output, grad in zip(outputs, all_gradients, strict=True) if grad is not None}
        rows = {output: own for output, own in zip(outputs, all_rows, strict=True) if output in gradients}
        return OwnLoss(losses, gradients, rows, under_autocast=live.autocasts_head, is_taped=True)

    def weights(
        self, live: LiveOutputs, own: OwnLoss, at_outputs: dict[TracedOutput, Tensor], epsilon: float, audited: bool
    ) -> tuple[LossWeights | None, bool]:
        """The samples' weights, from the loop's gradient `at_outputs`; and whether a tape had gone stale unnoticed.

        If `own` came from a tape, `loss_fn` is run after all where the weights are new, the step is `audited`, or
        that is due.
        """
        measured, was_unnoticed = weights_at_outputs(own, at_outputs), False
        is_predicted = self._is_predicted(measured, epsilon)
        if own.is_taped and (audited or not is_predicted or self.tapes.replays % _REPLAYS_BETWEEN_CHECKS == 0):
            if not _is_same(own, real := own_loss(live), epsilon):
                self.tapes.stop()
                was_unnoticed = is_predicted or own.rows != real.rows
            measured = weights_at_outputs(real, {o: grad for o, grad in at_outputs.items() if o in real.rows})
            is_predicted = self._is_predicted(measured, epsilon)
        if not is_predicted:
            self._weight = math.nan if measured is None else measured.common()[0]
        self._is_steady = is_predicted
        return measured, was_unnoticed

    def _is_predicted(self, measured: LossWeights | None, epsilon: float) -> bool:
        if measured is None:
            return False
        (weight, cosine), tolerance = measured.common(), rounding_tolerance(epsilon)
        return abs(weight - self._weight) <= tolerance * weight and cosine >= 1 - tolerance


def _described(live: LiveOutputs) -> tuple[tuple[Any, ...], list[Tensor]] | None:
    """A key for all that `loss_fn` gets but for tensors, and those tensors. None if the batch holds other objects."""
    key: list[Any] = [live.batch.batch.size, live.autocasts_head and live.autocast, live.batch.choices.cuts]
    key += [live.sandbox.model.module.training]
    inputs, calls = [], live.calls
    for number, tree in enumerate([live.batch.batch.data, *(call.result for call in calls)]):
        for path, leaf in leaves(tree, objects=False):
            if type(leaf) is Tensor:
                inputs += [leaf]
            elif type(leaf) not in PLAIN_TYPES and not number:
                return None
            key += [(number, path, leaf if type(leaf) in PLAIN_TYPES else type(leaf))]
    return (*key, *[call.module for call in calls], *[output.key for output in live.outputs]), inputs


def _is_same(taped: OwnLoss, real: OwnLoss, epsilon: float) -> bool:
    if taped.losses is None or real.losses is None or taped.rows != real.rows:
        return False
    gradients = [[own.gradients[output] for output in taped.rows] for own in (taped, real)]
    return agree([taped.losses], [real.losses], epsilon) and agree(gradients[0], gradients[1], epsilon)
