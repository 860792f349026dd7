"""Every batch norm specialisation, compiled by NVRTC and read. Nothing here needs a GPU."""

import pytest
import torch

from syncnorm.kernels.cuda import batchnorm, geometry, message, runtime
from tests.cuda.nvrtc import ARCHITECTURES, compile_cubin, disassemble

FLOAT64 = r"\bD(ADD|MUL|FMA|SETP)\b|\.F64\b"
RUN, FOLD = 32, 13  # elements summed in float32, and the float64 instructions that add them on


def name_of(value):
    if isinstance(value, geometry.Layout):
        return "+".join(flag for flag, on in value._asdict().items() if on) or "planes"
    return {True: "sums", False: "outputs"}.get(value, str(value).removeprefix("torch."))


SPECIALISATIONS = [
    (dtype, layout, sums)
    for dtype in runtime.C_TYPES
    for layout in geometry.LAYOUTS
    for sums in (True, False)
    if dtype.is_floating_point or not sums
]
every_specialisation = pytest.mark.parametrize(("dtype", "layout", "sums"), SPECIALISATIONS, ids=name_of)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@every_specialisation
def test_compiles(dtype, layout, sums, architecture):
    assert compile_cubin(batchnorm.source(dtype, layout, sums=sums), architecture).stat().st_size


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_small_kernels_compile(architecture):
    assert disassemble(message.source(), architecture)["check_message"].stack == 0
    assert disassemble(batchnorm.mask_source(), architecture)["pack_mask"].stack == 0


@every_specialisation
def test_machine_code(dtype, layout, sums):
    kernels = disassemble(batchnorm.source(dtype, layout, sums=sums), "sm_90")
    assert set(kernels) == ({"sum_input", "sum_gradient"} if sums else {"normalize", "propagate"})
    bits = 8 * dtype.itemsize * geometry.lanes(dtype.itemsize)
    assert bits == (64 if dtype == torch.int8 else 128)
    load = rf"LDG\.E\.{bits} "

    for name, kernel in kernels.items():
        assert kernel.stack == 0, f"{name} spills"
        loop = next(loop for loop in kernel.loops() if loop.count(load) >= geometry.DEPTH)
        assert loop.count(load) == geometry.DEPTH * (1 if name == "sum_input" else 2), name
        assert loop.count(rf"STG\.E\.{bits} ") >= (0 if sums else geometry.DEPTH), name
        assert not loop.count(r"\b(CALL|MUFU|ATOMG?|REDG?|LD|ST)\b"), (
            f"{name} divides or leaves the fast path"
        )

        # Arithmetic between two loads would make the second wait for the first.
        loads = [address for address, text in loop.code if f"LDG.E.{bits} " in text]
        assert not loop.between(loads[0], loads[-1]).count(r"\b[FD](ADD|FMA)\b"), name

        if dtype == torch.float64:
            assert loop.count(FLOAT64) > FOLD, name
        else:
            whole_run = sums and not layout.columns and geometry.DEPTH * bits // (8 * dtype.itemsize) == RUN
            assert loop.count(FLOAT64) <= (FOLD if whole_run else 0), name
