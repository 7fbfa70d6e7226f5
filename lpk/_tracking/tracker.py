"""The tracker that users wrap their loop in."""

import math
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lpk._errors import LPKError, NotFinite, require_count
from lpk._files import PathLike
from lpk._fingerprint import weights_fingerprint
from lpk._gradients.batches import LossFn
from lpk._gradients.engine import Engine
from lpk._gradients.interception import unobserved
from lpk._gradients.isolation import Sandbox, full_precision
from lpk._gradients.samples import Samples
from lpk._memory import require_room, resolve_budget
from lpk._path.ledger import Ledger, Options
from lpk._path.recording import RecordingWriter
from lpk._path.result import assemble
from lpk._path.totals import Totals
from lpk._run.bound import confidence_term
from lpk._run.run import Run
from lpk._tracking import checkpoints
from lpk._tracking.hooks import StepHooks
from lpk._tracking.loaders import IdQueue, WatchedLoader, as_ids
from lpk._tracking.passes import Passes
from lpk._tracking.reading import OptimizerReader, Penalty, Reading
from lpk._tracking.snapshots import Snapshots
from lpk._tracking.steps import StepMaker
from lpk._tracking.subject import optimized_parameters, unwrap

_NOT_FINITE = "a loss, gradient or weight became NaN or infinite. Lower the learning rate, or check that batch."


class Tracker:
    """Accounts for a training run: how much each training sample moved the loss of each probe.

    It attaches at construction; `close()` or leaving a `with` block detaches it. Training is not changed.

    Args:
        model: The model, on its final device; under DistributedDataParallel, the wrapper.
        optimizer: Its optimizer. With probes or `record` it needs an update rule.
        loss_fn: `loss_fn(model, batch)` gives one loss per sample.
        probes: A batch, a DataLoader, or "train" for the watched dataset. None keeps only what the bound and
            `self_influence` need.
        probe_groups: An integer for each probe. Each group becomes one row, its mean loss, in increasing order.
        quadrature: "adaptive", "trapezoid" or "left".
        rtol: The relative error that `verify()` will accept.
        kernel: "none", "final" or "history".
        num_samples: The size of the training set, where no dataset gives it.
        penalty: `penalty(model)` gives a regularizer that the loop adds to the loss.
        record: A folder to record the run in, for `lpk.replay`.
        if_recorded: What to do if `record` holds a recording: "refuse", "overwrite", or "resume" from the state
            that `load_state_dict` is about to get.
        memory_budget: Bytes for working tensors; 1 GiB by default.
        spill_dir: Where what exceeds the budget goes; by default the system's folder for temporary files.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loss_fn: LossFn,
        probes: Any = None,
        *,
        probe_groups: Any = None,
        quadrature: str = "adaptive",
        rtol: float = 1e-2,
        kernel: str = "final",
        num_samples: int | None = None,
        penalty: Penalty | None = None,
        record: PathLike | None = None,
        if_recorded: str = "refuse",
        memory_budget: int | None = None,
        spill_dir: PathLike | None = None,
    ) -> None:
        self._options = Options(quadrature, rtol, kernel, spill_dir)
        inner, self._optimizer, self._ranks = unwrap(model, optimizer)
        _require_usable(probes, probe_groups, num_samples, penalty)
        with unobserved():
            self._sandbox = Sandbox(inner, optimized_parameters(inner, self._optimizer))
            self._engine = Engine(self._sandbox, loss_fn, resolve_budget(memory_budget))
            self._passes = Passes(self._engine, spill_dir, keep_raw=penalty is not None)
            self._capture, self._capture.wrapper = self._passes.capture, model
            self._snapshots = Snapshots(self._sandbox, probes is not None or record is not None, self._ranks)
            self._reader = OptimizerReader(self._sandbox, self._optimizer, penalty)
            self._steps = StepMaker(self._engine, self._reader, self._passes, self._snapshots, self._ranks)
            self._method = type(self._optimizer).__name__
            if self._reader.registration is None and (probes is not None or record is not None):
                raise LPKError(
                    f"lpk has no update rule for {self._method}, and probes and record need one. Give it one with "
                    "lpk.register_update_rule, or pass probes=None for the bound and self_influence alone."
                )
            self._totals, self._num_samples, self._dataset = Totals(), num_samples, None
            self._fingerprint = weights_fingerprint(inner)
            self._epsilon = self._sandbox.epsilon()
            self._ledger: Ledger | None = None
            self._probes_are_train, self._probe_groups = isinstance(probes, str), probe_groups
            self._waiting_state: dict[str, Any] | None = None
            if probes is not None and not self._probes_are_train:
                self._open_ledger(probes)
            if num_samples is not None:
                self._reserve(num_samples)
            self._recording = None
            if record is not None:
                header = {"method": self._method, "weights": self._fingerprint, "epsilon": self._epsilon}
                self._recording = RecordingWriter(Path(record), if_recorded, self._engine, header, self._ranks)
        self._reading: Reading | None = None
        self._closed = False
        self._hooks = StepHooks(self._optimizer, self._read_gradient, self._finish_step)

    def watch(self, loader: DataLoader[Any]) -> WatchedLoader:
        """The loader's own batches in its own order, with each sample's index in `loader.dataset` noted."""
        self._adopt(IdQueue(loader))
        return WatchedLoader(loader, self._follow)

    def observe(self, batch: Any, ids: Any) -> None:
        """Name the samples of the next training pass: `batch` as `loss_fn` takes it, and an integer id for each."""
        if self._closed:
            raise LPKError("This tracker is closed; make a new one to go on tracking.")
        if self._probes_are_train and self._ledger is None:
            raise LPKError('probes="train" needs a dataset from tracker.watch(loader); pass the samples themselves.')
        if self._totals.stopped is None:
            self._capture.detach()
            offer = self._offer(batch, as_ids(ids))
            if offer.fault is not None:
                raise offer.fault
            self._capture.identity.named(offer)
            self._capture.attach()

    def result(self) -> Run:
        """All steps so far. Under DistributedDataParallel every rank must call it, and gets the whole run."""
        if self._probes_are_train and self._ledger is None:
            raise LPKError('probes="train" has no samples until tracker.watch(loader) is called.')
        self._settle()
        with unobserved(), torch.no_grad(), full_precision(self._sandbox.device):
            return assemble(
                self._totals, self._ledger, self._options, self._method, self._fingerprint, self._epsilon, self._ranks
            )

    def parameter_paths(self) -> dict[str, str]:
        """How each tracked parameter's shares have been got: "fast", "general", or "unused" if it has had none."""
        return {name: self._capture.paths.get(name, "unused") for name in self._sandbox.parameters}

    def state_dict(self) -> dict[str, Any]:
        """The completed steps, as plain values and tensors. Under DistributedDataParallel every rank must call it."""
        self._settle()
        with unobserved():
            return checkpoints.save(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`. Restore the model and the optimizer too, before or after."""
        with unobserved():
            checkpoints.load(self, state)

    def close(self) -> None:
        """Detach. `result()` and `state_dict()` keep working."""
        self._closed = True
        self._hooks.remove()
        self._stop_capturing()
        self._settle()

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _open_ledger(self, probes: Any) -> None:
        with self._sandbox.isolated():
            samples = Samples(self._engine, probes, "probes", self._probe_groups, self._ranks.size)
            ledger = Ledger(samples, self._snapshots.weights, self._snapshots.buffers, self._options, self._ranks)
        if len(set(self._ranks.gather(ledger.fingerprint))) > 1:
            raise LPKError(
                "The ranks were given different probes; give all of them the same, with no DistributedSampler."
            )
        self._ledger = ledger

    def _reserve(self, samples: int, steps: int = 0) -> None:
        require_room(48 * samples, f"A table of {samples} samples", "Sample ids must count from 0 without large gaps.")
        if self._ledger is not None:
            self._ledger.reserve(samples, steps)
        self._totals.reserve(samples)

    def _adopt(self, queue: IdQueue) -> None:
        """Take a loader's dataset as the training set."""
        loader, steps = queue.loader, 0 if queue.streamed else len(queue.loader)
        if queue.streamed and self._ranks.size > 1:
            raise LPKError("Each rank would number its part of a stream from 0; give ids with tracker.observe instead.")
        if self._dataset is not None and loader.dataset is not self._dataset:
            raise LPKError(
                "This tracker already watches another dataset, and sample ids are indices into one. Watch only the "
                "training loader; join several training sets with ConcatDataset."
            )
        if not queue.streamed and self._num_samples not in (None, len(loader.dataset)):
            raise LPKError(f"num_samples is {self._num_samples}, but the watched dataset has {len(loader.dataset)}.")
        with unobserved():
            if self._probes_are_train and self._ledger is None:
                if not queue.streamed and self._probe_groups is None:
                    size = len(loader.dataset)
                    require_room(16 * size**2, f'probes="train" on {size} samples', "Pass some of them as probes.")
                self._open_ledger(queue.in_order())
                if self._waiting_state is not None:
                    checkpoints.load(self, self._waiting_state)
            if not queue.streamed:
                self._num_samples = len(loader.dataset)
                self._reserve(self._num_samples, steps)
        self._dataset = loader.dataset
        if self._recording is not None:
            self._recording.steps_expected = max(1, steps)

    def _follow(self, queue: IdQueue, batches: Iterator[Any]) -> Iterator[Any]:
        identity, finished = self._capture.identity, False
        identity.pass_began()
        try:
            self._capture.detach()  # loading data is none of its business, and would be slowed
            for batch in batches:
                if not self._closed and self._totals.stopped is None:
                    identity.fetched(self._offer(batch, self._next_ids(queue, batch)), batch)
                    self._capture.attach()
                yield batch
                self._capture.detach()
            finished = True
        finally:
            identity.pass_ended(finished)
            self._resume_capturing()

    def _next_ids(self, queue: IdQueue, batch: Any) -> Tensor:
        def size() -> int:
            with self._sandbox.isolated():
                return self._engine.batch(batch, "The training batch").size

        return queue.pop(size)

    def _offer(self, batch: Any, ids: Tensor) -> Any:
        needed = int(ids.max()) + 1
        if self._num_samples is not None and needed > self._num_samples:
            raise LPKError(f"Sample id {needed - 1} is out of range for a training set of {self._num_samples} samples.")
        if needed > self._totals.samples:
            self._reserve(needed)
        self._follow_parameters()
        offer = self._passes.offer(batch, ids)
        if self._recording is not None and offer.fault is None:
            self._recording.begin(offer.batch, self._snapshots.weights, self._snapshots.buffers)
        return offer

    def _follow_parameters(self) -> None:
        """Parameters may be unfrozen, or added to the optimizer, in mid-run."""
        tracked = self._sandbox.parameters
        self._snapshots.resume()
        if (device := next(iter(tracked.values())).device) != self._sandbox.device:
            raise LPKError(
                f"The model moved from {self._sandbox.device} to {device}; move it before making the Tracker."
            )
        known = set(map(id, tracked.values()))
        if any(p.requires_grad and id(p) not in known for g in self._optimizer.param_groups for p in g["params"]):
            found = optimized_parameters(self._sandbox.model, self._optimizer)
            self._join({name: parameter for name, parameter in found.items() if id(parameter) not in known})

    def _join(self, parameters: dict[str, Tensor]) -> None:
        self._settle()
        self._sandbox.parameters |= parameters
        self._snapshots.join(parameters)
        self._engine.reset()
        self._passes.forget_plans()

    def _read_gradient(self) -> None:
        self._capture.detach()
        if self._capture.unwrapped:
            raise LPKError(
                "The model is trained through a DistributedDataParallel or DataParallel wrapper that the Tracker was "
                "not given. Pass the DistributedDataParallel wrapper as the model."
            )
        if self._totals.stopped is None:
            with unobserved(), torch.no_grad():
                reading = self._reader.read()
            if reading is not None and not self._passes.offers:
                if not all(grad.isfinite().all() for grad in reading.gradient.values()):
                    self._stop(_NOT_FINITE)
                    return
                raise LPKError(
                    "optimizer.step() was called, but lpk saw no batch go through the model and loss.backward() since "
                    "the last step. Iterate over tracker.watch(loader), or call tracker.observe(batch, ids) before the "
                    "forward pass. A pass inside torch.compile cannot be seen; run it uncompiled."
                )
            self._reading = reading

    def _finish_step(self) -> None:
        reading, self._reading = self._reading, None
        try:
            if reading is not None:
                with unobserved(), torch.no_grad(), full_precision(self._sandbox.device):
                    self._book(reading)
        except NotFinite:
            self._stop(_NOT_FINITE)
        except OSError as error:
            self._stop(f"the disk failed ({error.strerror}). Pass a spill_dir with more room.")
        except BaseException as error:  # an interrupt, too, can leave the step half booked
            self._stop(f"tracking was cut short by {type(error).__name__}.")
            raise
        finally:
            for offer in self._passes.offers:
                offer.stepped = True
            self._passes.clear()
            self._capture.forget_graphs()
            self._capture.identity.stepped()
            self._resume_capturing()

    def _book(self, reading: Reading) -> None:
        (step, delta), notes = self._steps.make(reading), []
        if self._ledger is not None:
            with self._sandbox.isolated():
                notes = self._ledger.add(step, self._passes.shares, delta)
        if "other_loss" in step.summary.notes and "other_loss" not in self._totals.notes:
            warnings.warn(
                "The loop trains another loss than loss_fn. That is fine for label smoothing and the like, but if the "
                "loop reorders the rows of a batch, samples are being confused: call tracker.observe(batch, ids).",
                stacklevel=2,
            )
        self._totals.add(step.summary, notes)
        if self._recording is not None:
            self._recording.add(step, self._passes.shares, self._totals.samples)

    def _stop(self, reason: str) -> None:
        """Training goes on, untracked."""
        self._totals.stopped = f"At step {self._totals.steps + 1}, {reason}"
        self._stop_capturing()
        if self._recording is not None:
            self._recording.stop(self._totals.stopped)
        warnings.warn(f"lpk stopped tracking. {self._totals.stopped}", stacklevel=2)

    def _stop_capturing(self) -> None:
        self._capture.detach()
        self._capture.forget_graphs()
        self._passes.clear()

    def _resume_capturing(self) -> None:
        if not self._closed and self._totals.stopped is None and (self._capture.identity or self._passes.offers):
            self._capture.attach()
        else:
            self._capture.detach()

    def _settle(self) -> None:
        if self._ledger is not None and self._ledger.kernel is not None and self._ledger.kernel.owes:
            with self._sandbox.isolated():
                self._ledger.settle()

    def _progress(self) -> dict[str, float]:
        """Figures for a logger, without the sweep that `result()` may need."""
        samples, figures = max(1, self._totals.samples), {}
        complexity = float(self._totals.rows[: self._totals.steps, 1].sum()) / math.sqrt(samples)
        figures["bound"] = 2 * complexity + confidence_term(0.01, samples)
        if self._ledger is not None:
            books = self._ledger.books
            figures["residual"] = float((books.current - books.predicted).norm())
            figures["relative_error"] = figures["residual"] / (
                float((books.current - books.initial).norm()) or math.inf
            )
        return figures


def _require_usable(probes: Any, probe_groups: Any, num_samples: int | None, penalty: Penalty | None) -> None:
    if isinstance(probes, str) and probes != "train":
        raise LPKError(f'probes={probes!r} is not known; pass a batch, a DataLoader, "train" or None.')
    if probes is None and probe_groups is not None:
        raise LPKError("probe_groups was given without probes; pass the probes too.")
    if num_samples is not None:
        require_count("num_samples", num_samples)
    if penalty is not None and not callable(penalty):
        raise LPKError(f"penalty is a {type(penalty).__name__}; it must be a function of the model.")
