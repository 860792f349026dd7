"""Lightning under the package name in the first argument, with its own flag or with the plugin."""

import importlib
import sys

import torch
import witness
from torch import nn

lightning = importlib.import_module(sys.argv[1])


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4))

    def training_step(self, images):
        return self.net(images).sin().mean()

    def validation_step(self, images):
        self.log("loss", self.training_step(images), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def synchronization():
    if "--plugin" not in sys.argv:
        return {"sync_batchnorm": True}
    from syncnorm.lightning import SyncNorm

    return {"plugins": SyncNorm(fuse=True)}


witness.watch(lambda images, *_: images, lambda model: model.net)
lightning.seed_everything(0)
loader = torch.utils.data.DataLoader(torch.randn(8, 3, 8, 8) + torch.arange(8.0).view(8, 1, 1, 1), 2)
for epochs, checkpoint in (1, None), (2, "last.ckpt"):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=epochs,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **synchronization(),
    )
    trainer.fit(model := Model(), loader, loader, ckpt_path=checkpoint)
    trainer.save_checkpoint("last.ckpt")
assert model.net[1].num_batches_tracked == 4
images = torch.randn(2, 3, 8, 8)
exported = torch.export.export(model.net.eval(), (images,)).module()
torch.testing.assert_close(exported(images), Model.load_from_checkpoint("last.ckpt").net.eval()(images))
