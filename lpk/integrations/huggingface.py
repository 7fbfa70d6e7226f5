"""Tracking a Hugging Face `transformers.Trainer`."""

import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lpk._data.batches import LossFn
from lpk._data.loaders import LoaderListener
from lpk._errors import LPKError, MissingExtra
from lpk._run.run import Run
from lpk._storage import files
from lpk._torch.patches import replaced
from lpk._tracking.trainer_run import TrainerRun, warn_not_saved
from lpk._tracking.unwrapping import refuse_sharding
from lpk._tracking.waiting_files import WaitingFiles
from lpk.losses import causal_lm


def _require_version_5() -> None:
    version = getattr(sys.modules.get("transformers"), "__version__", "5")
    if int(version.partition(".")[0]) < 5:
        raise MissingExtra(f"lpk needs transformers 5.0 or later, and this is {version}: pip install -U transformers")


try:
    import accelerate  # noqa: F401  (the Trainer cannot run without it)
    import transformers.trainer
    from transformers import Trainer, TrainerCallback
    from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint
except ImportError as error:
    _require_version_5()
    raise MissingExtra("Tracking a Trainer needs two packages: pip install transformers accelerate") from error

__all__ = ["track"]

_STATE_FILE = "lpk_state.safetensors"
_WAITING_FOLDER = "lpk_waiting"
_WRAPPED = ("train", "get_train_dataloader", "get_batch_samples", "training_step", "log")


def track(
    trainer: Any, loss_fn: LossFn, probes: Any = None, *, exact_checkpoints: bool = True, **options: Any
) -> "_Tracking":
    """Track each later `trainer.train()`. Returns an object whose `result()` is the latest one's `Run`.

    `loss_fn` gets the model and a batch as the Trainer's collator makes it. Probes that are a data set or a list of
    samples, such as `trainer.eval_dataset`, go through that collator and the Trainer's filter of columns. The options
    are `Tracker`'s, and `exact_checkpoints` is the `exact` of its `state_dict`. Beside the loss it logs "lpk/bound"
    and, with probes, "lpk/residual" and "lpk/relative_error".
    """
    _require_version_5()
    if not isinstance(trainer, Trainer):
        raise LPKError(f"trainer is a {type(trainer).__name__}; it must be a transformers.Trainer.")
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        raise refuse_sharding("FSDP" if trainer.is_fsdp_enabled else "DeepSpeed")
    if trainer.args.world_size > 1 and trainer.accelerator.dispatch_batches:
        raise LPKError("With dispatch_batches, a rank cannot know its samples' ids; turn it off.")
    joins_samples = (
        getattr(trainer.data_collator, "padding_free", False) and trainer.args.per_device_train_batch_size > 1
    )
    if joins_samples and loss_fn is causal_lm:
        raise LPKError(
            "With padding_free, a batch's samples are joined in one row, and causal_lm gives one loss for each row. "
            "Turn it off, use batches of 1 and accumulate them, or pass a loss_fn that gives one loss for each sample."
        )
    return _Tracking(trainer, TrainerRun(loss_fn, probes, options, exact_checkpoints))


class _Tracking(TrainerCallback):
    """The callback that tracks a Trainer. No event is given the batch or the loader, so it also wraps some methods."""

    def __init__(self, trainer: Any, fit: TrainerRun) -> None:
        self._trainer, self._fit = trainer, fit
        self._checkpoint: str | None = None
        self._training = False
        for name in _WRAPPED:  # `self._log(trainer.log, ...)` stands in for `trainer.log(...)`, and so on
            setattr(trainer, name, partial(getattr(self, f"_{name}"), getattr(trainer, name)))
        trainer.add_callback(self)
        fit.load_probes = self._load_probes

    def result(self) -> Run:
        """The latest `train()` as a Run. While that is running on several ranks, all of them must call this."""
        return self._fit.result()

    def _train(self, train: Callable[..., Any], resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        latest = resume_from_checkpoint is True and Path(self._trainer.args.output_dir).is_dir()
        self._checkpoint = get_last_checkpoint(self._trainer.args.output_dir) if latest else resume_from_checkpoint
        self._training = True
        try:
            with self._hearing_of_resumed_loader() if self._checkpoint else nullcontext():
                return train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._training = False
            self._fit.end(completed=False)

    def _get_train_dataloader(self, get: Callable[[], Any]) -> Any:
        loader = get()
        if self._training:
            self._fit.listen(loader)
        return loader

    def _load_probes(self, training: LoaderListener, samples: Any) -> Any:
        """The Trainer filters a `datasets.Dataset` before its loader gets it, and other samples inside the collator."""
        loader = training.loader
        if loader.collate_fn is not self._trainer.data_collator or loader.dataset is self._trainer.train_dataset:
            return training.collating(samples)
        # Its loader may be sorted, cut short or divided among ranks, so only what it has filtered is taken.
        filtered = self._trainer.get_test_dataloader(list(samples) if isinstance(samples, IterableDataset) else samples)
        return DataLoader(filtered.dataset, loader.batch_size or 64, collate_fn=filtered.collate_fn)

    def _hearing_of_resumed_loader(self) -> AbstractContextManager[None]:
        """A block in which the loader for the rest of an epoch is listened to. Older Trainers have no method for it."""
        owner, name = self._trainer, "get_resumed_dataloader"
        if not hasattr(owner, name):
            owner, name = transformers.trainer, "skip_first_batches"
        return replaced(owner, name, partial(self._get_resumed_dataloader, getattr(owner, name)))

    def _get_resumed_dataloader(self, get: Callable[..., Any], dataloader: Any, num_batches: int) -> Any:
        if self._fit.is_streamed:
            raise LPKError("A stream's samples are numbered as they arrive, so it can be resumed only between epochs.")
        self._fit.listen_also(loader := get(dataloader, num_batches))
        return loader

    def _get_batch_samples(self, get: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        found = get(*args, **kwargs)
        self._fit.fetched(found[0])
        return found

    def _training_step(self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._fit.observe(inputs)
        return step(model, inputs, *args, **kwargs)

    def _log(self, log: Callable[..., Any], logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Add lpk's figures to the logs. A callback would come too late for the loggers that were added before it."""
        if self._training and not logs.keys().isdisjoint(("loss", "train_loss")):
            logs.update(self._fit.figures())
        return log(logs, *args, **kwargs)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        saved, waiting = None, None
        if self._checkpoint and (path := Path(self._checkpoint, _STATE_FILE)).exists():
            saved = files.read(path, "tracker state", as_plain=True)
            waiting = WaitingFiles(path.parent / _WAITING_FOLDER)
        elif self._checkpoint:
            warnings.warn(f"{self._checkpoint} was not tracked, so the run covers only later steps.", stacklevel=2)
        steps = state.max_steps - state.global_step
        self._fit.begin(self._trainer.model_wrapped, self._trainer.optimizer, steps, saved, waiting)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._fit.batch_ended()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        folder = Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        waiting = WaitingFiles(folder / _WAITING_FOLDER)
        try:
            with waiting.replacing(args.process_index):
                if (saved := self._fit.state(waiting)) and args.should_save and folder.is_dir():
                    files.write(folder / _STATE_FILE, "tracker state", saved)
        except Exception as error:
            warn_not_saved(error)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._fit.end(completed=True)
