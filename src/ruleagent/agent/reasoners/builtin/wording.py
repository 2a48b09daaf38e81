"""Labels and explanations for discovered rules, drawn from the signal catalogue."""

from ruleagent.rules.conditions import Comparison, Condition, Junction, comparisons
from ruleagent.rules.schema import Rule, condition_of
from ruleagent.rules.words import in_words
from ruleagent.signals.catalogue import CATALOGUE
from ruleagent.signals.terms import Column, column_of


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
        why=f"{subject} where {in_words(condition)} {effect}.",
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
    return in_words(condition)
