"""The batch norm specialisations, compiled by NVRTC and read. Nothing here needs a GPU."""

import itertools

import pytest
import torch

from syncnorm.kernels.batchnorm import CURVED
from syncnorm.kernels.cuda import batchnorm, geometry, message, runtime
from tests.cuda.nvrtc import ARCHITECTURES, LAYOUTS, compile_cubin, disassemble

PLANES, RAGGED, ANY_PLANES, COLUMNS, ANY_COLUMNS = LAYOUTS
FLOAT64 = r"\bD(ADD|MUL|FMA|SETP)\b|\.F64\b"


def name_of(value):
    if isinstance(value, geometry.Layout):
        return "+".join(flag for flag, on in value._asdict().items() if on) or "planes"
    return {True: "sums", False: "outputs"}.get(value, str(value).removeprefix("torch."))


def assert_compiles_well(dtype, layout, sums, activation, architecture):
    """A warning fails too, such as one about launch bounds that the card cannot hold."""
    kernels = disassemble(batchnorm.source(dtype, layout, activation, sums=sums), architecture)
    assert set(kernels) == ({"sum_input", "sum_gradient"} if sums else {"normalize", "propagate"})
    width = geometry.lanes(dtype.itemsize)
    for name, kernel in kernels.items():
        assert kernel.shared <= geometry.shared_bytes(layout, width, sums=sums), name
        if architecture == "sm_90":  # a curve's backward holds a third input, and may spill a few registers
            assert kernel.stack <= (128 if activation in CURVED else 0), f"{name} spills"
        if architecture == "sm_90" and activation is None:
            load, store = (rf"{move}\.E\.{8 * dtype.itemsize * width} " for move in ("LDG", "STG"))
            loop = next(loop for loop in kernel.loops() if loop.has(load) and loop.has(r"\b[FD]FMA\b"))
            assert sums or loop.has(store), f"{name} splits its stores"
            assert sums or dtype == torch.float64 or not loop.has(FLOAT64), f"{name} works in float64"
            assert not loop.has(r"\b(CALL|MUFU|ATOMG?|REDG?|LD|ST)\b"), f"{name} leaves the fast path"


@pytest.mark.parametrize(
    ("dtype", "layout", "sums", "activation", "architecture"),
    [
        (torch.bfloat16, COLUMNS, True, None, "sm_90"),
        (torch.bfloat16, RAGGED, False, None, "sm_90"),
        (torch.bfloat16, ANY_COLUMNS, True, "relu6", "sm_75"),
        (torch.float32, PLANES, False, "gelu", "sm_80"),
        (torch.float64, PLANES, True, "hardswish", "sm_86"),
        (torch.int8, COLUMNS, False, "mish", "sm_89"),
        (torch.float16, ANY_PLANES, False, "silu", "sm_120"),
    ],
    ids=name_of,
)
def test_each_dtype_layout_and_architecture_once(dtype, layout, sums, activation, architecture):
    assert_compiles_well(dtype, layout, sums, activation, architecture)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "layout", "sums"),
    [
        (dtype, layout, sums)
        for dtype, layout, sums in itertools.product(runtime.C_TYPES, LAYOUTS, [True, False])
        if dtype.is_floating_point or not sums
    ],
    ids=name_of,
)
def test_every_specialisation(dtype, layout, sums):
    for architecture in ARCHITECTURES:
        assert_compiles_well(dtype, layout, sums, None, architecture)
    for activation in batchnorm.SPECIALISED:
        assert_compiles_well(dtype, layout, sums, activation, "sm_90")


@pytest.mark.parametrize("architecture", [ARCHITECTURES[0], ARCHITECTURES[-1]])
def test_the_small_kernels_compile(architecture):
    assert b"check_message" in compile_cubin(message.source(), architecture).read_bytes()
    assert b"spread_positions" in compile_cubin(batchnorm.mask_source(), architecture).read_bytes()
