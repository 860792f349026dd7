import ctypes
import sys
import threading

import pytest

from syncnorm.kernels.cpu.runtime import compile_kernel, launcher, unpack
from syncnorm.kernels.cpu.simd_memory import poll
from syncnorm.kernels.record import Record

WAIT = Record("Wait", "flag")
FIELDS = WAIT.dtype


def wait_for_flag():
    def kernel(record):
        while not poll(unpack(record, FIELDS).flag):
            pass

    return kernel


@pytest.fixture(scope="module")
def wait():
    return launcher(compile_kernel(wait_for_flag), 1)


def test_other_threads_run_while_a_kernel_does(wait):
    """The watchdog depends on it. A kernel that held the GIL would never see this flag."""
    flag = ctypes.c_int64()
    setter = threading.Timer(0.05, setattr, (flag, "value", 1))
    setter.start()
    wait(WAIT.pack(ctypes.addressof(flag)))
    assert flag.value == 1


def test_calls_neither_leak_nor_drop_references(wait):
    flag = ctypes.c_int64(1)
    record = WAIT.pack(ctypes.addressof(flag))
    before = sys.getrefcount(record), sys.getrefcount(wait.__self__)
    for _ in range(100):
        wait(record)
    after = sys.getrefcount(record), sys.getrefcount(wait.__self__)
    assert after == before


def test_a_record_that_is_not_bytes_is_refused(wait):
    with pytest.raises(TypeError, match="expected bytes"):
        wait(None)
