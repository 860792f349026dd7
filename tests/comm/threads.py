"""Ranks as threads, on a link that refuses what would hang MPI."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import torch

from syncnorm.comm.groups import group_of
from syncnorm.comm.job import Job
from tests.emulator import emulate_cuda


class Wire:
    def __init__(self, size):
        self.size, self.lengths = size, []
        self._sent, self._sum = [None] * size, None
        self._barrier = threading.Barrier(size, self._add, timeout=30)

    def _add(self):
        assert len({len(values) for values in self._sent}) == 1, "allreduces of different lengths"
        self.lengths.append(len(self._sent[0]))
        self._sum = np.sum(self._sent, 0)

    def allreduce(self, rank, local, total):
        self._sent[rank] = local
        self._barrier.wait()
        total[:] = self._sum


class ThreadJob(Job):
    transport = "threads"

    def __init__(self, wire, rank, deferred):
        super().__init__(rank, range(wire.size))
        self._wire, self.on_device = wire, "cpu" if deferred else None

    def bind(self, local, total):
        return lambda: self._wire.allreduce(self.rank, local, total)

    def link(self, key, members, device):
        return (lambda tensor: self.bind(tensor.numpy(), tensor.numpy())()) if device else self.bind


class Layers:
    """One rank's exchanges, each made at its first use."""

    def __init__(self, job, widths):
        self.job, self.rank, self._widths, self._exchanges = job, job.rank, widths, {}

    def values(self, index, rank):
        return torch.arange(self._widths[index], dtype=torch.float64) * (rank + 1) + index

    def add(self, index):
        if index not in self._exchanges:
            group = group_of(self.job, self.job.ranks)
            self._exchanges[index] = group.exchange(f"layer {index}", "forward", self._widths[index])
        return self._exchanges[index].sum(self.values(index, self.rank))

    def check(self, order):
        for index in order:
            assert torch.equal(self.add(index), sum(self.values(index, rank) for rank in self.job.ranks))


def on_threads(size, widths, work, deferred=False):
    """Each rank's result, and the length of each allreduce."""
    wire = Wire(size)
    with emulate_cuda() if deferred else nullcontext(), ThreadPoolExecutor(size) as pool:
        ranks = [Layers(ThreadJob(wire, rank, deferred), widths) for rank in range(size)]
        return list(pool.map(work, ranks)), wire.lengths
