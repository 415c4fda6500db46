"""A small network under Lightning, with validation on.

The arguments are the class of the progress bar, and the share of an epoch between validations.
"""

import sys

import lightning
import torch
from clock import Clock
from lightning.pytorch import callbacks
from torch.utils.data import DataLoader

clock = Clock()


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 512))

    def validation_step(self, batch):
        return (self.layers(batch) - batch).square().mean()

    def training_step(self, batch):
        loss = self.validation_step(batch)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def on_train_batch_end(self, *_):
        clock.step()

    def on_validation_end(self):
        clock.evaluation()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def batches(count):
    return DataLoader(torch.randn(count * 128, 512), batch_size=128)


torch.set_num_threads(1)
bar = getattr(callbacks, sys.argv[1])()
trainer = lightning.Trainer(max_epochs=3, val_check_interval=float(sys.argv[2]), accelerator="cpu", callbacks=[bar])
trainer.fit(Autoencoder(), batches(120), batches(80))
clock.save()
