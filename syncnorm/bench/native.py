"""The LRN of oneDNN and cuDNN, which torch does not call. Bare numbers are constants from their headers."""

from collections.abc import Callable
from ctypes import CDLL, byref, c_double, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor


class _Library(CDLL):
    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self, name)(*arguments):
            raise RuntimeError(f"{name} returned {status}")

    def create(self, name: str, *arguments: Any) -> c_void_p:
        self.call(name, byref(handle := c_void_p()), *arguments)
        return handle


def _onednn(x: Tensor, dy: Tensor, size: int, *options: float) -> Callable[[], tuple[Tensor, ...]]:
    dnnl, y, dx = _Library("libdnnl.so.3"), torch.empty_like(x), torch.empty_like(x)
    cpu, in_order, training, across, dims = 1, 1, 64, 0xAFF, c_int64 * 12
    engine = dnnl.create("dnnl_engine_create", cpu, c_size_t(0))
    stream = dnnl.create("dnnl_stream_create", engine, in_order)
    layout = x.dim(), dims(*x.shape), {torch.bfloat16: 2, torch.float32: 3}[x.dtype], dims(*x.stride())
    form = dnnl.create("dnnl_memory_desc_create_with_strides", *layout)
    lrn = form, form, c_int64(size), *map(c_float, options)
    forward = dnnl.create("dnnl_lrn_forward_primitive_desc_create", engine, training, across, *lrn, None)
    back = dnnl.create("dnnl_lrn_backward_primitive_desc_create", engine, across, form, *lrn, forward, None)
    primitives = [dnnl.create("dnnl_primitive_create", plan) for plan in (forward, back)]
    # Arguments go by number. Each primitive ignores those that it does not use.
    places = {role: (form, tensor.data_ptr()) for role, tensor in {1: x, 17: y, 129: dx, 145: dy}.items()}
    dnnl.dnnl_primitive_desc_query_md.restype = c_void_p
    places[64] = c_void_p(dnnl.dnnl_primitive_desc_query_md(forward, 135, 0)), -1  # its own work space
    memory = [dnnl.create("dnnl_memory_create", md, engine, c_void_p(at)) for md, at in places.values()]
    pair: Any = c_void_p * 2
    arguments = (pair * len(places))(*map(pair, places, memory))

    def run() -> tuple[Tensor, ...]:
        for primitive in primitives:
            dnnl.call("dnnl_primitive_execute", primitive, stream, len(places), arguments)
        dnnl.call("dnnl_stream_wait", stream)
        return y, dx

    return run


def _cudnn(x: Tensor, dy: Tensor, size: int, *options: float) -> Callable[[], tuple[Tensor, ...]]:
    """It runs on the default stream, as the benchmark does. Importing torch has loaded the library."""
    cudnn, y, dx = _Library("libcudnn.so.9"), torch.empty_like(x), torch.empty_like(x)
    lrn, form = cudnn.create("cudnnCreateLRNDescriptor"), cudnn.create("cudnnCreateTensorDescriptor")
    cudnn.call("cudnnSetLRNDescriptor", lrn, size, *map(c_double, options))
    dims, dtype = c_int * x.dim(), {torch.float32: 0, torch.bfloat16: 9}[x.dtype]
    cudnn.call("cudnnSetTensorNdDescriptor", form, dtype, x.dim(), dims(*x.shape), dims(*x.stride()))
    one, zero = byref(c_float(1)), byref(c_float(0))  # a result is one × new + zero × old
    head = cudnn.create("cudnnCreate"), lrn, 0, one
    at_x, at_y, at_dy, at_dx = ((form, c_void_p(tensor.data_ptr())) for tensor in (x, y, dy, dx))

    def run() -> tuple[Tensor, ...]:
        cudnn.call("cudnnLRNCrossChannelForward", *head, *at_x, zero, *at_y)
        cudnn.call("cudnnLRNCrossChannelBackward", *head, *at_y, *at_dy, *at_x, zero, *at_dx)
        return y, dx

    return run


LRN = {"oneDNN": _onednn, "cuDNN": _cudnn}
