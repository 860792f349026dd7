"""The built-ins that read tensors. A plan is reused, unchecked, wherever the description repeats."""

import struct
import sys
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from syncnorm.kernels.cpu.dlpack import describe, fill_in

DTYPES = torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int8, torch.uint8, torch.bool


@st.composite
def arguments(draw):
    if draw(st.integers(0, 3)) == 0:
        return None
    axes = draw(st.lists(st.tuples(st.integers(1, 2), st.integers(0, 2)), max_size=2))
    memory = torch.empty(32, dtype=draw(st.sampled_from(DTYPES)))
    tensor = memory.as_strided([n for n, _ in axes], [s for _, s in axes], draw(st.sampled_from((0, 1, 16))))
    return nn.Parameter(tensor, requires_grad=False) if draw(st.booleans()) else tensor


def facts(one):
    return None if one is None else (type(one), one.dtype, one.shape, one.stride(), one.data_ptr() % 16)


@given(st.lists(st.lists(arguments(), max_size=2), min_size=2, max_size=30))
def test_descriptions_are_equal_exactly_where_the_facts_are(calls):
    pairs = {(describe(*call), tuple(map(facts, call))) for call in calls}
    assert len(pairs) == len({described for described, _ in pairs}) == len({known for _, known in pairs})


def test_each_fact_changes_the_description():
    x, freed = torch.empty(4, 4), torch.empty(4, 4)
    freed.untyped_storage().resize_(0)
    shifted = torch.empty(17)[1:].view(4, 4)
    others = [x.t(), x[:2], x[None], shifted, freed, nn.Parameter(x), None, *map(x.to, DTYPES[1:])]
    assert len({describe(one) for one in (x, *others)}) == 1 + len(others)
    assert describe(x) == describe(torch.ones(4, 4, requires_grad=True))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda x: 1.0,
        lambda x: x.numpy(),
        lambda x: x.to_sparse(),
        lambda x: x.to("meta"),
        lambda x: torch.nested.nested_tensor(list(x)),
        lambda x: torch.empty([1] * 300),
    ],
    ids=["number", "array", "sparse", "meta", "nested", "too many axes"],
)
def test_what_cannot_be_described_gives_none(make):
    x = torch.ones(2, 3)
    assert describe(x, make(x), None) is None


def test_a_record_gets_addresses_and_keeps_its_other_fields():
    x, fill = torch.ones(8), fill_in(struct.pack("5q", 1, 2, 3, 4, 5))
    assert struct.unpack("5q", fill(x[2:], None, 2**40, torch.empty(0))) == (x.data_ptr() + 8, 2, 2**40, 0, 5)
    assert struct.unpack("5q", fill()) == (1, 2, 3, 4, 5)


def test_a_record_is_refused_for_a_tensor_without_memory():
    x, fill = torch.ones(8), fill_in(bytes(8))
    x.untyped_storage().resize_(0)
    assert fill(x) is None
    with pytest.raises(RuntimeError):
        fill(torch.ones(8).to_sparse())


def test_calls_neither_leak_nor_drop_references():
    x, freed, fill = torch.ones(8), torch.ones(8), fill_in(bytes(800))
    freed.untyped_storage().resize_(0)

    def measure(calls):
        for _ in range(calls):
            describe(x, None), describe(1), fill(x, None), fill(freed)
        return sys.getrefcount(x), sys.getrefcount(None), tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = measure(10), measure(2000)
    finally:
        tracemalloc.stop()
    assert after[0] == before[0]
    assert abs(after[1] - before[1]) < 1000
    assert after[2] - before[2] < 50_000
