"""Compiles CUDA source with CuPy, and launches it on torch's current stream."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import addressof, c_char_p
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, cuda

from syncnorm._compat import current_gpu, current_raw_stream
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
KEPT_SCRATCH = 2**17  # doubles; more are allocated for each call

Kernel = Callable[[bytes], None]


class Card(NamedTuple):
    multiprocessors: int
    shared_memory: int  # bytes that the blocks on one multiprocessor share


class _Thread(threading.local):
    def __init__(self) -> None:
        self.has_context = False
        self.scratch: dict[tuple[int, int], Tensor] = {}  # by device and stream


_thread = _Thread()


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


def card(device: torch.device) -> Card:
    properties = cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, properties.shared_memory_per_multiprocessor)


def launcher(
    code: str,
    name: str,
    device: torch.device,
    grid: tuple[int, ...],
    block: tuple[int, ...],
    fixed: bytes = b"",
    shared: int = 0,
) -> Kernel:
    """Launches an `extern "C"` kernel, which is compiled when it is first needed.

    The kernel's one argument is the bytes given to the call, followed by the `fixed` ones. They go to the
    driver as they are, since converting arguments would take as long as the launch.
    """
    index, start = device.index, None

    def launch(call: bytes) -> None:
        nonlocal start
        if start is None or current_gpu() != index or not _thread.has_context:
            with cuda.device(index):
                cupy = load_cupy()
                cupy.cuda.runtime.setDevice(index)  # torch may not have, on a thread such as autograd's
                _thread.has_context = True
                sizes = *(*grid, 1, 1)[:3], *(*block, 1, 1)[:3], shared
                start = partial(cupy.cuda.driver.launchKernel, _function(code, name, device).ptr, *sizes)
                return launch(call)
        argument = c_char_p(call + fixed)
        start(current_raw_stream(index), addressof(argument), 0)

    return launch


def scratch(device: torch.device, size: int, tickets: bool) -> Tensor:
    """At least `size` doubles for the current stream, after `TICKETS` zeroed counters if it needs `tickets`.

    Kernels on one stream run in turn and leave the counters zero, so a thread's launches share these.
    """
    index = device.index
    stream = current_raw_stream(index)
    # A graph can be replayed on any stream, so it may share no stream's memory. Stream 0 cannot capture.
    if size > KEPT_SCRATCH or (stream and (current_gpu() != index or cuda.is_current_stream_capturing())):
        new = torch.empty(TICKETS // 2 + size, dtype=torch.float64, device=device)
        if tickets:  # in a graph, this is one more launch at every replay
            new[: TICKETS // 2].zero_()
        return new[TICKETS // 2 :]
    memory = _thread.scratch.get((index, stream))
    if memory is None:
        new = lasting_zeros(TICKETS // 2 + KEPT_SCRATCH, torch.float64, device)
        memory = _thread.scratch[index, stream] = new[TICKETS // 2 :]
    return memory


def lasting_zeros(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Memory for the current stream that outlives this call.

    While torch.compile warms up a CUDA graph, all that its thread allocates comes from the graph's pool,
    which hands it out again afterwards. So another thread allocates this.
    """
    allocate = partial(torch.zeros, size, dtype=dtype, device=device)
    if device.type != "cuda" or not current_raw_stream(device.index):  # no graph warms up on stream 0
        with torch.inference_mode(False):
            return allocate()
    stream = cuda.current_stream(device)  # a context manager for it would end by starting CUDA on GPU 0
    with ThreadPoolExecutor(1, initializer=cuda.set_stream, initargs=(stream,)) as thread:
        return thread.submit(allocate).result()


def uploader(target: Tensor, pinned: Tensor, stream: int) -> Callable[[], None]:
    """Queues a copy of `pinned` to `target`, in less than half the time that `copy_` takes."""
    driver, index = load_cupy().cuda.runtime, target.device.index
    arguments = target.data_ptr(), pinned.data_ptr(), target.nbytes, driver.memcpyHostToDevice

    def upload() -> None:
        if current_gpu() != index:  # stream 0 is that of whichever device is current
            with cuda.device(index):
                return upload()
        driver.memcpyAsync(*arguments, stream)

    return upload


@cache
def _module(code: str, device: torch.device) -> Any:
    return load_cupy().RawModule(code=code, options=OPTIONS)


@cache
def _function(code: str, name: str, device: torch.device) -> Any:
    try:
        return _module(code, device).get_function(name).kernel
    except OSError:  # CuPy's cache is full or read-only. Damaged files it finds by their checksums.
        os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
        return _module(code, device).get_function(name).kernel


@cache
def load_cupy() -> Any:
    if torch.version.hip:
        raise NotImplementedError("syncnorm's GPU kernels need NVIDIA's CUDA. ROCm is not supported.")
    try:
        os.makedirs(os.getenv("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache")), exist_ok=True)
    except OSError:  # CuPy's import needs the folder to exist, though a cache in memory never touches it
        os.environ.update(CUPY_CACHE_IN_MEMORY="1", CUPY_CACHE_DIR=os.sep)
    try:
        import cupy
    except ModuleNotFoundError as error:
        extra = f"cuda{(torch.version.cuda or '13').split('.')[0]}"
        raise ModuleNotFoundError(
            f'syncnorm needs CuPy for CUDA tensors: pip install "syncnorm[{extra}]"', name="cupy"
        ) from error
    return cupy
