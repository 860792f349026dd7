"""A launcher that a test can talk to while it runs."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil

from tests.support.jobs import ROOT

LAUNCH = [sys.executable, "-P", "-m", "syncnorm", "launch"]
RANK = Path(__file__).with_name("rank_script.py")


def wait_until(condition, describe, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {timeout} s:\n{describe()}"
        time.sleep(0.05)


class Running:
    """Every process of the job inherits a mark, by which it is found even after its parent has gone."""

    def __init__(self, command, *, env=None, cwd=ROOT):
        self._mark = uuid.uuid4().hex
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [str(word) for word in command],
            cwd=cwd,
            env=os.environ | {"SYNCNORM_TEST_MARK": self._mark} | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for member in self.members():
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        self.process.wait()
        self._output.close()

    @property
    def output(self):
        return os.pread(self._output.fileno(), 2**24, 0).decode(errors="replace")

    def members(self):
        found = psutil.process_iter(["environ"], ad_value={})
        return [one for one in found if (one.info["environ"] or {}).get("SYNCNORM_TEST_MARK") == self._mark]

    def expect(self, text, count=1):
        wait_until(
            lambda: self.output.count(text) >= count or self.process.poll() is not None, lambda: self.output
        )
        assert self.output.count(text) >= count, self.output

    def signal(self, number):
        """To the whole process group, as a terminal does."""
        os.killpg(self.process.pid, number)

    def finish(self, timeout=120):
        """The exit code. Fails the test if a process is left behind."""
        wait_until(lambda: self.process.poll() is not None, lambda: self.output, timeout)
        wait_until(lambda: not self.members(), lambda: [one.cmdline() for one in self.members()], timeout=20)
        return self.process.returncode


def facts(output):
    """What `rank_script.py describe` printed, for each rank."""
    assert "facts " in output, output
    return json.loads(output.partition("facts ")[2].splitlines()[0])
