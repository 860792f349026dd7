import pytest
import torch

from syncnorm.kernels.cuda.binary import source
from tests.cuda.nvrtc import ARCHITECTURES, compile_cubin, disassemble

HALVES = [torch.float16, torch.bfloat16]
PAIRS = [(dtype, dtype) for dtype in (torch.float32, torch.float64, *HALVES)]
PAIRS += [(torch.float32, half) for half in HALVES]


@pytest.mark.parametrize(("dtypes", "architecture"), list(zip(PAIRS, ARCHITECTURES, strict=True)), ids=str)
def test_each_specialisation_and_architecture_compiles(dtypes, architecture):
    assert b"write_filters" in compile_cubin(source(*dtypes), architecture).read_bytes()


def test_no_kernel_spills():
    kernels = disassemble(source(torch.float32, torch.bfloat16))
    assert {name: kernel.stack for name, kernel in kernels.items()} == dict.fromkeys(
        ["score_filters", "find_cutoff", "write_filters"], 0
    )
