"""A job that does everything that could be mistaken for a fault. Each rank prints one line of JSON."""

import atexit
import json
import os
import subprocess
import sys
import threading
import time

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import syncnorm
from syncnorm import comm
from syncnorm.comm import watchdog


def listeners():
    return {s.laddr for s in psutil.Process().net_connections() if s.status == psutil.CONN_LISTEN}


if "SYNCNORM_TEST_SHORT_TIMERS" in os.environ:
    watchdog.TICK, watchdog.SETTLED = 0.05, 0.2
inherited = listeners()  # from mpiexec
world = syncnorm.init("cpu")  # at the top level, so spawned workers run it too


def refusal():
    """Out of the other ranks' reach, a forward works and a backward does not."""
    loss = syncnorm.SyncBatchNorm1d(4)(torch.randn(3, 4)).sum()
    try:
        loss.backward()
    except comm.JobError as error:
        return str(error)
    return ""


def use_mpi_from_a_thread(network):
    """The script's own messages stay whole while the layers exchange."""
    from mpi4py import MPI

    def talk():
        sums = [MPI.COMM_WORLD.allreduce([number] * 500) for number in range(200)]
        whole.append(sums == [[number] * 500 * world.size for number in range(200)])

    whole = []
    talker = threading.Thread(target=talk)
    talker.start()
    train(network, 100)
    talker.join()
    return whole == [True] and MPI.Query_thread() == MPI.THREAD_MULTIPLE


class Probe:
    """What a DataLoader worker sees."""

    def __len__(self):
        return 1

    def __getitem__(self, index):
        refused = "DataLoader" in refusal()
        return {"rank": syncnorm.init().rank, "refused": refused, "mpi": "mpi4py.MPI" in sys.modules}


def train(model, batches):
    for _ in range(batches):
        model(torch.randn(3, 4) + world.rank).square().sum().backward()


def ranks_added():
    values = torch.tensor([world.rank + 1.0], dtype=torch.float64)
    return comm.resolve(None).exchange("ranks", "sum", 1).sum(values).item()


def alone():
    """Long enough for every verdict to fall."""
    if world.rank == 0:
        time.sleep(watchdog.SETTLED + 6 * watchdog.TICK)


def main(*contexts):
    seen = {"rank": world.rank, "local": [world.local_rank, world.local_size], "transport": world.transport}
    seen["threads"] = torch.get_num_threads()
    network = nn.Sequential(nn.Linear(4, 4), syncnorm.SyncBatchNorm1d(4, process_group="node"))
    model = DistributedDataParallel(network)
    try:
        with model.join(throw_on_early_termination=True):
            train(model, 10 + world.rank)
    except RuntimeError as error:
        seen["join"] = "exhausted" in str(error)
    seen["batches"] = int(network[1].num_batches_tracked)

    for context in set(contexts) - {"script"} if world.rank == 0 else ():
        loader = DataLoader(Probe(), None, num_workers=1, multiprocessing_context=context)
        (seen[context],) = loader
    if "script" in sys.argv and world.rank == 0:
        seen["script"] = subprocess.check_output([sys.executable, __file__, "child"], text=True)
    alone()
    seen["sum"] = ranks_added()

    try:
        sys.exit(3)
    except SystemExit as caught:
        seen["caught"] = caught.code
    try:
        raise OSError("logged, and survived")
    except OSError as error:
        sys.excepthook(type(error), error, error.__traceback__)
    if not (child := os.fork()):
        sys.exit(5)
    seen["forked"] = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if world.transport == "mpi":
        seen["second thread"] = use_mpi_from_a_thread(network)
    seen["variables"] = [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "GROUP_RANK")]

    comm.connect("torch").exchange("gloo", "sum", 1).sum(torch.ones(1, dtype=torch.float64))
    seen["listening"] = sorted({address.ip for address in listeners() - inherited})

    del model
    dist.destroy_process_group()
    if world.transport == "torch":
        seen["destroyed"] = "not running" in refusal()
    else:  # on what `init` has put in the environment
        dist.init_process_group("gloo")
        dist.barrier()
        dist.destroy_process_group()
    assert syncnorm.init() == world
    train(DistributedDataParallel(network), 1)
    seen["restarted"] = ranks_added()
    return seen, network


if sys.argv[1:] == ["child"]:
    print(refusal())
elif __name__ == "__main__":
    seen, network = main(*sys.argv[1:])

    def carry_on():
        """Training outlives the main thread, and pauses on rank 0."""
        alone()
        train(network, 1)
        seen["mean"] = network[1].running_mean.tolist()

    threading.Thread(target=carry_on).start()
    atexit.register(lambda: os.write(1, f"SEEN {json.dumps(seen)}\n".encode()))
