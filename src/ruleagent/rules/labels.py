"""A rule's `label` and `why`, made from the rule itself, for a reader who has never seen a condition."""

from dataclasses import dataclass, replace
from itertools import groupby, pairwise

from ruleagent.rules.amounts import Count, Duration, Tally, factor_in_words, with_article
from ruleagent.rules.conditions import Comparison, Condition, terms_in
from ruleagent.rules.curves import Curve
from ruleagent.rules.reasons import whole_condition
from ruleagent.rules.schema import Rule, condition_of, paths, term_of
from ruleagent.rules.signals.terms import Column, Signal, Term
from ruleagent.rules.subjects import amount, owner_of, rows_where, subject
from ruleagent.rules.vocabulary import Measure, Quality, Vocabulary

__all__ = ["Vocabulary", "label_of", "labelled"]

# A curve's second point is told only if the label stays within this.
_LONGEST = 90
# As a share of the range of a curve's factors. A label passes over a turn that is no larger.
_SLIGHT_TURN = 1 / 3
_PER = {"user": "per item", "item": "per user"}
_BALANCED: dict[Term, str] = {Signal("user_pairs"): "heavy users", Signal("item_pairs"): "popular items"}


def labelled(tree: tuple[Rule, ...], vocabulary: Vocabulary) -> tuple[Rule, ...]:
    """The same rules, with a `label` and a `why` for each that has no label."""

    def label(*path: Rule) -> Rule:
        children = tuple(label(*path, child) for child in path[-1].children)
        rule = path[-1].model_copy(update={"children": children})
        if rule.label:
            return rule
        words = {"label": label_of(path, vocabulary), "why": rule.why or _why(rule, vocabulary)}
        return rule.model_copy(update=words)

    return tuple(map(label, tree))


def label_of(path: tuple[Rule, ...], vocabulary: Vocabulary) -> str:
    """For the last rule. It takes in the conditions of its ancestors, so that it is true on its own."""
    rule, clauses = path[-1], tuple(whole_condition(path))
    term = term_of(rule)
    if term is not None and rule.half_life is not None:
        text = _of_decay(clauses, term, rule.half_life, vocabulary)
        text += f", down to {factor_in_words(rule.floor)}" if rule.floor else ""
    elif term is not None and rule.curve is not None:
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
    return [*filter(None, map(term_of, every)), *terms_in(map(condition_of, every))]


def _counting(clauses: tuple[Condition, ...], factor: float, vocabulary: Vocabulary) -> str:
    text = f"{subject(clauses, vocabulary)} count {factor_in_words(factor)}"
    if (owner := owner_of(clauses, vocabulary)) and factor not in (0, 1):
        return f"{text} {'as much ' * (factor < 1)}{_PER[owner]}"
    return text


def _of_decay(clauses: tuple[Condition, ...], term: Term, half_life: float, vocabulary: Vocabulary) -> str:
    words = vocabulary.words_for(term)
    if isinstance(words, Quality):
        return f"{subject(clauses, vocabulary)} count less when {words.high}"
    every = "every" if words.passes and isinstance(words.unit, Duration) else "for every"
    pace = f"half as much {every} {words.unit.as_period(half_life)}"
    if term == Signal("age_days"):
        return f"{_ageing(clauses, vocabulary)} {pace}"
    return f"{words.ends[1].replace('{}', rows_where(clauses, vocabulary), 1)} count less: {pace}"


def _ageing(clauses: tuple[Condition, ...], vocabulary: Vocabulary) -> str:
    """How a sentence on `age_days` starts."""
    return f"{subject(clauses, vocabulary)} count" if clauses else f"{with_article(vocabulary.noun)} counts"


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
    reach = f"{'as little as' if telling is lowest else 'up to'} {factor_in_words(telling.factor)}"
    slope = _main_slope(levels, lowest, highest)
    if isinstance(words, Quality):
        end = f" when {words.low if telling.start < other.start else words.high}"
        return f"{subject(clauses, vocabulary)} count {reach}{end if slope else f', by {words.topic}'}"
    if _is_yes_or_no(term, vocabulary):
        return at(telling)
    if not slope:
        rises = [rising for rising, _ in groupby(one.factor < two.factor for one, two in pairwise(levels))]
        turn, rest = (highest, "less") if rises[0] else (lowest, "more")
        sides = f"{rest} on either side" if turn is telling else f"others {reach}"
        return _within_length(f"{at(turn)}, and {sides}", at(telling)) if len(rises) == 2 else at(telling)
    halfway = sorted(slope[1:-1], key=lambda level: abs(level.factor - (lowest.factor + highest.factor) / 2))
    told = [level for level in slope if level is telling or level in halfway[:1]]
    upwards = telling is slope[-1]
    lasts = words.passes and telling is levels[-1]
    if term == Signal("age_days") and lasts and highest.factor <= 1:
        start = _ageing(clauses, vocabulary)
    else:
        who = words.ends[upwards].replace("{}", rows_where(clauses, vocabulary), 1)
        start = f"{who} count {'less' if telling is lowest else 'more'}:"
    full, short = (f"{start} {_points(some, words, lasts)}" for some in (told, [telling]))
    return _within_length(full, short)


def _main_slope(levels: list[_Level], lowest: _Level, highest: _Level) -> list[_Level]:
    """The levels from one extreme to the other. Empty if the curve turns far back beyond them."""
    first, last = sorted(map(levels.index, (lowest, highest)))
    turns = [abs(level.factor - levels[first].factor) for level in levels[:first]]
    turns += [abs(level.factor - levels[last].factor) for level in levels[last:]]
    return levels[first : last + 1] if max(turns) <= _SLIGHT_TURN * (highest.factor - lowest.factor) else []


def _is_yes_or_no(term: Term, vocabulary: Vocabulary) -> bool:
    columns = map(Column, vocabulary.flags)
    return any(term in (each, Signal("min", (each,)), Signal("max", (each,))) for each in columns)


def _points(levels: list[_Level], words: Measure, lasting: bool) -> str:
    """Such as "half at 30 items, and a fifth at 200 or more". Only the first says what is counted."""
    texts = []
    for level in levels:
        bound, is_first = level.clauses[0], level is levels[0]
        assert isinstance(bound.value, float)
        own = words if is_first or not isinstance(words.unit, Count) else replace(words, unit=Tally())
        if words.origin:
            distance = f"{words.unit.exactly(abs(bound.value))} {'above' if bound.value > 0 else 'below'}"
            place = distance if bound.value else "the usual"
        elif lasting or len(level.clauses) == 2:
            place = own.unit.exactly(level.start)
        else:
            place = amount(bound, own)
        place = words.point.replace("{}", place, 1) if is_first else place
        texts.append(f"{factor_in_words(level.factor)} {'after' if lasting else 'at'} {place}")
    return ", and ".join(texts)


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
