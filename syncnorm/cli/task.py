"""What the launcher tells each rank's shim, and what a shim tells it back."""

import base64
import json
import re
import signal
import zlib
from typing import Literal, NamedTuple, Self

_WORD = 60_000  # Linux takes at most 128 KiB in one argument


class Task(NamedTuple):
    job: str  # marks this job's reports in the output
    program: list[str]  # a script or module, and its arguments
    is_module: bool
    folder: str
    label: bool
    log_folder: str | None
    cores: Literal["pin", "share", "leave"]
    disguises: list[tuple[int, int]]  # (the signal that arrives, the signal that it stands for)

    def encode(self) -> list[str]:
        """Words that no launcher or shell alters. mpiexec itself acts on a bare ":" or "--mca"."""
        text = base64.b32encode(zlib.compress(json.dumps(self).encode())).decode()
        return [text[start : start + _WORD] for start in range(0, len(text), _WORD)]

    @classmethod
    def decode(cls, words: list[str]) -> Self:
        return cls(*json.loads(zlib.decompress(base64.b32decode("".join(words)))))


def failure_report(job: str, rank: int, host: str, code: int, killed_by: int) -> bytes:
    """A line for the user that the launcher reads too: mpiexec blends all ranks' codes, or waits on."""
    cause = f", {signal.strsignal(killed_by)}" if killed_by else ""
    return f"syncnorm: rank {rank} on {host} ended with code {code}{cause} (job {job})\n".encode()


def reported_code(job: str, output: bytes) -> int | None:
    found = re.search(rf" ended with code (\d+)[^\n]{{0,60}} \(job {job}\)".encode(), output)
    return int(found[1]) if found else None
