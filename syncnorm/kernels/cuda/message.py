"""Checks a message's header on the device, in one launch."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from syncnorm.kernels.cuda import runtime
from syncnorm.kernels.record import Record

CHECK = Record("Check", "message length failed verdicts serial ranks", "first second third fourth")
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
    call = CHECK.pack(message.data_ptr(), len(message), *addresses, serial, ranks, *header)
    kernel = runtime.Kernel(source(), "check_message", message.device)
    return partial(kernel, (1,), (1,), runtime.by_value(call))
