"""Text to typed conditions, by recursive descent. Nothing is ever executed."""

import math
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from ruleagent.core.errors import InputError, suggest
from ruleagent.rules.conditions import Comparison, Condition, Constant, Operator, OverEvents, join
from ruleagent.rules.signals.catalogue import BARE_NAMES, CATALOGUE, KEYWORDS, usage
from ruleagent.rules.signals.terms import (
    IDENTIFIER,
    Argument,
    Arithmetic,
    Column,
    Parameter,
    Percentile,
    Sign,
    Signal,
    Term,
    operands,
)

MOST_NESTING = 32
MOST_OPERATIONS = 32
_SHOWN_CHARACTERS = 200
_TOKEN = re.compile(
    rf"""\s*(?:
        (?P<number>[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?(?![\w.]))
      | (?P<word>p[0-9]+\.[0-9]+(?:e-[0-9]+)?|p[0-9]e-[0-9]+|{IDENTIFIER.pattern})
      | (?P<text>'(?:[^']|'')*')
      | (?P<quoted>"(?:[^"]|"")*")
      | (?P<symbol><=|>=|==|!=|<>|[<>=(),\[\]+*/?-])
      | (?P<other>\S+)
    )""",
    re.VERBOSE,
)
_OPERATORS: dict[str, Operator] = {"<": "<", "<=": "<=", ">": ">", ">=": ">=", "=": "=", "!=": "!="}
_OPERATORS |= {"==": "=", "<>": "!="}
_SIGNS: tuple[tuple[Sign, ...], ...] = (("+", "-"), ("*", "/"))
_AFTER_A_TERM = {*_OPERATORS, "+", "-", "*", "/", "is", "in", "not", "contains"}
_PERCENTILE = re.compile(r"p([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)")


@lru_cache(maxsize=4096)
def parse_condition(text: str, *, columns_only: bool = False, may_be_open: bool = False) -> Condition:
    """With `columns_only`, a bare name is a column even where the catalogue has a signal of that name.

    With `may_be_open`, a threshold may be `?`, for the learner to fill in.
    """
    parser = _Parser(text, columns_only, may_be_open=may_be_open)
    condition = parser.condition()
    if parser.next.kind != "end":
        raise parser.expected("'and', 'or' or the end")
    return condition


@lru_cache(maxsize=4096)
def parse_term(text: str) -> Term:
    parser = _Parser(text, columns_only=False, what="term")
    term = parser.term()
    if parser.next.kind != "end":
        raise parser.expected('the end (a column name with spaces goes in "double quotes")')
    return term


def with_names_quoted(text: str, names: Collection[str]) -> str:
    def quoted(token: re.Match[str]) -> str:
        word = token["word"]
        return token[0].replace(word, f'"{word}"') if word in names else token[0]

    return _TOKEN.sub(quoted, text)


@dataclass(frozen=True)
class _Token:
    kind: str
    text: str

    @property
    def is_signed(self) -> bool:
        return self.kind == "number" and self.text[0] in "+-"

    @property
    def unquoted(self) -> str:
        quote = self.text[0]
        return self.text[1:-1].replace(quote * 2, quote)


class _Parser:
    def __init__(
        self, text: str, columns_only: bool, what: str = "condition", may_be_open: bool = False
    ) -> None:
        self._text, self._what = text, what
        self._columns_only, self._may_be_open = columns_only, may_be_open
        self._within_events = False
        self._depth = self._operations = 0
        tokens = [_Token(str(found.lastgroup), found[0].strip()) for found in _TOKEN.finditer(text.rstrip())]
        self._stack = [_Token("end", ""), *reversed(tokens)]

    @property
    def next(self) -> _Token:
        return self._stack[-1]

    def problem(self, why: str) -> InputError:
        return InputError(f"Cannot read the {self._what} {self._text[:_SHOWN_CHARACTERS]!r}: {why}")

    def expected(self, what: str) -> InputError:
        found = "it ends" if self.next.kind == "end" else f"found {self.next.text[:_SHOWN_CHARACTERS]!r}"
        curly = re.search("[\u2018\u2019\u201c\u201d]", self.next.text)
        advice = " Those are curly quotes, as a word processor types them. Use straight ones." * bool(curly)
        return self.problem(f"expected {what}, but {found}.{advice}")

    def condition(self, word: Literal["or", "and"] = "or") -> Condition:
        parts = []
        while True:
            parts.append(self.condition("and") if word == "or" else self._clause())
            if not self._take(word):
                return join(word, *parts)

    def _take(self, text: str) -> bool:
        taken = self.next.kind in ("word", "symbol") and self.next.text.casefold() == text
        if taken:
            self._stack.pop()
        return taken

    def _require(self, text: str) -> None:
        if not self._take(text):
            raise self.expected(repr(text))

    @contextmanager
    def _brackets(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > MOST_NESTING:
            raise self.problem(f"brackets nest more than {MOST_NESTING} deep. Flatten it.")
        self._require("(")
        yield
        self._require(")")
        self._depth -= 1

    def _bracketed(self) -> Condition:
        with self._brackets():
            return self.condition()

    def _opens_a_term(self) -> bool:
        """Whether the next bracket is that of `(a + b) / c > 1`, and not of `(a > 1 or b > 1)`."""
        depth, ahead = 0, reversed(self._stack)
        for token in ahead:
            depth += {"(": 1, ")": -1}.get(token.text, 0)
            if depth == 0:
                after = next(ahead)
                return after.text.casefold() in _AFTER_A_TERM or after.is_signed
        return False

    def _clause(self) -> Condition:
        if self.next.text == "(" and not self._opens_a_term():
            return self._bracketed()
        for quantifier in ("any", "none"):
            if not self._within_events and self._take(quantifier):
                self._within_events = True
                condition = self._bracketed()
                self._within_events = False
                return OverEvents(quantifier, condition)
        term = self.term()
        if self._take("is"):
            negated = self._take("not")
            self._require("null")
            return Comparison(term, "is not null" if negated else "is null")
        if self._take("contains"):
            return Comparison(term, "contains", self._part())
        if self._take("not"):
            if self._take("contains"):
                return Comparison(term, "not contains", self._part())
            self._require("in")
            return Comparison(term, "not in", self._list())
        if self._take("in"):
            return Comparison(term, "in", self._list())
        if self.next.kind != "symbol" or self.next.text not in _OPERATORS:
            raise self.expected(
                'a comparison such as >= 4 (a column name with spaces goes in "double quotes")'
            )
        operator = _OPERATORS[self._stack.pop().text]
        if self._may_be_open and self._take("?"):
            if not Comparison(term, operator).is_open:
                raise self.problem("only a threshold can be left open, as in x < ?.")
            return Comparison(term, operator)
        value = self._percentile() or self._constant()
        if self.next.is_signed or self.next.text in ("+", "-", "*", "/"):
            raise self.problem("arithmetic goes on the left of a comparison, as in a - 2 * b > 0.")
        return Comparison(term, operator, value)

    def _part(self) -> str:
        if self.next.kind not in ("text", "quoted") or not self.next.unquoted:
            raise self.expected("some text in 'single quotes'")
        return self._stack.pop().unquoted

    def _column(self) -> Column:
        if self.next.kind == "quoted":
            return Column(self._stack.pop().unquoted)
        if self.next.kind != "word" or self.next.text.casefold() in KEYWORDS:
            raise self.expected("a column" if self._within_events else "a column or a signal")
        return Column(self._stack.pop().text)

    def term(self) -> Term:
        first, self._operations = self.next, 0
        term = self._arithmetic()
        if isinstance(term, float) or not any(operands(term)):
            raise self.problem(f"expected a column or a signal, but found {first.text!r}.")
        return term

    def _arithmetic(self, level: int = 0) -> Term | float:
        if level == len(_SIGNS):
            return self._operand()
        term = self._arithmetic(level + 1)
        while sign := self._sign(_SIGNS[level]):
            term = Arithmetic(sign, term, self._arithmetic(level + 1))
        return term

    def _sign(self, signs: tuple[Sign, ...]) -> Sign | None:
        if self.next.is_signed and self.next.text[0] in signs:
            # In `a -1`, the sign was taken for that of the number.
            text = self._stack.pop().text
            self._stack += [_Token("number", text[1:]), _Token("symbol", text[0])]
        sign = next(filter(self._take, signs), None)
        self._operations += sign is not None
        if self._operations > MOST_OPERATIONS:
            raise self.problem(f"a term has more than {MOST_OPERATIONS} operations. Shorten it.")
        return sign

    def _operand(self) -> Term | float:
        if self.next.kind == "number":
            return self._number("a number")
        if self._sign(("-",)):
            return Arithmetic("-", 0.0, self._operand())
        if self.next.text == "(":
            with self._brackets():
                return self._arithmetic()
        bare = self.next.kind == "word"
        column = self._column()
        if bare and self._take("("):
            if self._within_events:
                raise self.problem("any(...) and none(...) test the columns of single events only.")
            return self._signal(column.name.casefold())
        is_signal = bare and column.name in BARE_NAMES and not (self._columns_only or self._within_events)
        return Signal(column.name) if is_signal else column

    def _signal(self, name: str) -> Signal:
        if name not in CATALOGUE:
            raise self.problem(f"there is no signal {name!r}. {suggest(name, CATALOGUE)}")
        definition = CATALOGUE[name]
        misused = self.problem(f"write {name} as {usage(definition)}.")
        arguments: list[Argument] = []
        while not self._take(")"):
            if len(arguments) == len(definition.parameters):
                raise misused
            if arguments:
                self._require(",")
            arguments.append(self._argument(definition.parameters[len(arguments)]))
        if len(arguments) < len(definition.parameters) - definition.optional_parameters:
            raise misused
        return Signal(name, tuple(arguments))

    def _argument(self, parameter: Parameter) -> Argument:
        if parameter == "column":
            return self._column()
        if parameter == "level":
            return self._percentile() or self._number("a number or a percentile such as p95")
        if parameter == "days":
            if (days := self._number("a number of days")) <= 0:
                raise self.problem("the number of days must be above 0, such as 7 or 0.5.")
            return days
        window = self._number("a count of snapshots")
        if window < 2 or not window.is_integer():
            raise self.problem("a window is a whole number of snapshots, 2 or more.")
        return window

    def _percentile(self) -> Percentile | None:
        if self.next.kind != "word" or not (found := _PERCENTILE.fullmatch(self.next.text)):
            return None
        if float(found[1]) > 100:
            raise self.problem("a percentile lies between p0 and p100.")
        self._stack.pop()
        return Percentile(float(found[1]))

    def _number(self, what: str) -> float:
        if self.next.kind != "number" or not math.isfinite(float(self.next.text)):
            raise self.expected(what)
        return float(self._stack.pop().text)

    def _constant(self) -> Constant:
        if self.next.kind in ("text", "quoted"):
            return self._stack.pop().unquoted
        for word, value in (("true", True), ("false", False)):
            if self._take(word):
                return value
        if self.next.kind == "number" and re.fullmatch(r"0[0-9]+|-?[0-9]{16,}", self.next.text):
            # A code such as 007: as a number it would lose digits.
            return self._stack.pop().text
        return self._number(
            "a number, a percentile such as p95, or text in 'single quotes' (to compare two columns, "
            "write a - b > 0)"
        )

    def _list(self) -> tuple[Constant, ...]:
        closing = "]" if self._take("[") else ")" if self._take("(") else None
        if closing is None:
            raise self.expected("a list such as ['a', 'b']")
        values = [self._constant()]
        while self._take(","):
            values.append(self._constant())
        self._require(closing)
        return tuple(values)
