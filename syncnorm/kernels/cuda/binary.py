"""Binary weights on a GPU: one launch for a wholly binary layer, and two for a mixed one."""

import torch

from syncnorm.kernels.binary import QUANTIZE
from syncnorm.kernels.cuda import runtime
from syncnorm.kernels.record import Record

# Up to here each block ranks its own key, which spares a launch but is quadratic in the filters.
MOST_SELF_RANKED = 4096
_MOST_BLOCKS = 2**31 - 1
_RANKING = Record("Ranking", "has_cutoff")


def source(dtype: torch.dtype, result_dtype: torch.dtype) -> str:
    return runtime.source("binary.cu", QUANTIZE, _RANKING, WEIGHT=dtype, RESULT=result_dtype)


class Kernels:
    def __init__(
        self, dtype: torch.dtype, result_dtype: torch.dtype, filters: int, size: int, device: torch.device
    ) -> None:
        if filters > _MOST_BLOCKS:
            raise ValueError(f"a binary layer on a GPU has at most {_MOST_BLOCKS} filters, not {filters}")
        code = source(dtype, result_dtype)
        self._has_cutoff = filters > max(MOST_SELF_RANKED, size)
        each_filter = device, (filters,), (32 * min(8, -(-size // 256)),)
        self._score = runtime.launcher(code, "score_filters", *each_filter)
        self._find_cutoff = runtime.launcher(code, "find_cutoff", device, (1,), (1024,))
        self._write = runtime.launcher(code, "write_filters", *each_filter, _RANKING.pack(self._has_cutoff))

    def quantize(self, call: bytes) -> None:
        fields = QUANTIZE.unpack(call)
        if fields.keys:
            if fields.step >= 0 and runtime.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "a CUDA graph would repeat one draw of binary filters for ever; "
                    "capture in eval mode or at ratio 1"
                )
            self._score(call)
            if self._has_cutoff:
                self._find_cutoff(call)
        self._write(call)
