"""Track a Lightning program: the callback is the only change to it."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from training_loop import digits, epochs, loss_fn, network

from lpk.integrations.lightning import LPKCallback


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


if __name__ == "__main__":
    train, probes = digits()
    callback = LPKCallback(loss_fn, probes)
    trainer = pl.Trainer(
        max_epochs=epochs(__doc__),
        gradient_clip_val=1.0,
        callbacks=[callback],
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Classifier(), DataLoader(train, batch_size=64, shuffle=True))
    print(callback.result())
