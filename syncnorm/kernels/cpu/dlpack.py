"""Two built-in functions that read tensors of any device through DLPack's C interface.

A layer needs some thirty facts about its tensors on every call, and Python takes longer to ask for them
than a small layer's kernels take to run.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import types

from syncnorm.kernels.cpu import calling, cpython
from syncnorm.kernels.cpu.cpython import WORD, type_of
from syncnorm.kernels.cpu.runtime import compile_kernel, external, helper
from syncnorm.kernels.cpu.simd_memory import pointer, stack_words

# The words of a DLTensor. KIND is the number of axes in its low half, and the dtype in its high half.
_DATA, _DEVICE, _KIND, _SHAPE, _STRIDES, _OFFSET, _TENSOR_WORDS = range(7)
_AXES = 0xFFFFFFFF
_ALIGNMENT = 16  # the most that a backend asks for
_MOST_WORDS = 512
# A view of freed storage has its offset for an address. Little real memory lies this low, and none of it
# below the second bound, so such a view is not taken for the tensor that it was.
_LOW, _LOWEST = 1 << 36, 1 << 22


class _Interface(ctypes.Structure):
    """DLPackExchangeAPI, as far as we use it."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("previous", ctypes.c_void_p),
        ("owning", ctypes.c_void_p * 3),
        ("view", ctypes.c_void_p),
    )


def _find_view() -> int:
    capsule = torch.Tensor.__dlpack_c_exchange_api__  # type: ignore[attr-defined]
    address = cpython.capsule_contents(capsule, b"dlpack_exchange_api")
    while address:
        interface = _Interface.from_address(address)
        if interface.major == 1 and interface.view:
            return interface.view
        address = interface.previous
    raise RuntimeError(f"torch {torch.__version__} lacks version 1 of DLPack's C interface")


# Fills a DLTensor, or else sets an exception and is true.
_view = external("dlpack_view", _find_view(), types.int32, WORD, WORD)


@helper
def _address(view: int) -> int:
    words = pointer(view, np.int64)
    return words[_DATA] and words[_DATA] + words[_OFFSET]


def describer() -> Callable[[int, int, int], int]:
    def function(none: int, arguments: int, count: int) -> int:
        view, start = stack_words(_TENSOR_WORDS), stack_words(_MOST_WORDS)
        tensor, words, at = pointer(view, np.int64), pointer(start, np.int64), 0
        for index in range(count):
            argument = pointer(arguments, np.int64)[index]
            words[at] = type_of(argument)
            at += 1
            if argument == none:
                continue
            if _view(argument, view):
                cpython.clear_error()
                return cpython.new_reference(none)
            axes, address = tensor[_KIND] & _AXES, _address(view)
            if at + 3 + 2 * axes + count > _MOST_WORDS:
                return cpython.new_reference(none)
            words[at], words[at + 1] = tensor[_DEVICE], tensor[_KIND]
            words[at + 2] = address % _ALIGNMENT - _ALIGNMENT * ((address < _LOW) + (address < _LOWEST))
            at += 3
            for axis in range(axes):
                words[at] = pointer(tensor[_SHAPE], np.int64)[axis]
                words[at + 1] = pointer(tensor[_STRIDES], np.int64)[axis]
                at += 2
        return cpython.new_bytes(start, 8 * at)

    return function


@helper
def _is_empty(view: int) -> bool:
    tensor, size = pointer(view, np.int64), 1
    for axis in range(tensor[_KIND] & _AXES):
        size *= pointer(tensor[_SHAPE], np.int64)[axis]
    return size == 0


def filler() -> Callable[[int, int, int], int]:
    def function(bound: int, arguments: int, count: int) -> int:
        template, view = cpython.contents(bound), stack_words(_TENSOR_WORDS)
        none, integer = pointer(template, np.int64)[0], pointer(template, np.int64)[1]
        record = cpython.new_bytes(template + 16, cpython.size_of(bound) - 16)
        if not record:
            return 0
        fields = pointer(cpython.contents(record), np.int64)
        for index in range(count):
            argument = pointer(arguments, np.int64)[index]
            if argument == none:
                continue
            if type_of(argument) == integer:
                fields[index] = cpython.as_address(argument)
                continue
            failed = _view(argument, view)
            if failed or not (_address(view) or _is_empty(view)):
                cpython.drop_reference(record)
                return 0 if failed else cpython.new_reference(none)
            fields[index] = _address(view)
        return record

    return function


def _builtin(build: Any, bound: object) -> Any:
    return calling.builtin(compile_kernel(build, signature=calling.MANY).address, bound, many=True)


# Bytes that are equal where the tensors (or None) have the same types, devices, dtypes, shapes, strides and
# alignments; torch's int1 to int7 count as int8. It gives None if one is not a dense tensor with storage.
describe: Callable[..., bytes | None] = _builtin(describer, None)


def fill_in(record: bytes) -> Callable[..., bytes | None]:
    """A function that copies `record` and sets its first fields to the addresses of its arguments.

    An argument is a tensor, an address, or None to keep the field. It gives None if a tensor has no memory.
    """
    return _builtin(filler, np.array([id(None), id(int)], np.int64).tobytes() + record)
