"""Calls a compiled kernel from Python, as a built-in function.

ctypes works out the call anew each time, which comes to a twentieth of a small layer. This needs only
CPython's stable C interface.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_WORD = types.intp  # any pointer
SIGNATURE = _WORD(_WORD, _WORD)

_as_address = types.ExternalFunction("PyLong_AsVoidPtr", _WORD(_WORD))
_contents = types.ExternalFunction("PyBytes_AsString", _WORD(_WORD))
_release_gil = types.ExternalFunction("PyEval_SaveThread", _WORD())
_take_gil = types.ExternalFunction("PyEval_RestoreThread", types.void(_WORD))
_new_reference = types.ExternalFunction("Py_NewRef", _WORD(_WORD))


@intrinsic
def call_kernel(_: Any, kernel: Any, record: Any) -> Any:
    """Runs the kernel at one address on the record at another."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [args[1].type])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), [args[1]])

    return types.void(_WORD, _WORD), lower


def entry() -> Callable[[int, int], int]:
    def function(address: int, packed: int) -> int:
        kernel, record = _as_address(address), _contents(packed)
        if not record:
            return 0  # with a TypeError set
        state = _release_gil()
        call_kernel(kernel, record)
        _take_gil(state)
        return _new_reference(address)

    return function


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_ONE_ARGUMENT = 8  # METH_O
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


@functools.cache
def _definition(entry_address: int) -> int:
    definition = _MethodDef(b"kernel", entry_address, _ONE_ARGUMENT)
    # Never freed, since a built-in reads its definition even while the interpreter is destroying it.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))
    return ctypes.addressof(definition)


def builtin(entry_address: int, kernel_address: int) -> Callable[[bytes], object]:
    """A kernel as a function of its packed record, given the compiled `entry`."""
    return _new_builtin(_definition(entry_address), kernel_address, None)
