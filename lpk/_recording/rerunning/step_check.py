"""Telling a step that was only rounded otherwise from one that computes something else.

Most steps agree with their record at once. For one that does not, it is measured what rounding could have done: the
step is run again on a spare twin, as it is and with its weights nudged. Adam, a ReLU at its kink or a deep network can
turn the last bit into a large difference, and then a nudge does the same. The losses are spared such leaps, so
`LossWatch` holds them to more.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from lpk._errors import LPKError
from lpk._isolation.randomness import others_state, without_drawing
from lpk._recording.batch_step import BatchStep, Checkpoint
from lpk._recording.rerunning.loss_watch import LossWatch
from lpk._recording.rerunning.outcome import GRADIENT, MOVE, Outcome
from lpk._recording.rerunning.rerun import Rerun
from lpk._weights import Weights, rounding_tolerance

_DIGEST_EPSILON = torch.finfo(torch.float32).eps
# A penalty's weight is recorded to four digits.
_PENALTY_TOLERANCE = 2e-4
# Once the gradient differs in its last bits. Adam scales even a gradient that is mere rounding up to a full step.
_MOVE_TOLERANCE = 0.05
# Two runs of a step from the same state are closer than this on any device.
_STEADY = 1e-3
_REPEATS, _NUDGES = 4, 3
# A difference is rounding if it is within so many times what a nudge does.
_MARGIN = 4
# A nudge in units of the drift, in a random direction and along the gradient. The drift's own direction is not known,
# and is likely one to which the step is sensitive.
_AT_RANDOM, _ALONG_GRADIENT = 100, 10

FOREIGN_RANDOMNESS = (
    "The pass draws from NumPy's or Python's generator, which is not recorded; use no random numbers but torch's."
)
_UNSTEADY = (
    "It comes out otherwise from one run to the next. Use no random numbers but torch's global ones, and no state but "
    "buffers."
)
_MOVED_BUFFER = (
    "Something that is not recorded changed it: the loop itself, or a pass in training mode that had no backward pass. "
    "Run such passes in eval mode."
)
_OTHER_UPDATE = "The optimizer is not the one that was trained with, or the loop edited its state or the weights."


class StepDiffers(LPKError):
    """A step came out otherwise than it was recorded. The message is a clause that says how.

    `cause` is a sentence that says why, or None if all that is known is that the loss is another.
    """

    def __init__(self, message: str, cause: str | None) -> None:
        super().__init__(message)
        self.cause = cause


class StepCheck:
    """Compares steps with their records. `spare` is for trials. Use it within a rerun's `isolated`.

    `drift` is in each method how far the weights `before` the step are from the real ones. `draws_elsewhere` says
    that a trial has drawn from NumPy's or Python's generator.
    """

    def __init__(self, spare: Rerun) -> None:
        self._spare, self.draws_elsewhere = spare, False
        self._largest_gradient, self._losses = 0.0, LossWatch(spare.device)
        self._allowed_by_drift: dict[str, float] = {}  # drift hardly shrinks, so what it was seen to do stays allowed

    def require_repeatable(self, step: BatchStep, before: Checkpoint, drift: float = 0.0) -> Outcome:
        """Run `step` on the spare twin, and raise StepDiffers unless it comes out as it was recorded."""
        self.require_as_recorded(step, before, found := self._trial(step, before), drift)
        return found

    def require_as_recorded(self, step: BatchStep, before: Checkpoint, found: Outcome, drift: float) -> None:
        """Raise StepDiffers unless rounding explains what is between the `found` outcome of `step` and its record."""
        recorded = Outcome.recorded(step)
        self._largest_gradient = max(self._largest_gradient, float(step.gradient_digest.norm()))
        differences = self._differences(found, recorded)
        tolerances = _tolerances(step, differences, is_same_gradient=not drift and found.has_gradient_of(recorded))
        beyond = _beyond(differences, tolerances, self._allowed_by_drift if drift else {})
        loss_leaps = self._losses.leaps(step, found, recorded, differences[GRADIENT], drift)
        if not loss_leaps and not beyond:
            return
        repeats = [self._trial(step, before) for _ in range(_REPEATS)]
        is_steady, of_loss = self._are_alike(found, repeats, step), found.loss_difference(recorded)
        if loss_leaps and of_loss > _MARGIN * max(map(found.loss_difference, repeats)):
            beyond = [GRADIENT]
        elif is_steady and not (beyond := self._unexplained(step, before, repeats, drift, differences, tolerances)):
            return
        first = beyond[0] if beyond else GRADIENT
        how = f"its {first} is {_how_far(differences[first])}"
        if first == GRADIENT and (loss_leaps or of_loss > _tolerance(step)):
            how += f", and its loss is {_percent(of_loss)} off"
        cause = None if first == GRADIENT else _OTHER_UPDATE if first == MOVE else _MOVED_BUFFER
        if not is_steady or self.draws_elsewhere and cause is None:
            cause = FOREIGN_RANDOMNESS if self.draws_elsewhere else _UNSTEADY
        raise StepDiffers(how, cause)

    def _unexplained(
        self,
        step: BatchStep,
        before: Checkpoint,
        repeats: list[Outcome],
        drift: float,
        differences: Mapping[str, float],
        tolerances: Mapping[str, float],
    ) -> list[str]:
        """Those of the `differences` that are beyond their `tolerances`, and beyond what repeats and nudges do."""
        allowed = dict(self._allowed_by_drift) if drift else {}
        for responses in self._responses(step, before, repeats, drift):
            for key in _beyond(differences, tolerances, allowed):
                allowed[key] = max(allowed.get(key, 0), _MARGIN * responses[key])
            if not _beyond(differences, tolerances, allowed):
                break
        if drift:
            self._allowed_by_drift = allowed
        return _beyond(differences, tolerances, allowed)

    def _differences(self, one: Outcome, other: Outcome) -> dict[str, float]:
        """Relative differences. A gradient or a buffer that has all but vanished is a remainder of larger numbers."""
        return one.differences(other, 16 * _DIGEST_EPSILON * self._largest_gradient, 16 * _DIGEST_EPSILON)

    def _trial(self, step: BatchStep, before: Checkpoint) -> Outcome:
        """The outcome on the spare twin. All trials draw the same numbers from NumPy and Python."""
        self._spare.load(before)
        with without_drawing(self._spare.device):
            state, outcome = others_state(), Outcome.of(self._spare, step)
            self.draws_elsewhere |= others_state() != state
        return outcome

    def _are_alike(self, first: Outcome, others: list[Outcome], step: BatchStep) -> bool:
        """Whether runs of `step` from one state differ by rounding alone. In some of them, a ReLU may tip."""
        of_losses = max(first.loss_difference(other) for other in others)
        of_gradients = min(self._differences(first, other)[GRADIENT] for other in others)
        return max(of_losses, of_gradients) <= max(_STEADY, 4 * step.epsilon)

    def _responses(
        self, step: BatchStep, before: Checkpoint, repeats: list[Outcome], drift: float
    ) -> Iterator[dict[str, float]]:
        """How much the outcome changes if the step is only repeated, and then if its weights are nudged."""
        plain = repeats[0]
        yield from (self._differences(other, plain) for other in repeats[1:])
        for weights in _nudged(before.weights, self._spare.gradient(), step.epsilon, drift):
            nudged, again = (self._trial(step, replace(before, weights=weights)) for _ in range(2))
            responses = self._differences(nudged, plain)
            if self._are_alike(nudged, [again], step) or drift and responses[GRADIENT] > 1 / _MARGIN:
                yield responses


def _tolerance(step: BatchStep) -> float:
    """The relative difference between two ways of computing a step's gradient that needs no explanation."""
    epsilon = max(step.epsilon, _DIGEST_EPSILON)
    return max(rounding_tolerance(epsilon), 4 * epsilon, _PENALTY_TOLERANCE if step.penalty else 0)


def _tolerances(step: BatchStep, differences: Mapping[str, float], is_same_gradient: bool) -> dict[str, float]:
    """A tolerance for each of the `differences`. Buffers come from the forward pass, which has no measured weights."""
    of_move = _tolerance(step) if is_same_gradient else max(_MOVE_TOLERANCE, _tolerance(step))
    return dict.fromkeys(differences, rounding_tolerance(_DIGEST_EPSILON)) | {GRADIENT: _tolerance(step), MOVE: of_move}


def _beyond(differences: Mapping[str, float], tolerances: Mapping[str, float], allowed: dict[str, float]) -> list[str]:
    """What differs by more than both its tolerance and what is `allowed`. The move may differ as the gradient does."""
    allowed = allowed | {MOVE: max(allowed.get(MOVE, 0), allowed.get(GRADIENT, 0))}
    return [key for key, difference in differences.items() if difference > max(tolerances[key], allowed.get(key, 0))]


def _nudged(weights: Weights, gradient: Weights, epsilon: float, drift: float) -> Iterator[Weights]:
    """`weights` as rounding and drift might have left them, in opposite pairs so that one of each crosses a kink."""
    relative, generator = min(16 * epsilon, max(epsilon / 2, 2e-6)), torch.Generator("cpu").manual_seed(0)
    at_random = _AT_RANDOM * drift / math.sqrt(sum(weight.numel() for weight in weights.values()))
    along = _ALONG_GRADIENT * drift / (math.hypot(*(float(grad.norm()) for grad in gradient.values())) or math.inf)
    for _ in range(_NUDGES):
        nudges = {}
        for name, weight in weights.items():
            noise = torch.randn(weight.shape, generator=generator, device="cpu").to(weight)
            nudges[name] = noise * (relative * weight.abs() + at_random) + along * gradient.get(name, 0.0)
        for sign in (1, -1):
            yield {name: weight + sign * nudges[name] for name, weight in weights.items()}


def _how_far(share: float) -> str:
    return "not finite, here or in training" if math.isinf(share) else f"{_percent(share)} away from the real one"


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"
