"""Batch norm over every rank's images. Run it with: syncnorm launch -n 2 examples/minimal.py"""

import torch
from torch import nn

import syncnorm

world = syncnorm.init()
network = nn.Sequential(
    nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 6 * 6, 2)
)
network = syncnorm.convert(network).to(world.device)
model = nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

torch.manual_seed(world.rank)  # each rank has images of its own
for _ in range(20):
    labels = torch.randint(2, (2,), device=world.device)
    images = torch.randn(2, 3, 8, 8, device=world.device) + labels.view(-1, 1, 1, 1)
    loss = nn.functional.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

# The losses differ. The statistics are the same on every rank.
mean = network[1].running_mean[0]
print(f"rank {world.rank} of {world.size}: loss {loss.item():.4f}, running mean {mean:.8f}")
