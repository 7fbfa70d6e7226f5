"""Training a problem by gradient flow and by SGD, and judging the runs."""

import copy
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lpk._cli.problem import Problem, size
from lpk._errors import LPKError, NotFinite
from lpk._flow.flow import gradient_flow
from lpk._flow.kinked import FINEST_RTOL
from lpk._gradients.batches import Batch
from lpk._progress import progress_bar
from lpk._run.figures import details_of
from lpk._run.run import Run
from lpk._run.verification import Verification
from lpk._tracking.tracker import Tracker
from lpk.bounds import ChordBound, chord

_FLOW_ROWS = 21
_MOST_HALVINGS = 60
_HOPELESS = 1e-2  # on a gradient that is not the loss's, the flow spends all its refinement and fails too


@dataclass(frozen=True)
class Check:
    """`name` is "flow", "sgd" or "saved". `gap` has one value for each row of the history, or only the last."""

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


def check_saved(run: Run, rtol: float | None) -> Check:
    return Check("saved", repr(run).splitlines()[0], run, *judge(run, rtol))


def train_and_check(problem: Problem, steps: int | None, rate: float | None, rtol: float | None) -> list[Check]:
    """Both runs start from the model's present weights, and cover the same time."""
    steps, rate = steps or problem.steps, rate or _stable_rate(problem)
    probes = _loader([*_first(problem.train, problem.probes), *_first(problem.held_out, problem.probes)])
    options: dict[str, Any] = {} if rtol is None else {"rtol": rtol}
    initial = copy.deepcopy(problem.model.state_dict())

    def checked(name: str, title: str, run: Run) -> Check:
        return Check(name, title, run, *judge(run, rtol), _gap(problem, run), _chord(problem, initial, run))

    run = _descend(problem, probes, steps, rate, options)
    sgd = checked("sgd", f"SGD, {steps} steps at learning rate {rate:g}", run)
    if not details_of(run).stopped and not sgd.verification and not run.verify(_HOPELESS):
        note = (
            "Gradient flow was not tried, as it would only fail slowly. Check that the gradient of loss_fn is its true "
            "derivative: detach(), rounding and custom backward functions can break that."
        )
        return [replace(sgd, note=note)]

    problem.model.load_state_dict(initial)
    times = np.linspace(0, steps * rate, _FLOW_ROWS)
    run = gradient_flow(problem.model, problem.loss_fn, _loader(problem.train), probes, times=times, **options)
    return [checked("flow", f"Gradient flow to time {times[-1]:g}", run), sgd]


def _descend(problem: Problem, probes: DataLoader[Any], steps: int, rate: float, options: dict[str, Any]) -> Run:
    model, loss_fn, samples = problem.model.train(), problem.loss_fn, size(problem.train)
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], rate)
    ids = torch.arange(samples).split([batch.size for batch in problem.train])
    epochs = (torch.randperm(len(ids)).tolist() for _ in itertools.count())
    order = list(itertools.islice(itertools.chain.from_iterable(epochs), steps))
    with Tracker(model, optimizer, loss_fn, probes, kernel="none", num_samples=samples, **options) as tracker:
        for place in progress_bar(True, "SGD", order):
            tracker.observe(problem.train[place].data, ids[place])
            optimizer.zero_grad()
            loss_fn(model, problem.train[place].data).mean().backward()
            optimizer.step()
    return tracker.result()


def _stable_rate(problem: Problem) -> float:
    """Halved until a step of twice the rate still lowers the loss by half of what its gradient promises."""
    parameters = [parameter for parameter in problem.model.parameters() if parameter.requires_grad]
    batch, rate = problem.train[:1], problem.largest_rate
    loss = problem.loss_fn(problem.model.eval(), batch[0].data).mean()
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
            if _mean_loss(problem, batch) <= loss.item() - rate * slope + rounding:
                break
            rate /= 2
        for parameter, weight in zip(parameters, start, strict=True):
            parameter.copy_(weight)
    return rate


def _gap(problem: Problem, run: Run) -> Tensor | None:
    """Held-out less training loss. Where every sample is a probe, the history has it for the whole run."""
    train, held_out = size(problem.train), size(problem.held_out)
    if not held_out or details_of(run).stopped:
        return None
    if max(train, held_out) <= problem.probes:
        return run.history.loss[:, train:].mean(1) - run.history.loss[:, :train].mean(1)
    return torch.tensor([_mean_loss(problem, problem.held_out) - _mean_loss(problem, problem.train)])


def _chord(problem: Problem, initial: dict[str, Tensor], run: Run) -> ChordBound | None:
    """None where the loss is not finite, which is for the verdict to report."""
    if details_of(run).stopped:
        return None
    try:
        return chord(problem.model, initial, problem.loss_fn, _loader(problem.train))
    except NotFinite:
        return None


def _mean_loss(problem: Problem, batches: list[Batch]) -> float:
    model = problem.model.eval()
    with torch.no_grad():
        return float(torch.cat([problem.loss_fn(model, batch.data) for batch in batches]).double().mean())


def _first(batches: list[Batch], count: int) -> Iterator[Batch]:
    for batch in batches:
        if count > 0:
            yield batch.take(range(min(count, batch.size))) if batch.cuttable else batch
        count -= batch.size


def _loader(batches: list[Batch]) -> DataLoader[Any]:
    """Batches may be padded to different lengths, so they are handed over one by one."""
    items: Any = batches
    return DataLoader(items, batch_size=None, collate_fn=lambda batch: batch.data)  # type: ignore[attr-defined]
