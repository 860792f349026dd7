"""The torch.distributed transport: NCCL for CUDA tensors where the job has it, and Gloo otherwise.

Its backends are private, so an exchange never queues behind DDP's gradients or meets one of DDP's
collectives. They are built straight on the store, because `new_group` must be called by all ranks in one
order, and a layer meets its group only when it first runs.
"""

import ctypes
import itertools
import os
import socket
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from syncnorm import _compat
from syncnorm.comm import shutdown, watchdog
from syncnorm.comm.channel import FIRST_GUESS
from syncnorm.comm.device import DeviceChannel
from syncnorm.comm.environment import claim_rank, detect_launch, order_nccl_launches
from syncnorm.comm.errors import UNEVEN_BATCHES, JobError, explain_divergence, name_ranks
from syncnorm.comm.job import Job
from syncnorm.kernels.cuda.runtime import load_cupy

_generations = itertools.count()


def fresh_prefix() -> str:
    """For keys in a store. torchrun's outlives both a restart of the ranks and destroy_process_group."""
    return f"syncnorm/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_generations)}"


def gather(store: dist.Store, topic: str, rank: int, size: int, mine: str) -> list[str]:
    keys = [f"{topic}/{other}" for other in range(size)]
    store.set(keys[rank], mine)
    store.wait(keys, watchdog.patience())
    return [text.decode() for text in store.multi_get(keys)]


def find_node(store: dist.Store, rank: int, size: int) -> tuple[int, ...]:
    """The ranks on this machine. Each torchrun agent counts as one, even where containers share a name."""
    names = gather(store, "node", rank, size, f"{socket.gethostname()} {os.environ.get('GROUP_RANK', '')}")
    return tuple(other for other in range(size) if names[other] == names[rank])


class NcclLink:
    """A communicator of our own. A torch process group spends longer on each call than a layer does."""

    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device) -> None:
        order_nccl_launches()
        load_cupy()
        from cupy.cuda import nccl  # finds the library that torch has loaded

        if rank == 0:
            store.set("id", nccl.get_unique_id())
        store.wait(["id"], watchdog.patience())
        self._index, self._operation = device.index, (nccl.NCCL_FLOAT64, nccl.NCCL_SUM)
        with torch.cuda.device(device):
            self.communicator = nccl.NcclCommunicator(size, store.get("id"), rank)
            # Never collected: tearing it down at exit would wait for every CUDA graph that uses it.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.communicator))
            # NCCL connects the ranks at a first allreduce, which must not fall among DDP's kernels.
            self(torch.zeros(FIRST_GUESS, dtype=torch.float64, device=device))
            torch.cuda.current_stream().synchronize()

    def __call__(self, values: torch.Tensor) -> None:
        address, stream = values.data_ptr(), _compat.current_raw_stream(self._index)
        self.communicator.allReduce(address, address, values.numel(), *self._operation, stream)

    def shutdown(self) -> None:
        self.communicator.destroy()


class TorchJob(Job):
    """Lasts as long as torch's default process group."""

    transport = "torch"

    def __init__(self) -> None:
        super().__init__(dist.get_rank(), range(dist.get_world_size()))
        self.world = weakref.ref(dist.group.WORLD)
        self._nccl = "cuda:nccl" in dist.get_backend_config()
        self._prefix = fresh_prefix()
        self._backends: dict[str, Any] = {}
        self._node: tuple[int, ...] = ()
        if len(self.ranks) > 1:
            shutdown.guard(self.rank)
            shutdown.on_success.append(self._leave)
            if detect_launch().size > 1:
                claim_rank()
            connection = self._store("reports").clone()  # one that the script's own calls cannot block
            self._watch = watchdog.Watch(self, lambda: connection, self._fault)
        self._process = os.getpid()
        self.close = weakref.finalize(dist.group.WORLD, self._close)
        self.close.atexit = False

    def _store(self, name: str) -> dist.Store:
        return dist.PrefixStore(f"{self._prefix}/{name}", _compat.default_store())

    def adds_on(self, device: torch.device) -> bool:
        return self._nccl and device.type == "cuda"

    def link(self, key: str, members: tuple[int, ...], device: torch.device | None) -> Any:
        place = self._store(key), members.index(self.rank), len(members)
        if device:
            self._backends[key] = NcclLink(*place, device)
            return self._backends[key]
        self._backends[key] = dist.ProcessGroupGloo(*place, watchdog.patience())

        def bind(local: np.ndarray, total: np.ndarray) -> Callable[[], None]:
            with torch.inference_mode(False):
                tensors = [torch.from_numpy(total)]

            def add() -> None:
                np.copyto(total, local)
                try:
                    self._backends[key].allreduce(tensors).wait()
                except RuntimeError as error:
                    stop, others = self.channels[key].waiting, name_ranks(set(members) - {self.rank})
                    raise JobError(
                        f"Rank {self.rank} lost its connection in {stop and stop.place}, shared with "
                        f"{others}. Another rank has died or finished without it. {UNEVEN_BATCHES}"
                    ) from error

            return add

        return bind

    def node(self) -> tuple[int, ...]:
        if not self._node:
            with watchdog.waiting("waiting for all ranks to name their nodes"):
                self._node = find_node(self._store("node"), self.rank, len(self.ranks))
        return self._node

    def _fault(self) -> str | None:
        """What the host does not wait to see."""
        for key, channel in list(self.channels.items()):
            if isinstance(channel, DeviceChannel) and (stop := channel.late_mismatch()):
                return explain_divergence({self.rank: stop.describe()})
            try:
                if isinstance(link := self._backends.get(key), NcclLink):
                    link.communicator.check_async_error()
            except RuntimeError as error:
                stop = channel.progress()[1]
                return f"NCCL failed{f' in {stop.place}' if stop else ''}: {error}. A rank or a link is down."
        return None

    def _leave(self) -> None:
        if self.close.detach():
            self._close_channels()
            self._backends.clear()

    def _close(self) -> None:
        """Lets go of the store and the sockets, so that torch.distributed can be started again."""
        if self._process != os.getpid():
            return
        self._close_channels()
        if self._leave in shutdown.on_success:
            shutdown.on_success.remove(self._leave)
        while self._backends:
            key, backend = self._backends.popitem()
            # NCCL would wait for the graphs that use it to be freed, which they may never be.
            if not getattr(self.channels.get(key), "captured", None):
                backend.shutdown()

    def _close_channels(self) -> None:
        for channel in self.channels.values():
            channel.close("This layer's group ended with torch.distributed's process group.")
        # Gloo's peers notice closed sockets. Posting as well would log an error if rank 0 has gone first.
        if len(self.ranks) > 1:
            self._watch.close(tell=self._nccl or detect_launch().launcher == "torchrun")
