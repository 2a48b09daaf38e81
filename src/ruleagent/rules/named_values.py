"""The values that conditions name, and those among them that no cell holds."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches

import numpy as np
import pyarrow.compute as pc

from ruleagent.data.derive import parse_formula
from ruleagent.data.values import Numbers, Values
from ruleagent.rules.conditions import Comparison, Condition, Constant, comparisons, write_value
from ruleagent.rules.matching import compare
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.schema import RuleSet, conditions_in
from ruleagent.signals.terms import Column, columns_of

_MOST_LABELS, _NEAREST, _MOST_NOTES = 5000, 3, 10


def conditions_of(rules: RuleSet) -> list[Condition]:
    of_rows = (parse_condition(text, columns_only=True) for text in (rules.target, rules.keep) if text)
    return [*of_rows, *conditions_in(rules.rules)]


def columns_read(conditions: Iterable[Condition], derive: Iterable[str]) -> list[str]:
    terms = (test.term for condition in conditions for test in comparisons(condition))
    names = [column.name for term in terms for column in columns_of(term)]
    return names + [name for definition in derive for name in parse_formula(definition).columns]


def named_values(conditions: Iterable[Condition]) -> dict[str, set[str]]:
    """For each column, the texts that it is equated with."""
    named = defaultdict[str, set[str]](set)
    for name, test in _tests(conditions):
        named[name] |= {test.value} if isinstance(test.value, str) else set()
    return dict(named)


def notes_on_unmatched(
    conditions: Iterable[Condition], values_of: Callable[[str], Values | None], time: str | None
) -> list[str]:
    notes: list[str] = []
    for name, test in dict.fromkeys(_tests(conditions)):
        if len(notes) == _MOST_NOTES:
            return [*notes, "Further values may match nothing."]
        values = None if test.times(time) or isinstance(test.value, bool) else values_of(name)
        if values is not None and not compare(values, test).any():
            verb, nearest = "contains" if test.tests_part else "is", _nearest(values, test.constants[0])
            hint = (
                f"The nearest values are {', '.join(map(write_value, nearest))}."
                if nearest
                else "It is empty."
            )
            notes.append(f"No cell of {name} {verb} {write_value(test.constants[0])}. {hint}")
    return notes


def _tests(conditions: Iterable[Condition]) -> Iterator[tuple[str, Comparison]]:
    """One for each value, whether the condition asks for it or against it."""
    for each in (each for condition in conditions for each in comparisons(condition)):
        if isinstance(each.term, Column) and not each.side:
            for value in each.constants:
                yield (
                    each.term.name,
                    Comparison(each.term, "contains" if each.tests_part else "=", value),
                )


def _nearest(values: Values, wanted: Constant) -> list[Constant]:
    if isinstance(values, Numbers):
        distinct = np.unique(values.values[~values.missing])
        return list(distinct[np.argsort(np.abs(distinct - float(wanted)), kind="stable")[:_NEAREST]].tolist())
    text = wanted if isinstance(wanted, str) else write_value(wanted)
    holding = values.labels.filter(pc.match_substring(values.labels, text, ignore_case=True))
    labels = {
        each.casefold(): each for some in (holding, values.labels) for each in some[:_MOST_LABELS].to_pylist()
    }
    return [labels[each][:60] for each in get_close_matches(text.casefold(), labels, _NEAREST, cutoff=0)]
