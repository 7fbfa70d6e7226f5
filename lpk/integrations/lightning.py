"""Tracking a Lightning `Trainer`, under either import name."""

import importlib
import importlib.util
import inspect
from typing import Any

from torch.utils.data import DataLoader

from lpk._errors import LPKError, MissingExtra
from lpk._gradients.batches import LossFn
from lpk._run.run import Run
from lpk._tracking.trainer_run import TrainerRun
from lpk._tracking.unwrapping import refuse_sharding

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


class LPKCallback(_Callback):
    """Add it to `Trainer(callbacks=[...])`. `loss_fn` gets the LightningModule, and the options are `Tracker`'s.

    It logs "lpk/bound" and, with probes, "lpk/residual" and "lpk/relative_error". Its state is in the Trainer's
    checkpoints.
    """

    def __init__(self, loss_fn: LossFn, probes: Any = None, **options: Any) -> None:
        super().__init__()
        self._fit = TrainerRun(loss_fn, probes, options)
        self._state: dict[str, Any] | None = None
        self._last_batch: int | None = None

    def result(self) -> Run:
        """The latest `fit`. While that is running on several ranks, all of them must call this."""
        return self._fit.result()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        strategy = trainer.strategy
        for kind in type(strategy).__mro__:
            if kind.__name__ in _SHARDING:
                raise refuse_sharding(_SHARDING[kind.__name__])
        if "dataloader_iter" in inspect.signature(pl_module.training_step).parameters:
            raise LPKError("A training_step that takes dataloader_iter hides its batches from lpk; take a batch.")
        self._state = None
        self._stop_intercepting(trainer)
        process = strategy.process_dataloader

        # This is the one place between the injection of a distributed sampler and the first pass over the loader.
        def process_dataloader(loader: Any) -> Any:
            loader = process(loader)
            if trainer.training:
                self._fit.listen(loader)
            return loader

        strategy.process_dataloader = process_dataloader

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if len(trainer.optimizers) != 1:
            raise LPKError(
                f"This module has {len(trainer.optimizers)} optimizers, and LPKCallback follows exactly one."
            )
        if not isinstance(trainer.train_dataloader, DataLoader):
            raise LPKError("LPKCallback follows one training DataLoader; join several datasets with ConcatDataset.")
        self._fit.begin(trainer.strategy.model, trainer.optimizers[0], self._state)
        self._state = self._last_batch = None

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._last_batch = -1
        if self._fit.queue is not None and self._fit.queue.streamed:
            self._fit.queue.restart()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        # Lightning passes over a batch that is None without calling any hook.
        self._fit.observe(batch, skipped=0 if self._last_batch is None else max(0, batch_idx - self._last_batch - 1))
        self._last_batch = batch_idx

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        pl_module.log_dict(self._figures(), on_step=True, on_epoch=False, batch_size=1)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._fit.end(completed=True)
        for logger in trainer.loggers:
            logger.log_metrics(self._figures(), trainer.global_step)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stop_intercepting(trainer)
        self._fit.end(completed=False)

    def state_dict(self) -> dict[str, Any]:
        return self._state or self._fit.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The optimizer does not exist yet, so the state waits for the start of training."""
        self._state = state_dict

    def _figures(self) -> dict[str, float]:
        assert self._fit.tracker is not None
        return {f"lpk/{name}": value for name, value in self._fit.tracker.progress().items()}

    @staticmethod
    def _stop_intercepting(trainer: Any) -> None:
        vars(trainer.strategy).pop("process_dataloader", None)
