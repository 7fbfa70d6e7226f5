"""The entry point of gradient flow."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lpk._data.batches import LossFn
from lpk._errors import LPKError, NotFinite, require_choice, require_count, require_fraction
from lpk._flow.field import FlowField
from lpk._flow.integrals import FlowIntegrals
from lpk._flow.kinked import KinkedSolver
from lpk._flow.smooth import KinkFound, SmoothSolver
from lpk._gradients.engine import Engine
from lpk._interrupts import interruptible, uninterrupted
from lpk._isolation.own_work import own_work
from lpk._isolation.values import PRESENT
from lpk._path.ledger.split import Parts, PartSplit, checked_patterns
from lpk._progress import progress_bar
from lpk._run.figures import KERNEL_MODES
from lpk._run.run import Run
from lpk._samples.sample_set import SampleSet
from lpk._storage.fingerprint import weights_fingerprint


def gradient_flow(
    model: nn.Module,
    loss_fn: LossFn,
    train: Any,
    probes: Any = "train",
    *,
    times: Sequence[float] | Tensor | np.ndarray,
    parts: Parts | None = None,
    rtol: float = 1e-5,
    kernel: str = "final",
    batch_size: int | None = None,
    memory_budget: int | None = None,
    progress: bool = True,
) -> Run:
    """Train `model` in place, in eval mode, by dw/dt = -grad of the mean loss on `train`.

    `train` and `probes` are batches or DataLoaders; sample ids are places in `train`, so do not shuffle it. The
    history has a row at each of `times`, which increase from 0. With `batch_size`, each interval between two times
    follows one mini-batch, drawn epoch by epoch from torch's random state. `parts` is as in `Tracker`.
    """
    require_fraction("rtol", rtol)
    require_choice("kernel", kernel, KERNEL_MODES)
    grid = _checked_times(times)
    if probes is None or isinstance(probes, str) and probes != "train":
        raise LPKError(f'probes={probes!r} is not known to gradient_flow; pass a batch, a DataLoader or "train".')
    engine = Engine.of(model, loss_fn, memory_budget)
    patterns = checked_patterns(parts, engine.model)
    if batch_size is not None:
        require_count("batch_size", batch_size)
    seed = 0 if batch_size is None else int(torch.randint(2**62, (), device="cpu"))
    fingerprint = weights_fingerprint(model)
    with own_work(engine.model.device), interruptible():
        training = SampleSet(engine, train, "train")
        if batch_size is not None and batch_size > training.size:
            raise LPKError(f"batch_size is {batch_size}, and train has only {training.size} samples.")
        field = FlowField(training, training if isinstance(probes, str) else SampleSet(engine, probes, "probes"))
        integrals = FlowIntegrals(field, PartSplit.chosen(patterns, field.probes, PRESENT), kernel, len(grid))
        with progress_bar(progress, "gradient flow", total=grid[-1], unit="t", unit_scale=True) as bar:
            batches = _batches(training.size, batch_size or training.size, seed)
            notes, stopped = _solve(field, integrals, grid, batches, rtol, bar)
        run = integrals.result("flow" if batch_size is None else "stochastic flow", rtol, notes, stopped, fingerprint)
        with uninterrupted():
            for name, weight in field.unflatten(integrals.last.weights).items():
                engine.model.parameters[name].copy_(weight)
        return run


def _solve(
    field: FlowField, integrals: FlowIntegrals, times: list[float], batches: Iterator[np.ndarray], rtol: float, bar: Any
) -> tuple[dict[str, int], str | None]:
    """Follow the flow through `times`, into `integrals`. Returns what was noticed, and why it stopped early."""
    start, notes = integrals.last, {}
    smooth = SmoothSolver(field, start, times[-1], rtol)
    solver: SmoothSolver | KinkedSolver = smooth
    for interval, (stop, ids) in enumerate(zip(times[1:], batches, strict=False), 1):
        integrals.follow(ids)
        while integrals.last.time < stop:
            try:
                integrals.book(solver.advance(integrals.last, stop))
            except KinkFound:
                solver, notes = KinkedSolver(field, start, smooth.time_scale, rtol), {"kinks": interval}
            except NotFinite:
                integrals.close_row()
                return notes, f"At time {integrals.last.time:g}, a loss or gradient became NaN or infinite."
            bar.update(integrals.last.time - bar.n)
        integrals.close_row()
    return notes, None


def _checked_times(times: Any) -> list[float]:
    try:
        grid = np.asarray(times.cpu() if isinstance(times, Tensor) else times, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise LPKError(f"times must be a sequence of numbers ({error}).") from error
    if grid.ndim != 1 or len(grid) < 2 or grid[0] != 0 or not np.isfinite(grid).all() or (np.diff(grid) <= 0).any():
        raise LPKError("times must be at least two finite numbers that start at 0 and increase, such as [0, 100].")
    return grid.tolist()


def _batches(samples: int, size: int, seed: int) -> Iterator[np.ndarray]:
    generator = np.random.default_rng(seed)
    while True:
        yield from np.sort(generator.permutation(samples)[: samples - samples % size].reshape(-1, size))
