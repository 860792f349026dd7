"""Reads a method's source, and makes functions of edited source."""

import ast
import copy
import functools
import inspect
import linecache
from types import CodeType, FunctionType
from typing import Any


class Unfusable(Exception):
    """Completes the sentence "the forward ..." with why it runs as written."""


def definition(function: Any, cls: type) -> tuple[ast.FunctionDef, type | None]:
    """A new syntax tree of a method of `cls`, and the class that its `super()` starts from."""
    bases = [base for base in cls.__mro__ if any(member is function for member in vars(base).values())]
    if (
        not bases
        or not inspect.isfunction(function)
        or vars(function)
        or inspect.isgeneratorfunction(function)
    ):
        raise Unfusable("is decorated, or is no plain method")
    code, home = function.__code__, function.__qualname__.rpartition(".")[0]
    owner = next((base for base in reversed(bases) if base.__qualname__ == home), None)
    if code.co_freevars not in ((), ("__class__",) if owner else ()):
        raise Unfusable("reads a variable of an enclosing function")
    file, line = code.co_filename, code.co_firstlineno
    linecache.checkcache(file)
    for tree, compiled in _parsed("".join(linecache.getlines(file, function.__globals__))):
        # The file may have been edited since it was imported.
        for node in ast.walk(tree) if _contains(compiled, code) else ():
            if type(node) is ast.FunctionDef and line in (
                node.lineno,
                *(d.lineno for d in node.decorator_list),
            ):
                return copy.deepcopy(node), owner
    raise Unfusable("has no source file, or one that has changed")


@functools.lru_cache(maxsize=8)
def _parsed(text: str) -> list[tuple[ast.Module, CodeType]]:
    """The text as an import compiles it, then class by class, as a notebook does."""
    try:
        whole = ast.parse(text)
        trees = whole, *(ast.Module([node], []) for node in whole.body if isinstance(node, ast.ClassDef))
        return [(tree, compile(tree, "<source>", "exec", dont_inherit=True)) for tree in trees]
    except SyntaxError:
        return []


def _contains(outer: Any, code: CodeType) -> bool:
    return outer == code or any(_contains(part, code) for part in getattr(outer, "co_consts", ()))


def build(node: ast.FunctionDef, like: FunctionType, **names: Any) -> FunctionType:
    """The function that `node` defines, with the globals and defaults of `like`. It also sees `names`."""
    arguments = (node := copy.deepcopy(node)).args
    node.name += "__fused"  # its own name would hide a global
    node.decorator_list, node.returns = [], None
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    tree: Any = ast.parse(f"def make({', '.join(names)}): return {node.name}")
    tree.body[0].body.insert(0, node)
    made: dict[str, Any] = {}
    code = compile(ast.fix_missing_locations(tree), like.__code__.co_filename, "exec", dont_inherit=True)
    exec(code, like.__globals__, made)
    function = made["make"](**names)
    function.__defaults__, function.__kwdefaults__ = like.__defaults__, like.__kwdefaults__
    return function
