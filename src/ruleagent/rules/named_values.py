"""The values that conditions name, and those among them that no cell holds."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches

import numpy as np
import pyarrow.compute as pc

from ruleagent.core.errors import Message, Private, listed
from ruleagent.logs.derive import parse_formula
from ruleagent.logs.events import Events
from ruleagent.logs.formats.cells import NOT_VALUES, NUMBER_PATTERN
from ruleagent.logs.survey import Hints
from ruleagent.logs.values import Numbers, Values
from ruleagent.rules.conditions import Comparison, Condition, Constant, comparisons, write_value
from ruleagent.rules.matching import RowMatcher
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.schema import RuleSet, conditions_in
from ruleagent.rules.signals.terms import Column, columns_of
from ruleagent.rules.types import is_textual, typed

_MOST_LABELS, _NEAREST, _MOST_NOTES = 5000, 3, 10


def conditions_of(rules: RuleSet) -> list[Condition]:
    of_rows = (parse_condition(text, columns_only=True) for text in (rules.target, rules.keep) if text)
    return [*of_rows, *conditions_in(rules.rules)]


def hints_for(conditions: Sequence[Condition], derive: Iterable[str]) -> Hints:
    """What the reading of a log must know of them."""
    tests = [test for condition in conditions for test in comparisons(condition)]
    tested = [column.name for test in tests for column in columns_of(test.term)]
    tested += [name for definition in derive for name in parse_formula(definition).columns]
    textual = [test.term.name for test in tests if isinstance(test.term, Column) and is_textual(test)]
    named = defaultdict[str, set[str]](set)
    for name, test in _naming(conditions):
        named[name] |= {value for value in test.constants if value in NOT_VALUES and isinstance(value, str)}
    searched = [name for name, test in _naming(conditions) if test.tests_part]
    return Hints(searched=searched, named=dict(named), tested=list(dict.fromkeys(tested)), textual=textual)


def unmatched(conditions: Iterable[Condition], events: Events) -> list[Comparison]:
    """A test for each named value that no row has. A long list is one test, as some of it must miss."""
    matcher, tests = RowMatcher(events), list[Comparison]()
    for name, test in _naming(conditions):
        if events.column(name) and "time" not in typed(test, events.roles).casts:
            alone = (
                Comparison(test.term, "contains" if test.tests_part else "=", each) for each in test.constants
            )
            tests += alone if len(test.constants) <= _MOST_NOTES else [replace(test, operator="in")]
    return [
        test
        for test in dict.fromkeys(tests)
        if not isinstance(test.value, bool) and not matcher.mask(test).any()
    ]


def notes_on_unmatched(tests: list[Comparison], events: Events) -> list[str]:
    notes: list[str] = []
    for test in tests[:_MOST_NOTES]:
        name, first = columns_of(test.term)[0].name, test.constants[0]
        wanted = Private(write_value(first) + ", or any other of its list" * (test.operator == "in"), name)
        nearest = listed(map(write_value, _nearest(RowMatcher(events).values(test.term), first)), name)
        hint = Message("The nearest values are ", nearest, ".") if nearest else "It is empty."
        notes.append(
            Message(f"No cell of {name} {'contains' if test.tests_part else 'is'} ", wanted, ". ", hint)
        )
    return notes + ["Further values may match nothing."] * (len(tests) > _MOST_NOTES)


def _naming(conditions: Iterable[Condition]) -> Iterator[tuple[str, Comparison]]:
    """The tests that name values of a column, whether they ask for them or against them."""
    for each in (each for condition in conditions for each in comparisons(condition)):
        if isinstance(each.term, Column) and not each.side and each.constants:
            yield each.term.name, each


def _nearest(values: Values, wanted: Constant) -> list[Constant]:
    if isinstance(values, Numbers):
        distinct = np.unique(values.values[~values.missing])
        near = float(wanted) if re.match(NUMBER_PATTERN, str(wanted)) else 0
        return list(distinct[np.argsort(np.abs(distinct - near), kind="stable")[:_NEAREST]].tolist())
    text = wanted if isinstance(wanted, str) else write_value(wanted)
    holding = values.labels.filter(pc.match_substring(values.labels, text, ignore_case=True))
    labels = {
        each.casefold(): each for some in (holding, values.labels) for each in some[:_MOST_LABELS].to_pylist()
    }
    return [labels[each][:60] for each in get_close_matches(text.casefold(), labels, _NEAREST, cutoff=0)]
