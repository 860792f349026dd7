"""The launch code, against the emulator's stand-ins and as much of real CuPy as works without a driver."""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import syncnorm
from syncnorm.kernels.cuda import runtime
from tests.emulator import emulate_cuda
from tests.support.jobs import run

CPU = torch.device("cpu")
CODE = runtime.source("") + (
    'extern "C" __global__ void report(i64* out, unsigned* tickets) {'
    "  if (is_last_block(tickets, gridDim.x) && threadIdx.x == 0) out[0] += 1, out[1] = i64(tickets); }"
)


def launch():
    """The address of the tickets, after checking that exactly one block came last."""
    out = torch.zeros(2, dtype=torch.int64)
    runtime.Kernel(CODE, "report", CPU, ticketed=True)((5,), (32,), out.data_ptr())
    assert out[0] == 1
    return out[1].item()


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


def test_tickets_are_kept_per_stream_and_left_at_zero():
    with emulate_cuda() as gpu:
        first, again = launch(), launch()
        gpu.stream = 0x90
        assert first == again != launch()
    assert not any(ctypes.string_at(first, 4 * runtime.TICKETS))


def test_a_captured_launch_has_tickets_of_its_own():
    with emulate_cuda(checked=True) as gpu:
        eager = launch()
        gpu.capturing = True
        assert len({eager, launch(), launch()}) == 3


def test_missing_cupy_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.raises(ModuleNotFoundError, match=r"syncnorm\[cuda12\]"):
        runtime._cupy.__wrapped__()


def test_cupy_loads_under_a_home_that_cannot_be_written(tmp_path, monkeypatch):
    pytest.importorskip("cupy")
    monkeypatch.delenv("CUPY_CACHE_DIR", raising=False)
    (tmp_path / "home").touch()  # a file, which stops root as well
    script = """if True:
        import os, torch, syncnorm.kernels.cuda.runtime
        syncnorm.kernels.cuda.runtime._cupy()
        assert os.environ["CUPY_CACHE_IN_MEMORY"] == "1"
        if torch.cuda.is_available():
            syncnorm.SyncBatchNorm(4).cuda()(torch.randn(2, 4, 8).cuda()).cpu()
    """
    done = run([sys.executable, "-c", script], env={"HOME": str(tmp_path / "home")})
    assert done.returncode == 0, done.stdout


@pytest.mark.skipif(torch.cuda.is_available(), reason="would launch a null function")
def test_real_cupy_takes_the_arguments_that_the_stand_in_does():
    cupy = pytest.importorskip("cupy")
    function = cupy.cuda.Function.__new__(cupy.cuda.Function)

    def call(*arguments):
        function((1, 1), (32, 1), arguments, 0, SimpleNamespace(ptr=0))

    # Arguments are packed before the driver is first needed.
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
        call(runtime.by_value(bytes(280)), 2**47, 0.5)
    for refused in bytes(280), np.zeros(2):
        with pytest.raises(TypeError):
            call(refused)
    assert hasattr(cupy.RawKernel, "kernel") and hasattr(cupy.cuda.Stream, "from_external")


def test_the_gpu_suite_fails_without_a_gpu(tmp_path):
    command = [sys.executable, "-m", "tests.cuda.run_on_gpu", tmp_path / "results"]
    done = run(command, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 1 and "need a GPU" in done.stdout
    assert not (tmp_path / "results").exists()
