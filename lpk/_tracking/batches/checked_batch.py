"""Turning what the user announces into a training batch, with the self-check where the batch calls for it."""

from typing import Any

from torch import Tensor

from lpk import _torch
from lpk._data.batches import Batch, map_tensors, possible_sizes
from lpk._errors import LPKError, NotFinite, WrongCount, is_out_of_memory
from lpk._gradients.engine import Engine
from lpk._gradients.self_check import RuleChoices
from lpk._isolation.randomness import random_state
from lpk._tracking.batches.matcher import TrainingBatch
from lpk._tracking.capture.capture import Capture
from lpk._tracking.faults import rows_do_not_fit


def checked_batch(engine: Engine, capture: Capture, data: Any, ids: Tensor) -> TrainingBatch:
    """A mistake of the user's is kept in the result. Any other fault is raised."""
    batch = Batch(map_tensors(Tensor.detach, data), len(ids))  # aliases, so that the user's tensors can be freed

    def training() -> list[Any]:
        """Dropout stays on, so that the calls are those of training. Batch statistics would mix the samples."""
        modules = capture.training_when_unknown if capture.unknown else engine.model.training_modules()
        return [module for module in modules if not isinstance(module, _torch.BatchNorm)]

    choices, mistake, state = RuleChoices(), None, random_state(engine.model.device)
    try:
        choices = engine.rule_choices(batch, training=training, unknown=capture.unknown)
        if not choices.hides_size and batch.size not in possible_sizes(
            data
        ):  # say so now, and not in the backward pass
            engine.losses(batch.to(engine.model.device))
            choices.hides_size = True
    except NotFinite:  # nothing can be checked on it; if it is trained on, its step ends tracking
        pass
    except WrongCount as error:
        mistake = LPKError(rows_do_not_fit(batch.size, error))
    except LPKError as error:
        mistake = error
    except Exception as error:
        if is_out_of_memory(error) or (mistake := _failure_of_loss_fn(engine, batch, training())) is None:
            raise
    return TrainingBatch(batch, ids, choices, mistake, state)


def _failure_of_loss_fn(engine: Engine, batch: Batch, training: list[Any]) -> LPKError | None:
    """Whether `loss_fn` fails without any of lpk's work around it."""
    try:
        engine.sandbox.run(lambda model: model.losses(batch.to(model.device)), training=training)
    except Exception as error:
        mistake = LPKError(
            f"loss_fn failed on a training batch with {type(error).__name__}: {error}. It must take batches as the "
            "loader yields them; if the loop reshapes them first, pass the result to tracker.observe(batch, ids)."
        )
        mistake.__cause__ = error
        return mistake
    return None
