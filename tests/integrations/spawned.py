"""A Lightning program under ddp_spawn, for test_lightning.py. Its parts have to be importable by the workers."""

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


if __name__ == "__main__":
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
    print(int(run.times_seen.sum()), "passed" if run.verify() else "FAILED")
