"""Compiles CUDA source for the host, with a disk cache keyed by content."""

import ctypes
import hashlib
import platform
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / "build" / "emulator"
COMPILER = shutil.which("g++")

FLAGS = ["-std=c++17", "-O1", "-march=native", "-fPIC", "-fno-exceptions", "-U_FORTIFY_SOURCE", "-w"]
KERNEL_FLAGS = [
    *("-I", HERE / "include", "-include", "device.h"),
    *("-fno-strict-aliasing", "-fno-math-errno", "-fvisibility=hidden", "-fno-gnu-unique"),
    *("-pipe", "-fno-use-linker-plugin", "-fno-asynchronous-unwind-tables"),  # to build sooner
    *("-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"),
    "-fsanitize=alignment,bounds,shift-exponent,integer-divide-by-zero",
]


def _compiler(*arguments, text=None):
    done = subprocess.run([COMPILER, *arguments], input=text, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the host compiler failed:\n{done.stderr}")
    return done.stdout


@cache
def _own_sources():
    return [
        path.read_text() for pattern in ("*.h", "*.cpp", "build.py") for path in sorted(HERE.rglob(pattern))
    ]


def _library(key, make):
    """`make(path)` runs once among all processes. PyDLL keeps the GIL, so launches never overlap."""
    digest = hashlib.sha256(repr((key, _own_sources(), platform.node())).encode()).hexdigest()
    path = CACHE / f"{digest[:24]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            make(path.with_suffix(".new"))
            path.with_suffix(".new").rename(path)
    return ctypes.PyDLL(str(path))


@cache
def scheduler():
    library = _library("", lambda path: _compiler(*FLAGS, "-shared", *HERE.glob("*.cpp"), "-o", path))
    library.launch.restype = ctypes.c_char_p
    return library


@cache
def kernels(code):
    def make(path):
        text = re.sub(
            r"extern __shared__ (?:__align__\(\d+\) )?([\w: ]+) (\w+)\[\];",
            r"\1* \2 = reinterpret_cast<\1*>(emulator::builtins.dynamic_shared);",
            code,
        )
        names = re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\(", text)
        text += "".join(f"\nEXPORT_KERNEL({name})" for name in names)
        # Without the standard libraries, the scheduler answers the sanitizers' calls, and .bss holds the
        # __shared__ variables and nothing else.
        link = ["-x", "none", "-shared", "-nostdlib", scheduler()._name, "-lm", "-lgcc", "-o", path]
        _compiler(*FLAGS, *KERNEL_FLAGS, "-x", "c++", "-", *link, text=text)

    return _library(code, make)
