"""Compiles, caches and launches CPU kernels.

A kernel is a function of one pointer to its packed record. Every thread of a team runs all of it and
takes its own `share` of the work. The team is torch's own OpenMP pool: a second pool would fight it
for the cores, and Numba's is neither fork-safe nor quick to compile for.
"""

import ctypes
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numba
import torch
from numba import types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, register_jitable
from torch import get_num_threads

from syncnorm.kernels.cpu import calling
from syncnorm.kernels.cpu.calling import call_kernel
from syncnorm.kernels.cpu.shortcuts import CFunc, InlinedCompiler
from syncnorm.kernels.record import Record

Kernel = Callable[[bytes], object]

# Fewer elements than this are not worth waking a thread for.
ELEMENTS_PER_THREAD = 32768

# A kernel whose tensors total more than this writes past the cache, where its output could not stay.
STREAMING_BYTES = 16 << 20

_KERNEL = types.void(types.voidptr)
_OPTIONS = {"error_model": "numpy", "_nrt": False}
helper = register_jitable(forceinline=True, no_cfunc_wrapper=True, pipeline_class=InlinedCompiler, **_OPTIONS)

_openmp = ctypes.CDLL(torch._C.__file__)
_run_on_team = _openmp.GOMP_parallel
_run_on_team.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint]
_run_on_team.restype = None


def external(name: str, address: Any, result: Any, *arguments: Any) -> Any:
    """A C function for compiled code, which calls it by name and so can be cached."""
    llvm.add_symbol(f"syncnorm_{name}", ctypes.cast(address, ctypes.c_void_p).value)
    return types.ExternalFunction(f"syncnorm_{name}", result(*arguments))


def _from_openmp(name: str, result: Any, *arguments: Any) -> Any:
    return external(name, getattr(_openmp, name), result, *arguments)


thread_index = _from_openmp("omp_get_thread_num", types.int32)
_team_size = _from_openmp("omp_get_num_threads", types.int32)
# Inside a team this setting is each thread's own, and is dropped at the end, so it can carry our limit.
_limit = _from_openmp("omp_get_max_threads", types.int32)
_set_limit = _from_openmp("omp_set_num_threads", types.void, types.int32)
barrier = _from_openmp("GOMP_barrier", types.void)


@intrinsic
def unpack(_: Any, record: Any, fields: Any) -> Any:
    """A kernel's argument as an object with the attributes of a `Record.dtype`."""
    return fields.dtype(record, fields), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(fields.dtype)
    )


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
def _address(_: Any, record: Any) -> Any:
    return types.intp(record), lambda context, builder, _, args: builder.ptrtoint(
        args[0], context.get_value_type(types.intp)
    )


def team_member() -> Callable[[Any], None]:
    def kernel(record: Any) -> None:
        team = unpack(record, _TEAM_FIELDS)
        _set_limit(types.int32(team.limit))
        call_kernel(team.kernel, _address(record) + _TEAM_BYTES)

    return kernel


# Read at import, since the files may be upgraded while a job that has yet to compile something runs.
_SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].glob("**/*.py")))))


@functools.cache
def compile_kernel(build: Callable[..., Any], *options: Any, signature: Any = _KERNEL) -> Any:
    """Compiles `build(*options)`, which may close over plain constants only."""
    function = build(*options)
    # Numba notices neither edits to helpers nor other ranks writing its cache. With a file name of its
    # own for each source, processor and variant, racing ranks only replace a file with an equal one.
    machine = numba.__version__, cpu_target.target_context.codegen().magic_tuple()
    digest = hashlib.sha256(repr((_SOURCES.digest(), machine, options)).encode()).hexdigest()[:16]
    function.__qualname__ = f"{build.__name__}_{digest}"
    try:
        compiled = CFunc(function, (signature.args, signature.return_type), {}, dict(_OPTIONS))
        compiled.enable_caching()
        compiled.compile()
        return compiled
    except (OSError, RuntimeError):  # nowhere to write
        return numba.cfunc(signature, **_OPTIONS)(function)


def launcher(compiled: Any, most_threads: int, brief: bool = False) -> Kernel:
    """Runs a compiled kernel on torch's current number of threads, up to `most_threads`.

    A `brief` one takes microseconds, and keeps the GIL.
    """
    entry = compile_kernel(calling.entry, brief, signature=calling.ONE)
    run_alone = calling.builtin(entry.address, compiled.address)
    if most_threads <= 1:
        return run_alone

    header = _TEAM.pack(most_threads, compiled.address)

    def run(call: bytes) -> None:
        threads = get_num_threads()
        if threads == 1:
            run_alone(call)
        else:
            # Always the whole team: OpenMP ends the threads that a smaller one leaves out.
            _run_on_team(compile_kernel(team_member).address, header + call, threads, 0)

    return run
