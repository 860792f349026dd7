"""Jobs that must not succeed: `python failing.py SCENARIO [ARGUMENT...]` on two or more ranks."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import syncnorm
from syncnorm import comm
from syncnorm.comm import discovery, shutdown, watchdog
from syncnorm.comm.distributed import TorchJob
from syncnorm.comm.environment import detect_launch

RANK = detect_launch().rank
if "SYNCNORM_TEST_SHORT_TIMERS" in os.environ:
    watchdog.TICK, watchdog.SETTLED, shutdown.GRACE = 0.1, 0.5, 0.5


def say(text):
    os.write(1, f"{text}\n".encode())


def mark():
    """The moment from which the job has seconds left."""
    say(f"MARK {time.time()} {os.getpid()}")


def network():
    return syncnorm.convert(nn.Sequential(OrderedDict(linear=nn.Linear(4, 4), norm=nn.BatchNorm1d(4))))


def train(model, batches):
    for _ in range(batches):
        model(torch.randn(3, 4)).square().sum().backward()


def diverge():
    """The last rank strays in three ways on each transport, and the script swallows every error."""
    world = syncnorm.init("cpu")
    strays = world.rank == world.size - 1
    for transport in "mpi", "torch":
        for case in "twin", "wide", "skipped":
            widths = {"usual": 4, "twin": 4, "wide": 3000}
            model = syncnorm.convert(nn.ModuleDict({name: nn.BatchNorm1d(c) for name, c in widths.items()}))
            name = case if strays and case != "skipped" else "usual"
            with comm.force(transport):
                train(model["usual"], 2)
                pending = model["usual"](torch.randn(3, 4)).sum() if case == "skipped" else None
                before = model[name].running_mean.clone()
                try:
                    if pending is not None and not strays:
                        pending.backward()
                    else:
                        model[name](torch.randn(3, widths[name]))
                except comm.DivergenceError as error:
                    untouched = torch.equal(before, model[name].running_mean)
                    say(f"CAUGHT {transport} {case} untouched={untouched} {str(error)!r}")
                try:
                    train(model["usual"], 1)
                except comm.DivergenceError:
                    say("STILL BROKEN")
            # A group that has diverged stays broken, so the next case needs new ones.
            discovery.mpi_job().channels.clear()
            discovery.mpi_job().groups.clear()
            dist.destroy_process_group()
            syncnorm.init()
    mark()


def diverge_unseen():
    """As on NCCL, where the host does not wait for the verdict."""
    from tests.emulator import emulate_cuda

    on_gloo = TorchJob.link

    def link(job, key, members, device):
        bind = on_gloo(job, key, members, None)
        return lambda tensor: bind(tensor.numpy(), tensor.numpy())()

    TorchJob.link = link
    syncnorm.init("cpu", transport="torch")
    discovery.torch_job().on_device = "cpu"
    model = syncnorm.convert(nn.ModuleDict({"left": nn.BatchNorm1d(4), "right": nn.BatchNorm1d(4)}))
    with emulate_cuda():
        train(model["right"], 1)
        train(model["left"], 2)
        result = model["right" if RANK else "left"](torch.randn(3, 4))
    say(f"ALL NAN {bool(result.isnan().all())} BUFFERS {bool(model['left'].running_mean.isfinite().all())}")
    mark()
    dist.destroy_process_group()


def uneven(longer, ending=""):
    """No `init` and no DDP."""
    model = network()
    train(model, 10)
    if ending == "thread":
        threading.Thread(target=time.sleep, args=[600]).start()
    mark()
    train(model, int(longer) == RANK)


def uneven_ddp(longer, ending=""):
    syncnorm.init("cpu")
    model = DistributedDataParallel(network())
    train(model, 10)
    mark()
    train(model, int(longer) == RANK)
    if ending:
        getattr(dist, ending)()


def uneven_join():
    syncnorm.init("cpu")
    model = DistributedDataParallel(network())
    with model.join():
        train(model, 10)
        mark()
        train(model, RANK)


def _spawned(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    model = network()
    train(model, 10)
    mark()
    train(model, rank)


def uneven_spawned(store):
    """torch.distributed alone, with no launcher to end the job."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = [multiprocessing.get_context("fork").Process(target=_spawned, args=(r, store)) for r in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(max(rank.exitcode for rank in ranks))


def die(how, when="late"):
    """Rank 1 fails with a thread still running. Rank 0 is "waiting" for it, or else in no exchange."""
    model = network()
    if when != "early":
        syncnorm.init("cpu")
        train(model, 1)
    if when != "early" or how == "raise":
        threading.Thread(target=time.sleep, args=[600]).start()
    if when != "late" and RANK == 0:
        train(model, 1)
    if RANK == 1:
        mark()
        if how == "raise":
            raise OSError("the disk is full")
        if how == "exit":
            sys.exit(7)
        if how == "SystemExit":
            raise SystemExit("no data")
        if how == "_exit":
            os._exit(0)
        os.kill(os.getpid(), signal.Signals[how])
    time.sleep(600)


def stall(where):
    watchdog.STALL = 1
    model = network()
    if where == "exchange":
        syncnorm.init("cpu")
        train(model, 1)
    mark()
    if RANK == 1:
        time.sleep(600)
    syncnorm.init("cpu", timeout=2)
    train(model, 1)


def start():
    mark()
    train(network(), 1)


def start_twice():
    syncnorm.init("cpu")
    mark()
    dist.init_process_group("gloo")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
