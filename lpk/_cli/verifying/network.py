"""The built-in problem: a two-layer network, for classes or for regression."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor, nn

from lpk._cli.verifying.problem import Problem, Subsample
from lpk._data.batches import Batch
from lpk._errors import LPKError
from lpk._run.figures import Source

SAMPLES, STEPS, HELD_OUT = 600, 100, Fraction(1, 3)
MOST_FEATURES, MOST_CLASSES = 16_384, 1000
_WIDTH, _INPUT_NORM = 64, 4.0
# Whole numbers are classes if they have no more values than this, or count from 0 or 1 with so many rows for each.
_FEW_VALUES, _ROWS_FOR_EACH = 20, 5


@dataclass(frozen=True)
class Data:
    """The user's data, as read from `source`. `features(rows)` gives those rows as numbers.

    `targets` and `names` go by row, `usable` are the rows with a target (None for all), `remarks` say how it was read.
    """

    source: str
    features: Callable[[np.ndarray], np.ndarray]
    targets: np.ndarray
    usable: np.ndarray | None = None
    names: np.ndarray | None = None
    remarks: str = ""

    def usable_rows(self) -> np.ndarray:
        return np.arange(len(self.targets)) if self.usable is None else self.usable

    def shuffled_rows(self) -> np.ndarray:
        """The usable rows in a random order that is always the same, so that a larger draw includes a smaller one."""
        return np.random.default_rng(0).permutation(self.usable_rows())


def problem(data: Data, samples: int | None, held_out: float | None, task: str | None) -> Problem:
    """Make the network, and split `data` at random. At most `samples` are trained on; fewer are then held out too."""
    usable = data.shuffled_rows()
    share = HELD_OUT if held_out is None else Fraction(str(held_out))
    count = min(samples or SAMPLES, math.ceil((1 - share) * len(usable)))
    if count < 2:
        raise LPKError(f"--samples and --held-out leave {count} of {len(usable)} rows to train on; it takes 2 or more.")
    drawn = usable[: count + math.ceil(count * share / (1 - share))]
    train, others = np.sort(drawn[:count]), np.sort(drawn[count:])
    rows, (task, reason) = np.concatenate([train, others]), task_of(data, task)
    inputs = _scaled(data.features(rows), count)
    if task == "classes":
        targets, outputs = _classes(data.targets[rows], data.source)
        labels = label_texts(data.targets[train])
    else:
        targets, outputs, labels = _standardized(data.targets[rows], count, data.source), 1, None
    names = None if data.names is None else data.names[train].tolist()

    torch.manual_seed(0)
    first, last = nn.Linear(inputs.shape[1], _WIDTH), nn.Linear(_WIDTH, outputs)
    nn.init.normal_(first.weight, std=1 / _INPUT_NORM)
    whole, total = Batch((inputs, targets), len(rows)), len(data.targets)
    chosen = "drawn at random from" if count < len(usable) else "of"
    return Problem(
        description=f"A {inputs.shape[1]}-{_WIDTH}-{outputs} tanh network on {data.source}: {count} training and "
        f"{len(others)} held-out samples, {chosen} {total}. {reason} {data.remarks}".rstrip(),
        model=nn.Sequential(first, nn.Tanh(), last),
        loss_fn=_half_brier_score if task == "classes" else _half_squared_error,
        train=Subsample([whole.take(range(count))], train),
        held_out=Subsample([whole.take(range(count, len(rows)))] if len(others) else [], others),
        source=Source(train.tolist(), total, [], names, labels),
        probes=SAMPLES,
        steps=STEPS,
        largest_rate=0.5,
    )


def label_texts(targets: np.ndarray) -> list[str]:
    """The targets as a report shows them. Whole numbers have no decimal point."""
    return [str(int(y) if isinstance(y, float) and y.is_integer() else y) for y in targets.tolist()]


def task_of(data: Data, asked: str | None) -> tuple[str, str]:
    """Choose "classes" or "regression", and return that with the sentence that says so."""
    targets, source = data.targets[data.usable_rows()], data.source
    values, is_text = np.unique(targets), targets.dtype.kind not in "biuf"
    if asked == "regression" and is_text:
        raise LPKError(f"The target in {source} has text, such as {str(values[-1])[:40]!r}; regression needs numbers.")
    if asked is not None:
        return asked, f"The task is {asked}."
    if is_text:
        return "classes", f"The target is text, and is taken as {len(values)} classes."
    numbers = values.astype(np.float64)
    counts_up = numbers[0] in (0, 1) and numbers[-1] - numbers[0] == len(values) - 1
    is_few = len(values) <= _FEW_VALUES or counts_up and len(targets) >= _ROWS_FOR_EACH * len(values)
    if (numbers == numbers.round()).all() and is_few:
        return "classes", f"The target is taken as {len(values)} classes; --task regression takes it as a number."
    reason = f"The target has {len(values)} values and is taken for regression; --task classes overrides that."
    return "regression", reason


def _classes(targets: np.ndarray, source: str) -> tuple[Tensor, int]:
    classes, labels = np.unique(targets, return_inverse=True)
    if len(classes) < 2:
        raise LPKError(f"The {len(targets)} samples drawn from {source} all have one label; a classifier needs two.")
    if len(classes) > MOST_CLASSES:
        raise LPKError(f"The target in {source} has {len(classes)} classes, and the limit is {MOST_CLASSES}.")
    return torch.from_numpy(labels.astype(np.int64)), len(classes)


def _standardized(targets: np.ndarray, train: int, source: str) -> Tensor:
    values = targets.astype(np.float64)
    values /= np.abs(values).max() or 1  # first, so that nothing below overflows
    if not values[:train].std():
        raise LPKError(f"The {train} samples drawn from {source} all have one target; there is nothing to learn.")
    return torch.from_numpy((values - values[:train].mean()) / values[:train].std()).float()


def _half_brier_score(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    """The loss for classes. It lies in [0, 1], as the bound assumes and cross-entropy does not."""
    x, y = batch
    probabilities = model(x).softmax(1)
    return (probabilities - nn.functional.one_hot(y, probabilities.shape[1])).square().sum(1) / 2


def _half_squared_error(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return (model(batch[0])[:, 0] - batch[1]).square() / 2


def _scaled(x: np.ndarray, train: int) -> Tensor:
    """Features of equal range, centred, in rows of a fixed mean square norm: one learning rate then suits any data."""
    x = x.astype(np.float64)
    largest = np.abs(x).max(0)
    x /= np.where(largest > 0, largest, 1)  # first, so that nothing below overflows
    spread = np.ptp(x[:train], axis=0)
    x = (x - x[:train].mean(0)) / np.where(spread > 0, spread, np.inf)
    return torch.from_numpy(x * _INPUT_NORM / (math.sqrt((x[:train] ** 2).sum(1).mean()) or 1)).float()
