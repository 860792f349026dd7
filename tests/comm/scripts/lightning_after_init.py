"""`init`, and then Lightning starts the ranks: `python lightning_after_init.py STRATEGY`."""

import os
import sys

import lightning
import torch

import syncnorm

syncnorm.init("cpu")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.norm = syncnorm.SyncBatchNorm1d(1, momentum=None)

    def training_step(self, batch):
        return self.norm(batch + self.global_rank).square().sum()

    def on_train_end(self):
        os.write(1, f"SEEN [{self.norm.running_mean.item()}, {syncnorm.init('cpu').size}]\n".encode())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=sys.argv[1], max_epochs=1, **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.zeros(8, 1), batch_size=2))
