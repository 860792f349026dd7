"""What `--patch` and `--profile` do around a script."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import syncnorm
from syncnorm.comm import JobError
from syncnorm.comm.environment import detect_launch


def patch(fuse: bool) -> None:
    """`init` and `patch`, for a script that may go on to call `init_process_group` itself."""
    # A process on its own is left as `python` would leave it.
    alone = detect_launch().launcher == "none" or syncnorm.init().size == 1
    ours, process, stock = dist.is_initialized(), os.getpid(), dist.init_process_group

    @functools.wraps(stock)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        nonlocal ours
        hook, replaces, ours = sys.excepthook, ours and dist.is_initialized(), False
        if replaces:
            dist.all_reduce(torch.zeros(1, device="cpu"))  # so that no rank is still connecting to it
            dist.destroy_process_group()
        stock(*args, **kwargs)
        if replaces:  # or tracebacks would be labelled twice
            sys.excepthook = hook
        if alone and os.getpid() == process and dist.get_world_size() > 1:
            raise JobError(
                "The script has started ranks of its own, which are not patched. Start all of them with "
                "`syncnorm launch -n N --patch`, or call syncnorm.patch() at the top of the script."
            )

    syncnorm.patch(fuse=fuse).replace(stock, init_process_group)


@contextlib.contextmanager
def profiled(json_path: str | None) -> Iterator[None]:
    with syncnorm.profile() as report:
        yield
    if detect_launch().rank == 0:
        print(report, flush=True)
        if json_path:
            Path(json_path).write_text(report.json())
