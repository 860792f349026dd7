"""A script as written for torchrun."""

import os
import sys
import time

import torch
import torch.distributed as dist
import witness
from torch import nn

assert sys.argv[1:] == ["--fuse"]  # what follows the script is the script's
dist.init_process_group("gloo")
witness.watch(lambda images: images)
model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4))
model = nn.parallel.DistributedDataParallel(model)
for _ in range(3):
    time.sleep(0.5 * dist.get_rank())
    model(torch.randn(2, 3, 8, 8) + 3 * int(os.environ["RANK"])).sin().sum().backward()
dist.destroy_process_group()
sys.exit(0)
