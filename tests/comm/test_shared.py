"""The shared-memory allreduce, with threads as ranks. The kernel runs without the GIL, so they do race."""

import mmap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from syncnorm.comm.shared import AREA_BYTES, LONGEST, SharedLink

GUARD = 16


def wait(done):
    deadline = time.monotonic() + 30
    while not done():
        assert time.monotonic() < deadline
        time.sleep(0)


@settings(max_examples=30)
@given(
    ranks=st.integers(1, 6),
    lengths=st.lists(st.integers(1, 40) | st.integers(1, LONGEST), min_size=1, max_size=20),
    spin=st.booleans(),
)
@example(ranks=2, lengths=[LONGEST, 5, 517] * 100, spin=True)
@example(ranks=16, lengths=[LONGEST, 1] * 3, spin=False)
def test_every_rank_gets_the_sum_in_rank_order(ranks, lengths, spin):
    memory, random = mmap.mmap(-1, ranks * AREA_BYTES), np.random.default_rng(0)
    messages = [random.normal(size=(ranks, length)) for length in lengths]
    links = [SharedLink(memory, rank, ranks, spin, wait) for rank in range(ranks)]

    def run(rank):
        totals = [np.full(length + GUARD, np.nan) for length in lengths]
        pairs = zip(messages, totals, strict=True)
        for add in [links[rank].bind(message[rank], total[:-GUARD]) for message, total in pairs]:
            add()
        return totals

    with ThreadPoolExecutor(ranks) as pool:
        for totals in pool.map(run, range(ranks)):
            for message, total in zip(messages, totals, strict=True):
                np.testing.assert_array_equal(total, [*sum(message), *[np.nan] * GUARD])
