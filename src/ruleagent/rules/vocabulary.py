"""Terms, their values and conditions in words, for a reader who has never seen a condition."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np

from ruleagent.core.errors import REDACTED
from ruleagent.logs.arithmetic import fold_arithmetic
from ruleagent.logs.numbers import DURATION
from ruleagent.logs.times import YEAR_FIRST
from ruleagent.logs.values import Numbers
from ruleagent.rules.amounts import BOUNDS, Count, Duration, Offset, Share, Unit, number_in_words
from ruleagent.rules.conditions import (
    Comparison,
    Condition,
    Constant,
    Junction,
    OverEvents,
    conditions_within,
    write_value,
)
from ruleagent.rules.descriptions import AMOUNT, ARGUMENT_UNITS, OF_COLUMN, SIGNALS, Description
from ruleagent.rules.matching import PairMatcher, compare
from ruleagent.rules.signals.catalogue import is_row_signal
from ruleagent.rules.signals.terms import (
    Arithmetic,
    Column,
    Percentile,
    Signal,
    Term,
    column_behind,
    column_of,
)

_SIGNS = {"+": "plus", "-": "minus", "*": "times", "/": "divided by"}
_UNIT_WORDS = {
    "millisecond": "ms|msec|millis|milliseconds",
    "second": "sec|secs|seconds",
    "minute": "mins|minutes",
    "hour": "hrs|hours",
    "day": "days",
}
# A column that measures the row itself also says what a row is.
_NOUNS = {"rating": "rating|stars", "view": "(dwell|view|watch)( time)?", "play": "(play|listen) ?time"}
_EVENT_KINDS = re.compile("(event|action|behaviou?r|interaction)( ?(type|name))?", re.IGNORECASE)
# A list of more values, or of more characters, would swamp a sentence, and is only counted.
_MOST_LISTED, _LONGEST_LIST = 4, 45
_NAMED_PERCENTILES: dict[float, str] = {0: "the lowest value", 50: "the median", 100: "the highest value"}
_EARLIER = {"<": "before {}", "<=": "{} or earlier", ">": "after {}", ">=": "{} or later"}
# A column's median is taken from about so many rows.
_ROWS_FOR_MEDIAN = 10_000


class ColumnFacts(NamedTuple):
    """What the words for a column need to know of its cells."""

    least: float = -math.inf
    most: float = math.inf
    median: float | None = None
    # It holds only 0 and 1, or true and false.
    is_flag: bool = False
    has_gaps: bool = False
    # A user's events on one item can differ in it, and a rule then reads the latest.
    varies: bool = False


@dataclass(frozen=True)
class Vocabulary:
    """The words for a log: the noun for a row, and the facts of its columns. The default suits any log."""

    noun: str = "interaction"
    columns: Mapping[str, ColumnFacts] = field(default_factory=dict)

    @classmethod
    def of(cls, matcher: PairMatcher) -> Self:
        """Infers the vocabulary from the names and the values of a log's columns."""
        cells = matcher.events.columns
        columns = {name: _facts_of(Column(name), matcher) for name in cells}
        if any(_holds_event_types(Column(name)) for name in cells):
            return cls(columns=columns)
        nouns = (
            noun
            for noun, pattern in _NOUNS.items()
            for name, facts in columns.items()
            if re.fullmatch(pattern, _split_unit(Column(name))[0], re.IGNORECASE)
            # A column that many rows lack does not say what every row is.
            if facts.median is not None and not facts.is_flag and cells[name].missing.mean() < 0.1
        )
        return cls(next(nouns, cls.noun), columns)

    def facts(self, column: Column) -> ColumnFacts:
        return self.columns.get(column.name, ColumnFacts())

    def is_flag(self, term: Term) -> bool:
        """Whether the term is only ever true or false."""
        column = column_behind(term)
        return column is not None and self.facts(column).is_flag

    def words_for(self, term: Term) -> Description:
        """The description of a term."""
        if isinstance(term, Arithmetic):
            return self._describe_arithmetic(term)
        for counted in conditions_within(term):
            where = f"where {self._of_one_event().condition_in_words(counted)}"
            statement = f"the user has {AMOUNT} on the item {where}"
            return Description(f"number of events {where}", statement, Count("event"), least=0)
        if isinstance(term, Signal) and term.name in SIGNALS:
            return _describe_signal(term)
        return self._describe_column(term)

    def value_in_words(self, term: Term, value: Constant | None) -> str:
        """One value of a term, in the unit that suits it: "17 seconds"."""
        if isinstance(value, str):
            return write_value(value)
        if value is None or math.isnan(value):
            return "none"
        if isinstance(value, bool) or self.is_flag(term):
            return write_value(bool(value))
        return self.words_for(term).unit.rounded(value)

    def fact_in_words(self, term: Term, value: Constant | None) -> str:
        """A clause that states one value of a term: "the item has 120 users"."""
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return self.condition_in_words(Comparison(term, "is null"))
        return self.value_in_words(term, value).join(self.words_for(term).around_amount)

    def condition_in_words(self, condition: Condition) -> str:
        """A clause that is true where the condition holds: "dwell is under 4 seconds"."""
        if not isinstance(condition, Junction):
            return "".join(self._clause(condition))
        word, clauses = f" {condition.word} ", map(self._clause, condition.parts)
        # Neighbours say once what they share: "rating is at least 4 and at most 6".
        return word.join(
            before + word.join(middle for _, middle, _ in alike) + after
            for (before, after), alike in groupby(clauses, lambda clause: clause[::2])
        )

    def test_in_words(self, test: Comparison) -> str:
        """What a comparison asks of its term's value, without the term: "under 4 seconds"."""
        operator, value, negated = test.operator, test.value, test.operator in ("!=", "not in")
        unit = self.words_for(test.term).unit
        if isinstance(value, Percentile):
            return "not " * negated + _percentile_test(test, value)
        if test.is_containment:
            return f"{'contains' if operator == 'contains' else 'does not contain'} {_list_constants(test)}"
        # A bare number that a column equals may well be an ID or a code, so it stays as it was written.
        if isinstance(value, float) and (test.side or unit != Unit()):
            return unit.compared(operator, value)
        if isinstance(value, str) and test.side:
            if re.fullmatch(r"-?\d+(\.\d+)?", value) and not re.fullmatch(r"(19|20)\d\d", value):
                return unit.compared(operator, float(value))
            if value == REDACTED or re.match(DURATION, value):
                return f"{BOUNDS[operator]} {value}"
            is_date = YEAR_FIRST.fullmatch(value) or value.isdigit()
            return _EARLIER[operator].format(value if is_date else write_value(value))
        return "not " * negated + _list_constants(test, unit)

    def _clause(self, condition: Condition) -> tuple[str, str, str]:
        """A condition in words, in three parts: the test, between the words that state its term."""
        if isinstance(condition, Junction):
            return "", f"({self.condition_in_words(condition)})", ""
        if isinstance(condition, OverEvents):
            return "the user has ", self._of_one_event()._events_phrase(condition), ""
        term, operator, words = condition.term, condition.operator, self.words_for(condition.term)
        if is_row_signal(term):
            return "", "it is not so that " * (operator != "=") + words.statement, ""
        if condition.value is None:
            own, state = (words.missing, "missing") if operator == "is null" else (words.present, "filled in")
            return ("", own, "") if words.present else (f"{words.subject} is ", state, "")
        if condition.is_containment:
            return f"{words.subject} ", self.test_in_words(condition), ""
        if flag_test := self._as_flag_test(condition):
            if isinstance(flag_test, OverEvents):
                return self._clause(flag_test)
            return f"{words.subject} is ", str(flag_test.value).lower(), ""
        is_amount = isinstance(condition.value, float) and operator != "!="
        before, after = words.around_amount if is_amount else (f"{words.subject} is ", "")
        return before, self.test_in_words(condition), after

    def _as_flag_test(self, test: Comparison) -> Comparison | OverEvents | None:
        """A test of a column of true and false, or of its `min` or `max`, as one for the value it selects."""
        column = column_behind(test.term)
        if not column or not isinstance(test.value, (bool, float) if self.is_flag(column) else bool):
            return None
        if_false, if_true = map(bool, compare(Numbers(np.array([0.0, 1.0])), test))
        if if_false == if_true:
            return None
        if not isinstance(test.term, Signal):
            return Comparison(column, "=", if_true)
        is_max = test.term.name == "max"
        return OverEvents("any" if if_true == is_max else "none", Comparison(column, "=", is_max))

    def _events_phrase(self, clause: OverEvents) -> str:
        """What follows "the user has" for `any(...)` or `none(...)`: "only 'view' events on the item"."""
        found = clause.quantifier == "any"
        match clause.condition:
            case Comparison(Column() as column, "!=" | "not in") as test if _holds_event_types(column):
                kinds = _list_constants(test)
                return (
                    f"an event other than {kinds} on the item"
                    if found
                    else f"only {kinds} events on the item"
                )
        return (
            f"{'an' if found else 'no'} event on the item where {self.condition_in_words(clause.condition)}"
        )

    def _of_one_event(self) -> Self:
        """The vocabulary for a condition on a single event, where no value is the latest of several."""
        return replace(self, columns={name: own._replace(varies=False) for name, own in self.columns.items()})

    def _describe_column(self, term: Column | Signal) -> Description:
        """The description of a column, or of a signal that is computed from one."""
        column = column_of(term)
        assert column is not None
        facts, (name, unit) = self.facts(column), _split_unit(column)
        if facts.is_flag or re.match("(is|was) ", name):
            name = write_value(re.sub("^(is|was) ", "", name))
        kind = term.name if isinstance(term, Signal) else "latest" if facts.varies else None
        words = Description(OF_COLUMN[kind].format(name) if kind else name, unit=unit, is_name=not kind)
        if kind in ("vs_user", "vs_item"):
            statement = f"{name} is {AMOUNT} the {kind.removeprefix('vs_')}'s median"
            words = replace(words, statement=statement, unit=Offset(unit), median=0)
        elif kind in ("user_mean", "item_mean") and facts.is_flag:
            words = Description(f"{kind.removesuffix('_mean')}'s {name} rate", unit=Share(), least=0, most=1)
        elif kind == "sum":
            words = replace(words, least=0 if facts.least >= 0 else -math.inf)
        else:
            median = facts.median if column_behind(term) else None
            words = replace(words, least=facts.least, most=facts.most, median=median)
        return replace(words, missing=f"{words.subject} is missing") if facts.has_gaps else words

    def _describe_arithmetic(self, term: Arithmetic) -> Description:
        """The description of arithmetic: a share if it divides two like durations, or else spelled out."""
        if term.sign == "/" and isinstance(term.left, Column) and isinstance(term.right, Column):
            (part, unit), (whole, other) = _split_unit(term.left), _split_unit(term.right)
            if isinstance(unit, Duration) and unit == other:
                return Description(f"{part} as a share of {whole}", f"{part} is {AMOUNT} of {whole}", Share())

        def operand(part: Column | Signal) -> str:
            # The sum is done on the term's own numbers, so their unit is named.
            words = self.words_for(part)
            text = words.subject + words.axis_title.removeprefix(words.title)
            return f"({text})" if conditions_within(part) else text

        text = fold_arithmetic(term, operand, number_in_words, lambda sign, a, b: f"({a} {_SIGNS[sign]} {b})")
        return Description(text[1:-1], is_name=True)


def _facts_of(column: Column, matcher: PairMatcher) -> ColumnFacts:
    values = matcher.events.columns[column.name]
    facts = ColumnFacts(
        has_gaps=bool(values.missing.any()), varies=matcher.signals.varies_within_pairs(column)
    )
    if not isinstance(values, Numbers) or values.missing.all():
        return facts
    cells = values.values[~values.missing]
    least, most = float(cells.min()), float(cells.max())
    median = float(np.median(cells[:: len(cells) // _ROWS_FOR_MEDIAN + 1]))
    is_flag = (least, most) == (0, 1) and not (cells % 1).any()
    return facts._replace(least=least, most=most, median=median, is_flag=is_flag)


def _describe_signal(signal: Signal) -> Description:
    """A signal's entry in the table, with its arguments filled in."""
    arguments = [
        _percentile_name(given)
        if isinstance(given, Percentile)
        else ARGUMENT_UNITS.get((signal.name, place), Unit()).exactly(given)
        for place, given in enumerate(signal.arguments)
        if isinstance(given, Percentile | float | int)
    ]
    words = SIGNALS[signal.name]
    return replace(words, topic=words.topic.format(*arguments), statement=words.statement.format(*arguments))


def _split_unit(column: Column) -> tuple[str, Unit]:
    """A column's name with spaces for underscores, and the unit of time that it ends in: "dwell", seconds."""
    *start, last = column.name.replace("_", " ").split() or [column.name]
    for unit, spellings in _UNIT_WORDS.items():
        if start and start[-1] not in ("per", "of", "in") and re.fullmatch(spellings, last, re.IGNORECASE):
            return " ".join(start), Duration(unit)
    return " ".join((*start, last)), Unit()


def _holds_event_types(column: Column) -> bool:
    """Whether a column is named as one of event types is, such as `event` or `action_type`."""
    return bool(_EVENT_KINDS.fullmatch(_split_unit(column)[0]))


def _percentile_name(percentile: Percentile) -> str:
    return _NAMED_PERCENTILES.get(percentile.rank, f"the value at the {percentile.rank:g}% mark")


def _percentile_test(test: Comparison, percentile: Percentile) -> str:
    """A comparison with a percentile in words: "in the highest 5% of the log"."""
    if not test.side:
        return _percentile_name(percentile)
    upwards, with_ties = test.side == "high", test.operator.endswith("=")
    if percentile.rank in _NAMED_PERCENTILES:
        return f"{'at or ' * with_ties}{'above' if upwards else 'below'} {_percentile_name(percentile)}"
    tail = f"highest {100 - percentile.rank:g}" if upwards else f"lowest {percentile.rank:g}"
    return f"in the {tail}% of the log" + " (with ties)" * with_ties


def _list_constants(test: Comparison, unit: Unit | None = None) -> str:
    """A comparison's constants in words: "'a', 'b' or 'c'", or only their count if that would be long."""
    if len(test.constants) <= _MOST_LISTED:
        *rest, last = (
            unit.exactly(value)
            if unit and unit != Unit() and isinstance(value, float)
            else write_value(value)
            for value in test.constants
        )
        text = f"{', '.join(rest)} or {last}" if rest else last
        if not rest or len(text) <= _LONGEST_LIST:
            return text
    return f"one of {len(test.constants):,} listed values"
