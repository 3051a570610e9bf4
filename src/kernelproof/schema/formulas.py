"""Evaluates a budget's formula. It walks the syntax tree, so a tolerance file can never run code."""

import ast
import math
import operator
from collections.abc import Callable, Mapping

from ..errors import UsageError, parse_choice

NAMES = ("outputs", "gradients", "input", "rows", "inner", "widened", "casts", "smaller", "slack", "crumbs")
OPERATIONS: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
MAX_LENGTH = 500


def evaluate_formula(formula: str, values: Mapping[str, float]) -> float:
    def evaluate_node(node: ast.expr) -> float:
        match node:
            case ast.Constant(value=int() | float() as number):
                return float(number)
            case ast.Name(id=name):
                return values[parse_choice("name", name, NAMES)]
            case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATIONS:
                if isinstance(op, ast.Div) and not isinstance(right, ast.Constant):
                    raise UsageError(f"{formula!r} may divide by a number only")
                return OPERATIONS[type(op)](evaluate_node(left), evaluate_node(right))
        raise UsageError(f"{formula!r} may have only numbers, names, + - * / and brackets")

    if len(formula) > MAX_LENGTH:
        raise UsageError(f"a formula may have at most {MAX_LENGTH} characters")
    try:
        result = evaluate_node(ast.parse(" ".join(formula.split()), mode="eval").body)
    except (SyntaxError, ArithmeticError) as error:
        raise UsageError(f"{formula!r} is not a formula: {error}") from None
    if not math.isfinite(result):
        raise UsageError(f"{formula!r} is not finite")
    return result


def validate_formula(formula: str) -> str:
    if evaluate_formula(formula, dict.fromkeys(NAMES, 1.0)) < 0:
        raise UsageError(f"{formula!r} is negative")
    return formula
