"""mmengine's Runner with its own `sync_bn` flag, an EMA, validation and a resume."""

import os

import torch
import witness
from mmengine.config import Config
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, METRICS, MODELS
from mmengine.runner import Runner
from timm.layers import BatchNormAct2d
from torch import nn


@MODELS.register_module()
class Classifier(BaseModel):
    def __init__(self):
        super().__init__(init_cfg={"type": "Constant", "layer": ["SyncBatchNorm", "BatchNorm2d"], "val": 0.5})
        self.net = nn.Sequential(
            *(nn.Conv2d(3, 4, 3), nn.SyncBatchNorm(4), nn.ReLU()),
            *(nn.Conv2d(4, 4, 3), BatchNormAct2d(4)),
            *(nn.Conv2d(4, 2, 3), nn.BatchNorm2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        )

    def forward(self, images, labels, mode):
        scores = self.net(images)
        if mode == "loss":
            return {"loss": nn.functional.cross_entropy(scores, labels)}
        return (scores.argmax(1) == labels).tolist()


@DATASETS.register_module()
class Images(torch.utils.data.TensorDataset):
    def __init__(self):
        super().__init__(torch.randn(8, 3, 8, 8) + torch.arange(8.0).view(8, 1, 1, 1), torch.arange(8) % 2)


@METRICS.register_module()
class Accuracy(BaseMetric):
    default_prefix = "images"

    def process(self, batch, right):
        self.results += right

    def compute_metrics(self, results):
        return {"accuracy": sum(results) / len(results)}


def train(epochs, resume):
    loader = {
        "dataset": {"type": "Images"},
        "sampler": {"type": "DefaultSampler"},
        "collate_fn": {"type": "default_collate"},
        "batch_size": 2,
    }
    config = {
        "model": {"type": "Classifier"},
        "work_dir": "run",
        "experiment_name": f"until{epochs}",
        "launcher": "pytorch",
        "sync_bn": "torch",
        "resume": resume,
        "randomness": {"seed": 0},
        "train_dataloader": loader,
        "train_cfg": {"by_epoch": True, "max_epochs": epochs},
        "optim_wrapper": {"optimizer": {"type": "SGD", "lr": 0.01}},
        "val_dataloader": loader,
        "val_cfg": {},
        "val_evaluator": {"type": "Accuracy"},
        "custom_hooks": [{"type": "EMAHook"}],
        "log_level": "WARNING",
    }
    return Runner.from_cfg(Config(config)).train().module.net


os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # or mmengine cannot read its own checkpoints
witness.watch(lambda images, labels, mode: images, lambda model: model.net)
net = train(1, resume=False)
for layer in net[1], net[6]:
    torch.testing.assert_close(layer.weight, torch.full_like(layer.weight, 0.5), atol=0.1, rtol=0)
assert net[4](torch.randn(2, 4, 3, 3)).min() == 0  # mmengine's converter would have dropped the ReLU
assert train(2, resume=True)[6].num_batches_tracked == 4
