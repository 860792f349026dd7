"""How CPU kernels are compiled, cached and launched, where the machine is not what it should be."""

import ctypes
import os
import resource
import sys

import numba
import pytest

from syncnorm.kernels.cpu.runtime import compile_kernel, launcher, unpack
from syncnorm.kernels.record import Record
from tests.support.jobs import run, run_job

FIELDS = Record("Result", "value").dtype
PROGRAM = """if True:
    import torch, syncnorm
    x = torch.arange(8.0).view(2, 4)
    torch.testing.assert_close(syncnorm.SyncBatchNorm(4, eps=0).eval()(x), x)
"""


def test_ranks_start_together_on_a_cold_cache_and_a_later_job_compiles_nothing(tmp_path):
    environment = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    cold, warm = (run_job(ranks, "-c", PROGRAM, env=environment) for ranks in (2, 1))
    assert (cold.returncode, warm.returncode) == (0, 0), cold.stdout + warm.stdout
    assert "data saved" in cold.stdout
    assert "data loaded" in warm.stdout
    assert "data saved" not in warm.stdout
    assert cold.stdout.count("compiling CPU kernels") in (1, 2)  # a late rank finds them cached
    assert "compiling" not in warm.stdout


def write_seven():
    def kernel(record):
        unpack(record, FIELDS).value = 7

    return kernel


@pytest.fixture
def is_cached(tmp_path, monkeypatch):
    """Runs a kernel as a new process would, and tells whether it came from the cache."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def start():
        compiled, result = compile_kernel.__wrapped__(write_seven), ctypes.create_string_buffer(8)
        launcher(compiled, 1)(result)
        assert result.value == b"\7"
        return compiled.cache_hits == 1

    return start


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"], ids=["index", "data"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.5, 0.999])
def test_a_file_that_was_cut_short_is_repaired(is_cached, tmp_path, pattern, kept):
    assert not is_cached()
    (path,) = tmp_path.rglob(pattern)
    os.truncate(path, int(kept * path.stat().st_size))
    assert not is_cached()
    assert is_cached()


def test_kernels_run_while_the_disk_is_full(is_cached, tmp_path):
    is_cached()
    os.truncate(*tmp_path.rglob("*.nbi"), 0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        cached = is_cached()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [cached, is_cached(), is_cached()] == [False, False, True]


def test_kernels_run_on_one_thread_where_torch_has_no_openmp():
    program = """if True:
        import ctypes.util, torch, syncnorm._compat
        syncnorm._compat.TORCH_LIBRARY = ctypes.util.find_library("m")
        torch.set_num_threads(3)
        x = torch.randn(4, 8, 100, 100)
        torch.testing.assert_close(syncnorm.SyncBatchNorm(8)(x), torch.nn.BatchNorm2d(8)(x))
        assert not syncnorm.kernels.cpu.runtime._HAS_TEAM
    """
    done = run([sys.executable, "-c", program])
    assert done.returncode == 0, done.stdout
