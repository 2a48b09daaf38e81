"""Labels and explanations for discovered rules, drawn from the signal catalogue."""

from ruleagent.data.values import format_number
from ruleagent.rules.conditions import Comparison, Condition, Junction, OverEvents, comparisons, write_value
from ruleagent.rules.schema import Rule, condition_of
from ruleagent.signals.catalogue import CATALOGUE, meaning
from ruleagent.signals.terms import Column, Percentile, column_of

_VERBS = {
    "<": "is below",
    "<=": "is at most",
    ">": "is above",
    ">=": "is at least",
    "=": "is",
    "!=": "is not",
    "in": "is one of",
    "not in": "is none of",
    "is null": "is missing",
    "is not null": "is present",
}


def worded(
    condition: Condition, weight: float, parent: Rule | None = None, children: tuple[Rule, ...] = ()
) -> Rule:
    """A rule that describes itself. Its id is set when it enters a tree."""
    label = _label(condition)
    above = parent and condition_of(parent)
    if above and _label(above) == label:
        label += ", more so"
    subject = "Among those, pairs" if parent else "Pairs"
    effect = "are better left out" if weight == 0 else "teach the model less than others, or mislead it"
    return Rule(
        id="new",
        label=label,
        when=str(condition),
        weight=weight,
        why=f"{subject} where {_in_words(condition)} {effect}.",
        children=children,
    )


def _column_names(condition: Condition) -> set[str]:
    return {column.name for found in comparisons(condition) if (column := column_of(found.term))}


def _label(condition: Condition) -> str:
    match condition:
        case Junction(word, parts):
            first, *rest = dict.fromkeys(map(_label, parts))
            names = _column_names(condition)
            rest = [label if label.split(" ")[0] in names else label[0].lower() + label[1:] for label in rest]
            return (", " if word == "and" else " or ").join([first, *rest])
        case Comparison(term) if condition.side:
            column = column_of(term)
            labels = ("Low {}", "High {}") if isinstance(term, Column) else CATALOGUE[term.name].labels
            return labels[condition.side == "high"].format(column and column.name)
    return _in_words(condition)


def _in_words(condition: Condition) -> str:
    match condition:
        case Junction(word, parts):
            return f" {word} ".join(map(_in_words, parts))
        case OverEvents(quantifier, Comparison(term, "=", value)) if value is not None:
            return f"{meaning(term)} is {'' if quantifier == 'any' else 'never '}{write_value(value)}"
        case OverEvents(quantifier, inner):
            return f"at {'some' if quantifier == 'any' else 'no'} event {_in_words(inner)}"
        case Comparison(term, _, Percentile(rank)) if condition.side:
            share = rank if condition.side == "low" else 100 - rank
            return f"{meaning(term)} is in the {condition.side}est {format_number(share)}%"
    start = f"{meaning(condition.term)} {_VERBS[condition.operator]}"
    return start if condition.value is None else f"{start} {write_value(condition.value)}"
