"""The torch.distributed transport: NCCL for CUDA tensors where the job has it, and Gloo otherwise.

Its backends are private, so an exchange never queues behind DDP's gradients or meets one of DDP's
collectives. They are built straight on the store, because `new_group` must be called by all ranks in one
order, and a layer meets its group only when it first runs.
"""

import contextlib
import itertools
import os
import socket
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from syncnorm.comm import shutdown, watchdog
from syncnorm.comm.device import DeviceLink
from syncnorm.comm.environment import claim_rank, detect_launch
from syncnorm.comm.errors import UNEVEN_BATCHES, JobError, name_ranks
from syncnorm.comm.job import Job
from syncnorm.comm.status import Status

_generations = itertools.count()


def fresh_prefix() -> str:
    """For keys in a store. torchrun's outlives both a restart of the ranks and destroy_process_group."""
    return f"syncnorm/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_generations)}"


def patience() -> timedelta:
    """Longer than the watchdog's, which has more to say."""
    return timedelta(seconds=watchdog.timeout + 60)


class TorchJob(Job):
    """Lasts as long as torch's default process group. Its store is the board."""

    transport = "torch"

    def __init__(self) -> None:
        super().__init__(dist.get_rank(), range(dist.get_world_size()))
        if len(self.ranks) > 1:
            shutdown.guard(self.rank)
            if detect_launch().size > 1:
                claim_rank()
        self._world = weakref.ref(dist.group.WORLD)
        self._nccl = "cuda:nccl" in dist.get_backend_config()
        self._prefix = fresh_prefix()
        self._backends: dict[str, Any] = {}
        self._node: tuple[int, ...] = ()
        self._board: dist.Store | None = None
        self._posted = Status()
        self._reports: dict[int, Status] = {}
        self._finalizer = weakref.finalize(dist.group.WORLD, self.close)
        self._finalizer.atexit = False
        watchdog.watch(self)

    def is_current(self) -> bool:
        return dist.is_initialized() and self._world() is dist.group.WORLD

    def _store(self, name: str) -> dist.Store:
        return dist.PrefixStore(f"{self._prefix}/{name}", dist.distributed_c10d._get_default_store())

    def adds_on(self, device: torch.device) -> bool:
        return self._nccl and device.type == "cuda"

    def _backend(self, key: str, members: tuple[int, ...], nccl: bool) -> Callable[[torch.Tensor], None]:
        place = self._store(key), members.index(self.rank), len(members)
        if nccl:
            options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
            options._timeout = patience()
            options.global_ranks_in_group = list(members)
            self._backends[key] = dist.ProcessGroupNCCL(*place, options)
        else:
            self._backends[key] = dist.ProcessGroupGloo(*place, patience())

        def add(tensor: torch.Tensor) -> None:
            try:
                self._backends[key].allreduce([tensor]).wait()  # under NCCL, only the stream waits
            except RuntimeError as error:
                raise JobError(self._explain_loss(key, members)) from error

        return add

    def _explain_loss(self, key: str, members: tuple[int, ...]) -> str:
        stop = self.channels[key].waiting
        others = name_ranks(set(members) - {self.rank})
        return (
            f"Rank {self.rank} lost its connection in {stop and stop.place}, which it shares with {others}. "
            f"Another rank has died or finished without it. If none shows an error: {UNEVEN_BATCHES}"
        )

    def host_link(self, key: str, members: tuple[int, ...]) -> "GlooLink":
        return GlooLink(self._backend(key, members, nccl=False))

    def device_link(self, key: str, members: tuple[int, ...]) -> DeviceLink:
        return self._backend(key, members, self._nccl)

    def node(self) -> tuple[int, ...]:
        if not self._node:
            # Each torchrun agent counts as a node, even where containers share a host name.
            mine = f"{socket.gethostname()} {os.environ.get('GROUP_RANK', '')}".encode()
            store = self._store("node")
            store.set(str(self.rank), mine)  # type: ignore[arg-type]
            keys = [str(rank) for rank in self.ranks]
            with watchdog.waiting("waiting for all ranks to name their nodes"):
                store.wait(keys, patience())
            self._node = tuple(rank for rank, name in enumerate(store.multi_get(keys)) if name == mine)
        return self._node

    def post(self, status: Status) -> None:
        self._posted = status
        with contextlib.suppress(dist.DistError):
            if self._board is None and self.is_current():
                self._board = self._store("board").clone()  # a connection that no other thread can block
            if self._board is not None:
                self._board.set(str(self.rank), status.encode().decode())

    def read(self) -> dict[int, Status]:
        if self._board is None or self._posted.state == "finished":
            return {}
        with contextlib.suppress(dist.DistError):
            for rank in self.ranks:
                if rank in self._reports or self._board.check([str(rank)]):
                    self._reports[rank] = Status.decode(self._board.get(str(rank)))
        return self._reports

    def leave(self) -> None:
        self.close()

    def close(self) -> None:
        """Lets go of the store and the sockets, so that torch.distributed can be started again."""
        watchdog.unwatch(self)
        self._finalizer.detach()
        for channel in self.channels.values():
            channel.failure = JobError("This layer's group ended with torch.distributed's process group.")
        while self._backends:
            self._backends.popitem()[1].shutdown()
        self._board = None


class GlooLink:
    def __init__(self, add: Callable[[torch.Tensor], None]) -> None:
        self._add = add

    def bind(self, local: np.ndarray, total: np.ndarray) -> Callable[[], object]:
        with torch.inference_mode(False):
            tensor = torch.from_numpy(total)

        def add() -> None:
            np.copyto(total, local)
            self._add(tensor)

        return add
