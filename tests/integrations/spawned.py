"""A Lightning program under ddp_spawn, for test_lightning.py. Its parts have to be importable by the workers."""

import multiprocessing

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

from lpk.integrations.lightning import LPKCallback
from lpk.losses import cross_entropy
from tests.integrations import classifier


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = classifier.network()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, _):
        return cross_entropy(self, batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def main():
    """The workers come from a fork server. They get the callback pickled all the same, and share one import."""
    start = torch.multiprocessing.start_processes
    torch.multiprocessing.start_processes = lambda *args, **how: start(*args, **how | {"start_method": "forkserver"})
    multiprocessing.set_forkserver_preload([__name__, "torch._dynamo"])
    (train, probes), quiet = classifier.data(), {"logger": False, "enable_checkpointing": False}
    trainer = pl.Trainer(
        accelerator="cpu",
        strategy="ddp_spawn",
        devices=2,
        max_epochs=1,
        callbacks=[tracking := LPKCallback(cross_entropy, probes)],
        **quiet,
    )
    trainer.fit(module := Module(), DataLoader(TensorDataset(*train), 2))
    run = tracking.result()
    torch.testing.assert_close(run.final_loss.float(), cross_entropy(module, probes).float())
    assert run.times_seen.sum() == 12 and run.verify().passed, run
