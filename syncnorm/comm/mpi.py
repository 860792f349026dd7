"""The mpi4py transport: starts MPI, explains one that does not fit its launcher, and adds with Allreduce."""

import ctypes
import functools
import os
import socket
import sys
import weakref
from typing import Any

import mpi4py
import psutil
import torch
import torch.distributed as dist

from syncnorm.comm import network, placement, shutdown, watchdog
from syncnorm.comm.channel import wait_yielding
from syncnorm.comm.environment import Launch, detect_launch
from syncnorm.comm.errors import RUN_ALONE, JobError
from syncnorm.comm.job import Job

FINALIZED = "MPI has been finalized, so the ranks can no longer synchronize."


def load() -> Any:
    """`mpi4py.MPI`, started, and known to hold all the processes that the launcher announced."""
    if "mpi4py.MPI" not in sys.modules:
        mpi4py.rc(initialize=False, finalize=False)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise JobError(
            "mpi4py found no MPI library. Load your cluster's MPI module, or run "
            '`pip install "syncnorm[mpich]"`, or start the job with torchrun.'
        ) from error
    if MPI.Is_finalized():
        raise JobError(FINALIZED)
    launch, vendor = detect_launch(), placement.mpi_vendor(MPI)
    if not MPI.Is_initialized():
        # MPICH aborts at once under a PMIx that it was not built for, and Open MPI under srun without PMI.
        offered = {name.partition("_")[0] for name in os.environ} & {"PMI", "PMIX"}
        deaf = vendor == "MPICH" and "pmix" not in MPI.Get_library_version().lower()
        if (deaf and "PMIX_RANK" in os.environ and launch.launcher not in ("hydra", "pmi")) or (
            vendor == "Open MPI" and launch.uses_mpi and launch.launcher == "srun" and not offered
        ):
            raise JobError(_explain_isolation(launch, vendor))
        _start(MPI)
    size = MPI.COMM_WORLD.size
    if launch.uses_mpi and (size != launch.size if launch.knows_size else size < launch.size):
        raise JobError(_explain_isolation(launch, vendor))
    if MPI.Query_thread() < MPI.THREAD_SERIALIZED and torch.cuda.is_available():
        raise JobError(
            "MPI was started below MPI_THREAD_SERIALIZED, but a CUDA backward runs on a thread of its own. "
            "Leave mpi4py.rc.thread_level and MPI4PY_RC_THREAD_LEVEL at their defaults."
        )
    return MPI


def _start(mpi: Any) -> None:
    # Through ctypes, because mpi4py holds the GIL while MPI waits for all ranks, which stops the watchdog.
    start = ctypes.CDLL(mpi.__file__).MPI_Init_thread
    if code := start(None, None, mpi.THREAD_MULTIPLE, ctypes.byref(ctypes.c_int())):
        raise JobError(f"MPI_Init_thread failed with code {code}.")
    for comm in (mpi.COMM_SELF, mpi.COMM_WORLD):
        comm.Set_errhandler(mpi.ERRORS_RETURN)

    def finalize(process: int) -> None:
        if process == os.getpid() and shutdown.running_mpi() and not shutdown.exit_code:
            mpi.Finalize()

    # mpi4py would finalize in a forked child too, and hang. This runs after the script's exit handlers.
    weakref.finalize(mpi, finalize, os.getpid())


def _explain_isolation(launch: Launch, vendor: str) -> str:
    count = launch.size if launch.knows_size else "Several"
    seen = f"{count} processes were started, but under {vendor}, which mpi4py loaded, each is alone."
    if launch.launcher == "srun":
        return (
            f"{seen} srun gave it no PMI to find the others with. Use `srun --mpi=pmi2` for MPICH or "
            "`srun --mpi=pmix` for Open MPI (`srun --mpi=list` shows what there is), or `syncnorm launch`."
        )
    return (
        f"{seen} The mpirun belongs to another MPI. Use `syncnorm launch` or {vendor}'s own mpiexec, or "
        "point MPI4PY_LIBMPI at the library of the mpirun that you want."
    )


def _early_exit() -> str | None:
    """MPICH's mpiexec and srun take no notice of a rank that exits before it has started MPI."""
    starters = (one for one in psutil.Process().parents() if one.name() in ("hydra_pmi_proxy", "slurmstepd"))
    launch, starter = detect_launch(), next(starters, None)
    if launch.launcher in ("hydra", "srun") and starter and len(starter.children()) < launch.local_size:
        return (
            f"Another rank on this machine has exited while this one waits for it to start MPI. {RUN_ALONE}"
        )
    return None


def world_ranks(comm: Any) -> tuple[int, ...]:
    mpi = sys.modules["mpi4py.MPI"]
    ranks = mpi.Group.Translate_ranks(group := comm.group, None, world := mpi.COMM_WORLD.group)
    group.Free()
    world.Free()
    if mpi.UNDEFINED in ranks:
        raise ValueError("process_group holds processes from outside COMM_WORLD")
    return tuple(ranks)


class MpiJob(Job):
    """The ranks of a communicator, by default COMM_WORLD, and numbered as in COMM_WORLD."""

    transport = "mpi"

    def __init__(self, comm: Any = None) -> None:
        if detect_launch().size > 1:
            shutdown.guard(detect_launch().rank)
        with watchdog.waiting("waiting for all ranks to start MPI", _early_exit):
            self._mpi = mpi = load()
            self._comm = (comm or mpi.COMM_WORLD).Dup()  # so that nothing the script sends can match ours
            super().__init__(mpi.COMM_WORLD.rank, world_ranks(self._comm))
            machine = self._comm.Split_type(mpi.COMM_TYPE_SHARED)
            self.node, cores = world_ranks(machine), machine.allgather(placement.usable_cores())
            self.core_share = placement.core_share(cores[machine.rank], cores)
            machine.Free()
            # A blocking allreduce spins, which starves ranks that share a core. All ranks must choose alike.
            self._blocking = self._comm.allreduce(self.core_share >= 1, mpi.LAND)
            nodes = dict(self._comm.allgather((self.node[0], network.interfaces())))
            self.node_number = list(nodes).index(self.node[0])
            served = None if self._comm.rank else self._serve_store([*nodes.values()])
            self.host, self._port, self.spare_port = self._comm.bcast(served)
        self._watch = watchdog.Watch(self, lambda: dist.PrefixStore("syncnorm/reports", self.connect()))
        shutdown.on_success(self._leave)
        # MPI_Finalize begins by deleting this, which tells us of a script that calls it itself.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=self._on_finalize), None)

    def _serve_store(self, nodes: list[dict[str, str]]) -> tuple[str, int, int]:
        """Serves a store on a free port of one address, and holds a port for the script's own store."""
        host = network.choose_address(nodes, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
        listener = socket.create_server((host, 0), backlog=socket.SOMAXCONN)  # TCPStore takes all addresses
        port, descriptor = listener.getsockname()[1], listener.detach()
        self._server = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor
        )
        return host, port, network.reserved_port().getsockname()[1]

    def connect(self) -> dist.Store:
        return dist.TCPStore(self.host, self._port, timeout=watchdog.patience())

    def link(self, key: str, members: tuple[int, ...], device: None) -> Any:
        everyone = self._comm.group
        group = everyone.Incl([self.ranks.index(member) for member in members])
        # Ranks that come to different groups at once must not meet, so each group has a tag of its own.
        comm, mpi = self._comm.Create_group(group, tag=int(key[-4:], 16) % 2**15), self._mpi
        group.Free()
        everyone.Free()
        add = comm.Allreduce if self._blocking else functools.partial(wait_yielding, comm.Iallreduce)
        return lambda *arrays: functools.partial(add, *((mpi.buffer(one), mpi.DOUBLE) for one in arrays))

    def _leave(self) -> None:
        """Sleeps until all ranks are done, however long one of them goes on saving or evaluating."""
        if self._watch.finished or shutdown.exit_code:
            return
        self._watch.finished = True
        wait_yielding(self._comm.Ibarrier)
        self._watch.close()
        self._comm.Barrier()  # the store ends with the first rank, so no watchdog may still be using it

    def _on_finalize(self, *_: object) -> None:
        self._leave()
        for channel in self.channels.values():
            channel.close(FINALIZED)
