"""The emulator must catch what it claims to, or the tests that rest on it prove nothing."""

import struct

import pytest
import torch

from syncnorm.kernels.cuda import runtime
from tests.emulator import ASCENDING, DESCENDING, KernelFault, emulate_cuda

BODIES = {
    "warp_sum": """float sum = data[threadIdx.x];
        for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(WHOLE_WARP, sum, step);
        data[threadIdx.x] = sum;""",
    "reverse": """extern __shared__ float staged[];
        staged[threadIdx.x] = data[threadIdx.x];
        __syncthreads();
        data[threadIdx.x] = staged[63 - threadIdx.x];""",
    "stale_shared": "__shared__ float cell; data[blockIdx.x] = cell; __syncthreads(); cell = 1;",
    "race": "data[0] = blockIdx.x * 64 + threadIdx.x;",
    "halve": "data[threadIdx.x] *= 0.5f;",
    "misaligned": "Packet<float>::load(data + 1).store(data + 8);",
    "early_exit": "if (threadIdx.x == 5) return; __syncthreads();",
    "two_barriers": "if (threadIdx.x % 2) __syncthreads();\n else __syncthreads();",
    "lonely_shuffle": "if (threadIdx.x % 2) __shfl_xor_sync(WHOLE_WARP, 1, 1);",
    "overrun": "data[threadIdx.x + 1] = 0;",
    "packet_overrun": "Packet<float>::load(data + 4 * threadIdx.x).store(data + 4 * threadIdx.x);",
    "missing_barrier": """__shared__ float cells[64];
        cells[threadIdx.x] = data[threadIdx.x];
        data[threadIdx.x] = cells[63 - threadIdx.x];""",
    "missing_fence": """if (blockIdx.x == 0) data[threadIdx.x] = 1;
        else data[64 + threadIdx.x] = __ldcg(data + threadIdx.x);""",
    "late_fence": """if (blockIdx.x == 0) data[threadIdx.x] = 1, atomicAdd(data + 127, 0), __threadfence();
        else if (threadIdx.x == 63) data[64] = __ldcg(data + 63);""",
    "cached_read": """if (blockIdx.x == 0) data[threadIdx.x] = 1, __threadfence(), atomicAdd(data + 127, 0);
        else data[64 + threadIdx.x] = data[threadIdx.x];""",
    "shared_overrun": "__shared__ float cells[32]; cells[threadIdx.x] = 1; data[0] = cells[0];",
}
CODE = runtime.source("") + "".join(
    f'extern "C" __global__ void {name}(float* data) {{ {body} }}\n' for name, body in BODIES.items()
)


def run(name, data=None, extra=b"", blocks=1, order=None, checked=False):
    data = torch.arange(64.0) if data is None else data
    with emulate_cuda(order, checked=checked):
        runtime.launcher(CODE, name, data.device, (blocks,), (64,), extra, 256)(
            struct.pack("q", data.data_ptr())
        )
    return data


@pytest.mark.parametrize("order", [ASCENDING, DESCENDING, 7])
def test_shuffles_and_barriers_wait(order):
    assert run("warp_sum", order=order).tolist() == [496] * 32 + [1520] * 32
    assert run("reverse", order=order).tolist() == list(range(63, -1, -1))


def test_a_race_shows_as_a_change_with_the_order():
    winners = [run("race", blocks=4, order=order)[0].item() for order in (ASCENDING, DESCENDING, 7)]
    assert winners[:2] == [255, 0] and 0 < winners[2] < 255


def test_fresh_memory_is_poisoned():
    assert run("stale_shared", blocks=3)[:3].isnan().all()
    with emulate_cuda():
        assert torch.empty(5).isnan().all()


def test_subnormals_are_flushed():
    assert not run("halve", torch.full((64,), 2e-38)).any()
    assert torch.tensor(2e-38) / 2 > 0


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("misaligned", "misaligned"),
        ("early_exit", "divergence"),
        ("two_barriers", "different barriers"),
        ("lonely_shuffle", "warp exchange"),
        ("shared_overrun", "out of bounds"),
    ],
)
def test_faults_are_reported_and_survived(name, fault):
    with pytest.raises(KernelFault, match=fault):
        run(name)
    assert run("warp_sum")[0] == 496


@pytest.mark.parametrize(
    ("name", "size", "blocks", "fault"),
    [
        ("overrun", 64, 1, "outside every tensor"),
        ("packet_overrun", 255, 1, "outside every tensor"),
        ("race", 64, 1, "race in global"),
        ("missing_barrier", 64, 1, "race in shared"),
        ("missing_fence", 128, 2, "race in global"),
        ("late_fence", 128, 2, "race in global"),
        ("cached_read", 128, 2, "L1 cache"),
    ],
)
def test_the_checker_finds_overruns_and_races(name, size, blocks, fault):
    with pytest.raises(KernelFault, match=fault):
        run(name, torch.zeros(size), blocks=blocks, order=ASCENDING, checked=True)
    assert run("reverse", checked=True)[0] == 63


def test_arguments_must_match_the_signature():
    with pytest.raises(KernelFault, match="takes 8 bytes, but was given 16"):
        run("race", None, bytes(8))
    with pytest.raises(KernelFault, match="invalid grid"):
        run("race", blocks=0)
