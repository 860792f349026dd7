"""Which reports prove that a job is stuck, and how they reach the rank that judges."""

import queue
import sys
import threading
import types

import pytest
import torch
import torch.distributed as dist

from syncnorm.comm import shutdown, watchdog
from syncnorm.comm.channel import Channel, Stop
from syncnorm.comm.device import DeviceChannel, NcclLink
from syncnorm.comm.errors import name_ranks
from syncnorm.comm.job import Job
from syncnorm.comm.verdict import Status, judge


def waits(number, channel="all", members=(0, 1), operation="", main=True, **counts):
    place = operation or f"in {channel}"
    return Status("waiting", {channel: number, **counts}, place, channel, number, members, operation, main)


def in_torch(operation, number=1, members=(0, 1)):
    return waits(number, "gloo", members, operation, all=5)


def at(state, count=5, **counts):
    return Status(state, {"all": count, **counts})


STUCK = {
    "rank 1 finished without": [waits(6), at("finished")],
    "rank 1 failed without": [waits(6), at("failed")],
    "rank 0 finished without": [at("finished"), in_torch("broadcast")],
    "rank 2 finished without": [waits(6, members=(0, 1, 2)), Status(), at("lingering")],
    "rank 0: in all\n  rank 1: barrier": [waits(6), in_torch("barrier")],
    "rank 0: broadcast\n  rank 1: barrier": [in_torch("broadcast"), in_torch("barrier")],
    "rank 0: in all\n  rank 1: in other": [waits(6, other=1), waits(2, "other", all=5)],
}
HEALTHY = {
    "rank 0 evaluates alone": [Status(), waits(6)],
    "rank 0 saves after the others finish": [Status(), at("finished")],
    "rank 0 is awaited in a barrier": [Status(), in_torch("barrier")],
    "the network is slow": [waits(6), waits(6)],
    "the last exchange is still on its way": [waits(6), at("finished", 6)],
    "the last broadcast is still on its way": [in_torch("broadcast"), at("finished", gloo=1)],
    "a report is out of date": [waits(6, gloo=1), in_torch("barrier")],
    "another group has finished": [waits(6), Status(), Status("finished")],
    "another group waits in a barrier": [waits(6), waits(6), in_torch("barrier", members=(0, 1, 2))],
    "all are in one long collective": [in_torch("all_reduce"), in_torch("all_reduce")],
    "other threads train": [waits(6, main=False), at("lingering")],
}


@pytest.mark.parametrize("words", STUCK)
def test_stuck(words):
    assert words in judge(dict(enumerate(STUCK[words])))


@pytest.mark.parametrize("case", HEALTHY)
def test_no_false_alarm(case):
    assert judge(dict(enumerate(HEALTHY[case]))) is None


def test_ranks_are_named_in_spans():
    assert (name_ranks([3]), name_ranks({5, 0, 2, 1, 7, 8})) == ("rank 3", "ranks 0-2, 5, 7-8")


@pytest.fixture
def verdicts(monkeypatch):
    found = queue.Queue()
    monkeypatch.setattr(watchdog, "TICK", 0.01)
    monkeypatch.setattr(watchdog, "SETTLED", 0.02)
    monkeypatch.setattr(watchdog, "_end", lambda reason, pause=0: found.put(reason) or sys.exit())
    monkeypatch.setattr(shutdown, "guard", lambda rank: None)
    monkeypatch.setattr(threading, "excepthook", lambda _: None)
    return found


def watch(rank, connect, waiting=False):
    job = Job(rank, range(3))
    channel = job.channels["all"] = Channel(job.ranks, rank)
    if waiting:
        channel.enter(Stop("a layer"))
    return watchdog.Watch(job, connect)


@pytest.mark.parametrize(("waiting", "leaving"), [(0, 2), (1, 0)])
def test_the_first_rank_judges_and_the_others_do_once_it_has_gone(verdicts, waiting, leaving):
    store = dist.HashStore()
    waiter = watch(waiting, lambda: store, waiting=True)
    watch(leaving, lambda: store).close(tell=True)
    assert f"rank {leaving} finished without them:\n  rank {waiting}: waiting in a" in verdicts.get(
        timeout=30
    )
    waiter.close()


def test_a_store_that_is_gone_means_that_rank_0_is(verdicts):
    def connect():
        raise dist.DistNetworkError("connection reset")

    waiter = watch(1, connect, waiting=True)
    assert "rank 0 finished without them" in verdicts.get(timeout=30)
    waiter.close()


def test_an_error_that_nccl_reports_only_when_asked_ends_the_job(verdicts):
    def check_async_error():
        raise RuntimeError("NCCL_ERROR_REMOTE_ERROR")

    channel = DeviceChannel((0, 1), 0, torch.device("cpu"))
    channel.link = NcclLink.__new__(NcclLink)
    channel.link.communicator = types.SimpleNamespace(check_async_error=check_async_error)
    channel.enter(Stop("a layer"))
    watcher = watchdog.Watch(Job(0, range(2)), dist.HashStore, channel.fault)
    assert "NCCL failed in a layer: NCCL_ERROR_REMOTE_ERROR" in verdicts.get(timeout=30)
    watcher.close()


def test_a_rank_that_waits_in_a_backward_points_to_a_skipped_one():
    left_behind = waits(6)._replace(place="waiting in the backward of layer 'norm'")
    assert "skipped a backward" in judge({0: left_behind, 1: in_torch("broadcast")})
    assert "numbers of batches" in judge({0: waits(6), 1: in_torch("broadcast")})
