"""Trains under DDP with the model as a CUDA graph. Run it with: syncnorm launch -n 2 examples/graphs.py

It needs a GPU for each rank. Without GPUs it trains the same way, less the graph.
"""

import torch
from torch import nn

import syncnorm

world = syncnorm.init(transport="torch")  # a graph can hold NCCL's allreduce, but not MPI's
torch.manual_seed(0)
network = nn.Sequential(
    nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Flatten(), nn.Linear(8 * 6 * 6, 2)
)
network = syncnorm.convert(network, fuse=True).to(world.device)
torch.manual_seed(world.rank)  # each rank has images of its own


def next_batch() -> tuple[torch.Tensor, torch.Tensor]:
    """A graph takes one shape, so a real loader needs `drop_last=True`."""
    labels = torch.randint(2, (2,), device=world.device)
    return torch.randn(2, 3, 8, 8, device=world.device) + labels.view(-1, 1, 1, 1), labels


if world.device.type == "cuda":
    # Every rank captures, and does so before DDP wraps the model.
    torch.cuda.make_graphed_callables(network, (next_batch()[0],))
model = nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _ in range(50):
    images, labels = next_batch()
    loss = nn.functional.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

mean = network[1].running_mean[0]
print(f"rank {world.rank} of {world.size}: loss {loss.item():.4f}, running mean {mean:.8f}")
