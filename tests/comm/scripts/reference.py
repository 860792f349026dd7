"""Checks the layer against float64 PyTorch in each kind of group.

Given a transport and a path, it then makes that file and trains for ever.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import syncnorm
from syncnorm import comm
from syncnorm.comm import watchdog
from tests.support.reference import check, draw, make_layer

world = syncnorm.init("cpu")
first_local = world.rank - world.local_rank
MEMBERS = {
    None: range(world.size),
    "node": range(first_local, first_local + world.local_size),
    2: range(world.rank // 2 * 2, world.rank // 2 * 2 + 2),
}

torch.manual_seed(0)
for transport in "mpi", "torch":
    for spec, members in MEMBERS.items():
        shards = draw([(rank % 3 + (rank % 2), 5, 3, 3) for rank in range(world.size)])
        with comm.force(transport):
            layer = make_layer(5, process_group=spec)
            check(layer, [shards[rank] for rank in members], "cpu", members.index(world.rank))
dist.barrier()
os.write(1, f"MATCHED {world.rank} of {world.size}, with {world.local_size} on this node\n".encode())

if len(sys.argv) > 1:
    watchdog.STALL = 4
    syncnorm.init(timeout=8)
    with comm.force(sys.argv[1]):
        model = syncnorm.convert(torch.nn.ModuleDict({"norm": torch.nn.BatchNorm1d(4)}))["norm"]
        model(torch.randn(3, 4))
        time.sleep(1)  # for the lines above to cross the link
        Path(sys.argv[2]).touch()
        while True:
            model(torch.randn(3, 4)).sum().backward()
