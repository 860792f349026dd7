"""Calls compiled code from Python, as a built-in function.

ctypes works out the call anew each time, which comes to a twentieth of a small layer.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from syncnorm.kernels.cpu import cpython
from syncnorm.kernels.cpu.cpython import WORD

# A built-in gets the object that it is bound to, and then one argument, or an array of them and its length.
ONE, MANY = WORD(WORD, WORD), WORD(WORD, WORD, WORD)
_METH_O, _METH_FASTCALL = 0x8, 0x80


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@functools.cache
def _definition(address: int, many: bool) -> int:
    definition = _MethodDef(b"kernel", address, _METH_FASTCALL if many else _METH_O)
    # Never freed, since a built-in reads its definition even while the interpreter is destroying it.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))
    return ctypes.addressof(definition)


def builtin(address: int, bound: object, many: bool = False) -> Callable[..., Any]:
    """The compiled function at `address`, whose signature is ONE or MANY."""
    return cpython.new_builtin(_definition(address, many), bound, None)
