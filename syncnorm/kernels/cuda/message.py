"""Checks a message's header on the device, in one launch."""

import struct
from collections.abc import Callable

from torch import Tensor

from syncnorm.kernels.cuda import runtime
from syncnorm.kernels.record import Record

CHECK = Record("Check", "count message length failed verdicts serial ranks", "first second third fourth")
_COUNT = struct.Struct("q")
CULPRIT, COMPLETED = range(2)  # `Verdicts` in message.cu


def source() -> str:
    return runtime.source("message.cu", CHECK)


def checker(
    message: Tensor, header: tuple[float, ...], ranks: int, serial: int, failed: Tensor, verdicts: Tensor
) -> Callable[[int], None]:
    """A call that queues the check of `message`, which must begin with `ranks` times `header`.

    The first message that does not sets `failed`, on the device, and leaves its `serial` as the CULPRIT in
    `verdicts`, in pinned memory. From then on every payload becomes NaN. Either way the message begins with
    `header` again, ready for its next allreduce, and the call's argument, unless 0, is left as COMPLETED.
    """
    addresses = failed.data_ptr(), verdicts.data_ptr()
    fixed = CHECK.pack(0, message.data_ptr(), len(message), *addresses, serial, ranks, *header)[_COUNT.size :]
    launch = runtime.launcher(source(), "check_message", message.device, (1,), (1,), fixed)
    return lambda count: launch(_COUNT.pack(count))
