"""A rule's `label` and `why`, made from the rule itself, for a reader who has never seen a condition."""

from dataclasses import dataclass
from itertools import groupby, pairwise

from ruleagent.rules.amounts import factor_in_words, with_article
from ruleagent.rules.conditions import Comparison, Condition, comparisons
from ruleagent.rules.curves import Curve
from ruleagent.rules.reasons import whole_condition
from ruleagent.rules.schema import Rule, condition_of, paths, term_of
from ruleagent.rules.subjects import amount, between, owner_of, subject
from ruleagent.rules.vocabulary import Measure, Quality, Vocabulary
from ruleagent.signals.terms import Column, Signal, Term

__all__ = ["Vocabulary", "label_of", "labelled"]

# A curve's second point is told only if the label stays within this.
_LONGEST = 90
_PER = {"user": "per item", "item": "per user"}
_BALANCED: dict[Term, str] = {Signal("user_pairs"): "heavy users", Signal("item_pairs"): "popular items"}


def labelled(tree: tuple[Rule, ...], vocabulary: Vocabulary) -> tuple[Rule, ...]:
    """The same rules, each with a new `label` and `why`."""

    def label(*path: Rule) -> Rule:
        children = tuple(label(*path, child) for child in path[-1].children)
        words = {"label": label_of(path, vocabulary), "why": _why(path[-1], vocabulary)}
        return path[-1].model_copy(update=words | {"children": children})

    return tuple(map(label, tree))


def label_of(path: tuple[Rule, ...], vocabulary: Vocabulary) -> str:
    """For the last rule. It takes in the conditions of its ancestors, so that it is true on its own."""
    rule, clauses = path[-1], tuple(whole_condition(path))
    if rule.curve is not None and (term := term_of(rule)) is not None:
        text = _of_curve(clauses, term, rule.curve, vocabulary)
    elif rule.weight == 0:
        text = f"{subject(clauses, vocabulary)} are left out"
    elif rule.weight is not None:
        text = _counting(clauses, rule.weight, vocabulary)
    else:
        topics = dict.fromkeys(vocabulary.words_for(term).topic for term in _terms(rule.children))
        named = " and ".join(topics) if len(topics) <= 2 else "several things"
        text = f"how much {subject(clauses, vocabulary)} count depends on {named}"
    return text[0].upper() + text[1:]


def _terms(rules: tuple[Rule, ...]) -> list[Term]:
    every = [path[-1] for path in paths(rules)]
    tested = [
        each.term for condition in filter(None, map(condition_of, every)) for each in comparisons(condition)
    ]
    return [*filter(None, map(term_of, every)), *tested]


def _counting(clauses: tuple[Condition, ...], factor: float, vocabulary: Vocabulary) -> str:
    text = f"{subject(clauses, vocabulary)} count {factor_in_words(factor)}"
    if (owner := owner_of(clauses, vocabulary)) and factor not in (0, 1):
        return f"{text} {'as much ' * (factor < 1)}{_PER[owner]}"
    return text


@dataclass(frozen=True)
class _Level:
    """A stretch of a curve that has one factor. The first and the last go on without end."""

    factor: float
    start: float
    clauses: tuple[Comparison, ...]


def _levels(term: Term, curve: Curve) -> list[_Level]:
    runs = [(factor, [float(x) for x, _ in run]) for factor, run in groupby(curve, lambda point: point[1])]
    levels = []
    for index, (factor, places) in enumerate(runs):
        bounds = [Comparison(term, ">=", places[0])] * (index > 0)
        bounds += [Comparison(term, "<=", places[-1])] * (index < len(runs) - 1)
        if len(bounds) == 2 and len(places) == 1:
            bounds = [Comparison(term, "=", places[0])]
        levels.append(_Level(factor, places[0], tuple(bounds)))
    return levels


def _of_curve(clauses: tuple[Condition, ...], term: Term, curve: Curve, vocabulary: Vocabulary) -> str:
    def at(level: _Level) -> str:
        return _counting((*clauses, *level.clauses), level.factor, vocabulary)

    levels, words = _levels(term, curve), vocabulary.words_for(term)
    if len(levels) == 1:
        return _counting((*clauses, Comparison(term, "is not null")), levels[0].factor, vocabulary)
    lowest, highest = (extreme(levels, key=lambda level: level.factor) for extreme in (min, max))
    telling, other = (lowest, highest) if lowest.factor < 1 else (highest, lowest)
    rises = [rising for rising, _ in groupby(one.factor < two.factor for one, two in pairwise(levels))]
    reach = f"{'as little as' if telling is lowest else 'up to'} {factor_in_words(telling.factor)}"
    if isinstance(words, Quality):
        end = f" when {words.low if telling is levels[0] else words.high}"
        return (
            f"{subject(clauses, vocabulary)} count {reach}{end if len(rises) == 1 else f', by {words.topic}'}"
        )
    if len(rises) == 2:
        turn, rest = (highest, "less") if rises[0] else (lowest, "more")
        sides = f"{rest} on either side" if turn is telling else f"others {reach}"
        return _within_length(f"{at(turn)}, and {sides}", at(telling))
    if len(rises) == 1 and len(levels) > 2:
        other = min(levels[1:-1], key=lambda level: abs(level.factor - (lowest.factor + highest.factor) / 2))
    if term == Signal("age_days") and rises == [False] and highest.factor <= 1:
        return _of_decay(clauses, words, [lowest] if other is highest else [other, lowest], vocabulary)
    if isinstance(term, Column) and term.name in vocabulary.flags:
        return at(telling)
    first, last = other.clauses[0], other.clauses[-1]
    place = amount(first, words) if first is last else between(first, last, words)
    second = f"{factor_in_words(other.factor)} at {place.removeprefix('at ')}"
    return _within_length(f"{at(telling)}, and {second}", at(telling))


def _of_decay(
    clauses: tuple[Condition, ...], age: Measure, levels: list[_Level], vocabulary: Vocabulary
) -> str:
    who = f"{subject(clauses, vocabulary)} count" if clauses else f"{with_article(vocabulary.noun)} counts"
    steps = [f"{factor_in_words(level.factor)} after {age.unit.exactly(level.start)}" for level in levels]
    return _within_length(f"{who} {', and '.join(steps)}", f"{who} {steps[-1]}")


def _within_length(full: str, short: str) -> str:
    return full if len(full) <= _LONGEST else short


def _why(rule: Rule, vocabulary: Vocabulary) -> str:
    nouns = f"{vocabulary.noun}s"
    if rule.kind == "stale":
        return (
            f"These {nouns} are not noise, but their age affects how much they say about what users want now."
        )
    if rule.kind == "balance":
        who = " and ".join(dict.fromkeys(_BALANCED[each] for each in _terms((rule,)) if each in _BALANCED))
        return (
            f"These {nouns} are not noise: the rule only sets how much say {who or 'they'} have in training."
        )
    if rule.kind == "malicious":
        return f"These {nouns} may come from abuse and not from real interest."
    if rule.weight == 0:
        return f"These {nouns} may mislead the model more than they teach it."
    if rule.weight is None or rule.weight == 1:
        return f"Some {nouns} may say more than others about what a user likes."
    return (
        f"These {nouns} may say {'less' if rule.weight < 1 else 'more'} than others about what a user likes."
    )
