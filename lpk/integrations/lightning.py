"""Tracking a Lightning `Trainer`, under either import name."""

import functools
import importlib
import importlib.util
import inspect
import os
import tempfile
import uuid
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from lpk._class_names import class_names
from lpk._data.batches import LossFn
from lpk._errors import LPKError, MissingExtra
from lpk._run.run import Run, read_run
from lpk._tracking.trainer_run import TrainerRun
from lpk._tracking.unwrapping import refuse_sharding
from lpk._tracking.waiting_files import WaitingFiles

__all__ = ["LPKCallback"]

_BASES = tuple(
    importlib.import_module(module).Callback
    for module in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(module.partition(".")[0])
)
if not _BASES:
    raise MissingExtra("LPKCallback needs Lightning: pip install lightning")

_Callback: Any = type("_Callback", _BASES, {"__module__": __name__})
_SHARDING = {"FSDPStrategy": "FSDP", "ModelParallelStrategy": "Model parallelism", "DeepSpeedStrategy": "DeepSpeed"}
_TRUE_PRECISIONS = {"64-true": torch.float64, "16-true": torch.float16, "bf16-true": torch.bfloat16}
_SPAWNING = "_MultiProcessingLauncher"


def _remove_handover(handover: Path, owner: int) -> None:
    if os.getpid() == owner:
        handover.unlink(missing_ok=True)


def _beside(checkpoint: Any) -> WaitingFiles:
    return WaitingFiles(f"{os.path.expanduser(checkpoint)}.lpk", parents=True)


class _Around:
    """Stands in for a `method`, and calls `wrapper(method, ...)`.

    It has no `__dict__`. A module leads to its Trainer, and a twin that found the tracker there would take this for a
    hook on the model.
    """

    __slots__ = ("wrapper", "method")

    def __init__(self, wrapper: Callable[..., Any], method: Callable[..., Any]) -> None:
        self.wrapper, self.method = wrapper, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapper(self.method, *args, **kwargs)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Put `wrapper` around a method of `owner`, in place of any that is there from an earlier `fit`."""
    method = getattr(owner, name)
    setattr(owner, name, _Around(wrapper, method.method if isinstance(method, _Around) else method))


def _remove_checkpoint(remove: Callable[[Any], None], path: Any) -> None:
    remove(path)
    _beside(path).remove_all()


def _steps_left(trainer: Any) -> float:
    """Lightning's estimate is infinite or negative where it has none. Its `global_step` counts each optimizer's."""
    return trainer.estimated_stepping_batches - trainer.global_step // len(trainer.optimizers)


class LPKCallback(_Callback):
    """Tracks each `fit` of `Trainer(callbacks=[...])`. `loss_fn` gets the LightningModule; the options are `Tracker`'s.

    It logs "lpk/bound" and, with probes, "lpk/residual" and "lpk/relative_error". Its state is in the Trainer's
    checkpoints, as `Tracker.state_dict(exact=exact_checkpoints)` gives it. Waiting steps that are too large for that
    go in a folder beside the checkpoint, which has its name with ".lpk" added.
    """

    def __init__(self, loss_fn: LossFn, probes: Any = None, *, exact_checkpoints: bool = True, **options: Any) -> None:
        super().__init__()
        self._fit = TrainerRun(loss_fn, probes, options, exact_checkpoints)
        self._state: dict[str, Any] | None = None
        self._beside_checkpoint: WaitingFiles | None = None  # while one is being saved
        self._beside_loaded: WaitingFiles | None = None
        # Where a worker that was spawned or forked leaves the result for the process that made the callback.
        self._handover = Path(tempfile.gettempdir(), f"lpk-{uuid.uuid4().hex}.safetensors")
        self._owner, self._handed_over = os.getpid(), list[Run]()
        weakref.finalize(self, _remove_handover, self._handover, self._owner)

    def result(self) -> Run:
        """The latest `fit` as a Run. While that is running on several ranks, all of them must call this."""
        if os.getpid() == self._owner and self._handover.exists():
            self._handed_over = [read_run(self._handover)]
            self._handover.unlink()
        return self._handed_over[0] if self._handed_over else self._fit.result()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        strategy = trainer.strategy
        for kind in class_names(strategy) & _SHARDING.keys():
            raise refuse_sharding(_SHARDING[kind])
        if "dataloader_iter" in inspect.signature(pl_module.training_step).parameters:
            raise LPKError("A training_step that takes dataloader_iter hides its batches from lpk; take a batch.")
        self._state, self._handed_over = None, []
        _remove_handover(self._handover, self._owner)
        self._stop_intercepting(trainer)
        self._follow_checkpoints(trainer)
        process, convert = strategy.process_dataloader, trainer.precision_plugin.convert_input

        # This is the one place between the injection of a distributed sampler and the first pass over the loader.
        def process_dataloader(loader: Any) -> Any:
            loader = process(loader)
            if trainer.training:
                self._fit.listen(loader)
            return loader

        # And this is the first call after a batch is fetched.
        def convert_input(batch: Any) -> Any:
            if trainer.training:
                self._fit.fetched([batch])
            return convert(batch)

        strategy.process_dataloader, trainer.precision_plugin.convert_input = process_dataloader, convert_input

    def _follow_checkpoints(self, trainer: Any) -> None:
        """Learn each checkpoint's path, which no hook is told, and hear of its removal. This outlasts `fit`.

        Only the first rank calls the `CheckpointIO`, and each rank has steps to write, so saving is heard of earlier.
        """
        _wrap(trainer, "save_checkpoint", functools.partial(self._save_checkpoint, trainer))
        _wrap(trainer.strategy.checkpoint_io, "remove_checkpoint", _remove_checkpoint)

    def _save_checkpoint(
        self, trainer: Any, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._beside_checkpoint = waiting = _beside(filepath)
        lands_later = "AsyncCheckpointIO" in class_names(trainer.strategy.checkpoint_io)
        try:
            with waiting.replacing(trainer.global_rank, lands_later):
                save(filepath, *args, **kwargs)
        finally:
            self._beside_checkpoint = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.optimizers:
            raise LPKError("This module has no optimizer, so there are no steps for LPKCallback to follow.")
        if not isinstance(trainer.train_dataloader, DataLoader):
            raise LPKError("LPKCallback follows one training DataLoader; join several datasets with ConcatDataset.")
        steps, dtype = _steps_left(trainer), _TRUE_PRECISIONS.get(trainer.precision_plugin.precision)
        self._fit.begin(
            trainer.strategy.model, list(trainer.optimizers), steps, self._state, self._beside_loaded, dtype
        )
        self._state = None

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._fit.observe(batch)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._fit.batch_ended()
        pl_module.log_dict(self._fit.figures(), on_step=True, on_epoch=False, batch_size=1)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._fit.end(completed=True)
        is_spawned = os.getpid() != self._owner and _SPAWNING in class_names(trainer.strategy.launcher)
        if is_spawned and trainer.is_global_zero:
            try:
                self._fit.result().save(self._handover)
            except LPKError as error:
                warnings.warn(f"lpk could not hand its result over to the main process: {error}", stacklevel=2)
        for logger in trainer.loggers:
            logger.log_metrics(self._fit.figures(), trainer.global_step)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stop_intercepting(trainer)
        self._fit.end(completed=False)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        path = os.path.expanduser(trainer.ckpt_path)  # "last.ckpt" may be a link
        self._beside_loaded = _beside(os.path.realpath(path) if os.path.islink(path) else path)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        """A state that was loaded and never trained on, as by a job that had finished, needs its files again."""
        if self._state and self._beside_checkpoint is not None and self._beside_loaded is not None:
            self._beside_checkpoint.take_over(self._beside_loaded, trainer.global_rank)

    def state_dict(self) -> dict[str, Any]:
        return self._state or self._fit.state(self._beside_checkpoint)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep the state for the start of training, since the optimizer does not exist yet."""
        self._state = state_dict

    @staticmethod
    def _stop_intercepting(trainer: Any) -> None:
        vars(trainer.strategy).pop("process_dataloader", None)
        vars(trainer.precision_plugin).pop("convert_input", None)
