"""Looking in `loss_fn` itself for the reason why a step does not seem to be that of `loss_fn`."""

from contextlib import suppress
from typing import Any

import torch

from lpk import _torch
from lpk._data.batches import Batch
from lpk._isolation.model import IsolatedModel
from lpk._isolation.own_work import ListeningMode, with_modes
from lpk._isolation.randomness import others_state
from lpk._isolation.sandbox import Sandbox
from lpk._recording.rerunning.step_check import FOREIGN_RANDOMNESS

_DIFFERENTIATES = (
    "loss_fn takes a gradient itself, as a gradient penalty does, and lpk cannot split the gradient of that among the "
    "samples."
)


class _GradientCalls(ListeningMode):
    """Notes whether a gradient `was_taken` that can be differentiated again."""

    attached, was_taken = True, False

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.was_taken |= function is torch.autograd.grad and bool((kwargs or {}).get("create_graph"))
        return function(*args, **(kwargs or {}))


def cause_in_loss_fn(sandbox: Sandbox, batch: Batch) -> str | None:
    """What `loss_fn` does on `batch` that keeps a step from being recorded, or None if nothing is found."""

    def examine(model: IsolatedModel) -> str | None:
        calls, state = _GradientCalls(), others_state()
        with with_modes([*_torch.function_modes(), calls]):
            model.losses(batch.to(model.device))
        return _DIFFERENTIATES if calls.was_taken else FOREIGN_RANDOMNESS if others_state() != state else None

    with suppress(Exception):  # then the reason that was seen first stands
        return sandbox.run(examine, training=sandbox.model.training_modules())
    return None
