"""The rows that a condition covers, as the subject of a sentence: "autoplay views under 4 seconds"."""

import operator
import re
from collections.abc import Sequence
from dataclasses import replace

from ruleagent.logs.dates import YEAR_FIRST
from ruleagent.rules.amounts import Count, Unit, with_article
from ruleagent.rules.conditions import Comparison, Condition, Junction, OverEvents, parts_of, write_value
from ruleagent.rules.signals.terms import Column, Percentile, Signal, Term, column_of
from ruleagent.rules.vocabulary import (
    OF_OWNERS,
    Measure,
    Owner,
    Quality,
    Vocabulary,
    flag_name,
    names_events,
    spoken,
)

_MOST_LISTED, _LONGEST_LIST = 4, 45
# The values of such a column can stand before a noun.
_SORTS = re.compile(r"(.* )?(source|channel|device|platform|genre|referrer|surface)", re.IGNORECASE)
_TESTS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "!=": operator.ne,
}


def owner_of(clauses: Sequence[Condition], vocabulary: Vocabulary) -> Owner | None:
    """Whether the clauses are all about users, or all about items."""
    owners = {
        vocabulary.words_for(clause.term).owner if isinstance(clause, Comparison) else None
        for clause in clauses
    }
    return owners.pop() if len(owners) == 1 else None


def subject(clauses: Sequence[Condition], vocabulary: Vocabulary) -> str:
    """In the plural, for where all of the clauses hold."""
    if owner := owner_of(clauses, vocabulary):
        return f"{owner}s {_all_of(clauses, vocabulary)}"
    return rows_where(clauses, vocabulary)


def rows_where(clauses: Sequence[Condition], vocabulary: Vocabulary) -> str:
    """The rows themselves, even where the clauses are all about their users or items."""
    noun = f"{vocabulary.noun}s"
    for sort in clauses:
        if sorted_noun := _of_one_sort(sort, noun):
            noun, clauses = sorted_noun, [each for each in clauses if each is not sort]
            break
    # What says most about the row comes first: "ratings under 4 by users with ...".
    groups: dict[str, list[Condition]] = {place: [] for place in ("own", "row", *OF_OWNERS)}
    for each in clauses:
        groups["own" if _is_own_measure(each, vocabulary) else owner_of([each], vocabulary) or "row"].append(
            each
        )
    phrases = (
        OF_OWNERS.get(place, "") + _all_of(group, vocabulary, alone=len(clauses) == 1)
        for place, group in groups.items()
        if group
    )
    return " ".join((noun, *phrases))


def _between(low: Comparison, high: Comparison, measure: Measure) -> str:
    match low, high:
        case Comparison(_, ">=", float(least)), Comparison(_, "<=", float(most)) if not measure.origin:
            return f"{measure.unit.exactly(least)} to {measure.unit.exactly(most)}"
    return f"{amount(low, measure)} but {amount(high, measure)}"


def amount(test: Comparison, measure: Measure) -> str:
    """All but the term: "under 4 seconds"."""
    unit, value, upwards = measure.unit, test.value, test.side == "high"
    if isinstance(value, Percentile):
        degree, upwards, but = _degree(value.rank / 100, upwards)
        if measure.origin:
            return f"{'anything but ' * but}{degree} far {'above' if upwards else 'below'} {measure.origin}"
        return "anything but " * but + unit.roughly(degree, upwards)
    if not isinstance(value, float):
        return "anything but " * (test.operator in ("!=", "not in")) + _listed(test)
    if test.operator == "!=":
        return f"anything but {unit.exactly(value)}"
    if measure.origin:
        return f"{_distance(test, value, measure)} {measure.origin}"
    whole = isinstance(unit, Count)
    if not test.side or (test.operator, value) in (("<=", measure.least), (">=", measure.most)):
        return unit.exactly(value)
    if whole and (test.operator, value) == ("<", measure.least + 1):
        return unit.exactly(measure.least)
    if test.operator in ("<=", ">="):
        return unit.onwards(value, upwards)
    return f"{('more than' if whole else 'over') if upwards else unit.under} {unit.exactly(value)}"


def _graded(test: Comparison, quality: Quality) -> str:
    value, upwards = test.value, test.side == "high"
    if not test.side:
        return f"picked by {quality.topic}"
    if isinstance(value, Percentile) or (quality.is_rank and isinstance(value, float)):
        degree, upwards, but = _degree(value.rank / 100 if isinstance(value, Percentile) else value, upwards)
        end = quality.high if upwards else quality.low
        # An account is not "fairly" one that crawls.
        if end.startswith("by "):
            return "other than those " * but + end
        return f"{'other than those' if but else 'that are'} {degree} {end}"
    return f"that are {quality.high if upwards else quality.low}"


def _degree(share_below: float, upwards: bool) -> tuple[str, bool, bool]:
    """How far out a tail is, on which side, and whether what is meant is all but that tail."""
    covered = round(1 - share_below if upwards else share_below, 9)
    tail, but = min(covered, 1 - covered), covered > 0.5
    return "extremely" if tail < 0.025 else "very" if tail < 0.15 else "fairly", upwards != but, but


def _distance(test: Comparison, value: float, measure: Measure) -> str:
    if value == 0:
        return {"<": "below", "<=": "at or below", ">": "above", ">=": "at or above", "=": "at"}[
            test.operator
        ]
    outwards = (test.side == "high") == (value > 0)
    strict = test.operator in ("<", ">")
    bound = (
        ("more than " if strict else "at least ") if outwards else ("less than " if strict else "at most ")
    )
    return f"{bound * bool(test.side)}{measure.unit.exactly(abs(value))} {'above' if value > 0 else 'below'}"


def _of_one_sort(clause: Condition, noun: str) -> str | None:
    """Such as "autoplay views"."""
    match clause:
        case Comparison(Column() as column, "=", str(value)) if value.isalpha() and 2 < len(value) < 20:
            if value.casefold() in ("none", "all", "other", "unknown"):
                return None
            if names_events(column):
                return f"{value} events"
            return f"{value} {noun}" if _SORTS.fullmatch(spoken(column)) else None
    return None


def _is_own_measure(clause: Condition, vocabulary: Vocabulary) -> bool:
    test = _or_missing(clause) or clause
    if not isinstance(test, Comparison) or not test.side:
        return False
    words = vocabulary.words_for(test.term)
    return isinstance(words, Measure) and words.pattern in ("of {}", "{}")


def _or_missing(clause: Condition) -> Comparison | None:
    """The test in `x < 2 or x is null`."""
    match clause:
        case Junction("or", (Comparison() as test, Comparison(term, "is null"))) if term == test.term:
            return test
    return None


def _all_of(clauses: Sequence[Condition], vocabulary: Vocabulary, alone: bool = False) -> str:
    bounds = {(each.term, each.side): each for each in clauses if isinstance(each, Comparison)}
    phrases = []
    for clause in clauses:
        if isinstance(clause, Comparison) and clause.side:
            words = vocabulary.words_for(clause.term)
            low, high = (bounds.get((clause.term, side)) for side in ("high", "low"))
            if (
                low
                and high
                and clause in (low, high)
                and isinstance(words, Measure)
                and _is_amount(low, words)
            ):
                phrases.append(_placed(_between(low, high, words), words))
                continue
        phrases.append(
            _junction(clause, vocabulary, alone)
            if isinstance(clause, Junction)
            else _clause(clause, vocabulary)
        )
    # "with ... that ..." needs no "and", and reads badly the other way round.
    distinct = list(dict.fromkeys(phrases))
    relative = [each for each in distinct if re.match("that |where |who ", each)]
    groups = ([each for each in distinct if each not in relative], relative)
    return " ".join(_joined(*group) for group in groups if group)


def _joined(first: str, *rest: str) -> str:
    opener = re.match("with |that are |where |", first)
    shared = opener[0] if opener and all(each.startswith(opener[0]) for each in rest) else ""
    return " and ".join([first, *(each.removeprefix(shared) for each in rest)])


def _junction(junction: Junction, vocabulary: Vocabulary, alone: bool) -> str:
    if (test := _or_missing(junction)) and not owner_of([test], vocabulary):
        return f"{_clause(test, vocabulary)} (or missing)"
    text = f" {junction.word} ".join(
        OF_OWNERS.get(owner_of([part], vocabulary) or "", "") + _all_of([part], vocabulary)
        for part in junction.parts
    )
    return text if alone else f"({text})"


def _clause(clause: Comparison | OverEvents, vocabulary: Vocabulary) -> str:
    if isinstance(clause, OverEvents):
        return _over_events(clause, vocabulary)
    term, words = clause.term, vocabulary.words_for(clause.term)
    if clause.value is None:
        missing = clause.operator == "is null"
        if isinstance(words, Measure) and (said := words.missing if missing else words.present):
            return said
        if isinstance(term, Column):
            return f"with {spoken(term)} filled in"
        return f"with {'no' if missing else 'a'} value for {words.topic}"
    if isinstance(words, Quality):
        return _graded(clause, words)
    if (column := column_of(term)) and (
        marked := _marked(replace(clause, term=column), vocabulary)
    ) is not None:
        if term == column:
            return f"{'not ' * (not marked)}marked {flag_name(column)}"
        if term in (Signal("max", (column,)), Signal("min", (column,))):
            return _how_often_marked(column, marked, ever=term == Signal("max", (column,)))
    if isinstance(clause.value, str) and clause.side and term == Column(vocabulary.time_column or ""):
        return f"from {_predicate(clause, words).removeprefix('is ')}"
    if isinstance(clause.value, str) or (isinstance(term, Column) and not _is_amount(clause, words)):
        return f"where {_name(term, words)} {_predicate(clause, words)}"
    return _placed(amount(clause, words), words)


def _name(term: Term, measure: Measure) -> str:
    match term:
        case Column():
            return spoken(term)
        case Signal("min" | "max" as end, (Column() as column,)):
            return f"the {'earliest' if end == 'min' else 'latest'} {spoken(column)}"
    return measure.topic


def _is_amount(test: Comparison, measure: Measure) -> bool:
    """A number that a column equals may well be a code."""
    if test.operator == "in":
        return measure.pattern == "of {}" and measure.unit == Unit()
    is_number = isinstance(test.value, float | Percentile)
    return is_number and (bool(test.side) or (test.operator == "=" and measure.pattern == "of {}"))


def _placed(quantity: str, measure: Measure) -> str:
    before, _, after = measure.pattern.rpartition("{}")
    if re.match("(under|over|(very|fairly|extremely) (low|high)) ?", quantity) and before.endswith("of "):
        before = before.removesuffix("of ") + "that are " * (before == "of " and quantity[0] in "vfe")
    text = before + quantity + after
    text = re.sub(r"^(from|\w+ seen) (.*) or (more|less) ago$", r"\1 \2 ago or \3", text)
    text = re.sub(r"^(marked .*) 0 times$", r"never \1", text)
    return _IDIOMS.get(text, text)


_IDIOMS = {
    "that happen 1 time": "that happen only once",
    "that happen more than 1 time": "that happen more than once",
    "followed by 0 newer items": "that are their user's latest",
    "made 0 days before the user's latest": "that are their user's latest",
    "from 0 days ago": "that are brand new",
    "logged in a batch of 1 item": "logged one at a time",
}


def _marked(test: Comparison, vocabulary: Vocabulary) -> bool | None:
    """Whether a test of a yes-or-no column selects the yes or the no. None for any other test."""
    value = test.value
    is_flag = isinstance(value, bool) or (
        isinstance(test.term, Column) and test.term.name in vocabulary.flags
    )
    if not is_flag or not isinstance(value, bool | float) or test.operator not in _TESTS:
        return None
    no, yes = (_TESTS[test.operator](each, value) for each in (0, 1))
    return None if no == yes else bool(yes)


def _how_often_marked(column: Column, holds: bool, ever: bool) -> str:
    how_often = ("ever" if holds else "never") if ever else ("always" if holds else "not always")
    return f"{how_often} marked {flag_name(column)}"


def _listed(test: Comparison) -> str:
    values = test.constants
    *rest, last = map(write_value, values)
    text = f"{', '.join(rest)} or {last}" if rest else last
    too_long = len(values) > _MOST_LISTED or (rest and len(text) > _LONGEST_LIST)
    return f"one of {len(values):,} listed values" if too_long else text


def _predicate(test: Comparison, measure: Measure, adverb: str = "") -> str:
    """Such as "is never 'cart'"."""
    if test.tests_part:
        verb = {"": "contains", "not": "does not contain", "not always": "does not always contain"}
        adverb = "not" if test.operator == "not contains" else adverb
        return f"{verb.get(adverb, f'{adverb} contains')} {_listed(test)}"
    if test.value is None:
        state = "missing" if test.operator == "is null" else "filled in"
    elif _is_amount(test, measure):
        state = amount(test, measure)
    elif test.side:
        state = {"<": "before {}", "<=": "{} or earlier", ">": "after {}", ">=": "{} or later"}[test.operator]
        state = state.format(test.value if YEAR_FIRST.fullmatch(str(test.value)) else _listed(test))
    else:
        state = "not " * (test.operator in ("!=", "not in")) + _listed(test)
    return " ".join(filter(None, ("is", adverb, state)))


def _over_events(clause: OverEvents, vocabulary: Vocabulary) -> str:
    inner, found = clause.condition, clause.quantifier == "any"
    if not isinstance(inner, Comparison) or not isinstance(column := inner.term, Column):
        rows = replace(vocabulary, measured_by=None)
        return f"with {'an' if found else 'no'} event {_all_of(parts_of(inner, 'and'), rows, alone=True)}"
    if (marked := _marked(inner, vocabulary)) is not None:
        return _how_often_marked(column, holds=found == marked, ever=marked)
    negated = inner.operator in ("!=", "not in", "not contains")
    if names_events(column) and inner.operator in ("=", "!=", "in", "not in"):
        kinds = _listed(inner)
        if negated:
            return f"with an event other than {kinds}" if found else f"with only {kinds} events"
        return f"with {with_article(kinds) if found else f'no {kinds}'} event"
    measure = vocabulary.words_for(column)
    assert isinstance(measure, Measure)
    if negated:
        predicate = _predicate(inner.opposite(), measure, "not always" if found else "always")
    else:
        predicate = _predicate(inner, measure, "ever" if found else "never")
    return f"where {spoken(column)} {predicate}"
