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
        flags = [*FLAGS, *KERNEL_FLAGS, "-x", "c++", "-"]
        names = re.findall(r"\(\(used\)\)\s+void\s+(\w+)\s*\(", _compiler(*flags, "-E", "-P", text=text))
        text += "".join(f"\nEXPORT_KERNEL({name})" for name in names)
        _compiler(*flags, "-c", "-o", path.with_suffix(".o"), text=text)
        # Without start files, .bss holds the __shared__ variables and nothing else.
        _compiler("-shared", "-nostartfiles", path.with_suffix(".o"), scheduler()._name, "-o", path)
        path.with_suffix(".o").unlink()

    return _library(code, make)
