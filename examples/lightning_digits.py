"""Synchronized batch norm in Lightning, on two CPU processes that Lightning or a launcher starts.

python examples/lightning_digits.py
syncnorm launch -n 2 examples/lightning_digits.py
"""

import argparse

import data
import lightning
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from syncnorm.lightning import SyncNorm


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Flatten(), nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, data.CLASSES)
        )

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return F.cross_entropy(self.net(images), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.05)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()

    lightning.seed_everything(0)
    train, test = data.load()
    model = Classifier()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        plugins=SyncNorm(fuse=True),  # in place of sync_batchnorm=True
        max_steps=options.steps,
        barebones=True,
    )
    trainer.fit(model, DataLoader(TensorDataset(*train), batch_size=4, shuffle=True))

    right = model.eval().net(test.images).argmax(1) == test.labels
    trainer.print(f"held-out accuracy: {right.float().mean():.1%}")


if __name__ == "__main__":
    main()
