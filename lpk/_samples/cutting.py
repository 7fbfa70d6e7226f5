"""How many samples a batch holds, and whether some can be cut out of it. `loss_fn` is asked for both."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from lpk import _torch
from lpk._data.batches import Batch, possible_sizes, require_losses, tensors
from lpk._errors import LossFailed, LPKError, is_out_of_memory
from lpk._isolation.sandbox import IsolatedModel, ModelValues, Sandbox
from lpk._weights import rounding_tolerance

_T = TypeVar("_T")
_FEW = 16

COUPLED_REMEDY = (
    "For a contrastive loss, let loss_fn return each sample's own term, such as the distance between its two views; "
    "the loop can go on training the whole loss."
)


def sized(sandbox: Sandbox, data: Any, what: str, at: ModelValues) -> Batch:
    """`data` on the model's device. Refuses losses that are random or that depend on other samples."""
    guess = guessed(data, what).to(sandbox.model.device)
    if guess.size > _FEW and cuts_cleanly(sandbox, guess, at):  # it may be too large to run whole
        return guess

    def measure(model: IsolatedModel) -> Batch:
        losses = counted_losses(model, guess)
        batch = Batch(guess.data, len(losses))
        if not _same(model, counted_losses(model, guess), losses):
            raise LPKError(
                f"A loss in {what} changed when it was computed again: in eval mode, loss_fn must not be random. For a "
                "model that samples, put the noise in the batch and pass it to the model, or use the mean in eval mode."
            )
        agrees = _cut_agrees(model, batch, losses)
        if agrees is False and batch.stacked_form() is not None:
            raise LPKError(
                f"A loss in {what} changed when it was computed again beside other samples. loss_fn must give each "
                f"sample a loss of its own, with no statistics of the batch. {COUPLED_REMEDY}"
            )
        return replace(batch, cuttable=bool(agrees))

    return naming_failure(what, lambda: sandbox.run(measure, at))


def naming_failure(what: str, work: Callable[[], _T]) -> _T:
    try:
        return work()
    except Exception as error:
        if isinstance(error, LPKError) or is_out_of_memory(error):
            raise
        raise LossFailed(f"loss_fn failed on {what} with {type(error).__name__}: {error}") from error


def guessed(data: Any, what: str) -> Batch:
    """With the size that its shapes suggest."""
    if not (sizes := possible_sizes(data)):
        raise LPKError(f"{what} is a {type(data).__name__} with no tensor in it; pass a batch or a DataLoader.")
    if not sizes[0]:
        raise LPKError(f"{what} is empty; it needs at least one sample.")
    return Batch(data, sizes[0])


def cuts_cleanly(sandbox: Sandbox, guess: Batch, at: ModelValues) -> bool:
    """Whether a few rows from all over a batch of plain tensors behave as so many samples."""

    def check(model: IsolatedModel) -> bool:
        few = guess.few(_FEW).to(model.device)
        return bool(_cut_agrees(model, few, model.losses(few).detach()))

    return guess.stacked_form() is not None and bool(_or_none(lambda: sandbox.run(check, at)))


def counted_losses(model: IsolatedModel, guess: Batch) -> Tensor:
    """As many as `loss_fn` returns, unless they are plainly not one for each sample."""
    losses = model.loss_fn(model.module, guess.to(model.device).data)
    counts = isinstance(losses, Tensor) and losses.ndim == 1 and len(losses) and not _are_terms(losses, guess)
    return require_losses(losses, len(losses) if counts else guess.size).detach()


def _are_terms(losses: Tensor, guess: Batch) -> bool:
    """Whether they are the entries of a table with a row for each sample, such as a loss for each token."""
    if guess.size == 1 or guess.stacked_form() is None or len(losses) in possible_sizes(guess.data):
        return False
    table = _torch.view_base(losses)
    one_for_each_token = any(tensor.shape[:2].numel() == len(losses) for tensor in tensors(guess.data))
    return one_for_each_token or table is not None and table.shape[:1] == (guess.size,)


def _cut_agrees(model: IsolatedModel, batch: Batch, losses: Tensor) -> bool | None:
    """Whether some samples, in other places, have the same losses. None if the cut makes no batch at all."""
    if batch.size == 1:
        return True
    rows = list(range(batch.size - 1, 0, -1))[:_FEW]
    found = _or_none(lambda: model.losses(batch.take(rows)).detach())
    return None if found is None else _same(model, found, losses[rows])


def _or_none(work: Callable[[], _T]) -> _T | None:
    try:
        return work()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None


def _same(model: IsolatedModel, a: Tensor, b: Tensor) -> bool:
    """Many a float64 model does a part of its work in float32."""
    tolerance = 10 * rounding_tolerance(max(model.epsilon(), *(torch.finfo(d).eps for d in (a.dtype, torch.float32))))
    return a.shape == b.shape and not (a - b).norm() > tolerance * (b.norm() + 1e-2)
