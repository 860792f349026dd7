"""Binary weights on a GPU: one launch for a wholly binary layer, and two for a mixed one."""

import numpy as np
import torch

from syncnorm.kernels.binary import QUANTIZE
from syncnorm.kernels.cuda import runtime

# Up to here each block ranks its own key, which spares a launch but is quadratic in the filters.
MOST_SELF_RANKED = 4096
_MOST_BLOCKS = 2**31 - 1


def source(dtype: torch.dtype, result_dtype: torch.dtype) -> str:
    return runtime.source("binary.cu", QUANTIZE, WEIGHT=dtype, RESULT=result_dtype)


class Kernels:
    def __init__(
        self, dtype: torch.dtype, result_dtype: torch.dtype, filters: int, size: int, device: torch.device
    ) -> None:
        if filters > _MOST_BLOCKS:
            raise ValueError(f"a binary layer on a GPU has at most {_MOST_BLOCKS} filters, not {filters}")
        code = source(dtype, result_dtype)
        self._score, self._find_cutoff, self._write = (
            runtime.Kernel(code, name, device) for name in ("score_filters", "find_cutoff", "write_filters")
        )
        self._grid, self._block = (filters,), (32 * min(8, -(-size // 256)),)
        self._has_cutoff = int(filters > max(MOST_SELF_RANKED, size))

    def quantize(self, call: bytes) -> None:
        record, fields = runtime.by_value(call), np.frombuffer(call, QUANTIZE.dtype)[0]
        if fields["keys"]:
            if fields["step"] >= 0 and runtime.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "a CUDA graph would repeat one draw of binary filters for ever; "
                    "capture in eval mode or at ratio 1"
                )
            self._score(self._grid, self._block, record)
            if self._has_cutoff:
                self._find_cutoff((1,), (1024,), record)
        self._write(self._grid, self._block, record, self._has_cutoff)
