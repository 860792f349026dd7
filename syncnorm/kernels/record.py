"""A kernel's arguments, declared once and packed the same way for every backend."""

import struct
from collections import namedtuple
from typing import Any

import numpy as np


class Record:
    """Eight-byte fields: the `integers` (sizes, and addresses with 0 for "absent"), then the `reals`."""

    def __init__(self, name: str, integers: str, reals: str = "") -> None:
        whole, real = integers.split(), reals.split()
        self._struct = struct.Struct(f"{len(whole)}q{len(real)}d")
        self._fields: Any = namedtuple(name, whole + real)  # type: ignore[misc]
        self.pack = self._struct.pack
        self.dtype = np.dtype([(field, "i8") for field in whole] + [(field, "f8") for field in real])
        members = [f"long long {field};" for field in whole] + [f"double {field};" for field in real]
        self.declaration = f"struct {name} {{ {' '.join(members)} }};"

    def blank(self, **fields: float) -> bytes:
        """A record that is 0 in all other fields."""
        return self.replace(bytes(self._struct.size), **fields)

    def unpack(self, packed: bytes) -> Any:
        return self._fields._make(self._struct.unpack(packed))

    def replace(self, packed: bytes, **fields: float) -> bytes:
        return self.pack(*self.unpack(packed)._replace(**fields))
