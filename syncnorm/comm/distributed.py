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
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from syncnorm.comm import shutdown, watchdog
from syncnorm.comm.board import Board
from syncnorm.comm.device import DeviceChannel, DeviceLink
from syncnorm.comm.environment import claim_rank, detect_launch
from syncnorm.comm.errors import UNEVEN_BATCHES, JobError, name_ranks
from syncnorm.comm.job import Job
from syncnorm.comm.nccl import NcclLink
from syncnorm.comm.status import State, Status

_generations = itertools.count()


def fresh_prefix() -> str:
    """For keys in a store. torchrun's outlives both a restart of the ranks and destroy_process_group."""
    return f"syncnorm/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_generations)}"


def find_node(store: dist.Store, rank: int, size: int) -> tuple[int, ...]:
    """The ranks on this machine. Each torchrun agent counts as one, even where containers share a name."""
    mine = f"{socket.gethostname()} {os.environ.get('GROUP_RANK', '')}"
    store.set(str(rank), mine)
    keys = [str(other) for other in range(size)]
    with watchdog.waiting("waiting for all ranks to name their nodes"):
        store.wait(keys, watchdog.patience())
    return tuple(other for other, name in enumerate(store.multi_get(keys)) if name == mine.encode())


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
        connection = self._store("board").clone()  # one that the script's own calls cannot block
        self.board = Board(lambda: connection, self.rank, self.ranks)
        self._finalizer = weakref.finalize(dist.group.WORLD, self._close_if_ours, os.getpid())
        self._finalizer.atexit = False
        watchdog.watch(self)
        shutdown.on_failure.append(self._announce_failure)

    def is_current(self) -> bool:
        return dist.is_initialized() and self._world() is dist.group.WORLD

    def _store(self, name: str) -> dist.Store:
        return dist.PrefixStore(f"{self._prefix}/{name}", dist.distributed_c10d._get_default_store())

    def adds_on(self, device: torch.device) -> bool:
        return self._nccl and device.type == "cuda"

    def _place(self, key: str, members: tuple[int, ...]) -> tuple[dist.Store, int, int]:
        return self._store(key), members.index(self.rank), len(members)

    def _on_gloo(self, key: str, members: tuple[int, ...]) -> Callable[[torch.Tensor], None]:
        self._backends[key] = dist.ProcessGroupGloo(*self._place(key, members), watchdog.patience())

        def add(tensor: torch.Tensor) -> None:
            try:
                self._backends[key].allreduce([tensor]).wait()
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
        return GlooLink(self._on_gloo(key, members))

    def device_link(self, key: str, members: tuple[int, ...], device: torch.device) -> DeviceLink:
        self._backends[key] = NcclLink(*self._place(key, members), device)
        return self._backends[key].allreduce

    def node(self) -> tuple[int, ...]:
        self._node = self._node or find_node(self._store("node"), self.rank, len(self.ranks))
        return self._node

    def reports(self) -> dict[int, Status]:
        # Without torchrun, the store lives in rank 0 and ends with it.
        return self.board.reports | ({0: Status("finished", "finished")} if self.board.lost else {})

    def _announce_failure(self) -> None:
        """No launcher may be there to end the others, and NCCL does not notice a peer's end."""
        self.board.close(self._last_status("failed"))

    def _last_status(self, state: State) -> Status:
        return Status(state, state, {key: channel.count for key, channel in self.channels.items()})

    def leave(self) -> None:
        self._finalizer.detach()
        self._close_channels()
        self._backends.clear()

    def close(self) -> None:
        """Lets go of the store and the sockets, so that torch.distributed can be started again."""
        self._finalizer.detach()
        self._close_channels()
        while self._backends:
            key, backend = self._backends.popitem()
            channel = self.channels.get(key)
            # NCCL would wait for the graphs that use it to be freed, which they may never be.
            if not (isinstance(channel, DeviceChannel) and channel.captured):
                backend.shutdown()

    def _close_if_ours(self, process: int) -> None:
        if process == os.getpid():
            self.close()

    def _close_channels(self) -> None:
        for channel in self.channels.values():
            channel.close("This layer's group ended with torch.distributed's process group.")
        watchdog.unwatch(self)
        # Gloo's peers notice closed sockets. Posting as well would log an error if rank 0 has gone first.
        tell = self._nccl or detect_launch().launcher == "torchrun"
        self.board.close(self._last_status("failed" if shutdown.failing() else "finished") if tell else None)
        with contextlib.suppress(ValueError):
            shutdown.on_failure.remove(self._announce_failure)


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
