import pytest
import torch

from syncnorm.kernels.cuda.binary import source
from tests.cuda.nvrtc import ARCHITECTURES, compile_cubin

HALVES = [torch.float16, torch.bfloat16]
PAIRS = [(dtype, dtype) for dtype in (torch.float32, torch.float64, *HALVES)]
PAIRS += [(torch.float32, half) for half in HALVES]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("dtypes", PAIRS, ids=str)
def test_every_specialisation_compiles(dtypes, architecture):
    assert b"write_filters" in compile_cubin(source(*dtypes), architecture).read_bytes()
