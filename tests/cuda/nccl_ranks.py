"""A rank of a job on real NCCL, even with one card for all: python -m tests.cuda.nccl_ranks ENDING"""

import os
import sys

import torch
import torch.distributed as dist

import syncnorm
from tests.cuda.test_on_gpu import check_replays
from tests.support.reference import channels_last, check, contiguous, draw, make_layer

graphs = []  # alive until the process ends


def start_nccl():
    from mpi4py import MPI  # importing it starts MPI

    comm = MPI.COMM_WORLD
    # NCCL refuses two ranks on one card unless it takes them for two hosts. They then talk on loopback.
    os.environ.update(NCCL_HOSTID=f"rank-{comm.rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    store = dist.FileStore(os.environ["STORE"], comm.size)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"  # the second is for rehearsals
    dist.init_process_group(backend, store=store, rank=comm.rank, world_size=comm.size)
    return syncnorm.init(transport="torch", timeout=200)


def main(ending):
    world = start_nccl()
    torch.manual_seed(0)
    for dtype, arrange in (torch.float32, contiguous), (torch.bfloat16, channels_last):
        for batches, channels in ((2, 3), 16), ((0, 2), 2100):
            shards = draw([(batch, channels, 7, 7) for batch in batches], dtype, residual=True)
            check(make_layer(channels, activation="relu"), shards, world.device, world.rank, arrange=arrange)
    graphs.append(check_replays(contiguous))
    print("RIGHT", flush=True)
    if ending == "destroy":
        dist.destroy_process_group()
    if ending != "diverge":
        return

    model = syncnorm.convert(
        torch.nn.ModuleDict({side: torch.nn.BatchNorm1d(4) for side in ("left", "right")})
    )
    for layer in model.to(world.device).values():
        layer(torch.randn(3, 4, device=world.device))
    y = model["right" if world.rank else "left"](torch.randn(3, 4, device=world.device))
    print(f"ALL NAN {bool(y.isnan().all())}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
