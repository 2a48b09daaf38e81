"""New columns by arithmetic. The text is parsed into a tree and walked, never executed."""

import ast
from collections.abc import Mapping

import numpy as np

from ruleagent.arrays import Floats
from ruleagent.data.values import Numbers, Values
from ruleagent.errors import InputError, no_such_column

_OPERATIONS = {ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide}
_LONGEST = 500
_HOW = 'Write it as name = a / b, with columns, numbers, + - * / and brackets; put odd names in "quotes".'


def derive_column(definition: str, columns: Mapping[str, Values], rows: int) -> tuple[str, Numbers]:
    name, _, formula = (part.strip() for part in definition.partition("="))
    malformed = InputError(f"Cannot read --derive {definition[:_LONGEST]!r}. {_HOW}")
    if not name.isidentifier() or len(formula) > _LONGEST:
        raise malformed
    if name in columns:
        raise InputError(f"--derive would replace the column {name!r}. Choose a new name.")

    def column(used: str) -> Floats:
        if used not in columns:
            raise no_such_column(used, columns)
        values = columns[used]
        if not isinstance(values, Numbers):
            raise InputError(f"--derive needs numbers, but {used!r} holds text. Use a numeric column.")
        return values.values

    def evaluate(node: ast.expr) -> Floats:
        match node:
            case ast.Name(id=used) | ast.Constant(value=str(used)):
                return column(used)
            case ast.Constant(value=int(number) | float(number)):
                return np.full(rows, float(number))
            case ast.UnaryOp(op=ast.USub()):
                return -evaluate(node.operand)
            case ast.BinOp() if type(node.op) in _OPERATIONS:
                result = _OPERATIONS[type(node.op)](evaluate(node.left), evaluate(node.right))
                return np.where(np.isfinite(result), result, np.nan)
        raise malformed

    try:
        with np.errstate(all="ignore"):
            return name, Numbers(evaluate(ast.parse(formula, mode="eval").body))
    except (SyntaxError, OverflowError, RecursionError):
        raise malformed from None
