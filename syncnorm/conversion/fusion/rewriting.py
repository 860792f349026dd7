"""Edits a method so that a batch norm can wait to see what is done with its output.

    y = self.bn(x)            y = runner.call(self.bn, x)      # a Pending: nothing has run
    y += skip           ->    y = runner.add(y, skip, True)
    y = self.relu(y)          y = runner.call(self.relu, y)    # the fused call
    print(y)                  runner.settle(None) or print(runner.share(y))

The rest stays as written. Only the last read of a variable hands its Pending on; any other gets the tensor.
Whatever could have an effect settles the waiting layer first, so layers and effects keep their order.
"""

import ast
import copy
import functools
from typing import Any

from syncnorm.conversion.fusion.patterns import ACTIVATIONS
from syncnorm.conversion.fusion.source import Unfusable, definition

RUNNER = "_syncnorm_runner"

_ACTIVATIONS = {function.__name__ for function, _ in ACTIVATIONS}
_BUILTINS = {"enumerate", "getattr", "hasattr", "isinstance", "len", "range", "reversed", "super", "zip"}
_CONTAINER_METHODS = {*dir(list), *dir(dict), *dir(set)}
# A layer writes the first three, and a parametrization computes the others.
_TENSORS = {"running_mean", "running_var", "num_batches_tracked", "weight", "bias"}
_READS = (
    *(ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.Compare, ast.keyword),
    *(ast.UnaryOp, ast.BoolOp, ast.expr_context, ast.cmpop, ast.unaryop, ast.boolop),
)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.GeneratorExp)


@functools.lru_cache(maxsize=1024)
def rewritten(function: Any, cls: type) -> tuple[ast.FunctionDef, type | None]:
    """As `definition`, edited to take a runner. The method may be given a Pending, and may return one."""
    tree, owner = definition(function, cls)
    _Rewriter(tree)
    return tree, owner


def is_inert(node: ast.AST) -> bool:
    """Whether an expression only reads, and reads nothing that a layer writes."""
    match node:
        case ast.Call(ast.Name(name), arguments, keywords) if name in _BUILTINS:
            return all(map(is_inert, [*arguments, *keywords]))
        case ast.Attribute(attr=name) | ast.Constant(str(name)) if name in _TENSORS:
            return False
    return isinstance(node, _READS) and all(map(is_inert, ast.iter_child_nodes(node)))


def names_in(node: ast.AST) -> list[str]:
    return [part.id for part in ast.walk(node) if isinstance(part, ast.Name)]


def _runner(method: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(RUNNER, ast.Load()), method, ast.Load()), list(arguments), [])


def _unwrap(name: str) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], _runner("share", ast.Name(name, ast.Load())))


class _InPlaceAdd(ast.Add):
    pass


class _Rewriter(ast.NodeTransformer):
    def __init__(self, function: ast.FunctionDef) -> None:
        parameters = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
        if len(parameters) < 2:
            raise Unfusable("has no named input")
        self.receiver, self.locals = parameters[0], set(parameters)
        self.holders, captured = {parameters[1]}, set[str]()  # variables that may hold a Pending, and may not
        self.last_mention: dict[str, tuple[int, int]] = {}
        for node in ast.walk(ast.Module(function.body, [])):
            match node:
                case ast.Name("locals" | "eval" | "exec" as name):
                    raise Unfusable(f"uses {name}")
                case ast.Name(name) | ast.Attribute(attr=name) if name[:2] == "__" != name[-2:]:
                    raise Unfusable(f"uses {name}")  # Python renames it after the class
                case ast.Name(name, context, lineno=line, col_offset=column):
                    self.last_mention[name] = max(self.last_mention.get(name, (0, 0)), (line, column))
                    self.locals |= {name} if isinstance(context, ast.Store) else set()
                case ast.Assign([ast.Name(name)], value) if not is_inert(value):
                    self.holders.add(name)
                case _ if isinstance(node, (*_SCOPES, ast.Global, ast.pattern)):
                    captured.update(names_in(node), getattr(node, "names", ()))
        self.holders -= captured
        self.last_reads: set[str] = set()  # the variables that the present statement reads for the last time
        function.body = [_unwrap(parameters[1])] * (parameters[1] in captured) + self._block(
            function.body, False
        )
        function.args.kwonlyargs.append(ast.arg(RUNNER))

    def _block(self, statements: list[ast.stmt], in_loop: bool) -> list[ast.stmt]:
        return [ast.copy_location(new, old) for old in statements for new in self._statement(old, in_loop)]

    def _statement(self, node: Any, in_loop: bool) -> list[ast.stmt]:
        self.last_reads = set()
        match node:
            case ast.AugAssign(ast.Name(name) as target, ast.Add(), value) if name in self.holders:
                total = ast.copy_location(ast.BinOp(ast.Name(name, ast.Load()), _InPlaceAdd(), value), node)
                return self._statement(ast.copy_location(ast.Assign([target], total), node), in_loop)
            case ast.Return(ast.IfExp(test, yes, no)) | ast.Assign([ast.Name()], ast.IfExp(test, yes, no)):
                first, second = copy.copy(node), copy.copy(node)
                first.value, second.value = yes, no
                return self._statement(ast.If(test, [first], [second]), in_loop)
            case ast.If(test, yes, no):
                node.test = self._eager(test)
                node.body, node.orelse = self._block(yes, in_loop), self._block(no, in_loop)
            # A loop over anything else may run a generator's code between its turns.
            case ast.For(_, items, body, []) if is_inert(items) and {*names_in(items)} <= {
                self.receiver,
                *_BUILTINS,
            }:
                node.body = self._block(body, True)
            case ast.Return(value) | ast.Assign([ast.Name()], value) | ast.Expr(value) if value:
                stored, reads = (
                    ast.unparse(node.targets[0]) if type(node) is ast.Assign else "",
                    names_in(value),
                )
                returns, end = isinstance(node, ast.Return), (node.end_lineno, node.end_col_offset)
                for name in self.holders.intersection(reads):
                    dead = returns or name == stored or (not in_loop and self.last_mention[name] < end)
                    self.last_reads |= {name} if dead and reads.count(name) == 1 else set()
                node.value = self._lazy(value) if returns or stored in self.holders else self._eager(value)
            case _:
                return [ast.Expr(self._settle(ast.Constant(None))), *self.visit(ast.Module([node], [])).body]
        return [node]

    def visit(self, node: Any) -> Any:
        """Any node, edited so that it gives no Pending and leaves none in a variable."""
        match node:
            case ast.Name(name, ast.Load()) if name in self.holders:
                return _runner("share", node)
            case ast.AugAssign(ast.Name(name)) if name in self.holders:
                return [_unwrap(name), self.generic_visit(node)]
            case ast.Call() | ast.BinOp() if self._may_wait(node):
                return self._settle(self._lazy(node))
        return node if isinstance(node, _SCOPES) else self.generic_visit(node)

    def _settle(self, node: ast.expr) -> ast.expr:
        self.last_reads = set()
        return _runner("settle", node)

    def _eager(self, node: ast.expr) -> ast.expr:
        """An expression that gives no Pending, and settles the waiting layer before it has any effect."""
        if is_inert(node) or self._settles_first(node):
            return self.visit(node)
        return ast.BoolOp(ast.Or(), [self._settle(ast.Constant(None)), self.visit(node)])

    def _settles_first(self, node: Any) -> bool:
        match node:
            case ast.Call() | ast.BinOp() if self._may_wait(node):
                return True
            case ast.Call(function, [first, *_]) if is_inert(function):
                return self._settles_first(first)
            case ast.Call(first) | ast.Attribute(first) | ast.BinOp(first) | ast.Tuple([first, *_]):
                return self._settles_first(first)
        return False

    def _may_wait(self, node: Any) -> bool:
        match node:
            case ast.Name(name):
                return name in self.holders
            case ast.BinOp(left, ast.Add(), right):
                return self._may_wait(left) or self._may_wait(right)
            case ast.Call(ast.Attribute(value, "relu" | "relu_"), [], []):
                return self._may_wait(value)
            case ast.Call(function, [first, *others], keywords) if not isinstance(first, ast.Starred):
                path = ast.unparse(function)
                named = path.rpartition(".")[2] in _ACTIVATIONS or path in self.locals
                # Older releases of torch.compile cannot ask the type of a container's method.
                ours = path.count(".") < 2 or path.rpartition(".")[2] not in _CONTAINER_METHODS
                ours &= path.startswith((f"{self.receiver}.", f"{self.receiver}["))
                ours |= bool(self._inherited(function))
                return (named or ours) and all(map(is_inert, [function, *others, *keywords]))
        return False

    def _inherited(self, callee: ast.expr) -> list[ast.expr]:
        """For `super().forward`, what `Runner.inherit` needs to find it."""
        match callee:
            case ast.Attribute(ast.Call(ast.Name("super"), [] | [_, ast.Name(self.receiver)] as given), name):
                implied = [ast.Name(each, ast.Load()) for each in ("__class__", self.receiver)]
                return [ast.Constant(name), *(given or implied)]
        return []

    def _lazy(self, node: Any) -> ast.expr:
        """An expression that may give a Pending."""
        match node:
            case ast.Name(name) if name in self.last_reads:
                return node
            case _ if isinstance(node, ast.Name) or not self._may_wait(node):
                return self._eager(node)
            case ast.BinOp(left, add, right):
                new = _runner(
                    "add", self._lazy(left), self._lazy(right), ast.Constant(type(add) is _InPlaceAdd)
                )
            case ast.Call(ast.Attribute(value, name), []):
                new = _runner("relu", self._lazy(value), ast.Constant(name))
            case ast.Call(function, [first, *others], keywords):
                inherited = self._inherited(function)
                arguments = self.visit(function), *inherited, self._lazy(first), *map(self.visit, others)
                new = _runner("inherit" if inherited else "call", *arguments)
                new.keywords = [*map(self.visit, keywords)]
        return ast.copy_location(new, node)
