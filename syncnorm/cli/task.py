"""What the launcher tells each rank's shim, and what a shim tells it back."""

import base64
import json
import re
import textwrap
import zlib
from typing import Literal, NamedTuple, Self

# mpiexec blends all ranks' codes, or waits on. So each shim ends with a line that the launcher reads too.
REPORT = re.compile(rb"syncnorm: rank (\d+) on \S+ ended with code (\d+)([^\n]{0,60}) \(job (\d+)\)\n")


class ScriptExtras(NamedTuple):
    """What a rank does around the script."""

    patch: bool = False
    fuse: bool = False
    profile: bool = False
    profile_json: str | None = None


class Task(NamedTuple):
    job: int  # marks this job's reports in the output
    program: list[str]  # a script or module, and its arguments
    is_module: bool
    extras: ScriptExtras
    folder: str
    label: bool
    log_folder: str | None
    cores: Literal["pin", "share", "leave"]
    signal_meanings: list[tuple[int, int]]  # (the signal that arrives, the signal that it stands for)
    first_host: str
    port: int  # free on the launching host
    first_ranks: list[int]  # of each host, if the launcher placed them
    variables: dict[str, str]
    visible_gpus: dict[str, str]  # CUDA_VISIBLE_DEVICES by host, as it describes the launching one alone

    def encode(self) -> list[str]:
        """Words that no launcher or shell alters. mpiexec itself acts on a bare ":" or "--mca"."""
        text = base64.b32encode(zlib.compress(json.dumps(self).encode())).decode()
        return textwrap.wrap(text, 60_000)  # Linux takes at most 128 KiB in one argument

    @classmethod
    def decode(cls, words: list[str]) -> Self:
        return cls(*json.loads(zlib.decompress(base64.b32decode("".join(words)))))
