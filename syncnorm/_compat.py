"""The private torch names that the package uses. tests/test_compat.py pins what each one does."""

from typing import Any

import torch

_C: Any = torch._C

# Devices

# `torch.cuda`'s own functions take microseconds, at every launch. Builds without CUDA lack these.
current_gpu: Any = getattr(_C, "_cuda_getDevice", None)
current_raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
# The library through which torch's OpenMP can be reached.
TORCH_LIBRARY: str = _C.__file__

# Processes

# Layers
