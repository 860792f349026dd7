"""Calls what timm's train.py calls, in its order. That script is not part of the package."""

import argparse
import sys

import timm
import torch
import witness
from timm import utils
from timm.layers import BatchNormAct2d, convert_sync_batchnorm
from timm.models import resume_checkpoint
from timm.optim import create_optimizer_v2

witness.watch(lambda images: images)
args = argparse.Namespace(device="cpu", model="test_efficientnet")
device = utils.init_distributed_device(args)
utils.random_seed(0, args.rank)
model = timm.create_model(args.model, num_classes=3)
if "--sync-bn" in sys.argv:
    model = convert_sync_batchnorm(model)
optimizer = create_optimizer_v2(model, "sgd", lr=0.1)
ema = utils.ModelEmaV3(model, decay=0.5)
wrapped = torch.nn.parallel.DistributedDataParallel(model, device_ids=[device])
for step in range(3):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(
        wrapped(torch.randn(3, 3, 64, 64) + args.rank), torch.arange(3)
    ).backward()
    optimizer.step()
    ema.update(wrapped, step=step)
utils.distribute_bn(wrapped, args.world_size, reduce=True)

if utils.is_primary(args):
    saver = utils.CheckpointSaver(wrapped, optimizer, args, ema, checkpoint_dir=".", recovery_dir=".")
    saver.save_checkpoint(0, metric=1.0)
    plain = timm.create_model(args.model, num_classes=3).double().eval()
    images = torch.randn(2, 3, 64, 64, dtype=torch.float64)
    assert type(plain.bn1) is BatchNormAct2d
    assert resume_checkpoint(plain, "last.pth.tar") == 1
    torch.testing.assert_close(model.double().eval()(images), plain(images))
    timm.models.load_checkpoint(plain, "last.pth.tar", use_ema=True)
    torch.testing.assert_close(ema.double()(images), plain(images))
