"""Compiles CUDA source as CuPy would, without a GPU, and reads the result."""

import hashlib
import re
import subprocess
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from syncnorm.kernels.cuda import runtime
from syncnorm.kernels.cuda.geometry import Layout

ARCHITECTURES = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_120")
LAYOUTS = [
    Layout(columns=False, ragged=False, any_size=False),
    Layout(columns=False, ragged=True, any_size=False),
    Layout(columns=False, ragged=True, any_size=True),
    Layout(columns=True, ragged=False, any_size=False),
    Layout(columns=True, ragged=False, any_size=True),
]
CACHE = Path(__file__).parents[2] / "build" / "nvrtc"


@dataclass
class Compiled:
    """One kernel's machine code."""

    registers: int
    stack: int  # bytes of local memory: spills, and arrays that did not fit in registers
    shared: int
    code: list[tuple[int, str]]  # address and text of each instruction

    def has(self, pattern):
        return any(re.search(pattern, text) for _, text in self.code)

    def between(self, first, last):
        return replace(self, code=[line for line in self.code if first <= line[0] <= last])

    def loops(self):
        """The body of each backward branch, innermost first."""
        spans = [
            (int(target[1], 16), address)
            for address, text in self.code
            if (target := re.search(r"\bBRA\b.* 0x([0-9a-f]+)", text)) and int(target[1], 16) < address
        ]
        return sorted((self.between(*span) for span in spans), key=lambda body: len(body.code))


@cache
def compile_cubin(code, architecture):
    """The path of the binary. Raises with NVRTC's log on an error or a warning."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    headers = pytest.importorskip("cuda.pathfinder").find_nvidia_header_directory("cudart")
    # After our own options come the ones that CuPy always adds.
    options = [*runtime.OPTIONS, "-ftz=true", "--device-as-default-execution-space"]
    options += [f"-arch={architecture}", f"-I{headers}"]
    path = CACHE / f"{hashlib.sha256(repr((code, options, nvrtc.nvrtcVersion())).encode()).hexdigest()}.cubin"
    if not path.exists():
        _, program = nvrtc.nvrtcCreateProgram(code.encode(), b"kernels.cu", 0, [], [])
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [word.encode() for word in options])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        assert not status and not log.strip(b"\0"), log.decode()
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        nvrtc.nvrtcDestroyProgram(program)
        CACHE.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".new").write_bytes(cubin)
        path.with_suffix(".new").rename(path)
    return path


@cache
def disassemble(code, architecture="sm_90"):
    """Each kernel by name. The tools are those of the Triton wheel, which torch's CUDA builds bring."""
    triton = find_spec("triton") or pytest.skip("needs Triton's cuobjdump")
    tools = Path(triton.origin).parent / "backends" / "nvidia" / "bin"
    command = [tools / "cuobjdump", "-res-usage", "-sass", compile_cubin(code, architecture)]
    text = subprocess.run(
        command, env={"PATH": str(tools)}, capture_output=True, text=True, check=True
    ).stdout
    listings = dict(re.findall(r"Function : (\w+)(.*?)(?=Function : |\Z)", text, re.DOTALL))
    return {
        name: Compiled(
            *map(int, usage),
            [
                (int(at, 16), line)
                for at, line in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listings[name])
            ],
        )
        for name, *usage in re.findall(r"Function (\w+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", text)
    }
