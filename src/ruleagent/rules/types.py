"""What a comparison means, whatever the type of its column, and which columns it refuses.

Each is rewritten here, once, as comparisons of like with like on casts of its column. Every engine evaluates
only those, so none has a say in what `timestamp < '2015'` means.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import lru_cache
from unicodedata import normalize

import pyarrow as pa

from ruleagent.core.errors import InputError
from ruleagent.logs.casts import FLAGS, Cast
from ruleagent.logs.formats.cells import NUMBER_PATTERN
from ruleagent.logs.numbers import DURATION, parse_cells
from ruleagent.logs.roles import Roles
from ruleagent.logs.times import AMBIGUOUS_DATE, LEAST_EPOCH, YEAR_FIRST, Period, period_of
from ruleagent.rules.conditions import (
    Comparison,
    Condition,
    Constant,
    Operator,
    comparisons,
    join,
    write_value,
)
from ruleagent.rules.signals.catalogue import write_term
from ruleagent.rules.signals.terms import Column, Percentile, Term, column_behind, columns_of

# Patterns match a whole cell, in the syntax that all engines share.
_STARTS_WITH_YEAR = "^[12][0-9]{3}.*$"
_DATE = (
    "^([0-9]+[-/][0-9A-Za-z]+[-/][0-9]+|([0-9]+[.][0-9]+[.]|[A-Za-z]+ [0-9]+,? |[0-9]+ [A-Za-z]+ )[0-9]{4})"
    "([ T].*)?$"
)
_LIST = r"""^(\[+ *["'].*|\[[-0-9., ]*)\]$"""
# Quoted, a whole number still says no more than its value. A double would round a long one.
_WHOLE, _LONG = re.compile(r"(0|-?[1-9][0-9]{0,14})(\.0)?"), re.compile(r"-?[1-9][0-9]{15,}")
_FRACTION = re.compile(r"-?[0-9]+\.[0-9]+")
_YEAR_OR_DAY = re.compile(r"(19|20)[0-9]{2}((0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01]))?")
# A smaller number is no date in digits, and no epoch time.
_LEAST_DATE = 1e7
_BOOLEANS = FLAGS | {"true": 1, "false": 0}
_MIRRORED: dict[Operator, Operator] = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


@dataclass(frozen=True)
class ColumnFault:
    """A way in which a column's cells may not suit a comparison, with the error or the note to give.

    The column has the fault if each of `present` holds in some row, and `absent` in none.
    """

    column: str
    present: tuple[Condition, ...]
    absent: Condition | None
    # Between these two stands a cell of the first of `present`, if there is one.
    problem: str
    remedy: str
    refuses: bool = True

    @property
    def conditions(self) -> list[Condition]:
        """Every condition that must be evaluated to tell whether the column has the fault."""
        return [*self.present, *filter(None, [self.absent])]


@dataclass(frozen=True)
class TypedComparison:
    """A comparison, rewritten as a condition on explicit casts, with the faults to check its column for."""

    condition: Condition
    faults: tuple[ColumnFault, ...] = ()
    # A reason shows the first of these casts that has a value.
    shown: tuple[Cast, ...] = ()

    @property
    def casts(self) -> set[Cast | None]:
        """Every type that the term is read as, to test it or to show it."""
        return {*(test.cast for test in comparisons(self.condition)), *self.shown}


def resolve_types(test: Comparison, roles: Roles | None) -> TypedComparison:
    """Rewrites a comparison on explicit casts of its term, by its constants and by the role of its column."""
    if test.cast is not None:
        return TypedComparison(test)
    return _resolve_types_cached(test, roles, has_boolean=bool in map(type, test.constants))


@lru_cache(maxsize=8192)
def _resolve_types_cached(test: Comparison, roles: Roles | None, has_boolean: bool) -> TypedComparison:
    """The cached `resolve_types`. `has_boolean` keeps `x = true` and `x = 1` apart as keys of the cache."""
    if test.value is None and isinstance(test.term, Column):
        return TypedComparison(replace(test, cast="cell"))
    if test.value is None or isinstance(test.value, Percentile):
        shown: tuple[Cast, ...] = ("number",) if test.value else ()
        return TypedComparison(replace(test, cast="number"), _numeric_faults(test.term), shown)
    role = _role_of(test.term, roles)
    if test.is_containment:
        return _resolve_contains(test, role)
    return _resolve_threshold(test, role) if test.side else _resolve_equality(test, role)


def assume_types(test: Comparison, roles: Roles) -> Condition:
    """Rewrites a comparison for a column that has the type of its constants, as in a typed table.

    A number asks for numbers, a date for timestamps, and anything else in quotes for text. Unlike
    `resolve_types`, this leaves no test of what a cell turns out to be.
    """
    resolved, role = resolve_types(test, roles).condition, _role_of(test.term, roles)
    if test.cast is not None or not test.constants:
        return resolved
    if test.is_containment:
        return replace(test, cast="text")
    times = [leaf for leaf in comparisons(resolved) if leaf.cast == "time" and leaf.side]
    numbers = (value for value in test.constants if not isinstance(value, str))
    if times and any(value < _LEAST_DATE for value in numbers if period_of(value)):
        raise InputError(f"In {test.brief}, a number could be a year or a count. Write a year in quotes.")
    if test.side:
        return times[0] if times else resolved
    return _assume_equality(test, role)


def _assume_equality(test: Comparison, role: str | None) -> Condition:
    """Rewrites `=`, `!=`, `in` or `not in` as a test of periods, and of either numbers or text."""
    term, may_be_date = test.term, column_behind(test.term) and role not in ("user", "item")
    tests, rest = list[Condition](), list[Constant]()
    is_negated = test.operator in ("!=", "not in")
    for value in test.constants:
        if (
            may_be_date
            and (role == "time" or _constant_as_number(value) is None)
            and (span := period_of(value))
        ):
            start, end = (_compare_with_period(term, side, span) for side in (">=", "<="))
            tests.append(start.opposite() | end.opposite() if is_negated else start & end)
        else:
            rest.append(value)
    has_words = any(isinstance(value, str) and not re.match(DURATION, value) for value in rest)
    cast: Cast = "number"
    values: list[Constant] = [number for number in map(_constant_as_number, rest) if number is not None]
    if isinstance(term, Column) and role != "time" and (has_words or role):
        texts = (value if isinstance(value, str) else write_value(value) for value in rest)
        cast, values = "text", [form for text in texts for form in _equivalent_spellings(text)]
    if values:
        listed = Comparison(term, "in", tuple(values), cast)
        listed = listed if len(values) > 1 else Comparison(term, "=", values[0], cast)
        tests.append(listed.opposite() if is_negated else listed)
    return join("and" if is_negated else "or", *tests)


def _role_of(term: Term, roles: Roles | None) -> str | None:
    """The role, such as `time`, of the column that gives a term its type."""
    name = column.name.casefold() if (column := column_behind(term)) else None
    named = roles.by_role().items() if roles else ()
    return next((role for role, own in named if own and own.casefold() == name), None)


def faults_of(tests: Iterable[Comparison], roles: Roles | None) -> list[ColumnFault]:
    """Every fault that the columns of these comparisons must be checked for.

    A column may be empty only if the rules provide for that, with a test for null.
    """
    tests = [test for test in tests if test.cast is None]
    optional = {test.term for test in tests if test.operator in ("is null", "is not null")}
    remedy = ", so the rules on it would do nothing. Fill it, or test it with 'is null' in some rule."
    faults = []
    for column in (column for test in tests for column in columns_of(test.term) if column not in optional):
        problem = f"{write_term(column)} has no value in any row"
        faults.append(ColumnFault(column.name, (), _not_null(column), problem, remedy))
    faults += [fault for test in tests for fault in resolve_types(test, roles).faults]
    return list(dict.fromkeys(faults))


def is_textual(test: Comparison) -> bool:
    """Whether a comparison tells apart two spellings of one number, such as 1.1 and 1.10."""
    leaves = (leaf for leaf in comparisons(resolve_types(test, None).condition) if leaf.cast == "text")
    texts = (value for leaf in leaves if "matches" not in leaf.operator for value in leaf.constants)
    return any(re.search(r"\d", str(text)) for text in texts)


def _resolve_threshold(test: Comparison, role: str | None) -> TypedComparison:
    """Rewrites `<`, `<=`, `>` or `>=` as a comparison of times, text or numbers, as its constant suits."""
    term, operator, (value,) = test.term, test.operator, test.constants
    column, number = column_behind(term), _constant_as_number(value)
    looks_dated = isinstance(value, str) and (number is None or _YEAR_OR_DAY.fullmatch(value))
    if column and (role == "time" or looks_dated) and (period := period_of(value)):
        as_time: Condition = _compare_with_period(term, operator, period)
        if isinstance(term, Column) and role != "time" and re.match(_STARTS_WITH_YEAR, str(value)):
            # Text such as 2024-03-01.csv is no time, but sorts as one. All that starts so sorts before the ~.
            edge = f"{value}~" if operator in ("<=", ">") else re.sub("(-01){1,2}$", "", str(value))
            as_text = Comparison(term, operator, edge, "text")
            as_time |= _is_null(term, "time") & _regex_test(term, _STARTS_WITH_YEAR) & as_text
        faults = tuple(_date_threshold_faults(column, number is not None, role))
        dated = as_time if number is None else _as_date_or_number(test, as_time, number, role)
        return TypedComparison(dated, faults)
    if number is None:
        doubtful = re.match(AMBIGUOUS_DATE, str(value))
        if role == "time" or YEAR_FIRST.fullmatch(str(value)) or (doubtful and len(doubtful[3]) == 4):
            raise _not_a_date_error(test)
        if not isinstance(term, Column):
            raise _not_a_number_error(test)
        faults = tuple(_text_threshold_faults(term, str(value)))
        return TypedComparison(replace(test, cast="text"), faults, ("text",))
    condition: Condition = Comparison(term, operator, number, "number")
    if isinstance(term, Column) and isinstance(value, str) and _LONG.fullmatch(value):
        # Where doubles cannot tell two integers apart, their digits do.
        by_digits = Comparison(term, _MIRRORED[operator] if number < 0 else operator, value, "text")
        beyond = Comparison(term, "<" if test.side == "low" else ">", number, "number")
        condition = beyond | (Comparison(term, "=", number, "number") & by_digits)
    faults = _numeric_faults(term)
    if column and _YEAR_OR_DAY.fullmatch(f"{number:.9g}"):
        # Epoch times are all far above a year, or a day in digits.
        near = Comparison(column, "<", LEAST_EPOCH if number > _LEAST_DATE else _LEAST_DATE, "number")
        remedy = "If they are times, write a date in quotes."
        faults += (_column_fault(column, "only large numbers,", remedy, absent=near),)
    return TypedComparison(condition, faults, ("number",))


def _as_date_or_number(test: Comparison, as_time: Condition, number: float, role: str | None) -> Condition:
    """A condition that takes a threshold such as '2015' for a year among dates, and else for a number."""
    term, as_number = test.term, Comparison(test.term, test.operator, number, "number")
    if role == "time":
        return as_time | (_is_null(term, "time") & as_number)
    # Only the time column is trusted to hold a spreadsheet's days. Elsewhere 45,000 may be a salary.
    small = Comparison(term, "<", _LEAST_DATE, "number")
    among_dates = as_time & (_is_null(term, "number") | small.opposite())
    return among_dates | (as_number & (_is_null(term, "time") | small))


def _resolve_equality(test: Comparison, role: str | None) -> TypedComparison:
    """Rewrites `=`, `!=`, `in` or `not in`, with each constant taken as a period, a number or text."""
    term, column = test.term, column_behind(test.term)
    listed: dict[Cast, list[Constant]] = {"number": [], "numeral": [], "text": []}
    periods: list[Period] = []
    for value in test.constants:
        number = _constant_as_number(value)
        may_be_date = column and role not in ("user", "item") and (role == "time" or number is None)
        if may_be_date and (period := period_of(value)):
            periods.append(period)
        elif number is None and (role == "time" or not isinstance(term, Column)):
            raise _not_a_date_error(test) if role == "time" else _not_a_number_error(test)
        if not isinstance(term, Column) or isinstance(value, bool):
            listed["number"] += [] if number is None else [number]
        elif number is not None and _is_equated_as_number(value, role):
            listed["numeral"].append(number)
        elif role != "time":
            listed["text"] += _equivalent_spellings(str(value))
    leaves = [Comparison(term, "in", tuple(values), cast) for cast, values in listed.items() if values]
    spans = [
        (_compare_with_period(term, ">=", span), _compare_with_period(term, "<=", span)) for span in periods
    ]
    if test.operator in ("=", "in"):
        condition = join("or", *leaves, *(start & end for start, end in spans))
    else:
        filled = _not_null(term, "cell" if isinstance(term, Column) else "time" if periods else "number")
        unlisted = (leaf.opposite() | _is_null(term, leaf.cast) for leaf in leaves)
        outside = (start.opposite() | end.opposite() | _is_null(term, "time") for start, end in spans)
        condition = join("and", filled, *unlisted, *outside)
    shown: tuple[Cast, ...] = ("text",) if listed["text"] else ("numeral", "text")
    if isinstance(term, Column):
        faults = tuple(_equality_faults(term, listed, bool(periods), role))
    else:
        faults = (_no_dates_fault(column, or_numbers=True),) if column and periods else _numeric_faults(term)
        shown = ("number",)
    return TypedComparison(condition, faults, () if periods or test.operator == "=" else shown)


def _resolve_contains(test: Comparison, role: str | None) -> TypedComparison:
    """Rewrites `contains` as a search for a substring in text, and for a whole element in a list."""
    if not isinstance(term := test.term, Column):
        raise _not_a_number_error(test)
    part = str(test.value)
    forms = f".*({_escape_regex(json.dumps(part, ensure_ascii=False))}|'{_escape_regex(part)}').*"
    forms += f"|(.*, *)?{_escape_regex(part)} *(,.*)?" * bool(re.match(NUMBER_PATTERN, part))
    element, is_list = _regex_test(term, rf"^\[({forms})\]$"), _regex_test(term, _LIST)
    in_list = is_list & (element if test.operator == "contains" else element.opposite())
    # Engines write one number in different ways.
    remedy = "Compare it with a number, as contains looks within text."
    numbers = _column_fault(term, "numbers", remedy, absent=_not_null(term) & _is_null(term, "numeral"))
    faults = (numbers,) if role not in ("user", "item") and re.fullmatch("[-+.:0-9eE]+", part) else ()
    return TypedComparison((replace(test, cast="text") & is_list.opposite()) | in_list, faults, ("text",))


def _constant_as_number(value: Constant) -> float | None:
    """The number that a constant is or spells, with a duration in seconds. None for other text."""
    if not isinstance(value, str) or re.match(NUMBER_PATTERN, value):
        return float(value)
    return float(parse_cells(pa.array([value]), "duration")[0].as_py()) if re.match(DURATION, value) else None


def _is_equated_as_number(value: Constant, role: str | None) -> bool:
    """Whether `=` compares this constant by its value. In quotes, an ID or a version is compared as text."""
    if not isinstance(value, str) or role == "time":
        return True
    return role is None and bool(_WHOLE.fullmatch(value) or re.match(DURATION, value))


def _equivalent_spellings(text: str) -> list[str]:
    """The texts that count as equal to this one: its Unicode normal forms, or other words for its boolean."""
    if (truth := _BOOLEANS.get(text.lower())) is None:
        return list(dict.fromkeys([text, normalize("NFC", text), normalize("NFD", text)]))
    # The t of a database's export is true in its table.
    words = [str(bool(truth))]
    if text.lower() not in FLAGS:
        words += [str(truth), *(flag for flag in FLAGS if FLAGS[flag] == truth)]
    forms = (form for word in words for form in (word.title(), word.lower(), word.upper()))
    return list(dict.fromkeys([text, *forms]))


def _escape_regex(text: str) -> str:
    return re.sub(r"[\\.^$|?*+()[\]{}]", r"\\\g<0>", text)


def _compare_with_period(term: Term, operator: Operator, period: Period) -> Comparison:
    """A threshold at the start or the end of a day, a month or a year, so that all of it is on one side."""
    first, last = period
    return Comparison(term, operator, float(first if operator in ("<", ">=") else last), "time")


def _is_null(term: Term, cast: Cast | None) -> Comparison:
    return Comparison(term, "is null", None, cast)


def _not_null(term: Term, cast: Cast = "cell") -> Comparison:
    return Comparison(term, "is not null", None, cast)


def _regex_test(column: Column, pattern: str) -> Comparison:
    return Comparison(column, "matches", pattern, "text")


def _not_a_date_error(test: Comparison) -> InputError:
    return InputError(f"In {test.brief}, write a real date as '2015-01-31', or '2015-01-31 18:30'.")


def _not_a_number_error(test: Comparison) -> InputError:
    return InputError(f"In {test.brief}, {write_term(test.term)} is a number. Compare it with a number.")


def _column_fault(
    column: Column, holds: str, remedy: str, *present: Condition, absent: Condition | None = None
) -> ColumnFault:
    """A fault that reads "`column` holds `holds` such as ...". By default, any filled cell is `present`."""
    problem = f"{write_term(column)} holds {holds} such as "
    return ColumnFault(column.name, present or (_not_null(column),), absent, problem, f". {remedy}")


def _numeric_faults(term: Term) -> tuple[ColumnFault, ...]:
    """The faults to check where a term is read as a number: its columns must hold no text."""
    remedy = (
        "The rules need numbers there. Correct those cells, or compare it with a 'word' or a date in quotes."
    )
    return tuple(
        _column_fault(column, "text", remedy, *present)
        for column in columns_of(term)
        for present in (
            [_not_null(column) & _is_null(column, "number")],
            # Among amounts, N is a word and not false.
            [_not_null(column, "flag"), Comparison(column, "not in", (0.0, 1.0), "number")],
        )
    )


def _text_threshold_faults(column: Column, threshold: str) -> Iterator[ColumnFault]:
    """The faults of a column that is ordered as text: it has no words, or digits that sort wrongly."""
    word = _is_null(column, "number") & _regex_test(column, _DATE).opposite()
    word &= _regex_test(column, _LIST).opposite()
    remedy = "Compare it with a number, or with a date such as '2015-01-31'."
    yield _column_fault(column, "no words, but values", remedy, absent=word)
    # As text, $5 comes after $10. Digits sort rightly only in runs of one length.
    if runs := re.findall("[0-9]+", threshold):
        shape = "[^0-9]+".join(f"[0-9]{{{len(run)}}}" for run in runs)
        alike = _regex_test(column, f"^[^0-9]*{shape}[^0-9]*$")
        unlike = _regex_test(column, "^.*[0-9].*$") & alike.opposite()
        remedy = "As text, 5 sorts after 10. Store plain numbers, or list the values with 'in'."
        yield _column_fault(column, "text with other numbers of digits than the threshold,", remedy, unlike)


def _date_threshold_faults(column: Column, or_numbers: bool, role: str | None) -> Iterator[ColumnFault]:
    """The faults of a column that is ordered against a date: no dates, unclear ones, or other cells."""
    yield _no_dates_fault(column, or_numbers)
    if role != "time":
        yield _unclear_century_fault(column)
        unsortable = _regex_test(column, _STARTS_WITH_YEAR).opposite()
        unread = _is_null(column, "time") & _is_null(column, "number") & unsortable
        fault = _column_fault(column, "cells that are no dates,", "They count as missing.", unread)
        yield replace(fault, refuses=False)


def _no_dates_fault(column: Column, or_numbers: bool) -> ColumnFault:
    """The fault of a column with no cell that compares with a date. With `or_numbers`, a number does."""
    usable = _not_null(column, "time") | (_is_null(column, "number") & _regex_test(column, _STARTS_WITH_YEAR))
    usable = usable | _not_null(column, "number") if or_numbers else usable
    return _column_fault(column, "no dates, but values", "Compare it with a value like those.", absent=usable)


def _unclear_century_fault(column: Column) -> ColumnFault:
    """The fault of dates with two-digit years, if they would be read as far in the future."""
    # Two digits are read as a year up to 2068, which is right only if that is not far off.
    soon = datetime(datetime.now(UTC).year + 2, 1, 1, tzinfo=UTC).timestamp() * 1e6
    far = Comparison(column, ">=", soon, "time") & _regex_test(column, "^.*[0-9]{4}.*$").opposite()
    return _column_fault(column, "dates of no clear century,", "Write their years with four digits.", far)


def _equality_faults(
    column: Column, listed: dict[Cast, list[Constant]], dated: bool, role: str | None
) -> Iterator[ColumnFault]:
    """The faults of a column whose cells are of another type than the constants that it is equated with.

    Mere lack of a match is no fault: today's rows may not have the value.
    """
    filled, not_a_number = _not_null(column), _is_null(column, "number")
    if listed["number"]:
        other = not_a_number | Comparison(column, "not in", (0.0, 1.0), "number")
        remedy = "Only a column of booleans is compared with true or false. Name the values themselves."
        yield _column_fault(column, "values", remedy, filled & other)
    if role == "time" and not dated:
        yield from _numeric_faults(column)
    if role is not None:
        return
    if {0, 1} & set(listed["numeral"]):
        remedy, others = "Compare it with true or false.", filled & _is_null(column, "flag")
        yield _column_fault(column, "booleans", remedy, _not_null(column, "flag"), absent=others)
    if fractions := tuple(str(text) for text in listed["text"] if _FRACTION.fullmatch(str(text))):
        same = Comparison(column, "in", fractions, "text")
        alike = Comparison(column, "in", tuple(map(float, fractions)), "numeral") & same.opposite()
        remedy = "In quotes, only the same digits match. For the number, leave out the quotes."
        fault = _column_fault(column, "numbers written in another way,", remedy, alike)
        # Where both spellings occur, or other text does, they may be versions, and get only a note.
        yield replace(fault, absent=same | (filled & not_a_number))
        yield replace(fault, refuses=False)
    if any(_YEAR_OR_DAY.fullmatch(f"{number:.0f}") for number in listed["numeral"]):
        remedy, date = "Write a date as '2015-01-31', or a month as '2015-01'.", _regex_test(column, _DATE)
        yield _column_fault(column, "dates", remedy, date, absent=date.opposite())
    if dated:
        yield _unclear_century_fault(column)
    if dated and not listed["numeral"]:
        could_be = _not_null(column, "time") | (filled & not_a_number)
        yield _column_fault(column, "no dates, but numbers", "Compare it with a number.", absent=could_be)
