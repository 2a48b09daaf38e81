"""A rule's `label` and `why`, made from the rule itself, for a reader who has never seen a condition.

A label is a sentence. Its subject names the rows that the condition covers, as "autoplay views under
4 seconds" does, and the rest says how much they count.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np

from ruleagent.logs.times import YEAR_FIRST
from ruleagent.logs.values import Numbers
from ruleagent.rules.amounts import Count, Duration, Unit, factor_in_words, with_article
from ruleagent.rules.conditions import Comparison, Condition, Junction, OverEvents, parts_of, write_value
from ruleagent.rules.curves import Curve
from ruleagent.rules.matching import compare
from ruleagent.rules.reasons import clauses_along
from ruleagent.rules.schema import Rule, term_of, terms_read
from ruleagent.rules.signals.catalogue import AGE
from ruleagent.rules.signals.terms import Column, Percentile, Signal, Term, column_behind
from ruleagent.rules.vocabulary import (
    OF_OWNERS,
    QualityPhrases,
    QuantityPhrases,
    Vocabulary,
    flag_name,
    holds_event_types,
    spoken_name,
)

# A curve's second point is told only if the label stays within this many characters.
_LONGEST_LABEL = 90
# A list of more values, or of more characters, would swamp the label, and is only counted.
_MOST_LISTED, _LONGEST_LIST = 4, 45
# As a share of the range of a curve's factors. A label passes over a turn that is no larger.
_SLIGHT_TURN = 1 / 3
_PER = {"user": "per item", "item": "per user"}
_BALANCED: dict[Term, str] = {Signal("user_pairs"): "heavy users", Signal("item_pairs"): "popular items"}
# The values of such a column can stand before a noun.
_CATEGORIES = re.compile(r"(.* )?(source|channel|device|platform|genre|referrer|surface)", re.IGNORECASE)
_NAMED_PERCENTILES: dict[float, str] = {0: "the lowest value", 50: "the median", 100: "the highest value"}
_IDIOMS = {
    "that happen 1 time": "that happen only once",
    "that happen more than 1 time": "that happen more than once",
    "followed by 0 newer items": "that are their user's latest",
    "made 0 days before the user's latest": "that are their user's latest",
    "from 0 days ago": "that are brand new",
    "logged in a batch of 1 item": "logged one at a time",
}


def labelled(tree: tuple[Rule, ...], vocabulary: Vocabulary) -> tuple[Rule, ...]:
    """The same rules, with a `label` and a `why` for each that has no label."""

    def with_label(*path: Rule) -> Rule:
        children = tuple(with_label(*path, child) for child in path[-1].children)
        rule = path[-1].model_copy(update={"children": children})
        if rule.label:
            return rule
        words = {"label": label_of(path, vocabulary), "why": rule.why or _default_why(rule, vocabulary)}
        return rule.model_copy(update=words)

    return tuple(map(with_label, tree))


def label_of(path: tuple[Rule, ...], vocabulary: Vocabulary) -> str:
    """A sentence that says what the path's last rule does. It takes in its ancestors' conditions."""
    rule, clauses = path[-1], clauses_along(path)
    term = term_of(rule)
    if term is not None and rule.half_life is not None:
        text = _decay_label(clauses, term, rule.half_life, vocabulary)
        text += f", down to {factor_in_words(rule.floor)}" if rule.floor else ""
    elif term is not None and rule.curve is not None:
        text = _curve_label(clauses, term, rule.curve, vocabulary)
    elif term is not None:
        text = f"{_subject_phrase(clauses, vocabulary)} count as much as {vocabulary.words_for(term).topic}"
    elif rule.weight == 0:
        text = f"{_subject_phrase(clauses, vocabulary)} are left out"
    elif rule.weight is not None:
        text = _weight_label(clauses, rule.weight, vocabulary)
    else:
        topics = dict.fromkeys(vocabulary.words_for(term).topic for term in terms_read(rule.children))
        named = " and ".join(topics) if len(topics) <= 2 else "several things"
        text = f"how much {_subject_phrase(clauses, vocabulary)} count depends on {named}"
    return text[0].upper() + text[1:]


def _default_why(rule: Rule, vocabulary: Vocabulary) -> str:
    """A stock sentence for a rule's `why`, by its kind and its weight."""
    these = f"These {vocabulary.noun}s"
    if rule.kind == "stale":
        return f"{these} are not noise, but their age affects how much they say about what users want now."
    if rule.kind == "balance":
        who = " and ".join(dict.fromkeys(filter(None, map(_BALANCED.get, terms_read((rule,))))))
        return f"{these} are not noise: the rule only sets how much say {who or 'they'} have in training."
    if rule.kind == "weak":
        return f"{these} are not noise, but may say less than others about what a user likes."
    if rule.kind == "malicious":
        return f"{these} may come from abuse and not from real interest."
    if rule.weight == 0:
        return f"{these} may mislead the model more than they teach it."
    if rule.weight is None or rule.weight == 1:
        return f"Some {vocabulary.noun}s may say more than others about what a user likes."
    return f"{these} may say {'less' if rule.weight < 1 else 'more'} than others about what a user likes."


def _weight_label(clauses: Sequence[Condition], factor: float, vocabulary: Vocabulary) -> str:
    """The label for a fixed factor where the clauses hold: "ratings under 4 count half"."""
    text = f"{_subject_phrase(clauses, vocabulary)} count {factor_in_words(factor)}"
    if (owner := _common_owner(clauses, vocabulary)) and factor not in (0, 1):
        return f"{text} {'as much ' * (factor < 1)}{_PER[owner]}"
    return text


def _decay_label(clauses: Sequence[Condition], term: Term, half_life: float, vocabulary: Vocabulary) -> str:
    words = vocabulary.words_for(term)
    if isinstance(words, QualityPhrases):
        return f"{_subject_phrase(clauses, vocabulary)} count less when {words.high}"
    every = "every" if words.grows_with_time and isinstance(words.unit, Duration) else "for every"
    pace = f"half as much {every} {words.unit.format_period(half_life)}"
    if term == AGE:
        return f"{_age_label_opening(clauses, vocabulary)} {pace}"
    return f"{words.ends[1].replace('{}', _rows_phrase(clauses, vocabulary), 1)} count less: {pace}"


def _age_label_opening(clauses: Sequence[Condition], vocabulary: Vocabulary) -> str:
    """The subject and the verb of a label on `age_days`: "a rating counts"."""
    subject = _subject_phrase(clauses, vocabulary)
    return f"{subject} count" if clauses else f"{with_article(vocabulary.noun)} counts"


@dataclass(frozen=True)
class _Plateau:
    """A point or a stretch of a curve that has one factor. The first and the last go on without end."""

    factor: float
    start: float
    bounds: tuple[Comparison, ...]


def _plateaus_of_curve(term: Term, curve: Curve) -> list[_Plateau]:
    """Groups a curve's neighbouring points of equal factor, each group with its bounds on the term."""
    runs = [(factor, [float(x) for x, _ in run]) for factor, run in groupby(curve, lambda point: point[1])]
    plateaus = []
    for index, (factor, places) in enumerate(runs):
        bounds = [Comparison(term, ">=", places[0])] * (index > 0)
        bounds += [Comparison(term, "<=", places[-1])] * (index < len(runs) - 1)
        if len(bounds) == 2 and len(places) == 1:
            bounds = [Comparison(term, "=", places[0])]
        plateaus.append(_Plateau(factor, places[0], tuple(bounds)))
    return plateaus


def _curve_label(clauses: Sequence[Condition], term: Term, curve: Curve, vocabulary: Vocabulary) -> str:
    """The label for a curve. It tells the most extreme factor, and one more point if there is room."""

    def label_at(level: _Plateau) -> str:
        return _weight_label((*clauses, *level.bounds), level.factor, vocabulary)

    levels, words = _plateaus_of_curve(term, curve), vocabulary.words_for(term)
    if len(levels) == 1:
        return _weight_label((*clauses, Comparison(term, "is not null")), levels[0].factor, vocabulary)
    lowest, highest = (extreme(levels, key=lambda level: level.factor) for extreme in (min, max))
    telling, other = (lowest, highest) if lowest.factor < 1 else (highest, lowest)
    reach = f"{'as little as' if telling is lowest else 'up to'} {factor_in_words(telling.factor)}"
    slope = _main_slope(levels, lowest, highest)
    if isinstance(words, QualityPhrases):
        end = f" when {words.low if telling.start < other.start else words.high}"
        detail = end if slope else f", by {words.topic}"
        return f"{_subject_phrase(clauses, vocabulary)} count {reach}{detail}"
    if (column := column_behind(term)) and column.name in vocabulary.flags:
        return label_at(telling)
    if not slope:
        rises = [rising for rising, _ in groupby(one.factor < two.factor for one, two in pairwise(levels))]
        turn, rest = (highest, "less") if rises[0] else (lowest, "more")
        sides = f"{rest} on either side" if turn is telling else f"others {reach}"
        full = f"{label_at(turn)}, and {sides}"
        return full if len(rises) == 2 and len(full) <= _LONGEST_LABEL else label_at(telling)
    halfway = sorted(slope[1:-1], key=lambda level: abs(level.factor - (lowest.factor + highest.factor) / 2))
    told = [level for level in slope if level is telling or level in halfway[:1]]
    lasts = words.grows_with_time and telling is levels[-1]
    if term == AGE and lasts and highest.factor <= 1:
        start = _age_label_opening(clauses, vocabulary)
    else:
        who = words.ends[telling is slope[-1]].replace("{}", _rows_phrase(clauses, vocabulary), 1)
        start = f"{who} count {'less' if telling is lowest else 'more'}:"
    full, short = (f"{start} {_points_phrase(some, words, lasts)}" for some in (told, [telling]))
    return full if len(full) <= _LONGEST_LABEL else short


def _main_slope(levels: list[_Plateau], lowest: _Plateau, highest: _Plateau) -> list[_Plateau]:
    """The part of a curve from one extreme to the other. Empty if the curve turns far back beyond them."""
    first, last = sorted(map(levels.index, (lowest, highest)))
    turns = [abs(level.factor - levels[first].factor) for level in levels[:first]]
    turns += [abs(level.factor - levels[last].factor) for level in levels[last:]]
    return levels[first : last + 1] if max(turns) <= _SLIGHT_TURN * (highest.factor - lowest.factor) else []


def _points_phrase(levels: list[_Plateau], words: QuantityPhrases, lasting: bool) -> str:
    """Points of a curve in words: "half at 30 items, and a fifth at 200 or more"."""
    texts = []
    for level in levels:
        bound = level.bounds[0]
        assert isinstance(bound.value, float)
        if words.origin:
            place = _offset_phrase(bound.value, words.unit) if bound.value else "the usual"
        elif lasting or len(level.bounds) == 2:
            place = words.unit.exactly(level.start)
        else:
            place = _amount_phrase(bound, words)
        # Only the first says what is counted.
        if level is levels[0]:
            place = words.point.replace("{}", place, 1)
        elif isinstance(words.unit, Count):
            place = re.sub(f" {words.unit.noun}s?$", "", place)
        texts.append(f"{factor_in_words(level.factor)} {'after' if lasting else 'at'} {place}")
    return ", and ".join(texts)


def _common_owner(clauses: Sequence[Condition], vocabulary: Vocabulary) -> str:
    """Gives "user" if the clauses all test properties of users, "item" if of items, and otherwise ""."""
    owners = {isinstance(test, Comparison) and vocabulary.words_for(test.term).owner for test in clauses}
    return (len(owners) == 1 and owners.pop()) or ""


def _subject_phrase(clauses: Sequence[Condition], vocabulary: Vocabulary) -> str:
    """A plural noun phrase for the users, the items or the rows for which all the clauses hold."""
    if owner := _common_owner(clauses, vocabulary):
        return f"{owner}s {_conjunction_phrase(clauses, vocabulary)}"
    return _rows_phrase(clauses, vocabulary)


def _rows_phrase(clauses: Sequence[Condition], vocabulary: Vocabulary) -> str:
    """A plural noun phrase for the rows where all the clauses hold: "ratings under 4 by users with..."."""
    noun = f"{vocabulary.noun}s"
    for category in clauses:
        if compound := _category_noun(category, noun):
            noun, clauses = compound, [clause for clause in clauses if clause is not category]
            break
    # What says most about the row comes first.
    groups: dict[str, list[Condition]] = {place: [] for place in ("own", "", *OF_OWNERS)}
    for clause in clauses:
        is_own = _bounds_own_measure(clause, vocabulary)
        groups["own" if is_own else _common_owner([clause], vocabulary)].append(clause)
    phrases = (
        OF_OWNERS.get(place, "") + _conjunction_phrase(group, vocabulary, alone=len(clauses) == 1)
        for place, group in groups.items()
        if group
    )
    return " ".join((noun, *phrases))


def _category_noun(clause: Condition, noun: str) -> str | None:
    """The noun with the category that a clause selects before it, if that reads well: "autoplay views"."""
    match clause:
        case Comparison(Column() as column, "=", str(value)) if value.isalpha() and 2 < len(value) < 20:
            if value.casefold() in ("none", "all", "other", "unknown"):
                return None
            if holds_event_types(column):
                return f"{value} events"
            return f"{value} {noun}" if _CATEGORIES.fullmatch(spoken_name(column)) else None
    return None


def _bounds_own_measure(clause: Condition, vocabulary: Vocabulary) -> bool:
    """Whether a clause is a threshold on what the row itself measures, as in "ratings under 4"."""
    test = _test_beside_null_check(clause) or clause
    words = vocabulary.words_for(test.term) if isinstance(test, Comparison) and test.side else None
    return isinstance(words, QuantityPhrases) and words.pattern in ("of {}", "{}")


def _test_beside_null_check(clause: Condition) -> Comparison | None:
    """The `x < 2` of a clause such as `x < 2 or x is null`. None for a clause of any other form."""
    match clause:
        case Junction("or", (Comparison() as test, Comparison(term, "is null"))) if term == test.term:
            return test
    return None


def _conjunction_phrase(clauses: Sequence[Condition], vocabulary: Vocabulary, alone: bool = False) -> str:
    """The words after a noun that say that all the clauses hold. Unless `alone`, an `or` gets brackets."""
    phrases = dict.fromkeys(
        _junction_phrase(clause, vocabulary, alone)
        if isinstance(clause, Junction)
        else _range_phrase(clause, clauses, vocabulary) or _clause_phrase(clause, vocabulary)
        for clause in clauses
    )
    # "with ... that ..." needs no "and", and reads badly the other way round.
    relative = [phrase for phrase in phrases if re.match("that |where |who ", phrase)]
    groups = ([phrase for phrase in phrases if phrase not in relative], relative)
    return " ".join(_join_with_and(*group) for group in groups if group)


def _range_phrase(clause: Condition, clauses: Sequence[Condition], vocabulary: Vocabulary) -> str | None:
    """Words such as "of 4 to 6", if this clause and another bound one amount from both sides."""
    if not isinstance(clause, Comparison):
        return None
    tests = (test for test in clauses if isinstance(test, Comparison))
    bounds = {test.side: test for test in tests if test.term == clause.term}
    lower, upper, words = bounds.get("high"), bounds.get("low"), vocabulary.words_for(clause.term)
    if not (lower and upper and clause in (lower, upper)):
        return None
    if not isinstance(words, QuantityPhrases) or not _is_amount(lower, words):
        return None
    match lower, upper:
        case Comparison(_, ">=", float(least)), Comparison(_, "<=", float(most)) if not words.origin:
            return _fill_pattern(f"{words.unit.exactly(least)} to {words.unit.exactly(most)}", words)
    return _fill_pattern(f"{_amount_phrase(lower, words)} but {_amount_phrase(upper, words)}", words)


def _join_with_and(first: str, *rest: str) -> str:
    """Joins phrases by "and". An opening such as "with" that they all share is said once."""
    opener = re.match("with |that are |where |", first)
    shared = opener[0] if opener and all(phrase.startswith(opener[0]) for phrase in rest) else ""
    return " and ".join([first, *(phrase.removeprefix(shared) for phrase in rest)])


def _junction_phrase(junction: Junction, vocabulary: Vocabulary, alone: bool) -> str:
    """The words after a noun for a nested `and` or `or`, in brackets unless it stands alone."""
    if (test := _test_beside_null_check(junction)) and not _common_owner([test], vocabulary):
        return f"{_clause_phrase(test, vocabulary)} (or missing)"
    text = f" {junction.word} ".join(
        OF_OWNERS.get(_common_owner([part], vocabulary), "") + _conjunction_phrase([part], vocabulary)
        for part in junction.parts
    )
    return text if alone else f"({text})"


def _clause_phrase(clause: Comparison | OverEvents, vocabulary: Vocabulary) -> str:
    """The words after a noun for one clause: "with a price over 20", or "where page is 'home'"."""
    if isinstance(clause, OverEvents):
        return _over_events_phrase(clause, vocabulary)
    term, words = clause.term, vocabulary.words_for(clause.term)
    if clause.value is None:
        missing = clause.operator == "is null"
        if isinstance(words, QuantityPhrases) and (said := words.missing if missing else words.present):
            return said
        if isinstance(term, Column):
            return f"with {spoken_name(term)} filled in"
        return f"with {'no' if missing else 'a'} value for {words.topic}"
    if isinstance(words, QualityPhrases):
        return _quality_phrase(clause, words)
    column, is_max = column_behind(term), isinstance(term, Signal) and term.name == "max"
    if column and (marked := _selected_flag_value(clause, column, vocabulary)) is not None:
        if term == column:
            return f"{'not ' * (not marked)}marked {flag_name(column)}"
        return _flag_over_events_phrase(column, marked, ever=is_max)
    if isinstance(clause.value, str) and clause.side and term == Column(vocabulary.time_column or ""):
        return f"from {_predicate_phrase(clause, words).removeprefix('is ')}"
    if isinstance(clause.value, Percentile) and not clause.side:
        name = spoken_name(term) if isinstance(term, Column) else words.topic
        return f"where {name} {_predicate_phrase(clause, words)}"
    if isinstance(clause.value, str) or (isinstance(term, Column) and not _is_amount(clause, words)):
        which = "" if term == column else "the latest " if is_max else "the earliest "
        name = which + spoken_name(column) if column else words.topic
        return f"where {name} {_predicate_phrase(clause, words)}"
    return _fill_pattern(_amount_phrase(clause, words), words)


def _amount_phrase(test: Comparison, measure: QuantityPhrases) -> str:
    """A comparison's operator and value in words, without its term: "under 4 seconds"."""
    unit, value, upwards = measure.unit, test.value, test.side == "high"
    if isinstance(value, Percentile):
        degree, upwards, but = _describe_tail(value.rank / 100, upwards)
        if measure.origin:
            return f"{'anything but ' * but}{degree} far {'above' if upwards else 'below'} {measure.origin}"
        return "anything but " * but + unit.format_vaguely(degree, upwards)
    if not isinstance(value, float):
        return "anything but " * (test.operator in ("!=", "not in")) + _list_constants(test)
    if test.operator == "!=":
        return f"anything but {unit.exactly(value)}"
    if measure.origin:
        return f"{_distance_phrase(test, value, unit)} {measure.origin}"
    whole = isinstance(unit, Count)
    if not test.side or (test.operator, value) in (("<=", measure.least), (">=", measure.most)):
        return unit.exactly(value)
    if whole and (test.operator, value) == ("<", measure.least + 1):
        return unit.exactly(measure.least)
    if test.operator in ("<=", ">="):
        return unit.format_or_beyond(value, upwards)
    return f"{('more than' if whole else 'over') if upwards else unit.under} {unit.exactly(value)}"


def _quality_phrase(test: Comparison, quality: QualityPhrases) -> str:
    """A comparison in words that give no number: "that are very hard to learn"."""
    value, upwards = test.value, test.side == "high"
    if not test.side:
        return f"picked by {quality.topic}"
    if isinstance(value, Percentile) or (quality.is_rank and isinstance(value, float)):
        share_below = value.rank / 100 if isinstance(value, Percentile) else value
        degree, upwards, but = _describe_tail(share_below, upwards)
        end = quality.high if upwards else quality.low
        # An account is not "fairly" one that crawls.
        if end.startswith("by "):
            return "other than those " * but + end
        return f"{'other than those' if but else 'that are'} {degree} {end}"
    return f"that are {quality.high if upwards else quality.low}"


def _describe_tail(share_below: float, upwards: bool) -> tuple[str, bool, bool]:
    """Of a cut at a quantile: an adverb for the small tail, whether it is the top, and whether left out."""
    covered = round(1 - share_below if upwards else share_below, 9)
    tail, but = min(covered, 1 - covered), covered > 0.5
    return "extremely" if tail < 0.025 else "very" if tail < 0.15 else "fairly", upwards != but, but


def _distance_phrase(test: Comparison, value: float, unit: Unit) -> str:
    """A comparison of a signed difference in words: "at least 2 below"."""
    strict, upwards = test.operator in ("<", ">"), test.side == "high"
    if value == 0:
        return f"{'at or ' * (not strict)}{'above' if upwards else 'below'}" if test.side else "at"
    bounds = ("at least ", "more than ") if upwards == (value > 0) else ("at most ", "less than ")
    return bounds[strict] * bool(test.side) + _offset_phrase(value, unit)


def _offset_phrase(value: float, unit: Unit) -> str:
    """A signed difference in words: "2 below"."""
    return f"{unit.exactly(abs(value))} {'above' if value > 0 else 'below'}"


def _is_amount(test: Comparison, measure: QuantityPhrases) -> bool:
    """Whether a comparison's value reads as a quantity. A number that a column equals may well be a code."""
    if test.operator == "in":
        return measure.pattern == "of {}" and measure.unit == Unit()
    if test.side:
        return isinstance(test.value, float | Percentile)
    return isinstance(test.value, float) and test.operator == "=" and measure.pattern == "of {}"


def _fill_pattern(quantity: str, measure: QuantityPhrases) -> str:
    """Puts the words for an amount into a term's pattern, such as "from {} ago", and mends the grammar."""
    before, _, after = measure.pattern.rpartition("{}")
    if re.match("(under|over|(very|fairly|extremely) (low|high)) ?", quantity) and before.endswith("of "):
        before = before.removesuffix("of ") + "that are " * (before == "of " and quantity[0] in "vfe")
    text = before + quantity + after
    text = re.sub(r"^(from|\w+ seen) (.*) or (more|less) ago$", r"\1 \2 ago or \3", text)
    text = re.sub(r"^(marked .*) 0 times$", r"never \1", text)
    return _IDIOMS.get(text, text)


def _selected_flag_value(test: Comparison, column: Column, vocabulary: Vocabulary) -> bool | None:
    """Whether a test of a boolean column selects its true rows or its false ones. None for any other test."""
    if not isinstance(test.value, (bool, float) if column.name in vocabulary.flags else bool):
        return None
    no, yes = compare(Numbers(np.array([0.0, 1.0])), test)
    return None if no == yes else bool(yes)


def _flag_over_events_phrase(column: Column, holds: bool, ever: bool) -> str:
    """Says in how many of a pair's events a flag is set: "never marked 'like'"."""
    how_often = ("ever" if holds else "never") if ever else ("always" if holds else "not always")
    return f"{how_often} marked {flag_name(column)}"


def _list_constants(test: Comparison) -> str:
    """A comparison's constants in words: "'a', 'b' or 'c'", or only their count if that would be long."""
    if isinstance(test.value, Percentile):
        return _NAMED_PERCENTILES.get(test.value.rank, f"the value at the {test.value.rank:g}% mark")
    *rest, last = map(write_value, test.constants)
    text = f"{', '.join(rest)} or {last}" if rest else last
    too_long = len(test.constants) > _MOST_LISTED or (rest and len(text) > _LONGEST_LIST)
    return f"one of {len(test.constants):,} listed values" if too_long else text


def _predicate_phrase(test: Comparison, measure: QuantityPhrases, adverb: str = "") -> str:
    """A comparison as the verb phrase that follows its column's name: "is never 'cart'"."""
    if test.is_containment:
        verb = {"": "contains", "not": "does not contain", "not always": "does not always contain"}
        adverb = "not" if test.operator == "not contains" else adverb
        return f"{verb.get(adverb, f'{adverb} contains')} {_list_constants(test)}"
    if test.value is None:
        state = "missing" if test.operator == "is null" else "filled in"
    elif _is_amount(test, measure):
        state = _amount_phrase(test, measure)
    elif test.side:
        state = {"<": "before {}", "<=": "{} or earlier", ">": "after {}", ">=": "{} or later"}[test.operator]
        state = state.format(test.value if YEAR_FIRST.fullmatch(str(test.value)) else _list_constants(test))
    else:
        state = "not " * (test.operator in ("!=", "not in")) + _list_constants(test)
    return " ".join(filter(None, ("is", adverb, state)))


def _over_events_phrase(clause: OverEvents, vocabulary: Vocabulary) -> str:
    """The words after a noun for an `any(...)` or a `none(...)`: "with only 'view' events"."""
    inner, found = clause.condition, clause.quantifier == "any"
    if not isinstance(inner, Comparison) or not isinstance(column := inner.term, Column):
        naming_every_column = replace(vocabulary, measured_by=None)
        phrase = _conjunction_phrase(parts_of(inner, "and"), naming_every_column, alone=True)
        return f"with {'an' if found else 'no'} event {phrase}"
    if (marked := _selected_flag_value(inner, column, vocabulary)) is not None:
        return _flag_over_events_phrase(column, holds=found == marked, ever=marked)
    negated = inner.operator in ("!=", "not in", "not contains")
    if holds_event_types(column) and inner.operator in ("=", "!=", "in", "not in"):
        kinds = _list_constants(inner)
        if negated:
            return f"with an event other than {kinds}" if found else f"with only {kinds} events"
        return f"with {with_article(kinds) if found else f'no {kinds}'} event"
    measure = vocabulary.words_for(column)
    assert isinstance(measure, QuantityPhrases)
    adverb = ("not always" if found else "always") if negated else ("ever" if found else "never")
    predicate = _predicate_phrase(inner.opposite() if negated else inner, measure, adverb)
    return f"where {spoken_name(column)} {predicate}"
