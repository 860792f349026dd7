"""Compiles, caches and launches CPU kernels.

A kernel is a C function of one pointer to its packed record. Every thread of a team runs all of it and
takes its own `share` of the work. The team is torch's own OpenMP pool: a second pool would fight it
for the cores, and Numba's is neither fork-safe nor quick to compile for. Where torch has no such pool,
the team is the calling thread alone.
"""

import ctypes
import functools
import hashlib
import logging
import pickle
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import event
from numba.extending import intrinsic, register_jitable
from torch import Tensor, get_num_threads

from syncnorm._compat import TORCH_LIBRARY
from syncnorm.kernels.record import Record

Kernel = Callable[[bytes], object]

# Fewer elements than this are not worth waking a thread for.
ELEMENTS_PER_THREAD = 32768

# A kernel whose tensors total more than this writes past the cache, where its output could not stay.
# A lower limit makes the kernel itself faster still, but whatever reads the output loses more.
STREAMING_BYTES = 8 << 20

_KERNEL = types.void(types.voidptr)
_OPTIONS = {"error_model": "numpy", "_nrt": False}
helper = register_jitable(forceinline=True, no_cfunc_wrapper=True, **_OPTIONS)
# Numba optimizes and assembles each helper, and then again inside each of its callers. For a large one
# with a single caller, it is quicker to paste it in before it is compiled at all.
pasted = numba.njit(inline="always", **_OPTIONS)

_openmp = ctypes.CDLL(TORCH_LIBRARY)
_HAS_TEAM = hasattr(_openmp, "GOMP_parallel")


def _from_openmp(name: str, result: Any, *arguments: Any) -> Any:
    """A C function for compiled code, which calls it by name and so can be cached."""
    llvm.add_symbol(f"syncnorm_{name}", ctypes.cast(getattr(_openmp, name), ctypes.c_void_p).value)
    return types.ExternalFunction(f"syncnorm_{name}", result(*arguments))


if _HAS_TEAM:
    thread_index = _from_openmp("omp_get_thread_num", types.int32)
    _team_size = _from_openmp("omp_get_num_threads", types.int32)
    # Inside a team this setting is each thread's own, and is dropped at the end, so it can carry our limit.
    _limit = _from_openmp("omp_get_max_threads", types.int32)
    _set_limit = _from_openmp("omp_set_num_threads", types.void, types.int32)
    barrier = _from_openmp("GOMP_barrier", types.void)
else:
    thread_index, barrier = helper(lambda: 0), helper(lambda: None)
    _team_size = _limit = helper(lambda: 1)


@intrinsic
def unpack(_: Any, record: Any, fields: Any) -> Any:
    """A kernel's argument as an object with the attributes of a `Record.dtype`."""
    return fields.dtype(record, fields), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(fields.dtype)
    )


@intrinsic
def advance(_: Any, record: Any, size: Any) -> Any:
    """The record that starts `size` bytes on."""
    return record(record, types.int64), lambda context, builder, _, args: builder.gep(args[0], [args[1]])


@helper
def thread_count() -> int:
    """The threads that work. Any others only keep the barriers, and own no scratch memory."""
    return min(_team_size(), _limit())


@helper
def share(count: int) -> tuple[int, int]:
    """The start and stop of this thread's part of `count` items."""
    index, threads = thread_index(), thread_count()
    return (count * index // threads, count * (index + 1) // threads) if index < threads else (0, 0)


_TEAM = Record("Team", "limit kernel")  # the kernel's own record follows
_TEAM_FIELDS, _TEAM_BYTES = _TEAM.dtype, _TEAM.dtype.itemsize


@intrinsic
def _call_kernel(_: Any, address: Any, record: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [args[1].type])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), [args[1]])

    return types.void(types.int64, record), lower


def team_member() -> Callable[[Any], None]:
    def kernel(record: Any) -> None:
        team = unpack(record, _TEAM_FIELDS)
        _set_limit(types.int32(team.limit))
        _call_kernel(team.kernel, advance(record, _TEAM_BYTES))

    return kernel


# Read at import, since the files may be upgraded while a job that has yet to compile something runs.
_FILES = sorted(file for folder in Path(__file__).parents[:2] for file in folder.glob("*.py"))
_SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, _FILES)))
_PROCESSOR = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
_TARGET = numba.__version__, numba.config.CPU_NAME, numba.config.CPU_FEATURES, _PROCESSOR, _HAS_TEAM


class _FirstCompilation(event.Listener):
    """Says once why the first step takes seconds, so that it is not taken for a hang."""

    announced = False

    def on_start(self, _: Any) -> None:
        if not _FirstCompilation.announced:
            _FirstCompilation.announced = True
            logging.getLogger("syncnorm").warning(
                "syncnorm: compiling CPU kernels. This takes some seconds once, and is then cached."
            )

    def on_end(self, _: Any) -> None:
        pass


@functools.cache
def compile_kernel(build: Callable[..., Any], *options: Any) -> Any:
    """Compiles `build(*options)`, which may close over plain constants only."""
    function = build(*options)
    # Numba notices neither edits to helpers nor other ranks writing its cache. With a file name of its
    # own for each source, processor and variant, racing ranks only replace a file with an equal one.
    digest = hashlib.sha256(repr((_SOURCES.digest(), _TARGET, options)).encode()).hexdigest()[:16]
    function.__qualname__ = f"{build.__name__}_{digest}"
    with event.install_listener("numba:compile", _FirstCompilation()):
        return _load_or_compile(function)


def _load_or_compile(function: Callable[[Any], None]) -> Any:
    cached = numba.cfunc(_KERNEL, cache=True, **_OPTIONS)
    try:
        try:
            return cached(function)
        except (EOFError, pickle.UnpicklingError):  # a file was cut short, as by a full disk
            numba.njit(cache=True)(function).recompile()  # compiles nothing, and empties the cache's index
            return cached(function)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):  # nowhere to write
        return numba.cfunc(_KERNEL, **_OPTIONS)(function)


def launcher(compiled: Any, most_threads: int) -> Kernel:
    """Runs a compiled kernel without the GIL, on torch's current number of threads up to `most_threads`."""
    run_alone = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(compiled.address)
    if most_threads <= 1 or not _HAS_TEAM:
        return run_alone

    header = _TEAM.pack(most_threads, compiled.address)
    arguments = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint
    run_on_team = ctypes.CFUNCTYPE(None, *arguments)(("GOMP_parallel", _openmp))

    def run(call: bytes) -> None:
        threads = get_num_threads()
        if threads == 1:
            run_alone(call)
        else:
            # Always the whole team: OpenMP ends the threads that a smaller one leaves out.
            run_on_team(compile_kernel(team_member).address, header + call, threads, 0)

    return run


class _Thread(threading.local):
    scratch: tuple[int, Any] = 0, None  # the size, and the memory


_thread = _Thread()


def scratch(size: int) -> Tensor:
    """At least `size` doubles, which all of this thread's launches share."""
    kept, memory = _thread.scratch
    if kept < size:
        with torch.inference_mode(False):
            memory = torch.zeros(size, dtype=torch.float64, device="cpu")
        _thread.scratch = size, memory
    return memory
