"""Arithmetic on columns, as rules and `--derive` write it. It is parsed into a tree, and never executed."""

import ast
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ruleagent.core.arrays import Floats
from ruleagent.core.errors import InputError, no_such_column
from ruleagent.logs.casts import as_numbers
from ruleagent.logs.formats.column_names import match_case
from ruleagent.logs.values import Numbers, Values

_Value = TypeVar("_Value")
_OPERATIONS = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}
# From here on a number counts as missing, on every engine.
_TOO_LARGE = 1e308
# From the signs that bind least to those that bind most.
_PRECEDENCE = (("+", "-"), ("*", "/"))
# These keep an error short, and a formula's tree within Python's recursion limit.
_SHOWN_CHARACTERS, _LONGEST_FORMULA = 200, 500
# An operand runs up to the next symbol that is neither in quotes nor the sign of an exponent.
_FORMULA_TOKEN = re.compile(
    r"""\s+ | \\\n | \#.* | (?P<symbol>[-+*/()]) | (?P<operand>
        (?:\.?[0-9][0-9_.]*[eE][+-])?
        (?:(?P<quote>'{3}|"{3}|['"])(?:\\.|[^\\])*?(?P=quote) | [^-+*/()\#\\])+
    ) | (?P<other>.)""",
    re.VERBOSE,
)
_HOW = 'Write it as name = a / b, with columns, numbers, + - * / and brackets; put odd names in "quotes".'


@dataclass(frozen=True)
class Arithmetic:
    """One of + - * / on two sides. Its value is missing where either side is, and where it divides by zero.

    A side is more arithmetic, a number or an operand: a column's name in a formula, and a term in a rule.
    """

    sign: str
    left: Any
    right: Any


def fold_arithmetic(
    tree: Any,
    operand: Callable[[Any], _Value],
    number: Callable[[float], _Value],
    operation: Callable[[str, _Value, _Value], _Value],
) -> _Value:
    """Reduces a tree of arithmetic to one value, from the leaves, with a function for each kind of node."""
    if not isinstance(tree, Arithmetic):
        return number(tree) if isinstance(tree, float | int) else operand(tree)
    left = fold_arithmetic(tree.left, operand, number, operation)
    return operation(tree.sign, left, fold_arithmetic(tree.right, operand, number, operation))


def calculate(tree: Any, numbers_of: Callable[[Any], Floats], check_every_step: bool = False) -> Floats:
    """Evaluates arithmetic on its operands' arrays. Overflow gives NaN, at the end or at every step."""

    def operation(sign: str, left: Floats, right: Floats) -> Floats:
        result = _OPERATIONS[sign](left, np.where(right == 0, np.nan, right) if sign == "/" else right)
        return np.where(np.isfinite(result), result, np.nan) if check_every_step else np.asarray(result)

    with np.errstate(all="ignore"):
        result = fold_arithmetic(tree, numbers_of, np.array, operation)
    return result if check_every_step else np.where(np.abs(result) < _TOO_LARGE, result, np.nan)


class Token(NamedTuple):
    """A piece of parsed text. `kind` names the group of the pattern that matched it, or is "end"."""

    kind: str
    text: str

    @property
    def is_signed_number(self) -> bool:
        return self.kind == "number" and self.text[0] in "+-"


class ArithmeticParser(ABC):
    """A recursive-descent parser of + - * / and brackets. A subclass reads the operands between them.

    `what` names the text in errors. `limit` bounds both the depth of brackets and the count of operations.
    """

    def __init__(self, text: str, what: str, token_pattern: re.Pattern[str], limit: int) -> None:
        self._text, self._what, self._limit = text, what, limit
        self._depth = self._operations = 0
        found = token_pattern.finditer(text)
        tokens = [Token(token.lastgroup, token[0]) for token in found if token.lastgroup]
        self._stack = [Token("end", ""), *reversed(tokens)]

    @abstractmethod
    def _parse_operand(self) -> Any:
        """Consumes a number or a name, and returns it as a leaf of the tree."""

    @property
    def _next_token(self) -> Token:
        return self._stack[-1]

    def _syntax_error(self, why: str) -> InputError:
        return InputError(f"Cannot read the {self._what} {self._text[:_SHOWN_CHARACTERS]!r}: {why}")

    def _unexpected_token_error(self, expected: str) -> InputError:
        text = self._next_token.text
        found = f"found {text[:_SHOWN_CHARACTERS]!r}" if text else "it ends"
        curly = re.search("[\u2018\u2019\u201c\u201d]", text)
        advice = " Those are curly quotes, as a word processor types them. Use straight ones." * bool(curly)
        return self._syntax_error(f"expected {expected}, but {found}.{advice}")

    def _accept_token(self, text: str) -> bool:
        """Consumes the next token if it is this keyword or symbol, and says whether it was."""
        if accepted := self._next_token.text.casefold() == text:
            self._stack.pop()
        return accepted

    def _require_token(self, text: str) -> None:
        if not self._accept_token(text):
            raise self._unexpected_token_error(repr(text))

    def parse_to_end(self, parse: Callable[[], _Value], expected_after: str = "the end") -> _Value:
        """Returns what `parse` reads, and raises if any text is left after it."""
        result = parse()
        if self._next_token.kind != "end":
            raise self._unexpected_token_error(expected_after)
        return result

    def _parse_in_brackets(self, parse: Callable[[], _Value]) -> _Value:
        self._depth += 1
        if self._depth > self._limit:
            raise self._syntax_error(f"brackets nest more than {self._limit} deep. Flatten it.")
        self._require_token("(")
        result = parse()
        self._require_token(")")
        self._depth -= 1
        return result

    def parse_arithmetic(self, precedence: int = 0) -> Any:
        """Parses a sum, or at `precedence` 1 a product, into a tree that is evaluated from left to right."""
        tree = self._parse_factor() if precedence else self.parse_arithmetic(1)
        while sign := self._accept_sign(_PRECEDENCE[precedence]):
            tree = Arithmetic(sign, tree, self._parse_factor() if precedence else self.parse_arithmetic(1))
        return tree

    def _parse_factor(self) -> Any:
        """Parses an operand, a negation, or arithmetic in brackets."""
        if self._next_token.text == "(":
            return self._parse_in_brackets(self.parse_arithmetic)
        if self._next_token.text == "-" and self._accept_sign(("-",)):
            return Arithmetic("-", 0.0, self._parse_factor())
        return self._parse_operand()

    def _accept_sign(self, signs: tuple[str, ...]) -> str | None:
        """Consumes and returns the next token if it is one of these signs, and counts the operation."""
        if self._next_token.is_signed_number and self._next_token.text[0] in signs:
            # In `a -1`, the sign was taken for that of the number.
            text = self._stack.pop().text
            self._stack += [Token("number", text[1:]), Token("symbol", text[0])]
        sign = next(filter(self._accept_token, signs), None)
        self._operations += sign is not None
        if self._operations > self._limit:
            raise self._syntax_error(f"a term has more than {self._limit} operations. Shorten it.")
        return sign


class _FormulaParser(ArithmeticParser):
    """Parses the right side of a `--derive`, whose numbers and column names are spelled as Python's are."""

    def _parse_operand(self) -> str | float:
        match ast.parse(self._stack.pop().text.strip(), mode="eval").body:
            case ast.Name(id=name) | ast.Constant(value=str(name)):
                return name
            case ast.Constant(value=int(number) | float(number)) if math.isfinite(number):
                return float(number)
        raise SyntaxError


@dataclass(frozen=True)
class Formula:
    """A parsed `--derive`: the new column's name, and the arithmetic on other columns that gives it."""

    name: str
    tree: Arithmetic | str | float

    @property
    def columns(self) -> list[str]:
        """The names of the columns that the formula reads."""
        return fold_arithmetic(self.tree, lambda name: [name], lambda _: [], lambda _, one, two: one + two)

    def require_new_name(self, columns: Container[str]) -> None:
        """Refuses a formula whose name one of the log's columns already has."""
        if self.name in columns:
            raise InputError(f"--derive would replace the column {self.name!r}. Choose a new name.")


def parse_formula(definition: str) -> Formula:
    """Parses a `--derive` such as `watched = play_ms / duration_ms`."""
    name, _, text = (part.strip() for part in definition.partition("="))
    try:
        if not name.isidentifier() or len(text) > _LONGEST_FORMULA:
            raise SyntaxError
        parser = _FormulaParser(text, "formula", _FORMULA_TOKEN, _LONGEST_FORMULA)
        return Formula(name, parser.parse_to_end(parser.parse_arithmetic))
    except (InputError, SyntaxError, OverflowError, RecursionError):
        raise InputError(f"Cannot read --derive {definition[:_LONGEST_FORMULA]!r}. {_HOW}") from None


def derive_column(definition: str, columns: Mapping[str, Values], rows: int) -> tuple[str, Numbers]:
    """The name and the values of the column that a `--derive` adds to these."""
    formula = parse_formula(definition)
    formula.require_new_name(columns)

    def numbers_of(name: str) -> Floats:
        if (values := columns.get(match_case(name, columns))) is None:
            raise no_such_column(name, columns)
        if ((numbers := as_numbers(values)).missing & ~values.missing).any():
            raise InputError(f"--derive needs numbers, but {name!r} holds text. Use a numeric column.")
        return numbers.values

    return formula.name, Numbers(np.full(rows, calculate(formula.tree, numbers_of, check_every_step=True)))
