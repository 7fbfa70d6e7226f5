"""How many samples a batch holds, and how a set is joined and cut into pieces whose gradients fit the budget."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lpk import _torch
from lpk._data.batches import Batch, concatenate, possible_sizes, require_losses, tensors
from lpk._errors import LossFailed, LPKError, is_out_of_memory
from lpk._gradients.engine import Engine
from lpk._isolation.model import IsolatedModel
from lpk._isolation.randomness import random_state, set_random_state
from lpk._isolation.values import PRESENT, ModelValues
from lpk._weights import rounding_tolerance

_FEW = 16
_LAST_BITS = 4 * torch.finfo(torch.float32).eps  # what a kernel with atomic additions may change between two calls
BATCH_SIZE = 128
# A pass is given more samples than that only while it takes less than this, or it would fall out of the cache.
_CACHE_BYTES = 2**24
COUPLED_REMEDY = (
    "For a contrastive loss, let loss_fn return each sample's own term, such as the distance between its two views; "
    "the loop can go on training the whole loss."
)


class Cutter:
    """Sizes, joins and cuts the batches of one set, by asking `loss_fn` at the values `at`. `what` names the set.

    Of batches that differ only in their lengths, one is tried and stands for the rest, unless it `tries_each`.
    """

    def __init__(self, engine: Engine, what: str, at: ModelValues = PRESENT, tries_each: bool = False) -> None:
        self._engine, self._what, self._at, self._tries_each = engine, what, at, tries_each
        self._forms_that_cut: list[Any] = []

    def sized(self, data: Any) -> Batch:
        """`data` with as many samples as `loss_fn` gives it losses. Refuses losses that are random or not their own."""
        if self._cuts_cleanly(guess := guessed(data, self._what)):  # it may be too large to run whole
            return guess
        with blaming_loss_fn(self._what):
            return self._engine.sandbox.run(lambda model: self._run_whole(model, guess.to(model.device)), self._at)

    def _run_whole(self, model: IsolatedModel, guess: Batch) -> Batch:
        state, losses = random_state(model.device), counted_losses(model, guess)
        batch = Batch(guess.data, len(losses))
        if _depend_on_draws(model, guess, losses, state) or not _same(model, counted_losses(model, guess), losses):
            raise LPKError(
                f"A loss in {self._what} changed when it was computed again: in eval mode, loss_fn must not be random. "
                "For a model that samples, put the noise in the batch and pass it to the model, or use the mean in "
                "eval mode. Give scaled_dot_product_attention dropout_p=0 there, since it ignores the mode."
            )
        agrees = _cut_agrees(model, batch, losses)
        if agrees is False and batch.stacked_form() is not None:
            raise LPKError(
                f"A loss in {self._what} changed when it was computed again beside other samples. loss_fn must give "
                f"each sample a loss of its own, with no statistics of the batch. {COUPLED_REMEDY}"
            )
        return replace(batch, cuttable=bool(agrees))

    def _cuts_cleanly(self, guess: Batch) -> bool:
        """Whether its rows behave as so many samples."""

        def check(model: IsolatedModel) -> bool | None:
            few = guess.few(_FEW).to(model.device)
            state, losses = random_state(model.device), model.losses(few).detach()
            return not _depend_on_draws(model, few, losses, state) and _cut_agrees(model, few, losses)

        form = [(path, len(shape), dtype) for path, shape, dtype in guess.stacked_form() or ()]
        if form and guess.size > 1 and form not in self._forms_that_cut:
            with _trial():
                if self._engine.sandbox.run(check, self._at):
                    self._forms_that_cut += [] if self._tries_each else [form]
                    return True
        return form in self._forms_that_cut

    def joined(self, batches: Iterable[Batch], in_pieces: bool = True) -> Iterator[Batch]:
        """`batches` with those of one form joined, since every pass has a fixed cost: `in_pieces`, or all at once."""
        for form, alike in itertools.groupby(batches, Batch.stacked_form):
            waiting, count = list[Batch](), 0
            for batch in alike:
                if waiting and (form is None or in_pieces and count + batch.size > self.length(batch)):
                    yield from self._as_one(waiting)
                    waiting, count = [], 0
                waiting.append(batch)
                count += batch.size
            yield from self._as_one(waiting)

    def _as_one(self, batches: list[Batch]) -> list[Batch]:
        return [whole] if len(batches) > 1 and self._cuts_cleanly(whole := concatenate(batches)) else batches

    def length(self, batch: Batch, points: int = 1) -> int:
        """How many samples like these make a piece: so few that their gradients at so many `points` fit the budget."""
        each = self._engine.bytes_per_sample(batch, self._at)
        return max(1, min(self._engine.budget.work // (points * each), max(BATCH_SIZE, _CACHE_BYTES // each)))

    def pieces(self, batch: Batch, length: int) -> Iterator[tuple[slice, Batch]]:
        """Rows of `batch` and their samples on the model's device, `length` at a time if it can be cut."""
        length = length if batch.cuttable else batch.size
        for start in range(0, batch.size, length):
            rows = slice(start, start + length)
            piece = batch if batch.size <= length else batch.take(range(batch.size)[rows])
            yield rows, piece.to(self._engine.model.device)


@contextmanager
def blaming_loss_fn(what: str) -> Iterator[None]:
    """A block whose failure is reported as that of `loss_fn` on `what`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, LPKError) or is_out_of_memory(error):
            raise
        raise LossFailed(f"loss_fn failed on {what} with {type(error).__name__}: {error}") from error


@contextmanager
def _trial() -> Iterator[None]:
    """A block for a trial, whose failure is ignored unless it is for lack of memory."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise


def guessed(data: Any, what: str) -> Batch:
    """`data` as a batch of the size that its shapes suggest. `what` names it in a refusal."""
    if not (sizes := possible_sizes(data)):
        raise LPKError(f"{what} is a {type(data).__name__} with no tensor in it; pass a batch or a DataLoader.")
    if not sizes[0]:
        raise LPKError(f"{what} is empty; it needs at least one sample.")
    return Batch(data, sizes[0])


def counted_losses(model: IsolatedModel, guess: Batch) -> Tensor:
    """The losses that `loss_fn` returns for `guess`, however many, unless they are plainly not one for each sample."""
    losses = model.loss_fn(model.module, guess.to(model.device).data)
    counts = isinstance(losses, Tensor) and losses.ndim == 1 and len(losses) and not _are_terms(losses, guess)
    return require_losses(losses, len(losses) if counts else guess.size).detach()


def _are_terms(losses: Tensor, guess: Batch) -> bool:
    """Whether `losses` are the entries of a table with a row for each sample, such as a loss for each token."""
    if guess.size == 1 or guess.stacked_form() is None or len(losses) in possible_sizes(guess.data):
        return False
    table = _torch.view_base(losses)
    one_for_each_token = any(tensor.shape[:2].numel() == len(losses) for tensor in tensors(guess.data))
    return one_for_each_token or table is not None and table.shape[:1] == (guess.size,)


def _depend_on_draws(model: IsolatedModel, batch: Batch, losses: Tensor, state: list[Tensor]) -> bool:
    """Whether other random numbers change the `losses`, which began at this random `state`, more than a repeat does.

    A comparison within rounding would miss a faint effect, such as that of dropout on attention's weights.
    """
    if all(map(torch.equal, state, random_state(model.device))):
        return False
    fresh = counted_losses(model, batch)
    set_random_state(state, model.device)
    repeated = counted_losses(model, batch)
    return bool((fresh - losses).norm() > 10 * (repeated - losses).norm() + _LAST_BITS * losses.norm())


def _cut_agrees(model: IsolatedModel, batch: Batch, losses: Tensor) -> bool | None:
    """Whether some samples, in other places, have the same losses. None if the cut makes no batch at all."""
    if batch.size == 1:
        return True
    rows = list(range(batch.size - 1, 0, -1))[:_FEW]
    with _trial():
        return _same(model, model.losses(batch.take(rows)).detach(), losses[rows])
    return None


def _same(model: IsolatedModel, a: Tensor, b: Tensor) -> bool:
    """Whether two sets of losses agree within float32's rounding: many a float64 model does some work in that."""
    tolerance = 10 * rounding_tolerance(max(model.epsilon(), *(torch.finfo(d).eps for d in (a.dtype, torch.float32))))
    return a.shape == b.shape and not (a - b).norm() > tolerance * (b.norm() + 1e-2)
