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
from ruleagent.logs.dates import DOUBTFUL, YEAR_FIRST
from ruleagent.logs.formats.cells import NUMBER_PATTERN
from ruleagent.logs.numbers import DURATION, parse_cells
from ruleagent.logs.roles import Roles
from ruleagent.logs.times import LEAST_EPOCH, Period, period_of
from ruleagent.rules.conditions import Comparison, Condition, Constant, Operator, comparisons, join
from ruleagent.rules.signals.catalogue import write_term
from ruleagent.rules.signals.terms import Column, Percentile, Signal, Term, columns_of

# Patterns match a whole cell, in the syntax that all engines share.
_STARTS_WITH_YEAR = "^[12][0-9]{3}.*$"
_DATE = (
    "^([0-9]+[-/][0-9A-Za-z]+[-/][0-9]+|([0-9]+[.][0-9]+[.]|[A-Za-z]+ [0-9]+,? |[0-9]+ [A-Za-z]+ )[0-9]{4})"
    "([ T].*)?$"
)
_LIST = r"""^(\[+ *["'].*|\[[-0-9., ]*)\]$"""
# Quoted, these still say no more than their number. A double would round a longer one.
_WHOLE, _LONG = re.compile(r"(0|-?[1-9][0-9]{0,14})(\.0)?"), re.compile(r"-?[1-9][0-9]{15,}")
_FRACTION = re.compile(r"-?[0-9]+\.[0-9]+")
_YEAR_OR_DAY = re.compile(r"(19|20)[0-9]{2}((0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01]))?")
# A smaller number is no date in digits, and no epoch time.
_LEAST_DATE = 1e7
_BOOLEANS = FLAGS | {"true": 1, "false": 0}


@dataclass(frozen=True)
class Fault:
    """A column has it if each of `present` holds in some row, and `absent` in none."""

    column: str
    present: tuple[Condition, ...]
    absent: Condition | None
    # Between these two stands a cell of the first of `present`, if there is one.
    problem: str
    remedy: str
    refuses: bool = True

    @property
    def conditions(self) -> list[Condition]:
        return [*self.present, *filter(None, [self.absent])]


@dataclass(frozen=True)
class Typed:
    condition: Condition
    faults: tuple[Fault, ...] = ()
    # A reason shows the first of these casts that has a value.
    shown: tuple[Cast, ...] = ()

    @property
    def casts(self) -> set[Cast | None]:
        return {*(each.cast for each in comparisons(self.condition)), *self.shown}


def typed(test: Comparison, roles: Roles | None) -> Typed:
    # To a cache, true is 1.
    return _typed(test, roles, bool in map(type, test.constants))


def faults_of(tests: Iterable[Comparison], roles: Roles | None) -> list[Fault]:
    """A column may be empty only if the rules provide for that, with a test for null."""
    tests = list(tests)
    optional = {test.term for test in tests if test.operator in ("is null", "is not null")}
    read = dict.fromkeys(
        column for test in tests for column in columns_of(test.term) if column not in optional
    )
    remedy = ", so the rules on it would do nothing. Fill it, or test it with 'is null' in some rule."
    empty = (
        Fault(each.name, (), _filled(each), f"{write_term(each)} has no value in any row", remedy)
        for each in read
    )
    return list(dict.fromkeys([*empty, *(fault for test in tests for fault in typed(test, roles).faults)]))


def is_textual(test: Comparison) -> bool:
    """Whether it tells apart spellings of one number, such as 1.1 and 1.10."""
    leaves = (each for each in comparisons(typed(test, None).condition) if each.cast == "text")
    texts = (value for each in leaves if "matches" not in each.operator for value in each.constants)
    return any(re.search(r"\d", str(text)) for text in texts)


@lru_cache(maxsize=8192)
def _typed(test: Comparison, roles: Roles | None, _: bool) -> Typed:
    term = test.term
    if test.value is None:
        is_column = isinstance(term, Column)
        return Typed(
            replace(test, cast="cell" if is_column else "number"), () if is_column else _not_numbers(term)
        )
    if isinstance(test.value, Percentile):
        return Typed(replace(test, cast="number"), _not_numbers(term), ("number",))
    name = column.name.casefold() if (column := _dated_column(term)) else None
    role = (
        next((role for role, own in roles.by_role().items() if own and own.casefold() == name), None)
        if roles
        else None
    )
    return (_containing if test.tests_part else _ordered if test.side else _equated)(test, role)


def _ordered(test: Comparison, role: str | None) -> Typed:
    term, operator, (value,) = test.term, test.operator, test.constants
    column, number = _dated_column(term), _number(value)
    dateable = role == "time" or (
        isinstance(value, str) and (number is None or _YEAR_OR_DAY.fullmatch(value))
    )
    period = period_of(value) if column and dateable else None
    if column and period:
        as_time: Condition = _against(term, operator, period)
        if isinstance(term, Column) and role != "time" and re.match(_STARTS_WITH_YEAR, str(value)):
            # Text such as 2024-03-01.csv is no time, but sorts as one. All that starts so sorts before the ~.
            edge = f"{value}~" if operator in ("<=", ">") else re.sub("(-01){1,2}$", "", str(value))
            as_text = Comparison(term, operator, edge, "text")
            as_time = join(
                "or", as_time, join("and", _null(term, "time"), _matches(term, _STARTS_WITH_YEAR), as_text)
            )
        faults = (_no_dates(column, number is not None), *(() if role == "time" else _odd_dates(column)))
        return Typed(as_time if number is None else _as_date_or_number(test, as_time, number, role), faults)
    if number is None:
        doubtful = re.match(DOUBTFUL, str(value))
        if role == "time" or YEAR_FIRST.fullmatch(str(value)) or (doubtful and len(doubtful[3]) == 4):
            raise _no_date(test)
        if not isinstance(term, Column):
            raise _no_number(test)
        return Typed(replace(test, cast="text"), (_no_words(term), *_unsortable(term, str(value))), ("text",))
    condition: Condition = Comparison(term, operator, number, "number")
    if isinstance(term, Column) and _LONG.fullmatch(str(value)) and isinstance(value, str):
        # Where doubles cannot tell two integers apart, their digits do.
        flipped = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}[operator] if number < 0 else operator
        tied = Comparison(term, "=", number, "number"), replace(test, operator=flipped, cast="text")  # type: ignore[arg-type]
        beyond = Comparison(term, "<" if test.side == "low" else ">", number, "number")
        condition = join("or", beyond, join("and", *tied))
    dates = [_dates_in_numbers(column, number)] if column and _YEAR_OR_DAY.fullmatch(f"{number:.9g}") else []
    return Typed(condition, (*_not_numbers(term), *dates), ("number",))


def _as_date_or_number(test: Comparison, as_time: Condition, number: float, role: str | None) -> Condition:
    """2015 is a year among dates, and a number among counts."""
    term, as_number = test.term, Comparison(test.term, test.operator, number, "number")
    if role == "time":
        return join("or", as_time, join("and", _null(term, "time"), as_number))
    # Only the time column is trusted to hold a spreadsheet's days. Elsewhere 45,000 may be a salary.
    small = Comparison(term, "<", _LEAST_DATE, "number")
    return join(
        "or",
        join("and", as_time, join("or", _null(term, "number"), small.opposite())),
        join("and", as_number, join("or", _null(term, "time"), small)),
    )


def _equated(test: Comparison, role: str | None) -> Typed:
    term, column = test.term, _dated_column(test.term)
    listed: dict[Cast, list[Constant]] = {"number": [], "numeral": [], "text": []}
    periods: list[Period] = []
    for value in test.constants:
        number = _number(value)
        period = (
            period_of(value)
            if column and role not in ("user", "item") and (role == "time" or number is None)
            else None
        )
        periods += [period] if period else []
        if number is None and not period and (role == "time" or not isinstance(term, Column)):
            raise _no_date(test) if role == "time" else _no_number(test)
        if not isinstance(term, Column) or isinstance(value, bool):
            listed["number"] += [] if number is None else [number]
        elif number is not None and _is_amount(value, role):
            listed["numeral"].append(number)
        elif role != "time":
            listed["text"] += _spellings(str(value))
    leaves = [Comparison(term, "in", tuple(values), cast) for cast, values in listed.items() if values]
    spans = [(_against(term, ">=", period), _against(term, "<=", period)) for period in periods]
    if test.operator in ("=", "in"):
        condition = join("or", *leaves, *(join("and", *span) for span in spans))
    else:
        unequal = [
            join("or", *(each.opposite() for each in part), _null(term, part[0].cast))
            for part in (*zip(leaves), *spans)
        ]
        filled = (
            _filled(term)
            if isinstance(term, Column)
            else _null(term, "time" if periods else "number").opposite()
        )
        condition = join("and", filled, *unequal)
    shown: tuple[Cast, ...] = ("text",) if listed["text"] else ("numeral", "text")
    if isinstance(term, Column):
        faults = tuple(_unequal_types(term, listed, bool(periods), role))
    else:
        faults, shown = (_no_dates(column, True),) if column and periods else _not_numbers(term), ("number",)
    return Typed(condition, faults, () if periods or test.operator == "=" else shown)


def _containing(test: Comparison, role: str | None) -> Typed:
    """Of a list, it asks for a whole element."""
    if not isinstance(term := test.term, Column):
        raise _no_number(test)
    part = str(test.value)
    forms = f".*({_escaped(json.dumps(part, ensure_ascii=False))}|'{_escaped(part)}').*"
    forms += f"|(.*, *)?{_escaped(part)} *(,.*)?" * bool(re.match(NUMBER_PATTERN, part))
    element, is_list = _matches(term, rf"^\[({forms})\]$"), _matches(term, _LIST)
    # Engines write one number in different ways.
    words = join("and", _filled(term), _null(term, "numeral"))
    numbers = _fault(
        term, [_filled(term)], words, "numbers", "Compare it with a number, as contains looks within text."
    )
    faults = [numbers] * (role not in ("user", "item") and bool(re.fullmatch("[-+.:0-9eE]+", part)))
    in_list = join("and", is_list, element if test.operator == "contains" else element.opposite())
    return Typed(
        join("or", join("and", replace(test, cast="text"), is_list.opposite()), in_list),
        tuple(faults),
        ("text",),
    )


def _dated_column(term: Term) -> Column | None:
    """The column whose times the term would be, if it holds any."""
    match term:
        case (Column() as column) | Signal("min" | "max", (Column() as column,)):
            return column
    return None


def _number(value: Constant) -> float | None:
    if not isinstance(value, str) or re.match(NUMBER_PATTERN, value):
        return float(value)
    return float(parse_cells(pa.array([value]), "duration")[0].as_py()) if re.match(DURATION, value) else None


def _is_amount(value: Constant, role: str | None) -> bool:
    """To be equated as a number. In quotes, an ID or a version is text."""
    if not isinstance(value, str) or role == "time":
        return True
    return role is None and bool(_WHOLE.fullmatch(value) or re.match(DURATION, value))


def _spellings(text: str) -> list[str]:
    """Unicode has two ways to write é. The t of a database's export is true in its table."""
    if (truth := _BOOLEANS.get(text.lower())) is None:
        return list(dict.fromkeys([text, normalize("NFC", text), normalize("NFD", text)]))
    word = str(bool(truth))
    words = [word]
    if text.lower() not in FLAGS:
        words += [str(truth), *(flag for flag in FLAGS if FLAGS[flag] == truth)]
    return list(
        dict.fromkeys(
            [text, *(form for each in words for form in (each.title(), each.lower(), each.upper()))]
        )
    )


def _escaped(text: str) -> str:
    return re.sub(r"[\\.^$|?*+()[\]{}]", r"\\\g<0>", text)


def _against(term: Term, operator: Operator, period: Period) -> Comparison:
    """A day is before another only if all of it is."""
    first, last = period
    return Comparison(term, operator, float(first if operator in ("<", ">=") else last), "time")


def _null(term: Term, cast: Cast | None) -> Comparison:
    return Comparison(term, "is null", None, cast)


def _filled(column: Column, cast: Cast = "cell") -> Comparison:
    return _null(column, cast).opposite()


def _matches(column: Column, pattern: str) -> Comparison:
    return Comparison(column, "matches", pattern, "text")


def _no_date(test: Comparison) -> InputError:
    return InputError(f"In {test.brief}, write a real date as '2015-01-31', or '2015-01-31 18:30'.")


def _no_number(test: Comparison) -> InputError:
    return InputError(f"In {test.brief}, {write_term(test.term)} is a number. Compare it with a number.")


def _fault(
    column: Column, present: Iterable[Condition], absent: Condition | None, holds: str, remedy: str
) -> Fault:
    return Fault(
        column.name, tuple(present), absent, f"{write_term(column)} holds {holds} such as ", f". {remedy}"
    )


def _not_numbers(term: Term) -> tuple[Fault, ...]:
    remedy = (
        "The rules need numbers there. Correct those cells, or compare it with a 'word' or a date in quotes."
    )
    return tuple(
        _fault(column, present, None, "text", remedy)
        for column in columns_of(term)
        for present in (
            [join("and", _filled(column), _null(column, "number"))],
            # Among amounts, N is a word and not false.
            [_filled(column, "flag"), Comparison(column, "not in", (0.0, 1.0), "number")],
        )
    )


def _dates_in_numbers(column: Column, date: float) -> Fault:
    """Of a column whose numbers are all far above a year or a day in digits, as epoch times are."""
    near = Comparison(column, "<", LEAST_EPOCH if date > _LEAST_DATE else _LEAST_DATE, "number")
    return _fault(
        column, [_filled(column)], near, "only large numbers,", "If they are times, write a date in quotes."
    )


def _no_words(column: Column) -> Fault:
    others = (_matches(column, pattern).opposite() for pattern in (_DATE, _LIST))
    remedy = "Compare it with a number, or with a date such as '2015-01-31'."
    return _fault(
        column,
        [_filled(column)],
        join("and", _null(column, "number"), *others),
        "no words, but values",
        remedy,
    )


def _unsortable(column: Column, threshold: str) -> Iterator[Fault]:
    """As text, $5 comes after $10. Digits sort rightly only in runs of one length."""
    if runs := re.findall("[0-9]+", threshold):
        shape = "[^0-9]+".join(f"[0-9]{{{len(run)}}}" for run in runs)
        unlike = join(
            "and", _matches(column, "^.*[0-9].*$"), _matches(column, f"^[^0-9]*{shape}[^0-9]*$").opposite()
        )
        remedy = "As text, 5 sorts after 10. Store plain numbers, or list the values with 'in'."
        yield _fault(column, [unlike], None, "text with other numbers of digits than the threshold,", remedy)


def _no_dates(column: Column, or_numbers: bool) -> Fault:
    sortable = join("and", _null(column, "number"), _matches(column, _STARTS_WITH_YEAR))
    usable = join("or", _filled(column, "time"), sortable, *[_filled(column, "number")] * or_numbers)
    return _fault(
        column, [_filled(column)], usable, "no dates, but values", "Compare it with a value like those."
    )


def _odd_dates(column: Column) -> tuple[Fault, Fault]:
    # Two digits are read as a year up to 2068, which is right only if that is not far off.
    soon = datetime(datetime.now(UTC).year + 2, 1, 1, tzinfo=UTC).timestamp() * 1e6
    far = join("and", Comparison(column, ">=", soon, "time"), _matches(column, "^.*[0-9]{4}.*$").opposite())
    unread = join(
        "and", _null(column, "time"), _null(column, "number"), _matches(column, _STARTS_WITH_YEAR).opposite()
    )
    return (
        _fault(column, [far], None, "dates of no clear century,", "Write their years with four digits."),
        replace(
            _fault(column, [unread], None, "cells that are no dates,", "They count as missing."),
            refuses=False,
        ),
    )


def _unequal_types(
    column: Column, listed: dict[Cast, list[Constant]], dated: bool, role: str | None
) -> Iterator[Fault]:
    """Mere lack of a match is no fault: today's rows may not have the value."""
    if listed["number"]:
        other = join("or", _null(column, "number"), Comparison(column, "not in", (0.0, 1.0), "number"))
        remedy = "Only a column of booleans is compared with true or false. Name the values themselves."
        yield _fault(column, [join("and", _filled(column), other)], None, "values", remedy)
    if role is None and {0, 1} & set(listed["numeral"]):
        others = join("and", _filled(column), _null(column, "flag"))
        yield _fault(column, [_filled(column, "flag")], others, "booleans", "Compare it with true or false.")
    fractions = tuple(str(each) for each in listed["text"] if _FRACTION.fullmatch(str(each)))
    if role is None and fractions:
        same = Comparison(column, "in", fractions, "text")
        alike = join(
            "and", Comparison(column, "in", tuple(map(float, fractions)), "numeral"), same.opposite()
        )
        remedy = "In quotes, only the same digits match. For the number, leave out the quotes."
        # Where both spellings occur, or other text does, they may be versions.
        versions = join("or", same, join("and", _filled(column), _null(column, "number")))
        yield _fault(column, [alike], versions, "numbers written in another way,", remedy)
        yield replace(_fault(column, [alike], None, "numbers written in another way,", remedy), refuses=False)
    if role == "time" and not dated:
        yield from _not_numbers(column)
    elif role is None and any(_YEAR_OR_DAY.fullmatch(f"{each:.0f}") for each in listed["numeral"]):
        remedy = "Write a date as '2015-01-31', or a month as '2015-01'."
        yield _fault(column, [_matches(column, _DATE)], _matches(column, _DATE).opposite(), "dates", remedy)
    if dated and role is None:
        yield _odd_dates(column)[0]
        could_be = join("or", _filled(column, "time"), join("and", _filled(column), _null(column, "number")))
        if not listed["numeral"]:
            yield _fault(
                column, [_filled(column)], could_be, "no dates, but numbers", "Compare it with a number."
            )
