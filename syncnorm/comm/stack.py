"""Recognizes a thread that is blocked in torch.distributed, where no exchange of ours can see it."""

import sys
import threading
import traceback

import torch.distributed as dist

from syncnorm.comm.status import RUNNING, State

# No rank leaves one of these long before the others do. That is not true of a large broadcast.
_SYMMETRIC = ("barrier", "all_reduce", "all_gather", "all_gather_into_tensor", "all_gather_single")
_C10D, _DDP = "torch.distributed.distributed_c10d", "torch.nn.parallel.distributed"


def torch_wait(thread: threading.Thread) -> tuple[State, str]:
    innermost = sys._current_frames().get(thread.ident or 0)
    world = dist.group.WORLD
    if innermost is None or world is None:
        return "running", RUNNING
    calls = {
        (frame.f_globals.get("__name__"), frame.f_code.co_name): frame
        for frame, _ in traceback.walk_stack(innermost)
    }
    # The hook runs once all ranks have joined, so a rank in it is about to carry on.
    if ("torch.distributed.algorithms.join", "__exit__") in calls and (_DDP, "post_hook") not in calls:
        return "joined", "out of batches in DDP's join()"
    ddp = calls.get((_DDP, "_pre_forward"))
    model = ddp and innermost.f_globals is ddp.f_globals and ddp.f_locals.get("self")
    if getattr(model, "process_group", None) is world:
        return "ddp", "waiting at the start of a DistributedDataParallel forward"
    name = innermost.f_code.co_name
    if name == "_verify_param_shape_across_processes" and innermost.f_locals.get("process_group") is world:
        return "collective", "waiting to construct DistributedDataParallel"
    if name in _SYMMETRIC and (_C10D, name) in calls and innermost.f_locals.get("group") in (None, world):
        return "collective", f"waiting in torch.distributed.{name}"
    return "running", RUNNING
