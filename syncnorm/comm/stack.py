"""Recognizes a thread that is blocked in torch.distributed, where no exchange of ours can see it."""

import sys
import threading
import traceback

import torch.distributed as dist

from syncnorm.comm.status import State

# No rank leaves one of these long before the others do. That is not true of a large broadcast.
_SYMMETRIC = ("barrier", "monitored_barrier", "all_reduce", "all_gather", "all_gather_into_tensor")


def torch_wait(thread: threading.Thread) -> tuple[State, str] | None:
    innermost = sys._current_frames().get(thread.ident or 0)
    if innermost is None or not dist.is_initialized():
        return None
    calls = {
        (frame.f_globals.get("__name__"), frame.f_code.co_name): frame
        for frame, _ in traceback.walk_stack(innermost)
    }
    world = dist.group.WORLD
    # The number tells a rank that is stuck from one that is merely found in the same call each time.
    step = f"collective {world._get_sequence_number_for_group()}" if world else ""
    if ("torch.distributed.algorithms.join", "__exit__") in calls:
        return "joined", f"out of batches in DDP's join() ({step})"
    ddp = calls.get(("torch.nn.parallel.distributed", "_pre_forward"))
    if ddp and innermost.f_globals is ddp.f_globals and ddp.f_locals["self"].process_group is world:
        return "ddp", f"waiting at the start of a DistributedDataParallel forward ({step})"
    name = innermost.f_code.co_name
    in_collective = name in _SYMMETRIC and ("torch.distributed.distributed_c10d", name) in calls
    if in_collective and innermost.f_locals.get("group") in (None, world):
        return "collective", f"waiting in torch.distributed.{name} ({step})"
    return None
