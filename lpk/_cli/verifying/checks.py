"""Training a problem by gradient flow and by SGD, and judging the runs."""

import copy
import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lpk._cli.verifying.problem import Problem
from lpk._data.batches import Batch
from lpk._errors import LPKError, NotFinite
from lpk._flow.flow import gradient_flow
from lpk._flow.kinked import FINEST_RTOL
from lpk._progress import progress_bar
from lpk._run.figures import details_of
from lpk._run.run import Run
from lpk._run.verification import Verification
from lpk._tracking.tracker import Tracker
from lpk.bounds import ChordBound, chord

_FLOW_ROWS = 21
_MOST_HALVINGS, _MOST_TRIALS = 60, 10
_HOPELESS = 1e-2  # on a gradient that is not the loss's, the flow spends all its refinement and fails too


@dataclass(frozen=True)
class Check:
    """A run with its verdict. `name` is "flow", "sgd" or "saved". `gap` is for each row of the history, or the last."""

    name: str
    title: str
    run: Run
    verification: Verification
    note: str | None
    gap: Tensor | None = None
    chord: ChordBound | None = None


def judge(run: Run, rtol: float | None = None) -> tuple[Verification, str | None]:
    """The verdict, and a note if its tolerance is not the run's own. An `rtol` that was asked for is never relaxed."""
    if rtol is None and "kinks" in details_of(run).notes and details_of(run).rtol < FINEST_RTOL:
        note = f"The loss has kinks, as from ReLU. Such a flow is followed to {FINEST_RTOL:g} only, and judged at that."
        return run.verify(FINEST_RTOL), note
    return run.verify(rtol), None


def train_and_check(problem: Problem, steps: int | None, rate: float | None, rtol: float | None) -> list[Check]:
    """Check gradient flow and SGD, which both start from the model's present weights and cover the same time."""
    steps = steps or problem.steps
    rate = rate or _lasting_rate(problem, _stable_rate(problem), steps)
    train, held_out = problem.train.first(problem.probes), problem.held_out.first(problem.probes)
    probes = _loader([*train.batches, *held_out.batches])
    probe_names = [*(f"row {row}" for row in train.rows), *(f"held-out row {row}" for row in held_out.rows)]
    options: dict[str, Any] = {} if rtol is None else {"rtol": rtol}
    initial = copy.deepcopy(problem.model.state_dict())

    def checked(name: str, title: str, run: Run) -> Check:
        run = replace(run, _details=replace(details_of(run), source=replace(problem.source, probes=probe_names)))
        return Check(name, title, run, *judge(run, rtol), _gap(problem, run), _chord(problem, initial, run))

    run = _tracked_sgd(problem, probes, steps, rate, options)
    sgd = checked("sgd", f"SGD, {steps} steps at learning rate {rate:g}", run)
    if not details_of(run).stopped and not sgd.verification and not run.verify(_HOPELESS):
        note = (
            "Gradient flow was not tried, as it would only fail slowly. Check that the gradient of loss_fn is its true "
            "derivative: detach(), rounding and custom backward functions can break that."
        )
        return [replace(sgd, note=note)]

    problem.model.load_state_dict(initial)
    times = np.linspace(0, steps * rate, _FLOW_ROWS)
    run = gradient_flow(problem.model, problem.loss_fn, _loader(problem.train.batches), probes, times=times, **options)
    return [checked("flow", f"Gradient flow to time {times[-1]:g}", run), sgd]


def _tracked_sgd(problem: Problem, probes: DataLoader[Any], steps: int, rate: float, options: dict[str, Any]) -> Run:
    model, samples = problem.model.train(), len(problem.train)
    optimizer = torch.optim.SGD(_trainable(problem), rate)
    with Tracker(model, optimizer, problem.loss_fn, probes, kernel="none", num_samples=samples, **options) as tracker:
        for batch, ids in progress_bar(True, "SGD", _schedule(problem, steps)):
            tracker.observe(batch.data, ids)
            _step(problem, optimizer, batch)
    return tracker.result()


def _trainable(problem: Problem) -> list[Tensor]:
    return [parameter for parameter in problem.model.parameters() if parameter.requires_grad]


def _schedule(problem: Problem, steps: int) -> list[tuple[Batch, np.ndarray]]:
    batches, generator = problem.train.mini_batches(), np.random.default_rng(0)
    epochs = (generator.permutation(len(batches)) for _ in itertools.count())
    return [batches[place] for place in itertools.islice(itertools.chain.from_iterable(epochs), steps)]


def _step(problem: Problem, optimizer: torch.optim.SGD, batch: Batch) -> None:
    optimizer.zero_grad()
    problem.loss_fn(problem.model, batch.data).mean().backward()
    optimizer.step()


def _lasting_rate(problem: Problem, rate: float, steps: int) -> float:
    """Lower `rate` until an untracked run does not double the loss. Unscaled targets can sharpen it on the way."""
    initial, first = copy.deepcopy(problem.model.state_dict()), _mean_loss(problem, problem.train.batches)
    for tried in (rate / 4**power for power in range(_MOST_TRIALS)):
        optimizer = torch.optim.SGD(_trainable(problem), tried)
        problem.model.train()
        for batch, _ in _schedule(problem, steps):
            _step(problem, optimizer, batch)
        last = _mean_loss(problem, problem.train.batches)
        problem.model.load_state_dict(initial)
        if last <= first + abs(first):
            return tried
    return rate  # no rate is to blame, and the verdict will say what is


def _stable_rate(problem: Problem) -> float:
    """Halve the largest rate until a step of twice the rate lowers the loss by half of what its gradient promises."""
    parameters, batch, rate = _trainable(problem), problem.train.mini_batches()[0][0], problem.largest_rate
    loss = problem.loss_fn(problem.model.eval(), batch.data).mean()
    if not loss.isfinite() or not loss.requires_grad:
        seen = "has no gradient" if loss.isfinite() else f"is {loss.item()}"
        raise LPKError(f"The loss {seen} before training; loss_fn must be finite and differentiable in the weights.")
    gradient = [part.to_dense() for part in torch.autograd.grad(loss, parameters, materialize_grads=True)]
    slope = sum(float(part.double().square().sum()) for part in gradient)
    start, rounding = [p.detach().clone() for p in parameters], 8 * torch.finfo(loss.dtype).eps * abs(loss.item())
    with torch.no_grad():
        for _ in range(_MOST_HALVINGS):
            for parameter, weight, part in zip(parameters, start, gradient, strict=True):
                parameter.copy_(weight - 2 * rate * part)
            if _mean_loss(problem, [batch]) <= loss.item() - rate * slope + rounding:
                break
            rate /= 2
        for parameter, weight in zip(parameters, start, strict=True):
            parameter.copy_(weight)
    return rate


def _gap(problem: Problem, run: Run) -> Tensor | None:
    """Held-out less training loss. Where every sample is a probe, the history has it for the whole run."""
    train, held_out = len(problem.train), len(problem.held_out)
    if not held_out or details_of(run).stopped:
        return None
    if max(train, held_out) <= problem.probes:
        return run.history.loss[:, train:].mean(1) - run.history.loss[:, :train].mean(1)
    return torch.tensor([_mean_loss(problem, problem.held_out.batches) - _mean_loss(problem, problem.train.batches)])


def _chord(problem: Problem, initial: dict[str, Tensor], run: Run) -> ChordBound | None:
    """The chord bound of the trained model; None where the loss is not finite, which is for the verdict to report."""
    if details_of(run).stopped:
        return None
    try:
        return chord(problem.model, initial, problem.loss_fn, _loader(problem.train.batches))
    except NotFinite:
        return None


def _mean_loss(problem: Problem, batches: list[Batch]) -> float:
    model = problem.model.eval()
    with torch.no_grad():
        return float(torch.cat([problem.loss_fn(model, batch.data) for batch in batches]).double().mean())


def _loader(batches: list[Batch]) -> DataLoader[Any]:
    """A loader that hands over `batches` one by one, since they may be padded to different lengths."""
    items: Any = batches
    return DataLoader(items, batch_size=None, collate_fn=lambda batch: batch.data)  # type: ignore[attr-defined]
