"""The values that conditions name, those among them that no cell holds, and a likely `--target`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches

import numpy as np
import pyarrow.compute as pc

from ruleagent.core.errors import Message, Private, private_list
from ruleagent.logs.arithmetic import parse_formula
from ruleagent.logs.events import Events
from ruleagent.logs.formats.cells import MISSING_OR_INVALID, NUMBER_PATTERN
from ruleagent.logs.formats.column_names import normalize_name
from ruleagent.logs.inference import Hints
from ruleagent.logs.values import Numbers, Texts, Values, round_significant
from ruleagent.rules.conditions import (
    Comparison,
    Condition,
    Constant,
    Operator,
    OverEvents,
    comparisons,
    write_value,
)
from ruleagent.rules.matching import PairMatcher, RowMatcher
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.schema import RuleSet, conditions_in
from ruleagent.rules.signals.terms import Column, Percentile, Signal, columns_of
from ruleagent.rules.types import is_textual, resolve_types

# Fuzzy matching is slow, so it sees only so many labels. The other two keep the notes short.
_MOST_LABELS, _NEAREST, _MOST_NOTES = 5000, 3, 10
# The names of columns that may show liking. They only serve advice: the search does not read names.
_RATING = re.compile("rating|stars?$|score$|^overall$")
_DWELL = re.compile(
    "dwell|playtime|watch|timespent|viewtime|^hours|^minutes|^seconds|^duration$|^plays?(count)?$"
)
_EVENT = re.compile("event|action|behaviou?r|^type$|interaction")
# From the strongest sign of liking to the weakest.
_GOOD_EVENTS = (
    "purchas|buy|bought|order|transaction|checkout|convert",
    "cart|^(is)?like|fav|save",
    "watch|play",
)


def conditions_of(rules: RuleSet) -> list[Condition]:
    """Every condition that a rule file tests: its target, its `keep`, and those of all its rules."""
    of_rows = (parse_condition(text, columns_only=True) for text in (rules.target, rules.keep) if text)
    return [*of_rows, *(rule.condition for rule in rules.drop), *conditions_in(rules.rules)]


def reading_hints(conditions: Sequence[Condition], derive: Iterable[str]) -> Hints:
    """Tells the reader of a log which columns the conditions and formulas use, and which to keep as text."""
    tests = list(comparisons(*conditions))
    tested = [column.name for test in tests for column in columns_of(test.term)]
    tested += [name for definition in derive for name in parse_formula(definition).columns]
    textual = [test.term.name for test in tests if isinstance(test.term, Column) and is_textual(test)]
    named = defaultdict[str, set[str]](set)
    for name, test in _tests_naming_values(conditions):
        named[name] |= set(MISSING_OR_INVALID).intersection(test.constants)
    searched = [name for name, test in _tests_naming_values(conditions) if test.is_containment]
    return Hints(searched=searched, named=dict(named), tested=list(dict.fromkeys(tested)), textual=textual)


def unmatched_values(conditions: Iterable[Condition], matcher: RowMatcher) -> list[Comparison]:
    """A test for each value that the conditions name and no row has. A long list must miss as a whole."""
    events, tests = matcher.events, list[Comparison]()
    for name, test in _tests_naming_values(conditions):
        if events.column(name) and "time" not in resolve_types(test, events.roles).casts:
            operator: Operator = "contains" if test.is_containment else "="
            alone = [Comparison(test.term, operator, value) for value in test.constants]
            tests += alone if len(alone) <= _MOST_NOTES else [replace(test, operator="in")]
    named = (test for test in dict.fromkeys(tests) if not isinstance(test.value, bool))
    return [test for test in named if not matcher.mask(test).any()]


def notes_on_unmatched(tests: list[Comparison], events: Events) -> list[str]:
    """A note for each test that matches no cell, with the values of its column that come nearest."""
    notes: list[str] = []
    for test in tests[:_MOST_NOTES]:
        name, first = columns_of(test.term)[0].name, test.constants[0]
        wanted = Private(write_value(first) + ", or any other of its list" * (test.operator == "in"), name)
        values = RowMatcher(events).values(test.term)
        nearest = private_list(map(write_value, _nearest_values(values, first)), name)
        hint = Message("The nearest values are ", nearest, ".") if nearest else "It is empty."
        verb = "contains" if test.is_containment else "is"
        notes.append(Message(f"No cell of {name} {verb} ", wanted, ". ", hint))
    return notes + ["Further values may match nothing."] * (len(tests) > _MOST_NOTES)


def _tests_naming_values(conditions: Iterable[Condition]) -> Iterator[tuple[str, Comparison]]:
    """Each `=`, `in` or `contains` on a column, or its negation, with the column's name."""
    for test in comparisons(*conditions):
        if isinstance(test.term, Column) and not test.side and test.constants:
            yield test.term.name, test


def _nearest_values(values: Values, wanted: Constant) -> list[Constant]:
    """The few distinct values that are most like `wanted`: by distance, or by fuzzy matching of text."""
    if isinstance(values, Numbers):
        distinct = np.unique(values.values[~values.missing])
        near = float(wanted) if re.match(NUMBER_PATTERN, str(wanted)) else 0
        return list(distinct[np.argsort(np.abs(distinct - near), kind="stable")[:_NEAREST]].tolist())
    text = wanted if isinstance(wanted, str) else write_value(wanted)
    holding = values.labels.filter(pc.match_substring(values.labels, text, ignore_case=True))
    candidates = holding[:_MOST_LABELS].to_pylist() + values.labels[:_MOST_LABELS].to_pylist()
    labels = {label.casefold(): label for label in candidates}
    return [labels[key][:60] for key in get_close_matches(text.casefold(), labels, _NEAREST, cutoff=0)]


def suggest_target(matcher: PairMatcher) -> Condition | None:
    """A condition for `--target`, such as `rating >= 4`, from the first column that seems to show liking."""
    events = matcher.signals.pairs.events
    for name in events.columns:
        is_own = name not in (*events.roles.names, *events.origins)
        candidate = _target_on_column(Column(name), matcher) if is_own else None
        if candidate is not None and 0 < matcher.mask(candidate).mean() < 1:
            return candidate
    return None


def _target_on_column(column: Column, matcher: PairMatcher) -> Condition | None:
    """A target on a column that looks like an event type, a purchase flag, a rating or a dwell time."""
    name, values = normalize_name(column.name), matcher.signals.event_values(column)
    if isinstance(values, Texts):
        labels = values.labels.to_pylist() if _EVENT.search(name) else []
        good = (
            label for pattern in _GOOD_EVENTS for label in labels if re.search(pattern, normalize_name(label))
        )
        return next((OverEvents("any", Comparison(column, "=", label)) for label in good), None)
    is_good = any(re.search(pattern, name) for pattern in _GOOD_EVENTS)
    is_amount = _RATING.search(name) or _DWELL.search(name)
    distinct = np.unique(values.values[~values.missing]) if is_good or is_amount else np.zeros(0)
    if is_good and np.array_equal(distinct, [0, 1]):
        return OverEvents("any", Comparison(column, "=", True if values.boolean else 1.0))
    if len(distinct) < 2 or not is_amount:
        return None
    term = Signal("max", (column,)) if matcher.signals.varies_within_pairs(column) else column
    median = max(matcher.percentile(term, Percentile(50)), float(distinct[1]))
    return Comparison(term, ">=", round_significant(median, 2))
