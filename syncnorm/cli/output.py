"""Passes a rank's output on in whole, labelled lines."""

import contextlib
import os
import re
import select
import time
from io import FileIO

_HOLD_SECONDS = 0.2
_LINE_START = re.compile(rb"(?<=\n)(?=.)|(?<=\r)(?=[^\n])", re.DOTALL)  # a carriage return redraws the line


def write_all(descriptor: int, data: bytes) -> None:
    with contextlib.suppress(OSError):  # nobody is listening any more
        while data:
            select.select([], [descriptor], [])
            with contextlib.suppress(BlockingIOError):  # mpiexec may make a shared stream non-blocking
                data = data[os.write(descriptor, data) :]


def say(message: str) -> None:
    write_all(2, os.fsencode(f"syncnorm: {message}\n"))


def relay(source: int, target: int, label: bytes, log: FileIO | None = None) -> None:
    """Copies a stream to its end.

    An unfinished line is held back, so that ranks do not cut into each other's lines, but only briefly,
    so that prompts and progress bars appear.
    """
    held, last, due, is_open = b"", b"\n", 0.0, True
    while is_open:
        due = due if held else time.monotonic() + _HOLD_SECONDS
        if select.select([source], [], [], _HOLD_SECONDS)[0]:
            is_open = bool(data := os.read(source, 2**16))
            held += data
        end = held.rfind(b"\n") + 1 or (len(held) if time.monotonic() > due else 0)
        if ready := held[:end] if is_open else held:
            write_all(target, _LINE_START.sub(label, last + ready)[1:])
            held, last, due = held[len(ready) :], ready[-1:], time.monotonic() + _HOLD_SECONDS
            try:
                if log:
                    log.write(ready)
            except OSError as error:  # a full disk is no reason to lose the training run
                say(f"stopped writing the log: {error.strerror}")
                log = None
    if label and last != b"\n":
        write_all(target, b"\n")
