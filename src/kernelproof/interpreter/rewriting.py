"""Rewrites a kernel's syntax tree so that Python constructs and free names have their compiled meaning."""

import ast
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache, reduce
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from .builtin_cache import MAX_CACHE_SIZE, Handle, Tensor, bind_builtin

MODULE_ALIAS = "_kernelproof_rewriting"  # this module's name inside a rewritten kernel


@lru_cache(MAX_CACHE_SIZE)
def _make_scalar(value: int, dtype_name: str) -> Any:
    dtype = getattr(tl, dtype_name)
    return Tensor(Handle(np.array([value], dtype_name), dtype), dtype)


def _get_bound_dtype(bound: Any) -> Any:
    if isinstance(value := getattr(bound, "value", bound), int) and -(2**31) <= value < 2**31:
        return tl.int32
    return interpreter.interpreter_semantic.to_tensor(bound).dtype


def iterate_range(arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **__: Any) -> Iterator[Any]:
    """Yields scalars of the bounds' common dtype instead of ints. The parameter names are those of tl.range."""
    bounds = (*((0, arg1) if arg2 is None else (arg1, arg2)), 1 if step is None else step)
    dtype = tl.int32
    for bound_dtype in map(_get_bound_dtype, bounds):
        if bound_dtype is not dtype:  # promotion is slow, and most bounds are int32
            dtype = interpreter.interpreter_semantic.integer_promote_impl(dtype, bound_dtype)
    return (_make_scalar(index, dtype.name) for index in range(*bounds))


def evaluate_and(left: Any, get_right: Callable[[], Any]) -> Any:
    """Evaluates `and` elementwise on tensors. Only a constant `left` short-circuits."""
    if not isinstance(left, Tensor):
        return left and get_right()
    return left.logical_and(right) if isinstance(right := get_right(), Tensor) else right and left


def evaluate_or(left: Any, get_right: Callable[[], Any]) -> Any:
    if not isinstance(left, Tensor):
        return left or get_right()
    return left.logical_or(right) if isinstance(right := get_right(), Tensor) else right or left


def evaluate_not(operand: Any) -> Any:
    return operand == 0 if isinstance(operand, Tensor) else not operand


def evaluate_min_max(name: str, *operands: Any) -> Any:
    elementwise, builtin = (tl.minimum, min) if name == "min" else (tl.maximum, max)
    return reduce(elementwise, operands) if any(isinstance(x, Tensor) for x in operands) else builtin(*operands)


def evaluate_assertion(condition: Any) -> Any:
    """Checks every element of `condition` in debug mode, as compiled code does. The interpreter treats it as true."""
    is_checked = isinstance(condition, Tensor) and interpreter.interpreter_builder.options.debug
    return condition.handle.data.all() if is_checked else condition


def _make_call(helper: Callable[..., Any], *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(MODULE_ALIAS, ast.Load()), helper.__name__, ast.Load()), list(arguments), [])


class Transformer(ast.NodeTransformer):
    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func).rpartition(".")[2] == "range":
            node.iter.func = _make_call(iterate_range).func
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        helper, result = evaluate_and if isinstance(node.op, ast.And) else evaluate_or, node.values[-1]
        for left in reversed(node.values[:-1]):
            result = _make_call(helper, left, ast.Lambda(ast.arguments([], [], None, [], [], None, []), result))
        return ast.copy_location(result, node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return ast.copy_location(_make_call(evaluate_not, node.operand), node) if isinstance(node.op, ast.Not) else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in ("min", "max") and not node.keywords:
            return ast.copy_location(_make_call(evaluate_min_max, ast.Constant(node.func.id), *node.args), node)
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        self.generic_visit(node)
        node.test = _make_call(evaluate_assertion, node.test)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        """Rewrites `x += y` as `x = x + y`, since only a plain assignment converts a constant to a tensor."""
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name):
            return node
        value = ast.BinOp(ast.Name(node.target.id, ast.Load()), node.op, node.value)
        return ast.copy_location(ast.Assign([node.target], value), node)


def _resolve_builtin(value: Any) -> Any:
    """Resolves an alias such as `exp = tl.exp`, which the interpreter misses because it patches only modules."""
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return value
    if str(value.__module__).startswith("triton.language."):
        value = getattr(sys.modules[value.__module__], value.__name__, value)
    return bind_builtin(value) if tl.core.is_builtin(value) else value


def _resolve_names(original: Any, rewritten: Any) -> Any:
    scope = original.__globals__
    scope |= {name: _resolve_builtin(scope[name]) for name in original.__code__.co_names if name in scope}
    if rewritten is original or not original.__closure__:
        return rewritten
    # The rewritten source is compiled at module level, without its enclosing function's variables.
    cells = zip(original.__code__.co_freevars, original.__closure__, strict=True)
    scope = scope | {name: _resolve_builtin(cell.cell_contents) for name, cell in cells}
    function = FunctionType(rewritten.__code__, scope, argdefs=original.__defaults__)
    function.__kwdefaults__ = original.__kwdefaults__
    return function


def apply_patches() -> None:
    rewriter = interpreter.FunctionRewriter
    original_visit, original_rewrite = rewriter.ast_transformer.visit, rewriter.rewrite_ast
    setattr(interpreter, MODULE_ALIAS, sys.modules[__name__])  # Triton copies its module's globals into a kernel's
    rewriter.ast_transformer = SimpleNamespace(visit=lambda tree: original_visit(Transformer().visit(tree)))
    rewriter.rewrite_ast = lambda self: _resolve_names(self.fn, original_rewrite(self))
