"""100,000 exchanges on each transport, then what they have left behind."""

import gc
import json
import math
import os

import psutil
import torch

import syncnorm
from syncnorm import comm
from syncnorm.comm import watchdog

# After a pause, which a busy machine may cause, the watchdog takes megabytes to read torch's flight recorder.
watchdog.SETTLED = math.inf
world = syncnorm.init("cpu")


def usage():
    from mpi4py import MPI

    spare = MPI.COMM_SELF.Dup()  # handles are reused, so a new one shows how many are taken
    handle = spare.py2f()
    spare.Free()
    gc.collect()
    process = psutil.Process()
    memory = process.memory_info()
    own = memory.rss - memory.shared  # the kernel may drop a library's pages, which would hide a leak
    found = {"rss": own, "others": [process.num_fds(), process.num_threads(), handle]}
    MPI.COMM_WORLD.Barrier()  # a rank that went ahead would open or close the other's sockets
    return found


def run(transport, exchanges):
    with comm.force(transport):
        layers = [
            syncnorm.SyncBatchNorm1d(8, process_group=spec) for spec in (None, "node", world.size, None)
        ]
        model, x = torch.nn.Sequential(*layers), torch.randn(4, 8)
        for _ in range(exchanges // 8):
            model(x).sum().backward()


for transport in "mpi", "torch":
    run(transport, 6000)
    before = usage()
    run(transport, 100_000)
    os.write(1, f"SEEN {json.dumps([transport, before, usage()])}\n".encode())
