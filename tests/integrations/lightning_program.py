"""The classifier as a Lightning program, under either import name, and a callback that tracks it."""

import importlib

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from lpk.integrations.lightning import LPKCallback
from tests.integrations import classifier


def loss_fn(module, batch):
    return F.cross_entropy(module.net(batch[0]), batch[1], reduction="none")


def schedule(step):
    return 0.9**step


def program(name="lightning.pytorch", shuffle=True):
    pl = importlib.import_module(name)
    train, probes = classifier.data()

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.windows = classifier.network(), {}

        def training_step(self, batch, _):
            self.windows.setdefault(self.global_step, []).append(classifier.ids_in(batch[0]))
            logits = self.net[2](self.net[1](self.net[0](batch[0])))
            return {"loss": F.cross_entropy(logits, batch[1]), "logits": logits}

        def validation_step(self, batch, _):
            self.log("validation", loss_fn(self, batch).mean())

        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches  # this makes the loader early
            optimizer = classifier.optimizer(self.parameters())
            return [optimizer], [
                {"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, schedule), "interval": "step"}
            ]

    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(TensorDataset(*train), 4, shuffle=shuffle)

        def val_dataloader(self):
            return DataLoader(TensorDataset(*probes), 2)

    def trainer(*callbacks, **options):
        quiet = {
            "logger": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "enable_checkpointing": False,
        }
        return pl.Trainer(callbacks=list(callbacks), **{"max_epochs": 3, "accelerator": "cpu", **quiet, **options})

    return pl, Module, Data(), trainer


def callback(**options):
    return LPKCallback(loss_fn, classifier.data()[1], **{"quadrature": "trapezoid", **options})
