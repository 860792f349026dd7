"""Written for torchrun, with no `syncnorm.init`. Checks itself against one process on the whole batch."""

import copy
import json
import os

import psutil
import torch
import torch.distributed as dist
from torch import nn

import syncnorm

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.manual_seed(0)
whole = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 2, 1)).double()
images = torch.randn(3, size, 2, 3, 5, 5, dtype=torch.float64) + torch.arange(size).view(-1, 1, 1, 1, 1)
network = syncnorm.convert(copy.deepcopy(whole))
copy.deepcopy(network)(images[0, 0])  # as shape inference would

dist.init_process_group("gloo")
for model, batches in (
    (nn.parallel.DistributedDataParallel(network), images[:, rank]),
    (whole, images.flatten(1, 2)),
):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
torch.testing.assert_close(network.state_dict(), whole.state_dict(), rtol=0, atol=1e-12)
names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_PORT")
seen = {name: int(os.environ[name]) for name in names} | {"transport": syncnorm.comm.resolve(None).transport}
listening = {s.laddr for s in psutil.Process().net_connections() if s.status == psutil.CONN_LISTEN}
inherited = {s.laddr for s in psutil.Process().parent().net_connections()}  # from mpiexec
seen["listening"] = sorted({ip for ip, port in listening - inherited if port != seen["MASTER_PORT"]})
del model
dist.destroy_process_group()
if rank == 0:
    network(images[0, 0])  # as a FLOP count would
os.write(1, f"SEEN {json.dumps(seen)}\n".encode())
