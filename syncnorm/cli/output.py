"""Passes a rank's output on in whole, labelled lines."""

import contextlib
import os
import select
import time
from io import FileIO

_HOLD_SECONDS = 0.2
_HOLD_BYTES = 2**16


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # mpiexec may make a stream that we share with it non-blocking
            select.select([], [descriptor], [])


class Stream:
    """One of a rank's two streams.

    An unfinished line is held back, so that ranks do not cut into each other's lines, but only briefly,
    so that prompts and progress bars appear.
    """

    def __init__(self, descriptor: int, label: bytes, log: FileIO | None = None) -> None:
        self._descriptor = descriptor
        self._label = label
        self._log = log
        self._held = b""
        self._held_since = 0.0
        self._last = b"\n"

    def write(self, data: bytes) -> None:
        lines, newline, rest = (self._held + data).rpartition(b"\n")
        if newline or not self._held:
            self._held_since = time.monotonic()
        self._held = rest
        self._emit(lines + newline)
        self.release_stale()

    def release_stale(self) -> None:
        if len(self._held) > _HOLD_BYTES or time.monotonic() > self._held_since + _HOLD_SECONDS:
            self._release()

    def finish(self) -> None:
        self._release()
        if self._label and self._last != b"\n":
            self._emit(b"\n")

    def _release(self) -> None:
        self._emit(self._held)
        self._held = b""

    def _emit(self, data: bytes) -> None:
        if not data:
            return
        pieces = []
        for line in data.splitlines(keepends=True):
            # A carriage return redraws the line, label included.
            redrawn = self._last == b"\r" and line != b"\n"
            pieces.append(self._label + line if self._last == b"\n" or redrawn else line)
            self._last = line[-1:]
        with contextlib.suppress(BrokenPipeError):
            write_all(self._descriptor, b"".join(pieces))
        if self._log:
            try:
                write_all(self._log.fileno(), data)
            except OSError as error:  # a full disk is no reason to lose the training run
                name, self._log = self._log.name, None
                self._emit(os.fsencode(f"syncnorm: stopped writing {name}: {error.strerror}\n"))
