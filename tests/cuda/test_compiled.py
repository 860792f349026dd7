"""The batch norm specialisations, compiled by NVRTC and read. Nothing here needs a GPU."""

import itertools

import pytest
import torch

from syncnorm.kernels.batchnorm import CURVED
from syncnorm.kernels.cuda import batchnorm, geometry, message, runtime
from tests.cuda.nvrtc import ARCHITECTURES, OTHER_ARCHITECTURES, disassemble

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
EVERY_ARCHITECTURE = [*ARCHITECTURES, *OTHER_ARCHITECTURES]


def assert_fits(dtype, layout, sums, activation, architecture):
    """It compiles with no warning, which one about launch bounds would be, and as the geometry expects."""
    for name, kernel in disassemble(
        batchnorm.source(dtype, layout, activation, sums=sums), architecture
    ).items():
        assert kernel.shared <= geometry.shared_bytes(layout, geometry.lanes(dtype.itemsize), sums=sums), name
        if architecture == "sm_90":  # a curve's backward holds a third input, and may spill a few registers
            assert kernel.stack <= (128 if activation in CURVED else 0), f"{name} spills"


# Each activation and each architecture meets several specialisations.
SAMPLE = [
    (*specialisation, *rest)
    for specialisation, *rest in zip(
        SPECIALISATIONS[::2],
        itertools.cycle([None, *batchnorm.SPECIALISED]),
        itertools.cycle(EVERY_ARCHITECTURE),
    )
]


@pytest.mark.parametrize(("dtype", "layout", "sums", "activation", "architecture"), SAMPLE, ids=name_of)
def test_a_sample_of_activations_and_architectures(dtype, layout, sums, activation, architecture):
    assert_fits(dtype, layout, sums, activation, architecture)


@pytest.mark.slow
@every_specialisation
def test_every_activation_and_architecture(dtype, layout, sums):
    for architecture in EVERY_ARCHITECTURE:
        assert_fits(dtype, layout, sums, None, architecture)
    for activation in batchnorm.SPECIALISED:
        assert_fits(dtype, layout, sums, activation, "sm_90")


@pytest.mark.parametrize("architecture", EVERY_ARCHITECTURE)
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
