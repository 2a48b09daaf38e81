"""Parses the text of conditions and terms, by recursive descent. Nothing is ever executed."""

import math
import re
from collections.abc import Collection
from functools import lru_cache
from typing import Literal

from ruleagent.core.errors import suggest
from ruleagent.logs.arithmetic import ArithmeticParser
from ruleagent.rules.conditions import Comparison, Condition, Constant, Operator, OverEvents, holds, join
from ruleagent.rules.signals.catalogue import BARE_NAMES, CATALOGUE, IDENTIFIER, KEYWORDS, usage
from ruleagent.rules.signals.rows import SIGNATURES
from ruleagent.rules.signals.terms import (
    Argument,
    Column,
    Parameter,
    Percentile,
    Signal,
    Term,
    numbers_of,
    operands,
)

# The most nested brackets, and the most operations in a term. Parsing and evaluation recurse on both.
_LIMIT = 32
_TOKEN = re.compile(
    rf"""(?P<number>[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?(?![\w.]))
      | (?P<word>p[0-9]+\.[0-9]+(?:e-[0-9]+)?|p[0-9]e-[0-9]+|{IDENTIFIER.pattern})
      | (?P<text>'(?:[^']|'')*')
      | (?P<quoted>"(?:[^"]|"")*")
      | (?P<symbol><=|>=|==|!=|<>|[<>=(),\[\]+*/?-])
      | (?P<other>\S+)""",
    re.VERBOSE,
)
_OPERATORS: dict[str, Operator] = {"<": "<", "<=": "<=", ">": ">", ">=": ">=", "=": "=", "!=": "!="}
_OPERATORS |= {"==": "=", "<>": "!="}
_AFTER_A_TERM = {*_OPERATORS, "+", "-", "*", "/", "is", "in", "not", "contains"}
_PERCENTILE = re.compile(r"p([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)")
_QUOTING_HINT = '(a column name with spaces goes in "double quotes")'


@lru_cache(maxsize=4096)
def parse_condition(text: str, *, columns_only: bool = False, may_be_open: bool = False) -> Condition:
    """Parses a condition such as `rating < 3 and age_days > p90`.

    With `columns_only`, a bare name is a column even where the catalogue has a signal of that name.
    With `may_be_open`, a threshold may be `?`, for the learner to fill in.
    """
    parser = _RuleParser(text, "condition", columns_only, may_be_open)
    return parser.parse_to_end(parser.parse_condition, "'and', 'or' or the end")


@lru_cache(maxsize=4096)
def parse_row_condition(text: str) -> Condition:
    """Parses a drop rule's condition, which tests single rows: by columns, row signals and their accounts."""
    parser = _RuleParser(text, "condition", columns_only=True, of_rows=True)
    return parser.parse_to_end(parser.parse_condition, "'and', 'or' or the end")


@lru_cache(maxsize=4096)
def parse_term(text: str) -> Term:
    """Parses a column, a signal, or arithmetic on those."""
    parser = _RuleParser(text, "term")
    return parser.parse_to_end(parser.parse_term, f"the end {_QUOTING_HINT}")


def quote_names(text: str, names: Collection[str]) -> str:
    """Puts these bare names of a condition or a term in double quotes, which make them columns."""
    return _TOKEN.sub(lambda token: f'"{token[0]}"' if token["word"] in names else token[0], text)


class _RuleParser(ArithmeticParser):
    """Parses a rule's `when` or `by`: columns and signals, their comparisons, and `and`, `or` and `any`."""

    def __init__(
        self,
        text: str,
        what: str,
        columns_only: bool = False,
        may_be_open: bool = False,
        of_rows: bool = False,
    ) -> None:
        super().__init__(text, what, _TOKEN, _LIMIT)
        self._columns_only, self._may_be_open, self._of_rows = columns_only, may_be_open, of_rows
        # Whether it is within any(...) or none(...), or within a condition that a signal takes.
        self._within_events = self._within_signal = False

    def parse_condition(self, word: Literal["or", "and"] = "or") -> Condition:
        """Parses a disjunction, or for the word `and` a conjunction, which binds more tightly."""
        parts = list[Condition]()
        while not parts or self._accept_token(word):
            parts.append(self.parse_condition("and") if word == "or" else self._parse_clause())
        return join(word, *parts)

    def _bracket_opens_arithmetic(self) -> bool:
        """Whether the next bracket is that of `(a + b) / c > 1`, and not of `(a > 1 or b > 1)`."""
        depth, ahead = 0, reversed(self._stack)
        for token in ahead:
            depth += {"(": 1, ")": -1}.get(token.text, 0)
            if depth == 0:
                after = next(ahead)
                return after.text.casefold() in _AFTER_A_TERM or after.is_signed_number
        return False

    def _parse_clause(self) -> Condition:
        """Parses a condition in brackets, an `any(...)` or `none(...)`, or a comparison."""
        if self._next_token.text == "(" and not self._bracket_opens_arithmetic():
            return self._parse_in_brackets(self.parse_condition)
        for quantifier in ("any", "none"):
            if not self._within_events and self._accept_token(quantifier):
                if self._of_rows:
                    raise self._syntax_error(f"a drop rule tests one row at a time. Leave out {quantifier}.")
                self._within_events = True
                condition = self._parse_in_brackets(self.parse_condition)
                self._within_events = False
                return OverEvents(quantifier, condition)
        if self._next_token.text.casefold() in SIGNATURES and self._stack[-2].text == "(":
            return self._parse_row_signal()
        term = self.parse_term()
        if self._accept_token("is"):
            negated = self._accept_token("not")
            self._require_token("null")
            return Comparison(term, "is not null" if negated else "is null")
        negated = self._accept_token("not")
        if self._accept_token("contains"):
            if self._next_token.kind not in ("text", "quoted") or not self._next_token.text[1:-1]:
                raise self._unexpected_token_error("some text in 'single quotes'")
            return Comparison(term, "not contains" if negated else "contains", self._parse_quoted_text())
        if negated or self._next_token.text.casefold() == "in":
            self._require_token("in")
            return Comparison(term, "not in" if negated else "in", self._parse_list())
        if self._next_token.text not in _OPERATORS:
            raise self._unexpected_token_error(f"a comparison such as >= 4 {_QUOTING_HINT}")
        operator = _OPERATORS[self._stack.pop().text]
        if self._may_be_open and not self._within_signal and self._accept_token("?"):
            if not Comparison(term, operator).is_open:
                raise self._syntax_error("only a threshold can be left open, as in x < ?.")
            return Comparison(term, operator)
        value = self._accept_percentile() or self._parse_constant()
        if self._next_token.is_signed_number or self._next_token.text in ("+", "-", "*", "/"):
            raise self._syntax_error("arithmetic goes on the left of a comparison, as in a - 2 * b > 0.")
        return Comparison(term, operator, value)

    def _parse_row_signal(self) -> Comparison:
        """Parses a test such as `is_duplicate(event)`, whose arguments are numbers, columns or conditions."""
        name, kinds, arguments = self._stack.pop().text.casefold(), "", list[Argument]()
        if self._within_events or not self._of_rows:
            raise self._syntax_error(f"{name} tests single rows, so it goes in a rule under 'drop'.")
        self._require_token("(")
        while not self._accept_token(")"):
            if arguments:
                self._require_token(",")
            is_alone = len(self._stack) > 1 and self._stack[-2].text in (",", ")")
            kinds += ("n" if self._next_token.kind == "number" else "c") if is_alone else "t"
            parameter: Parameter = "condition" if not is_alone else "level" if kinds[-1] == "n" else "column"
            arguments.append(self._parse_signal_argument(parameter))
        signal = Signal(name, tuple(arguments))
        if not re.fullmatch(SIGNATURES[name].pattern, kinds) or min(numbers_of(signal), default=0) < 0:
            raise self._syntax_error(f"write {name} as {SIGNATURES[name].usage}.")
        return holds(signal)

    def _parse_quoted_text(self) -> str:
        text = self._stack.pop().text
        return text[1:-1].replace(text[0] * 2, text[0])

    def _parse_column(self) -> Column:
        if self._next_token.kind == "quoted":
            return Column(self._parse_quoted_text())
        if self._next_token.kind != "word" or self._next_token.text.casefold() in KEYWORDS:
            raise self._unexpected_token_error("a column" if self._within_events else "a column or a signal")
        return Column(self._stack.pop().text)

    def parse_term(self) -> Term:
        first, self._operations = self._next_token, 0
        term: Term = self.parse_arithmetic()
        if not operands(term):
            raise self._syntax_error(f"expected a column or a signal, but found {first.text!r}.")
        return term

    def _parse_operand(self) -> Column | Signal | float:
        if self._next_token.kind == "number":
            return self._parse_number("a number")
        bare = self._next_token.kind == "word"
        column = self._parse_column()
        if bare and self._accept_token("("):
            if self._within_events:
                raise self._syntax_error(
                    "any(...), none(...) and count(...) test the columns of single events only."
                )
            return self._parse_signal_call(column.name.casefold())
        is_signal = bare and column.name in BARE_NAMES and not (self._columns_only or self._within_events)
        return Signal(column.name) if is_signal else column

    def _parse_signal_call(self, name: str) -> Signal:
        """Parses the arguments that follow `name(`, and checks them against the catalogue."""
        if name not in CATALOGUE:
            raise self._syntax_error(f"there is no signal {name!r}. {suggest(name, CATALOGUE)}")
        definition = CATALOGUE[name]
        if definition.needs == "rows":
            raise self._syntax_error(f"{name}(...) is a whole test in a rule under 'drop', and no number.")
        if self._of_rows and definition.needs != "accounts":
            raise self._syntax_error(f"{name} describes a pair, but a drop rule tests one row at a time.")
        misused = self._syntax_error(f"write {name} as {usage(definition)}.")
        arguments: list[Argument] = []
        while not self._accept_token(")"):
            if len(arguments) == len(definition.parameters):
                raise misused
            if arguments:
                self._require_token(",")
            arguments.append(self._parse_signal_argument(definition.parameters[len(arguments)]))
        if len(arguments) < len(definition.parameters) - definition.optional_parameters:
            raise misused
        return Signal(name, tuple(arguments))

    def _parse_signal_argument(self, parameter: Parameter) -> Argument:
        if parameter == "column":
            return self._parse_column()
        if parameter == "condition":
            self._within_events = self._within_signal = True
            operations, condition = self._operations, self.parse_condition()
            self._within_events = self._within_signal = False
            self._operations = operations
            return condition
        if parameter == "level":
            return self._accept_percentile() or self._parse_number("a number or a percentile such as p95")
        if parameter == "days":
            if (days := self._parse_number("a number of days")) <= 0:
                raise self._syntax_error("the number of days must be above 0, such as 7 or 0.5.")
            return days
        window = self._parse_number("a count of snapshots")
        if window < 2 or not window.is_integer():
            raise self._syntax_error("a window is a whole number of snapshots, 2 or more.")
        return window

    def _accept_percentile(self) -> Percentile | None:
        """Consumes and returns the next token if it is a percentile such as `p95`."""
        if not (found := _PERCENTILE.fullmatch(self._next_token.text)):
            return None
        if self._of_rows or self._within_signal:
            raise self._syntax_error("a drop rule and count(...) take no percentile. Write the number.")
        if float(found[1]) > 100:
            raise self._syntax_error("a percentile lies between p0 and p100.")
        self._stack.pop()
        return Percentile(float(found[1]))

    def _parse_number(self, expected: str) -> float:
        if self._next_token.kind != "number" or not math.isfinite(float(self._next_token.text)):
            raise self._unexpected_token_error(expected)
        return float(self._stack.pop().text)

    def _parse_constant(self) -> Constant:
        if self._next_token.kind in ("text", "quoted"):
            return self._parse_quoted_text()
        if word := next(filter(self._accept_token, ("true", "false")), None):
            return word == "true"
        if re.fullmatch(r"0[0-9]+|-?[0-9]{16,}", self._next_token.text):
            # A code such as 007: as a number it would lose digits.
            return self._stack.pop().text
        return self._parse_number(
            "a number, a percentile such as p95, or text in 'single quotes' (to compare two columns, "
            "write a - b > 0)"
        )

    def _parse_list(self) -> tuple[Constant, ...]:
        if not (opening := next(filter(self._accept_token, "[("), None)):
            raise self._unexpected_token_error("a list such as ['a', 'b']")
        values = [self._parse_constant()]
        while self._accept_token(","):
            values.append(self._parse_constant())
        self._require_token("]" if opening == "[" else ")")
        return tuple(values)
