"""For each pair, a sentence that names the rule that set its weight and the values that the rule saw."""

import numpy as np
from numpy.typing import NDArray

from ruleagent.core.arrays import Ints
from ruleagent.data.values import Numbers, Texts, format_number, round_significant
from ruleagent.rules.conditions import (
    Comparison,
    Condition,
    Junction,
    OverEvents,
    join,
    parts_of,
    write_value,
)
from ruleagent.rules.judgement import Judgement
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.reviews import NO_REVIEWS, Reviews
from ruleagent.rules.schema import Rule, condition_of, term_of
from ruleagent.signals.catalogue import write_term
from ruleagent.signals.terms import Percentile

NO_RULE_REASON = "No rule applies"
_SHOWN_DIGITS = 4

_Sentences = NDArray[np.object_]


def reasons(
    judgement: Judgement, matcher: PairMatcher, pairs: Ints, reviews: Reviews = NO_REVIEWS
) -> _Sentences:
    """The reasons of the given pairs."""
    result = np.full(len(pairs), NO_RULE_REASON, object)
    deciders = judgement.decider[pairs]
    for index, path in enumerate(judgement.paths):
        decided = deciders == index
        if decided.any():
            curve = filter(None, [term_of(path[-1])])
            condition = join("and", *whole_condition(path), *(Comparison(t, "is not null") for t in curve))
            result[decided] = f"{heading(path[-1])}: " + _as_seen(condition, matcher, pairs[decided])
    places = reviews.of_each(matcher.signals.pairs)[pairs]
    result[places >= 0] = [str(reviews.entries[place]) for place in places[places >= 0]]
    return result


def heading(rule: Rule) -> str:
    return f"Rule {rule.id} {rule.label}".strip()


def whole_condition(path: tuple[Rule, ...]) -> list[Condition]:
    """The clauses along the path, less thresholds that a later one restates."""
    clauses: dict[object, Condition] = {}
    for condition in filter(None, map(condition_of, path)):
        for clause in parts_of(condition, "and"):
            key = (clause.term, clause.side) if isinstance(clause, Comparison) and clause.side else clause
            clauses[key] = clause
    return list(clauses.values())


def _as_seen(condition: Condition, matcher: PairMatcher, pairs: Ints) -> _Sentences:
    """`condition` holds for all of `pairs`."""
    match condition:
        case Junction("and", (first, *rest)):
            left, right = (_as_seen(part, matcher, pairs) for part in (first, join("and", *rest)))
            return np.asarray(left + " and " + right)
        case Junction(_, parts):
            result = np.empty(len(pairs), object)
            for part in reversed(parts):
                holds = matcher.mask(part)[pairs]
                result[holds] = _as_seen(part, matcher, pairs[holds])
            return result
        case OverEvents() | Comparison(operator="=" | "is null"):
            return np.full(len(pairs), str(condition), object)
    test = condition.test
    if isinstance(condition.value, Percentile) and isinstance(value := matcher.fixed(condition).value, float):
        test += f" ({_shown(value)})"
    codes: Ints
    match matcher.values(condition.term).take(pairs):
        case Numbers(values):
            distinct, codes = np.unique(values, return_inverse=True)
            shown = list(map(_shown, distinct))
        case Texts() as texts:
            texts = texts.compact()
            shown, codes = list(map(write_value, texts.labels.to_pylist())), texts.codes
    name = write_term(condition.term)
    return np.array([f"{name} {value} {test}" for value in shown], object)[codes]


def _shown(value: float) -> str:
    return format_number(round_significant(value, _SHOWN_DIGITS) if np.isfinite(value) else value)
