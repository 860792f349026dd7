"""Compiles CUDA source with CuPy, and launches it on torch's current stream."""

import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import _C, cuda

from syncnorm.kernels.record import Record

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.float16: "__half",
    torch.bfloat16: "__nv_bfloat16",
    torch.int8: "signed char",
}
# `enum Dtype` in common.cuh, for small arrays whose dtype is not worth a specialisation.
DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}

OPTIONS = ("--std=c++17",)
TICKETS = 4096


@cache
def source(files: str, *records: Record, **constants: int | torch.dtype) -> str:
    """One translation unit: the `constants` as macros, the `records`, common.cuh, then the `files`.

    The files are pasted in, not included, so that CuPy's disk cache sees every edit to them.
    """
    lines = [
        f"#define {name} {C_TYPES[value] if isinstance(value, torch.dtype) else int(value)}"
        for name, value in constants.items()
    ]
    lines += [record.declaration for record in records]
    for name in ["common.cuh", *files.split()]:
        lines += [f'#line 1 "{name}"', (Path(__file__).parent / name).read_text(encoding="utf-8")]
    return "\n".join(lines)


def by_value(packed: bytes) -> np.ndarray:
    """A packed record as a kernel argument."""
    # Opaque bytes, because CuPy has NumPy describe the dtype at each launch, field by field.
    return np.frombuffer(packed, _opaque(len(packed)))


def multiprocessors(device: torch.device) -> int:
    return cuda.get_device_properties(device).multi_processor_count


class Kernel:
    """An `extern "C"` kernel on one device, compiled at its first launch.

    A Python int arrives as `long long` or as a pointer, and a Python float as `double`. A `ticketed`
    kernel gets a last argument of `TICKETS` zeroed counters for `is_last_block`.
    """

    def __init__(self, code: str, name: str, device: torch.device, *, ticketed: bool = False) -> None:
        self._code, self._name, self._device, self._ticketed = code, name, device, ticketed
        self._index = device.index
        self._function: Any = None

    def __call__(
        self, grid: tuple[int, ...], block: tuple[int, ...], *arguments: Any, shared: int = 0
    ) -> None:
        """`grid` must not be empty: CuPy would launch one block."""
        index = self._index
        if _C._cuda_getDevice() != index:
            with cuda.device(index):
                return self(grid, block, *arguments, shared=shared)
        if self._function is None:
            self._function = _module(self._code, self._device).get_function(self._name).kernel
        stream = _stream(index, _C._cuda_getCurrentRawStream(index))
        if self._ticketed:
            if cuda.is_current_stream_capturing():
                # A graph can be replayed on any stream, so it may share no stream's counters.
                tickets = torch.zeros(TICKETS, dtype=torch.int32, device=self._device)
                arguments += (tickets.data_ptr(),)
            else:
                arguments += (_tickets(index, stream.ptr),)
        self._function(grid, block, arguments, shared, stream)


@cache
def _opaque(size: int) -> np.dtype:
    return np.dtype((np.void, size))


@cache
def _module(code: str, device: torch.device) -> Any:
    return _cupy().RawModule(code=code, options=OPTIONS)


@cache
def _stream(index: int, handle: int) -> Any:
    return _cupy().cuda.Stream.from_external(cuda.current_stream(index))


@cache
def _tickets(index: int, stream: int) -> int:
    """Kernels on one stream run in turn and leave the counters zero, so they share one set for ever."""
    # Not from torch's allocator, which may be serving a private pool that nothing should outlive.
    driver = _cupy().cuda.runtime
    address = driver.malloc(4 * TICKETS)
    driver.memsetAsync(address, 0, 4 * TICKETS, stream)
    return address


@cache
def _cupy() -> Any:
    _avoid_unwritable_cache()
    try:
        import cupy
    except ModuleNotFoundError as error:
        extra = f"cuda{(torch.version.cuda or '13').split('.')[0]}"
        raise ModuleNotFoundError(
            f'syncnorm needs CuPy for CUDA tensors: pip install "syncnorm[{extra}]"', name="cupy"
        ) from error
    return cupy


def _avoid_unwritable_cache() -> None:
    """CuPy fails at import if it cannot make its cache folder, and later if it cannot write there."""
    folder = os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache"))
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        # The folder only has to exist: a cache in memory neither reads nor writes it.
        os.environ.update(CUPY_CACHE_IN_MEMORY="1", CUPY_CACHE_DIR=os.sep)
