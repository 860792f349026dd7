"""The CUDA kernels without a GPU: their machine code, and races or stray accesses under emulation."""

import itertools

import pytest
import torch

from syncnorm.kernels.cuda.lrn import plan
from syncnorm.kernels.lrn import Axis, Box
from tests.cuda.nvrtc import ARCHITECTURES, compile_cubin, disassemble
from tests.emulator import emulate_cuda
from tests.lrn.reference import check
from tests.support.reference import FLOATS, channels_last, contiguous

# A name for each kind of code, with the inner size and the number of axes that choose it.
KINDS = {
    "rows": (1, 1),
    "columns": (3025, 1),
    "wide columns": (64, 1),
    "planes": (1, 2),
    "wide planes": (64, 2),
}


def launch(dtype, inner, axes, size, *, length=96, outer=8, backward=True):
    sides = tuple(Axis(inner * length**i, length, size // 2, (size - 1) // 2) for i in range(axes))
    return plan(dtype, Box(outer * inner * length**axes, sides), backward, 132)


def assert_compiles_well(dtype, kind, size):
    code = launch(dtype, *KINDS[kind], size).code
    for name, kernel in disassemble(code).items():
        assert kernel.stack == 0, f"{name} spills"
        if size <= 7 and kind not in ("columns", "planes"):
            bits = 64 if dtype.itemsize == 2 and kind != "rows" else 128
            assert kernel.has(rf"LDG\.E\.{bits}") and kernel.has(rf"STG\.E\.{bits}")
    return code


@pytest.mark.parametrize(
    ("dtype", "kind", "size"),
    [
        (torch.bfloat16, "rows", 5),
        (torch.float16, "columns", 21),
        (torch.float32, "wide planes", 5),
        (torch.float64, "rows", 33),
    ],
    ids=str,
)
def test_machine_code(dtype, kind, size):
    assert_compiles_well(dtype, kind, size)


@pytest.mark.parametrize(
    ("kind", "size", "architecture"),
    [("rows", 35, "sm_75"), ("columns", 2, "sm_86"), ("planes", 2, "sm_89"), ("rows", 3, "sm_120")],
)
def test_other_architectures(kind, size, architecture):
    code = launch(torch.bfloat16, *KINDS[kind], size).code
    assert b"backward" in compile_cubin(code, architecture).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_all_machine_code(dtype, kind):
    for size in {"rows": [1, 5, 35, 17, 33], "columns": [5, 17, 21, 33], "planes": [5, 9]}.get(kind, [5, 7]):
        code = assert_compiles_well(dtype, kind, size)
    for architecture in ARCHITECTURES:
        compile_cubin(code, architecture)


@pytest.mark.parametrize(
    ("mode", "layout"), [*itertools.product(["across", "within"], [contiguous, channels_last])]
)
@pytest.mark.parametrize(("shape", "size"), [((2, 12, 19, 15), 5), ((3, 7, 6, 6), 5), ((1, 2, 70, 65), 19)])
def test_one_launch_a_direction_with_no_race_or_stray_access(mode, layout, shape, size):
    with emulate_cuda(checked=True, multiprocessors=2) as gpu:
        check(layout(torch.randn(shape)), size, mode=mode)
    assert len(gpu.launches) == 2


@pytest.mark.parametrize(("channels", "size"), [(40, 21), (37, 33), (3, 6), (50, 35)])
@pytest.mark.parametrize("layout", [contiguous, channels_last])
def test_long_windows_across_channels_stay_within_their_rows(layout, channels, size):
    with emulate_cuda(checked=True, multiprocessors=2):
        check(
            layout(torch.randn(3, channels, 7, 5).to(torch.float32 if channels > 37 else torch.float16)), size
        )


@pytest.mark.parametrize("size", [5, 33, 35])
@pytest.mark.parametrize("kind", KINDS)
def test_grids_stay_within_cudas_limits(kind, size):
    inner, axes = KINDS[kind]
    for length, outer in (96, 2**36 // (inner * 96**axes)), (2 ** (24 // axes), 1):
        planned = launch(torch.float16, inner, axes, size, length=length, outer=outer)
        assert 0 < planned.grid[0] < 2**31 and all(0 < blocks < 2**16 for blocks in planned.grid[1:])
        assert planned.shared_bytes <= 48 << 10
