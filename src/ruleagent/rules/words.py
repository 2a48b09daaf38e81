"""A condition in plain words."""

from ruleagent.data.values import format_number
from ruleagent.rules.conditions import Comparison, Condition, Junction, OverEvents, write_value
from ruleagent.signals.catalogue import meaning
from ruleagent.signals.terms import Percentile

_VERBS = {
    "<": "is below",
    "<=": "is at most",
    ">": "is above",
    ">=": "is at least",
    "=": "is",
    "!=": "is not",
    "in": "is one of",
    "not in": "is none of",
    "contains": "contains",
    "not contains": "does not contain",
    "is null": "is missing",
    "is not null": "is present",
}


def in_words(condition: Condition) -> str:
    match condition:
        case Junction(word, parts):
            return f" {word} ".join(map(in_words, parts))
        case OverEvents(quantifier, Comparison(term, "=", value)) if value is not None:
            return f"{meaning(term)} is {'' if quantifier == 'any' else 'never '}{write_value(value)}"
        case OverEvents(quantifier, inner):
            return f"at {'some' if quantifier == 'any' else 'no'} event {in_words(inner)}"
        case Comparison(term, _, Percentile(rank)) if condition.side:
            share = rank if condition.side == "low" else 100 - rank
            return f"{meaning(term)} is in the {condition.side}est {format_number(share)}%"
    start = f"{meaning(condition.term)} {_VERBS[condition.operator]}"
    return start if condition.value is None else f"{start} {write_value(condition.value)}"
