"""An NCCL communicator of our own. A torch process group spends longer on each call than a layer does."""

import ctypes

import torch
import torch.distributed as dist
from torch import Tensor

from syncnorm.comm import watchdog
from syncnorm.kernels.cuda.runtime import load_cupy


class NcclLink:
    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device) -> None:
        load_cupy()
        from cupy.cuda import nccl  # finds the library that torch has loaded

        if rank == 0:
            store.set("id", nccl.get_unique_id())
        store.wait(["id"], watchdog.patience())
        with torch.cuda.device(device):
            self._communicator = nccl.NcclCommunicator(size, store.get("id"), rank)
        # Never collected: tearing it down at exit would wait for every CUDA graph that uses it.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._communicator))
        self._index, self._operation = device.index, (nccl.NCCL_FLOAT64, nccl.NCCL_SUM)

    def allreduce(self, values: Tensor) -> None:
        """In place, in the order of the current stream."""
        address, stream = values.data_ptr(), torch._C._cuda_getCurrentRawStream(self._index)
        self._communicator.allReduce(address, address, values.numel(), *self._operation, stream)

    def shutdown(self) -> None:
        self._communicator.destroy()
