"""The tracker that users wrap their loop in."""

import warnings
from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lpk._data.batches import LossFn
from lpk._data.loaders import FetchedBatch, LoaderListener, as_ids
from lpk._errors import LPKError, require_choice, require_count
from lpk._gradients.engine import Engine
from lpk._interrupts import interruptible
from lpk._isolation.model import TrackedModel
from lpk._isolation.own_work import own_work
from lpk._isolation.sandbox import Sandbox
from lpk._memory import Budget, format_bytes, require_memory
from lpk._optimizers.reader import OptimizerReader, Penalty
from lpk._optimizers.wrappers import has_wrapper
from lpk._path.accountant import Accountant
from lpk._path.ledger.split import Parts, checked_patterns
from lpk._path.options import LedgerOptions
from lpk._path.result import RunOrigin
from lpk._path.spill import SpillList
from lpk._recording.writer import RecordingWriter
from lpk._run.run import Run
from lpk._samples.cutting import blaming_loss_fn, counted_losses, guessed
from lpk._samples.loading import needs_collating
from lpk._storage.files import PathLike
from lpk._storage.fingerprint import weights_fingerprint
from lpk._tracking import tracker_state
from lpk._tracking.batches.announcer import Announcer
from lpk._tracking.batches.watched_loader import WatchedLoader
from lpk._tracking.capture.accumulation import Accumulation
from lpk._tracking.loop import TrackedLoop
from lpk._tracking.model_changes import ModelWatcher
from lpk._tracking.recording.batch_recorder import BatchRecorder
from lpk._tracking.recording.recorder import Recorder
from lpk._tracking.unwrapping import optimized_parameters, unwrap
from lpk._tracking.waiting_files import WaitingFiles, with_waiting_steps

# The disk left to a trainer beside the model's size, in copies of the trained weights. A checkpoint has about 7.
_SPARE_COPIES = 16
_LARGE_STATE_BYTES = 64 * 2**20
_LARGE_STATE = (
    "lpk's state has about {} of steps that wait for the momentum sweep. Every checkpoint holds its own copy, "
    "and later ones can be larger. To leave those steps out, use state_dict(exact=False), or "
    "exact_checkpoints=False with a trainer."
)


class Tracker:
    """Accounts for a training run: how much each training sample moved the loss of each probe.

    It attaches at construction; `close()` or leaving a `with` block detaches it. Training is not changed.

    Args:
        model: The model, on its final device; under DistributedDataParallel, the wrapper.
        optimizer: Its optimizer, or several on disjoint parameters. With probes or `record` each needs an update rule.
        loss_fn: `loss_fn(model, batch)` gives one loss per sample.
        probes: A batch, a DataLoader, a Dataset or list of samples, or "train" for the watched dataset. None keeps
            only what the bound and `self_influence` need.
        probe_groups: An integer for each probe. Each group becomes one row, its mean loss, in increasing order.
        parts: Patterns of parameter names for each of `run.parts`, in place of "output" and "rest".
        tokens: Whether to split each sample's contributions by position, for `run.tokens`.
        quadrature: "adaptive", "trapezoid" or "left".
        rtol: The relative error that `verify()` will accept.
        kernel: "none", "final" or "history".
        num_samples: The size of the training set, where no dataset gives it.
        penalty: `penalty(model)` gives a regularizer that the loop adds to the loss.
        record: A folder to record the run in, for `lpk.replay`.
        record_as: "shares" records all that a replay books. "batches" records what it takes to run the steps again,
            which is far less, and serves `lpk.removal` too.
        if_recorded: What to do if `record` holds a recording: "refuse", "overwrite", or "resume" from the state
            that `load_state_dict` is about to get.
        memory_budget: Bytes for all that lpk works on and keeps between steps; 1 GiB by default.
        spill_dir: Where what exceeds the budget goes; by default the system's folder for temporary files.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        loss_fn: LossFn,
        probes: Any = None,
        *,
        probe_groups: Any = None,
        parts: Parts | None = None,
        tokens: bool = False,
        quadrature: str = "adaptive",
        rtol: float = 1e-2,
        kernel: str = "final",
        num_samples: int | None = None,
        penalty: Penalty | None = None,
        record: PathLike | None = None,
        record_as: str = "shares",
        if_recorded: str = "refuse",
        memory_budget: int | None = None,
        spill_dir: PathLike | None = None,
    ) -> None:
        options = LedgerOptions.checked(quadrature, rtol, kernel, spill_dir)
        has_probes_or_will = probes is not None or record is not None
        module, self._optimizers, self._ranks = unwrap(model, optimizer, needs_rule=has_probes_or_will)
        require_choice("record_as", record_as, ("shares", "batches"))
        if record_as == "batches" and record is None:
            raise LPKError('record_as="batches" was given without record; pass a folder to record in.')
        _require_usable(probes, {"probe_groups": probe_groups, "parts": parts}, num_samples, penalty)
        self._model = TrackedModel.of(module, optimized_parameters(module, self._optimizers))
        options = replace(options, parts=checked_patterns(parts, self._model), tokens=bool(tokens))
        self._engine = engine = Engine(Sandbox(self._model, loss_fn), Budget.of(memory_budget))
        method = "+".join(type(own).__name__ for own in self._optimizers)
        if tokens:
            _require_tokens(module, has_probes_or_will)
        reader = OptimizerReader(self._model, self._optimizers, penalty, needs_rule=has_probes_or_will)
        self._settings = {
            "quadrature": quadrature,
            "rtol": options.rtol,
            "kernel": kernel,
            "probes": probes is not None,
            "optimizer": method,
            "ranks": self._ranks.size,
            "parts": options.parts,
            "tokens": options.tokens,
        }
        self._num_samples, self._probe_groups, self._dataset = num_samples, probe_groups, None
        self._warned_of_size = False
        self._state_for_later: Mapping[str, Any] | None = None
        self._files_to_resume_from: WaitingFiles | None = None
        # Samples wait for a watched loader, whose collate_fn makes batches of them.
        self._probe_samples = probes if needs_collating(engine.sandbox, probes) else None

        with own_work(self._model.device):
            of_batches, ranks = record_as == "batches", self._ranks
            watcher = ModelWatcher(self._model, has_probes_or_will, ranks, has_wrapper(optimizer, self._optimizers))
            origin = RunOrigin(method, weights_fingerprint(module), self._model.epsilon())
            self._accountant = accountant = Accountant(
                engine, origin, watcher.snapshot(), options, ranks, checks_updates=reader.may_stray or of_batches
            )
            if probes is not None and not isinstance(probes, str) and self._probe_samples is None:
                self._add_probes(probes)
            if num_samples is not None:
                accountant.reserve(num_samples)
            self._recording, recorder = None, None
            if record is not None:
                self._recording = writer = RecordingWriter(
                    Path(record), record_as, if_recorded, engine.sandbox, origin, options.tokens, ranks
                )
                recorder = Recorder(writer, accountant, self._model)
                if of_batches:
                    recorder = BatchRecorder(writer, accountant, engine.sandbox, reader, ranks)
        lists = [SpillList.empty(engine.budget.shares, options.spill_dir, self._model.device) for _ in range(2)]
        batches = Accumulation(lists[0], lists[1] if tokens else None, () if of_batches else None)
        self._loop = TrackedLoop(engine, model, reader, watcher, accountant, recorder, batches, ranks)
        self._announcer = Announcer(self._loop)

    def watch(self, loader: DataLoader[Any]) -> WatchedLoader:
        """The loader's own batches in its own order, with each sample's index in `loader.dataset` noted."""
        self._adopt(LoaderListener(loader))
        return WatchedLoader(loader, self._announcer, self._identify)

    def observe(self, batch: Any, ids: Any) -> None:
        """Name the samples of the next training pass: `batch` as `loss_fn` takes it, and an integer id for each."""
        if self._loop.closed:
            raise LPKError("This tracker is closed; make a new one to go on tracking.")
        self._require_probes()
        if self._loop.is_tracking:
            self._announcer.observe(self._in_range(FetchedBatch(batch, as_ids(ids))))

    def result(self) -> Run:
        """All steps so far. Under DistributedDataParallel every rank must call it, and gets the whole run."""
        self._require_probes()
        self._loop.settle()
        with own_work(self._model.device), interruptible():
            return self._accountant.result(*["changed_afterwards"] * self._loop.model_has_changed())

    def parameter_paths(self) -> dict[str, str]:
        """How each tracked parameter's shares have been got: "fast", "general", or "unused" if it has had none."""
        return {name: self._loop.paths.get(name, "unused") for name in self._model.parameters}

    def state_dict(self, exact: bool = True) -> dict[str, Any]:
        """The completed steps, as plain values and tensors. Under DistributedDataParallel every rank must call it.

        With `exact=False` it leaves out the steps that wait for the momentum sweep. They are credited for their effect
        so far, and a run that resumes from it books their later effect as "earlier_momentum". This run loses nothing.
        """
        return self._state(exact)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`. Restore the model and the optimizer too, before or after."""
        with own_work(self._model.device):
            own = tracker_state.unpacked(state, self._settings, self._ranks.rank)
            if not self._awaits_probes:
                self._restore(own)
            self._state_for_later = dict(state) if self._awaits_probes else None

    def close(self) -> None:
        """Detach. `result()` and `state_dict()` keep working."""
        self._loop.close()

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    @property
    def _awaits_probes(self) -> bool:
        """Whether the probes are yet to come with the first `watch`, as "train" and samples to collate do."""
        return bool(self._settings["probes"]) and not self._accountant.has_probes

    def _require_probes(self) -> None:
        if self._awaits_probes and self._probe_samples is None:
            raise LPKError('probes="train" has no samples until tracker.watch(loader) is called; or pass the samples.')
        if self._awaits_probes:
            self._add_probes(self._probe_samples)

    def _add_probes(self, probes: Any) -> None:
        with own_work(self._model.device):
            self._accountant.add_probes(probes, self._probe_groups)
            if self._state_for_later is not None:
                self.load_state_dict(self._state_for_later)

    def _state(self, exact: bool, files: WaitingFiles | None = None) -> dict[str, Any]:
        """The `state_dict`. With `files` it is for a checkpoint that is being saved, and stays within the budget."""
        if self._state_for_later is not None:
            return dict(self._state_for_later)
        self._loop.settle()
        accountant, ranks, mark = self._accountant, self._ranks, None
        size = sum(ranks.gather(accountant.waiting_bytes())) if exact else 0
        if size > _LARGE_STATE_BYTES and not self._warned_of_size:
            self._warned_of_size = True
            warnings.warn(_LARGE_STATE.format(format_bytes(size)), stacklevel=2)
        with own_work(self._model.device), interruptible():
            if files is not None and size > self._engine.budget.work:
                spare = sum(parameter.nbytes for parameter in self._model.module.parameters())
                spare += _SPARE_COPIES * sum(parameter.nbytes for parameter in self._model.parameters.values())
                exact, mark = False, files.write(accountant.waiting_values(), size + spare, ranks)
            accounts = accountant.state(exact, is_completed_later=mark is not None)
            own = {"accounts": accounts, "recording": self._recording and self._recording.bookmark(), "beside": mark}
            return tracker_state.packed(self._settings, own, ranks, copies=files is None)

    def _restore(self, own: dict[str, Any]) -> None:
        """Take over this rank's `own` part of a state. Nothing is changed unless all of it fits."""
        module, accounts = self._model.module, self._accountant.accounts_in(own["accounts"])
        known = dict(module.named_parameters()) | optimized_parameters(module, self._optimizers, frozen_too=True)
        for name, weight in accounts.snapshot.weights.items():
            if name not in known or known[name].shape != weight.shape:
                raise LPKError(
                    f"The state is of another model: it has a parameter {name} of shape {tuple(weight.shape)}."
                )
        if self._num_samples is not None and (samples := accounts.totals.samples) > self._num_samples:
            raise LPKError(f"The state has {samples} training samples, and this tracker {self._num_samples}.")
        if own["beside"] is not None:
            accounts = with_waiting_steps(accounts, own["beside"], self._files_to_resume_from, self._ranks)
        if self._loop.recorder is not None:
            self._loop.recorder.resume(own["recording"], accounts.totals.steps)
        self._loop.restart()
        self._accountant.restore(accounts, {name: known[name] for name in accounts.snapshot.weights})

    def _adopt(self, listener: LoaderListener) -> None:
        """Take a loader's dataset as the training set."""
        dataset, steps = listener.loader.dataset, listener.steps()
        size = len(dataset) if isinstance(dataset, Sized) and not listener.streamed else None
        if listener.streamed and self._ranks.size > 1:
            raise LPKError("Each rank would number its part of a stream from 0; give ids with tracker.observe instead.")
        if self._dataset is not None and dataset is not self._dataset:
            raise LPKError(
                "This tracker already watches another dataset, and sample ids are indices into one. Watch only the "
                "training loader; join several training sets with ConcatDataset."
            )
        if size is not None and self._num_samples not in (None, size):
            raise LPKError(f"num_samples is {self._num_samples}, but the watched dataset has {size}.")
        if self._awaits_probes:
            if size is not None and self._probe_groups is None and self._probe_samples is None:
                require_memory(16 * size**2, f'probes="train" on {size} samples', "Pass some of them as probes.")
            self._add_probes(listener.collating(dataset if self._probe_samples is None else self._probe_samples))
        if size is not None:
            with own_work(self._model.device):
                self._accountant.reserve(size, steps)
            self._num_samples = size
        self._dataset = dataset
        if self._recording is not None:
            self._recording.steps_expected = max(1, min(steps, self._recording.steps_in_run or steps))

    def _identify(self, listener: LoaderListener, batch: Any) -> FetchedBatch | None:
        """The `batch` that the listener's loader has just yielded, with its ids. None if there is nothing to track."""

        def size() -> int:
            guess = guessed(batch, "The training batch")
            with blaming_loss_fn("a training batch"):
                return len(self._engine.sandbox.run(lambda model: counted_losses(model, guess)))

        if not self._loop.is_tracking:
            return None
        with own_work(self._model.device):
            fetched = listener.identify(batch, size)
        return fetched and self._in_range(fetched)

    def _in_range(self, fetched: FetchedBatch) -> FetchedBatch:
        if self._num_samples is not None and (largest := int(fetched.ids.max())) >= self._num_samples:
            raise LPKError(f"Sample id {largest} is out of range for a training set of {self._num_samples} samples.")
        return fetched


def _require_usable(probes: Any, for_probes: dict[str, Any], num_samples: int | None, penalty: Penalty | None) -> None:
    if isinstance(probes, str) and probes != "train":
        raise LPKError(f'probes={probes!r} is not known; pass a batch, a DataLoader, "train" or None.')
    if probes is None and (given := [name for name, option in for_probes.items() if option is not None]):
        raise LPKError(f"{given[0]} was given without probes; pass the probes too.")
    if num_samples is not None:
        require_count("num_samples", num_samples)
    if penalty is not None and not callable(penalty):
        raise LPKError(f"penalty is a {type(penalty).__name__}; it must be a function of the model.")


def _require_tokens(model: nn.Module, has_probes_or_will: bool) -> None:
    if not has_probes_or_will:
        raise LPKError("tokens=True was given without probes; pass the probes too, or record the run.")
    for module in model.modules():
        if isinstance(module, nn.Transformer) or getattr(getattr(module, "config", None), "is_encoder_decoder", False):
            raise LPKError(
                "An encoder-decoder model has two sequences for each sample, and tokens=True numbers the positions of "
                "one. Track it without tokens; parts= can tell the encoder's contributions from the decoder's."
            )
