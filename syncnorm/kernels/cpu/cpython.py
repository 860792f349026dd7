"""The parts of CPython's stable C interface that we use. Compiled code holds an object as its address."""

import ctypes
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

WORD = types.intp  # any pointer

as_address = types.ExternalFunction("PyLong_AsVoidPtr", WORD(WORD))
contents = types.ExternalFunction("PyBytes_AsString", WORD(WORD))
size_of = types.ExternalFunction("PyBytes_Size", WORD(WORD))
new_bytes = types.ExternalFunction("PyBytes_FromStringAndSize", WORD(WORD, WORD))
release_gil = types.ExternalFunction("PyEval_SaveThread", WORD())
take_gil = types.ExternalFunction("PyEval_RestoreThread", types.void(WORD))
new_reference = types.ExternalFunction("Py_NewRef", WORD(WORD))
drop_reference = types.ExternalFunction("Py_DecRef", types.void(WORD))
clear_error = types.ExternalFunction("PyErr_Clear", types.void())

capsule_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


@intrinsic
def type_of(_: Any, instance: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        word = args[0].type
        place = builder.add(args[0], word(object.__basicsize__ - 8))  # the header's last word
        return builder.load(builder.inttoptr(place, word.as_pointer()), typ=word)

    return WORD(WORD), lower
