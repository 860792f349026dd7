"""Which reports prove that a job is stuck, and how they reach the rank that judges."""

import time

import pytest
import torch.distributed as dist

from syncnorm.comm.board import Board
from syncnorm.comm.errors import name_ranks
from syncnorm.comm.status import SETTLED, Status, judge


def waits(count, channel="all", members=(0, 1), waited=SETTLED, **others):
    return Status("exchange", f"in {channel}", {channel: count, **others}, channel, list(members), waited)


def at(state, count=5, waited=SETTLED):
    return Status(state, state, {"all": count}, waited=waited)


STUCK = {
    "rank 1 finished without": [waits(6), at("finished")],
    "rank 1 failed without": [waits(6), at("failed")],
    "rank 0 finished without": [at("finished"), at("ddp")],
    "rank 0 joined without": [at("joined"), waits(6)],
    "rank 0: in all\n  rank 1: collective": [waits(6), at("collective")],
    "rank 0: ddp\n  rank 1: collective": [at("ddp"), at("collective")],
    "rank 0: in all\n  rank 1: in other": [waits(6, other=1), waits(2, "other", all=5)],
}
HEALTHY = {
    "rank 0 evaluates alone": [Status(), waits(6, waited=1e4)],
    "rank 0 saves after the others finish": [Status(), at("finished")],
    "rank 0 is awaited in a barrier": [Status(), at("collective", waited=1e4)],
    "the network is slow": [waits(6, waited=1e4), waits(6, waited=1e4)],
    "the last exchange is still on its way": [waits(6), at("finished", 6)],
    "the wait has only begun": [waits(6, waited=0.1), at("collective")],
    "another group has finished": [waits(6), Status(), Status("finished")],
    "another group waits in a barrier": [waits(6), waits(6), at("collective")],
    "a third rank is slow": [waits(6, members=(0, 1, 2)), at("collective"), Status()],
    "all are in one long collective": [at("collective"), at("collective")],
    "DDP serves a joined rank": [at("joined"), at("ddp")],
}


@pytest.mark.parametrize("words", STUCK)
def test_stuck(words):
    assert words in judge(dict(enumerate(STUCK[words])), range(len(STUCK[words])))


@pytest.mark.parametrize("case", HEALTHY)
def test_no_false_alarm(case):
    assert judge(dict(enumerate(HEALTHY[case])), range(len(HEALTHY[case]))) is None


def test_ranks_are_named_in_spans():
    assert (name_ranks([3]), name_ranks({5, 0, 2, 1, 7, 8})) == ("rank 3", "ranks 0-2, 5, 7-8")


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_the_first_rank_hears_everything_and_the_others_hear_who_has_gone():
    store = dist.HashStore()
    first, waiting, leaving = (Board(lambda: store, rank, range(3)) for rank in range(3))
    waiting.post(waits(6))
    leaving.close(at("failed"))
    eventually(lambda: first.reports == {1: waits(6), 2: at("failed")})
    eventually(lambda: waiting.reports == {2: at("failed")})
    first.close()
    waiting.close()


def test_a_store_that_is_gone_is_noticed():
    def connect():
        raise dist.DistNetworkError("connection reset")

    board = Board(connect, 0, range(2))
    eventually(lambda: board.lost)
