"""Finds what a function does that its stand-in arguments would not notice."""

import dis
import functools
import inspect
from types import CodeType
from typing import NamedTuple

from syncnorm.conversion.fusion.guards import Untraceable

_UNSEEN = {
    "PUSH_EXC_INFO": "has a `try` or `with` block",
    "IMPORT_NAME": "imports",
    "STORE_GLOBAL": "assigns a global",
    "DELETE_GLOBAL": "deletes a global",
    "MATCH_CLASS": "has a `match` statement",
    "MATCH_MAPPING": "has a `match` statement",
    "MATCH_SEQUENCE": "has a `match` statement",
}
_DEFERRED = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_LOADS = ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK")
_IDENTITY = "tests a computed value with `is`"


def code_objects(code: CodeType) -> list[CodeType]:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [code, *(part for constant in inner for part in code_objects(constant))]


class NoneTests(NamedTuple):
    """What a function compares with None. No object can intercept `is`, so these must be known values."""

    arguments: frozenset[str]
    attributes: frozenset[str]


@functools.lru_cache(maxsize=1024)
def scan(code: CodeType) -> NoneTests:
    if code.co_flags & _DEFERRED:
        raise Untraceable("calls a generator")
    if set(code.co_freevars) - {"__class__"}:
        raise Untraceable("is decorated, or reads a variable of an enclosing function")
    arguments, attributes = set(), set()
    for part in code_objects(code):
        if special := [name for name in part.co_names if name.startswith("__")]:
            raise Untraceable(f"uses {special[0]}")
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            if step.opname in _UNSEEN:
                raise Untraceable(_UNSEEN[step.opname])
            tested = _tested_for_none(steps, index)
            if tested is None:
                continue
            if tested.opname == "LOAD_ATTR":
                attributes.add(tested.argval)
            elif part is code and _loads_argument(code, steps, tested):
                arguments.add(tested.argval)
            elif part is code and (name := _attribute_held(code, steps, tested)):
                attributes.add(name)
            else:
                raise Untraceable(_IDENTITY)
    return NoneTests(frozenset(arguments), frozenset(attributes))


def _tested_for_none(steps: list[dis.Instruction], index: int) -> dis.Instruction | None:
    """If this step is an identity test, the step that loads what it tests."""
    step = steps[index]
    if step.opname.startswith("POP_JUMP") and step.opname.endswith("NONE"):
        first = index - 1
    elif step.opname == "IS_OP":
        first = index - 2
        if steps[index - 1].opname != "LOAD_CONST":
            raise Untraceable(_IDENTITY)
    else:
        return None
    if any(later.is_jump_target for later in steps[first + 1 : index + 1]):  # (a if c else b) is None
        raise Untraceable(_IDENTITY)
    return steps[first]


def _loads_argument(code: CodeType, steps: list[dis.Instruction], load: dis.Instruction) -> bool:
    """Whether the variable still holds what the caller passed."""
    if load.opname not in _LOADS or load.argval not in inspect.getargs(code).args:
        return False
    loops = any("JUMP_BACKWARD" in step.opname for step in steps)
    return not any(loops or steps[index].offset < load.offset for index in _stores(steps, load.argval))


def _attribute_held(code: CodeType, steps: list[dis.Instruction], load: dis.Instruction) -> str | None:
    """The name, if the variable is only ever `owner.name` or `getattr(owner, "name", None)`."""
    stores = _stores(steps, load.argval)
    if load.opname not in _LOADS or load.argval in inspect.getargs(code).args or len(stores) != 1:
        return None
    before = [step for step in steps[: stores[0] + 1] if step.opname not in ("PRECALL", "PUSH_NULL")]
    match [(step.opname, step.argval) for step in before[-6:]]:
        case [*_, ("LOAD_ATTR", name), ("STORE_FAST", _)]:
            span = before[-1:]
        case [("LOAD_GLOBAL", "getattr"), _, ("LOAD_CONST", name), ("LOAD_CONST", None), ("CALL", 3), _]:
            span = before[-5:]
        case _:
            return None
    return None if any(step.is_jump_target for step in span) else name


def _stores(steps: list[dis.Instruction], variable: str) -> list[int]:
    return [
        index
        for index, step in enumerate(steps)
        if step.opname.startswith("STORE_FAST")
        and variable in (step.argval if isinstance(step.argval, tuple) else [step.argval])
    ]


def unpacked_count(code: CodeType, offset: int) -> int | None:
    """If the step at `offset` is `a, b, ... = value`, the number of names."""
    step = [step for step in dis.get_instructions(code) if step.offset <= offset][-1]
    return step.argval if step.opname == "UNPACK_SEQUENCE" else None
