"""New columns by arithmetic. The text is parsed into a tree and walked, never executed."""

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ruleagent.core.arrays import Floats
from ruleagent.core.errors import InputError, no_such_column
from ruleagent.logs.casts import as_numbers
from ruleagent.logs.formats.column_names import as_spelled
from ruleagent.logs.values import Numbers, Values

_Value = TypeVar("_Value")
_SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
_OPERATIONS = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}
_LONGEST = 500
_HOW = 'Write it as name = a / b, with columns, numbers, + - * / and brackets; put odd names in "quotes".'


@dataclass(frozen=True)
class Formula:
    name: str
    tree: ast.expr

    def evaluate(
        self,
        column: Callable[[str], _Value],
        number: Callable[[float], _Value],
        operation: Callable[[str, _Value, _Value], _Value],
    ) -> _Value:
        def walk(node: ast.expr) -> _Value:
            match node:
                case ast.Name(id=used) | ast.Constant(value=str(used)):
                    return column(used)
                case ast.Constant(value=int(value) | float(value)) if np.isfinite(float(value)):
                    return number(float(value))
                case ast.UnaryOp(op=ast.USub()):
                    return operation("-", number(0), walk(node.operand))
                case ast.BinOp() if type(node.op) in _SIGNS:
                    return operation(_SIGNS[type(node.op)], walk(node.left), walk(node.right))
            raise SyntaxError

        return walk(self.tree)

    @property
    def columns(self) -> list[str]:
        return self.evaluate(lambda name: [name], lambda _: [], lambda _, left, right: left + right)


def parse_formula(definition: str) -> Formula:
    name, _, text = (part.strip() for part in definition.partition("="))
    try:
        if not name.isidentifier() or len(text) > _LONGEST:
            raise SyntaxError
        formula = Formula(name, ast.parse(text, mode="eval").body)
        formula.evaluate(str, str, lambda *_: "")
    except (SyntaxError, OverflowError, RecursionError):
        raise InputError(f"Cannot read --derive {definition[:_LONGEST]!r}. {_HOW}") from None
    return formula


def derive_column(definition: str, columns: Mapping[str, Values], rows: int) -> tuple[str, Numbers]:
    formula = parse_formula(definition)
    if formula.name in columns:
        raise InputError(f"--derive would replace the column {formula.name!r}. Choose a new name.")

    def column(used: str) -> Floats:
        if (values := columns.get(as_spelled(used, columns))) is None:
            raise no_such_column(used, columns)
        if ((numbers := as_numbers(values)).missing & ~values.missing).any():
            raise InputError(f"--derive needs numbers, but {used!r} holds text. Use a numeric column.")
        return numbers.values

    def operation(sign: str, left: Floats, right: Floats) -> Floats:
        result = _OPERATIONS[sign](left, right)
        return np.where(np.isfinite(result), result, np.nan)

    with np.errstate(all="ignore"):
        return formula.name, Numbers(formula.evaluate(column, lambda value: np.full(rows, value), operation))
