"""The launch code, against the emulator's stand-ins and as much of real CuPy as works without a driver."""

import ctypes
import errno
import os
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import syncnorm
from syncnorm.kernels.batchnorm import Variant
from syncnorm.kernels.cuda import batchnorm, runtime
from tests.cuda import run_on_gpu
from tests.emulator import emulate_cuda, standins
from tests.support.jobs import run

CPU = torch.device("cpu")
CODE = runtime.source("") + (
    'extern "C" __global__ void count_last(i64* scratch) {'
    f"  unsigned* tickets = reinterpret_cast<unsigned*>(scratch) - {runtime.TICKETS};"
    "  if (is_last_block(tickets, gridDim.x) && threadIdx.x == 0) ++*scratch; }"
)


def launch(size=1):
    """The scratch memory, after checking that exactly one block came last."""
    scratch = runtime.scratch(CPU, size, tickets=True)
    count = scratch[:1].view(torch.int64).zero_()
    runtime.launcher(CODE, "count_last", CPU, (5,), (32,))(struct.pack("q", scratch.data_ptr()))
    assert count == 1 and len(scratch) >= size
    return scratch


def test_each_direction_is_two_launches_and_eval_is_one():
    layer, x = syncnorm.SyncBatchNorm(4, activation="relu"), torch.randn(2, 4, 8, requires_grad=True)
    with emulate_cuda() as gpu:
        layer(x, x).sum().backward()
        layer.eval()(x)
    names = [launch.name for launch in gpu.launches]
    assert names == ["sum_input", "normalize", "sum_gradient", "propagate", "normalize"]


def test_the_stream_is_read_at_every_launch():
    layer, x = syncnorm.SyncBatchNorm(4), torch.randn(2, 4, 8, requires_grad=True)
    with emulate_cuda() as gpu:
        layer(x)
        gpu.stream = 0x70
        y = layer(x)
        gpu.stream = 0x80
        y.sum().backward()
    assert [launch.stream for launch in gpu.launches] == [0, 0, 0x70, 0x70, 0x80, 0x80]


def test_the_tensors_device_is_current_only_during_the_launch():
    with emulate_cuda() as gpu:
        gpu.index = 3
        launch()
    assert [launch.device for launch in gpu.launches] == [CPU.index] and gpu.index == 3


def test_scratch_is_kept_per_thread_and_stream_with_its_tickets_at_zero():
    with emulate_cuda() as gpu, ThreadPoolExecutor(1) as other_thread:
        first = launch()
        assert launch() is first
        assert other_thread.submit(launch).result() is not first
        assert launch(runtime.KEPT_SCRATCH + 1) is not first
        gpu.stream = 0x90
        assert launch() is launch() is not first
    assert not any(ctypes.string_at(first.data_ptr() - 4 * runtime.TICKETS, 4 * runtime.TICKETS))


def test_a_captured_launch_has_scratch_of_its_own():
    with emulate_cuda() as gpu:
        gpu.stream = 0x90
        eager = launch()
        gpu.capturing = True
        assert eager is not launch() is not launch()


def test_a_captured_layer_clears_tickets_only_if_its_blocks_share_a_channel():
    variant = Variant(torch.float32, torch.float32, torch.float32, None, False, False)
    with emulate_cuda() as gpu:
        gpu.stream, gpu.capturing = 0x90, True
        small, large = (batchnorm.Kernels(variant, outer, 8, 64, CPU).scratch() for outer in (2, 9000))
    assert small.as_strided((1,), (1,), 0).isnan() and large.as_strided((1,), (1,), 0) == 0


def test_missing_cupy_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.raises(ModuleNotFoundError, match=r"syncnorm\[cuda12\]"):
        runtime.load_cupy.__wrapped__()


def test_rocm_is_said_to_be_unsupported(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(NotImplementedError, match="ROCm is not supported"):
        runtime.load_cupy.__wrapped__()


def test_the_backend_loads_without_numba_under_a_home_that_cannot_be_written(tmp_path, monkeypatch):
    pytest.importorskip("cupy")
    monkeypatch.delenv("CUPY_CACHE_DIR", raising=False)
    (tmp_path / "home").touch()  # a file, which stops root as well
    script = """if True:
        import os, sys, torch, syncnorm
        from syncnorm.kernels.cuda import batchnorm, binary, lrn, runtime
        runtime.load_cupy()
        assert os.environ["CUPY_CACHE_IN_MEMORY"] == "1" and "numba" not in sys.modules
        if torch.cuda.is_available():
            syncnorm.SyncBatchNorm(4).cuda()(torch.randn(2, 4, 8).cuda()).cpu()
    """
    done = run([sys.executable, "-c", script], env={"HOME": str(tmp_path / "home")})
    assert done.returncode == 0, done.stdout


def test_a_cache_with_no_room_is_done_without(monkeypatch):
    compile_anywhere = standins.RawModule.get_function

    def compile_and_save(module, name):
        if os.environ["CUPY_CACHE_IN_MEMORY"] != "1":
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        return compile_anywhere(module, name)

    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "0")
    monkeypatch.setattr(standins.RawModule, "get_function", compile_and_save)
    runtime._function.cache_clear()
    with emulate_cuda():
        launch()
    assert os.environ["CUPY_CACHE_IN_MEMORY"] == "1"


def test_the_gpu_suite_fails_without_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["run_on_gpu", str(tmp_path / "results")])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="need a GPU"):
        run_on_gpu.main()
    assert not (tmp_path / "results").exists()
