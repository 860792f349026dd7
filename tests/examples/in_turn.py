"""Runs each argument as a Python command line, in one process: importing torch costs more than an example."""

import runpy
import shlex
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
for command in sys.argv[1:]:
    sys.argv = shlex.split(command)
    runpy.run_path(sys.argv[0], run_name="__main__")
