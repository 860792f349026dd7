"""The torch.distributed transport: NCCL for CUDA tensors where the job has it, and Gloo otherwise.

Its backends are private, so an exchange never queues behind DDP's gradients or meets one of DDP's
collectives. They are built straight on the store, because `new_group` must be called by all ranks in one
order, and a layer meets its group only when it first runs.
"""

import functools
import itertools
import os
import socket
import weakref
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from syncnorm import _compat
from syncnorm.comm import shutdown, watchdog
from syncnorm.comm.device import DeviceChannel, NcclLink
from syncnorm.comm.environment import detect_launch
from syncnorm.comm.errors import UNEVEN_BATCHES, JobError, name_ranks
from syncnorm.comm.job import Job

_generations = itertools.count()


def fresh_keys(store: dist.Store) -> dist.Store:
    """torchrun's store outlives both a restart of the ranks and destroy_process_group."""
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    return dist.PrefixStore(f"syncnorm/{restarts}/{next(_generations)}", store)


def gather(store: dist.Store, topic: str, rank: int, size: int, mine: str) -> list[str]:
    keys = [f"{topic}/{other}" for other in range(size)]
    store.set(keys[rank], mine)
    store.wait(keys, watchdog.patience())
    return [text.decode() for text in store.multi_get(keys)]


def find_node(store: dist.Store, rank: int, size: int) -> tuple[int, ...]:
    """The ranks on this machine. Each torchrun agent counts as one, even where containers share a name."""
    names = gather(store, "node", rank, size, f"{socket.gethostname()} {os.environ.get('GROUP_RANK', '')}")
    return tuple(other for other in range(size) if names[other] == names[rank])


class TorchJob(Job):
    """Lasts as long as torch's default process group."""

    transport = "torch"

    def __init__(self) -> None:
        super().__init__(dist.get_rank(), range(dist.get_world_size()))
        self.world = weakref.ref(dist.group.WORLD)
        self.on_device = "cuda" if "cuda:nccl" in dist.get_backend_config() else None
        self._store = fresh_keys(_compat.default_store())
        self._backends: dict[str, Any] = {}
        reports = self._store.clone()  # a connection that the script's own calls cannot block
        self._watch = watchdog.Watch(self, lambda: reports, self._fault)
        self.close = weakref.finalize(dist.group.WORLD, self._close)
        self.close.atexit = False
        shutdown.on_success(self.close)

    @functools.cached_property
    def node(self) -> tuple[int, ...]:  # type: ignore[override]
        with watchdog.waiting("waiting for all ranks to name their nodes"):
            return find_node(self._store, self.rank, len(self.ranks))

    def link(self, key: str, members: tuple[int, ...], device: torch.device | None) -> Any:
        place = dist.PrefixStore(key, self._store), members.index(self.rank), len(members)
        if device:
            return NcclLink(*place, device, watchdog.patience())
        self._backends[key] = dist.ProcessGroupGloo(*place, watchdog.patience())

        def add(local: np.ndarray, total: np.ndarray, tensor: torch.Tensor) -> None:
            np.copyto(total, local)
            try:
                self._backends[key].allreduce([tensor]).wait()
            except RuntimeError as error:
                stop, others = self.channels[key].waiting, name_ranks(set(members) - {self.rank})
                raise JobError(
                    f"Rank {self.rank} lost its connection in {stop and stop.place}, shared with {others}. "
                    f"Another rank has died or finished without it. {UNEVEN_BATCHES}"
                ) from error

        as_tensor = torch.inference_mode(False)(torch.from_numpy)
        return lambda local, total: functools.partial(add, local, total, as_tensor(total))

    def _on_devices(self) -> list[DeviceChannel]:
        return [channel for channel in list(self.channels.values()) if isinstance(channel, DeviceChannel)]

    def _fault(self) -> str | None:
        return next(filter(None, map(DeviceChannel.fault, self._on_devices())), None)

    def _close(self) -> None:
        """Lets go of the store and the sockets, so that torch.distributed can be started again."""
        if shutdown.is_forked():
            return
        for channel in self.channels.values():
            channel.close("This layer's group ended with torch.distributed's process group.")
        # Gloo's peers notice closed sockets. Posting as well would log an error if rank 0 has gone first.
        self._watch.close(tell=bool(self.on_device) or detect_launch().launcher == "torchrun")
        self._backends.clear()
        del self._store
        for channel in self._on_devices():
            # NCCL would wait for the graphs that use it to be freed, which they may never be.
            if isinstance(channel.link, NcclLink) and not channel.captured:
                channel.link.communicator.destroy()
