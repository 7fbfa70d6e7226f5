"""The phases that a step goes through in `TrackedLoop`, and the events that move it from one to the next.

Ctrl-C is held back from the start of each event's work to the change of phase, so it always finds the step in one of
these phases, and `TrackedLoop.catch_up` can go on from there.
"""

from enum import IntEnum, auto


class Phase(IntEnum):
    GATHERING = auto()  # Batches are announced and run forward. Those that have run backward wait for an optimizer.
    BACKWARD = auto()  # A backward pass has begun, and its shares are not yet collected.
    UPDATING = auto()  # An optimizer's gradient has been copied, and the optimizer is at work.
    UPDATED = auto()  # Its update has been read. The user's own step hooks may still change the weights.
    STEPPED = auto()  # An optimizer's `step()` has ended, and another optimizer's may follow.
    BUILT = auto()  # The step's record is made, and is not yet booked.
    BOOKING = auto()  # The probes are being followed along the step. This is long, and Ctrl-C may abandon it.


class Event(IntEnum):
    BACKWARD_BEGAN = auto()
    SHARES_COLLECTED = auto()
    GRADIENT_COPIED = auto()
    UPDATE_READ = auto()
    NOTHING_MOVED = auto()  # The first optimizer's `step()` raised before it changed a weight.
    OPTIMIZER_DONE = auto()
    RECORD_BUILT = auto()
    BOOKING_BEGAN = auto()
    BOOKING_INTERRUPTED = auto()
    STEP_ENDED = auto()  # It was booked, or skipped by a GradScaler, or given up along with tracking.


TRANSITIONS: dict[tuple[Phase, Event], Phase] = {
    (Phase.GATHERING, Event.BACKWARD_BEGAN): Phase.BACKWARD,
    (Phase.BACKWARD, Event.SHARES_COLLECTED): Phase.GATHERING,
    (Phase.GATHERING, Event.GRADIENT_COPIED): Phase.UPDATING,
    (Phase.UPDATING, Event.GRADIENT_COPIED): Phase.UPDATING,  # a subclass calls `super().step()`
    (Phase.UPDATING, Event.UPDATE_READ): Phase.UPDATED,
    (Phase.UPDATING, Event.NOTHING_MOVED): Phase.GATHERING,
    (Phase.UPDATING, Event.OPTIMIZER_DONE): Phase.STEPPED,  # it had no update to read
    (Phase.UPDATED, Event.OPTIMIZER_DONE): Phase.STEPPED,
    (Phase.STEPPED, Event.GRADIENT_COPIED): Phase.UPDATING,  # the next optimizer
    (Phase.STEPPED, Event.RECORD_BUILT): Phase.BUILT,
    (Phase.BUILT, Event.BOOKING_BEGAN): Phase.BOOKING,
    (Phase.BOOKING, Event.BOOKING_BEGAN): Phase.BOOKING,  # the user's signal handler asks for a state or a result
    (Phase.BOOKING, Event.BOOKING_INTERRUPTED): Phase.BUILT,
    **{(phase, Event.STEP_ENDED): Phase.GATHERING for phase in Phase},
}
